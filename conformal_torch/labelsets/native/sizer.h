// The size of a set: counted where that is cheap, else estimated from independent Monte Carlo runs.
#pragma once

#include <limits>
#include <vector>

#include "annealing.h"
#include "particles.h"
#include "walk.h"

namespace conformal {

struct LogSize {
  double value;
  bool exact;
  double standard_error;
};

class Sizer {
 public:
  explicit Sizer(const Interactions& mu) : root_(mu), walk_(mu), tilt_(mu) {}

  // Up to `limit`; the count is complete if the second value is true.
  std::pair<int64_t, bool> count(const RowCosts& costs, Cost threshold, int64_t limit, Budget& budget) {
    if (threshold == kMaxCost) {
      const bool fits = costs.labels() < 62 && int64_t{1} << costs.labels() <= limit;
      return {fits ? int64_t{1} << costs.labels() : limit, fits};
    }
    Counter counter{threshold, limit};
    root_.reset(costs, threshold, budget);
    const bool finished = walk_.run(root_, counter, budget);
    return {std::min(counter.count, limit), finished && counter.count <= limit};
  }

  // `budget` is for counting. An estimate then takes time in proportion to the affordable labels and their pairs.
  // Unless `quick`, it takes more runs, and a poor estimate gets a second, slower one.
  LogSize log_size(const RowCosts& costs, Cost threshold, bool quick, Budget& budget) {
    if (threshold == kMaxCost) return {costs.labels() * kLn2, true, 0};
    const auto [counted, complete] = count(costs, threshold, kMaxCost, budget);
    const double at_least = std::log(static_cast<double>(counted));
    if (complete) return {at_least, true, 0};

    Budget unlimited = budget.another(kMaxCost);
    // The seed is a hash of the row, so that an estimate does not depend on the batch.
    seed_ = static_cast<uint64_t>(threshold) * 0x2545f4914f6cdd1d + static_cast<uint64_t>(costs.least_score);
    tilt_.reset(root_, threshold, unlimited);
    correct_tilt(unlimited);
    // A link is listed twice, and takes 8 steps for all particles together.
    const int64_t steps_per_run = int64_t{Population::kCount} * tilt_.size() + 4 * tilt_.links() + 1;
    const auto runs = std::clamp<int64_t>(kStepsPerRound / steps_per_run, kFewestRuns, kMostRuns);
    first_round(runs, unlimited);
    LogSize estimate = combine_runs();
    const auto [rounds, wanted_error] = quick ? kQuick : kThorough;
    for (int round = 1; round < rounds && estimate.standard_error > wanted_error; ++round) {
      add_runs(runs, unlimited);
      estimate = combine_runs();
    }
    if (!quick) estimate = second_opinion(estimate, steps_per_run, unlimited);
    estimate.value = std::max(at_least, std::min(estimate.value, tilt_.size() * kLn2));
    return estimate;
  }

 private:
  struct Target {
    int rounds;
    double error;
  };
  // Rounds are added until the standard error of the log size is this small, or there are this many.
  static constexpr Target kQuick{3, 0.07}, kThorough{12, 0.04};
  // A round takes as many steps as counting did, with enough runs for their spread to give an error.
  static constexpr int64_t kStepsPerRound = 600'000, kFewestRuns = 8, kMostRuns = 32;
  // Annealing may take about a second in all, and sweeps over the labels up to kMostSweeps times in a stride.
  static constexpr int64_t kAnnealingSteps = 400'000'000, kMostSweeps = 8;
  // The most Newton steps that correct lambda.
  static constexpr int kCorrections = 5;
  // Above this standard error, annealing gives a second estimate.
  static constexpr double kPoorError = 0.07;
  // The bold look ahead can miss whole clusters, so it is kept only if its mean log size leads by this much.
  static constexpr double kLeadOfCaution = 0.1;

  // A linear congruential generator, with Knuth's multiplier.
  uint64_t next_seed() { return seed_ = seed_ * 0x5851f42d4c957f2d + 1; }

  SizeRun run_once(Budget& budget) { return particles_.run(tilt_, next_seed(), budget); }

