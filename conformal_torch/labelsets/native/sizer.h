// The size of a set: counted where that is cheap, else estimated.
#pragma once

#include "estimator.h"
#include "walk.h"

namespace conformal {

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
  // If `quick`, it takes fewer runs and has less to spend on hard rows.
  LogSize log_size(const RowCosts& costs, Cost threshold, bool quick, Budget& budget) {
    if (threshold == kMaxCost) return {costs.labels() * kLn2, true, 0};
    const auto [counted, complete] = count(costs, threshold, kMaxCost, budget);
    const double at_least = std::log(static_cast<double>(counted));
    if (complete) return {at_least, true, 0};

    Budget unlimited = budget.another(kMaxCost);
    // The seed is a hash of the row, so that an estimate does not depend on the batch.
    const uint64_t seed =
        static_cast<uint64_t>(threshold) * 0x2545f4914f6cdd1d + static_cast<uint64_t>(costs.least_score);
    tilt_.reset(root_, threshold, unlimited);
    LogSize estimate = estimator_.run(seed, quick, unlimited);
    estimate.value = std::max(at_least, std::min(estimate.value, tilt_.size() * kLn2));
    return estimate;
  }

 private:
  Root root_;
  Walk walk_;
  Tilt tilt_;
  Estimator estimator_{tilt_};
};

}  // namespace conformal
