// The size of a set: counted where that is cheap, else estimated.
#pragma once

#include "estimator.h"
#include "families.h"
#include "walk.h"

namespace conformal {

class Sizer {
 public:
  explicit Sizer(const Interactions& mu) : mu_(mu), root_(mu), walk_(mu), tilt_(mu) {}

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
    const int64_t steps = budget.left();
    const auto [counted, complete] = count(costs, threshold, kMaxCost, budget);
    const double at_least = std::log(static_cast<double>(counted));
    if (complete) return {at_least, true, 0};

    Budget unlimited = budget.another(kMaxCost);
    // The seed is a hash of the row, so that an estimate does not depend on the batch.
    const uint64_t seed =
        static_cast<uint64_t>(threshold) * 0x2545f4914f6cdd1d + static_cast<uint64_t>(costs.least_score);
    const std::vector<Family> families = exclusive_families(root_, threshold - root_.bound, mu_, unlimited);
    LogSize size = families.size() > 1 ? sum_over(families, threshold, seed, quick, steps, unlimited)
                                       : estimate(threshold, seed, quick, unlimited);
    size.value = std::max(at_least, size.value);
    return size;
  }

 private:
  // These count a family of a few labels, which is quicker than any estimate.
  static constexpr int64_t kFewestStepsPerLabel = 64;

  LogSize estimate(Cost threshold, uint64_t seed, bool quick, Budget& budget) {
    tilt_.reset(root_, threshold, budget);
    LogSize size = estimator_.run(seed, quick, budget);
    size.value = std::min(size.value, tilt_.size() * kLn2);
    return size;
  }

  // Each family is a set of its own, with all the others' labels off. They share the `steps` for counting.
  LogSize sum_over(const std::vector<Family>& families, Cost threshold, uint64_t seed, bool quick, int64_t steps,
                   Budget& budget) {
    // What it costs to leave off all families before each one, and all from it on.
    std::vector<Cost> before(families.size() + 1, root_.bound), after(families.size() + 1, 0);
    const auto plus_all_off = [](Cost sum, const Family& family) {
      for (const Candidate& candidate : family) sum = capped_sum(sum, cost_off(candidate.cost));
      return sum;
    };
    for (size_t k = 0, last = families.size() - 1; k <= last; ++k) {
      before[k + 1] = plus_all_off(before[k], families[k]);
      after[last - k] = plus_all_off(after[last - k + 1], families[last - k]);
    }
    // The combination without any family's labels is in every part or in none, and must count once.
    const int shared = before.back() <= threshold;
    int64_t counted = shared;
    LogSize estimated{-INFINITY, true, 0};
    for (size_t k = 0; k < families.size(); ++k) {
      root_.bound = capped_sum(before[k], after[k + 1]);
      root_.candidates.clear();
      for (const Candidate& candidate : families[k]) root_.candidates.push_back(candidate);
      Counter counter{threshold, kMaxCost};
      Budget own = budget.another(
          std::max<int64_t>(steps / std::ssize(families), kFewestStepsPerLabel * std::ssize(families[k])));
      if (walk_.run(root_, counter, own)) {
        counted += counter.count - shared;
        continue;
      }
      LogSize part = estimate(threshold, seed + k, quick, budget);
      part.value = std::max(part.value, std::log(std::max<double>(counter.count, shared)));
      part.value += shared ? std::log1p(-std::exp(-part.value)) : 0;
      estimated = sum_of(estimated, part);
    }
    return sum_of(estimated, {std::log(static_cast<double>(counted)), true, 0});
  }

  static LogSize sum_of(LogSize one, LogSize other) {
    if (one.value < other.value) std::swap(one, other);
    const double ratio = other.value == -INFINITY ? 0 : std::exp(other.value - one.value);
    const double error = std::isinf(other.standard_error) ? INFINITY : ratio * other.standard_error;
    return {one.value + std::log1p(ratio), one.exact && other.exact,
            std::hypot(one.standard_error, error) / (1 + ratio)};
  }

  const Interactions& mu_;
  Root root_;
  Walk walk_;
  Tilt tilt_;
  Estimator estimator_{tilt_};
};

}  // namespace conformal