  // Returns the mean of their logs.
  double add_runs(int64_t runs, Budget& budget) {
    for (int64_t run = 0; run < runs; ++run) runs_.push_back(run_once(budget).log_size);
    return std::accumulate(runs_.end() - runs, runs_.end(), 0.0) / static_cast<double>(runs);
  }

  // Tries both ways of looking ahead, and keeps the better. Each is unbiased, so that one has the higher mean log.
  void first_round(int64_t runs, Budget& budget) {
    runs_.clear();
    const double bold = add_runs(runs, budget);
    if (!tilt_.has_conflicts()) return;
    look_ahead(true);
    if (add_runs(runs, budget) + kLeadOfCaution > bold) {
      runs_.erase(runs_.begin(), runs_.begin() + runs);
    } else {
      runs_.resize(runs);
      look_ahead(false);
    }
  }

  void look_ahead(bool cautious) {
    tilt_.look_ahead(cautious);
    particles_.prepare(tilt_);
  }

  // The mean-field model can be off, so trial runs move lambda until the slack is a typical excess.
  void correct_tilt(Budget& budget) {
    particles_.prepare(tilt_);
    for (int correction = 0; correction < kCorrections; ++correction) {
      const SizeRun trial = run_once(budget);
      const double miss = trial.mean - tilt_.slack, spread = std::sqrt(trial.variance);
      const bool most_are_members = miss < 0 && tilt_.lambda * (spread - miss) < 1;
      if (std::abs(miss) <= spread / 2 || most_are_members) return;
      const double newton = tilt_.lambda + miss / (trial.variance + 1);
      tilt_.set_lambda(std::clamp(newton, tilt_.lambda / 2, tilt_.lambda * 2), budget);
      particles_.prepare(tilt_);
    }
  }

  // Anneals where the mean-field model misled the particles, unless there are too many labels for that.
  LogSize second_opinion(LogSize first, int64_t steps_per_sweep, Budget& budget) {
    const bool poor = first.standard_error > kPoorError;
    // Among many confident rivals, all runs can miss the same members, and then their spread shows nothing.
    const bool rivals =
        tilt_.has_conflicts() && std::ranges::count_if(tilt_.costs, is_likely) > Particles::kJointLabels;
    if (!poor && !rivals) return first;
    const int64_t sweeps_per_run = kAnnealingSteps / kFewestRuns / steps_per_sweep;
    const auto rough = annealing_.plan(tilt_, sweeps_per_run, next_seed(), budget);
    if (!rough || (!poor && *rough < first.value + 1)) return first;
    const int64_t sweeps = std::min(kMostSweeps, sweeps_per_run / std::max<int64_t>(annealing_.strides(), 1));
    runs_.resize(kFewestRuns);
    for (double& run : runs_) run = annealing_.log_size(tilt_, sweeps, next_seed(), budget);
    const LogSize second = combine_runs();
    // An unbiased estimate can well be far too low, but hardly far too high.
    const bool found_more = second.value - first.value > 3 * std::hypot(first.standard_error, second.standard_error);
    return found_more || second.standard_error < first.standard_error ? second : first;
  }

  static bool is_likely(double cost) { return cost < 0; }

  LogSize combine_runs() const {
    const double largest = std::ranges::max(runs_), count = static_cast<double>(runs_.size());
    if (largest == -INFINITY) return {-INFINITY, false, INFINITY};
    double sum = 0, squares = 0, second = -INFINITY;
    for (double run : runs_) {
      const double size = std::exp(run - largest);
      sum += size, squares += size * size;
      if (run < largest) second = std::max(second, run);
    }
    const double error = std::sqrt(std::max(0.0, count * squares / (sum * sum) - 1) / (count - 1));
    // That error cannot exceed 1. Where one run outweighs all others, its lead says more.
    return {largest + std::log(sum / count), false, sum < 2 ? std::max(error, largest - second) : error};
  }

  Root root_;
  Walk walk_;
  Tilt tilt_;
  Particles particles_;
  Annealing annealing_;
  std::vector<double> runs_;
  uint64_t seed_ = 0;
};

}  // namespace conformal
