// Shares rows among threads, and stops them all when the caller is interrupted or one of them fails.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <future>
#include <vector>

namespace conformal {

struct Interrupted : std::exception {};

// Says whether the user wants to stop. Only ever called on the thread that started the job.
using Poll = std::function<bool()>;

// One thread's share of a job.
class Worker {
 public:
  struct Job {
    int64_t rows, chunk;
    std::atomic<int64_t> next{0};
    std::atomic<bool> stopped{false};
  };

  Worker(Job& job, const Poll* poll) : job_(job), poll_(poll) {}

  // Takes the next row. Rows are handed out a few at a time, because their costs differ by orders of magnitude.
  bool next(int64_t& row) {
    if (row_ == end_) {
      check();
      row_ = std::min(job_.rows, job_.next.fetch_add(job_.chunk, std::memory_order_relaxed));
      end_ = std::min(job_.rows, row_ + job_.chunk);
      if (row_ == end_) return false;
    }
    row = row_++;
    return true;
  }

  // Throws Interrupted if the job should stop. Long rows call it every few milliseconds.
  void check() {
    if (poll_ && Clock::now() >= next_poll_) {
      if ((*poll_)()) job_.stopped = true;
      next_poll_ = Clock::now() + kPollInterval;
    }
    if (job_.stopped.load(std::memory_order_relaxed)) throw Interrupted();
  }

  static constexpr std::chrono::milliseconds kPollInterval{50};

 private:
  using Clock = std::chrono::steady_clock;

  Job& job_;
  const Poll* poll_;
  int64_t row_ = 0, end_ = 0;
  Clock::time_point next_poll_ = Clock::now() + kPollInterval;
};

// Runs `work` on up to `threads` threads, the caller's among them. Each sets up its scratch space, then loops on
// `Worker::next`. The first failure is rethrown once all have ended.
inline void share_rows(int64_t rows, int threads, const Poll& poll, const std::function<void(Worker&)>& work) {
  const int64_t used = std::clamp<int64_t>(rows, 1, std::max(threads, 1));
  Worker::Job job{rows, std::clamp<int64_t>(rows / (256 * used), 1, 16)};
  std::exception_ptr failure;
  std::atomic_flag failed;
  const auto guarded = [&](const std::function<void()>& step) {
    try {
      step();
    } catch (const Interrupted&) {
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
      job.stopped = true;
    }
  };
  const auto run = [&](const Poll* polling) {
    Worker worker(job, polling);
    guarded([&] { work(worker); });
  };
  std::vector<std::future<void>> others;
  guarded([&] {
    for (int64_t thread = 1; thread < used; ++thread) others.push_back(std::async(std::launch::async, run, nullptr));
  });
  run(&poll);
  for (auto& other : others) {
    while (other.wait_for(Worker::kPollInterval) != std::future_status::ready) {
      if (!job.stopped && poll()) job.stopped = true;
    }
  }
  if (failure) std::rethrow_exception(failure);
  if (job.stopped) throw Interrupted();
}

}  // namespace conformal
