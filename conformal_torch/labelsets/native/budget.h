// Bounds the work on one row. It counts steps and not time, so that a row's result is the same on every machine.
#pragma once

#include <algorithm>
#include <cstdint>

#include "parallel.h"

namespace conformal {

class Budget {
 public:
  Budget(int64_t steps, Worker& worker) : left_(steps), next_check_(steps - kCheckEvery), worker_(worker) {}

  // False once the budget is used up.
  bool spend(int64_t steps) {
    left_ -= steps;
    if (left_ < next_check_) [[unlikely]] {
      worker_.check();
      next_check_ = left_ - kCheckEvery;
    }
    return left_ >= 0;
  }

  // A separate budget for the same thread.
  Budget another(int64_t steps) const { return Budget(steps, worker_); }

  int64_t left() const { return left_; }

 private:
  static constexpr int64_t kCheckEvery = 1 << 16;

  int64_t left_, next_check_;
  Worker& worker_;
};

}  // namespace conformal
