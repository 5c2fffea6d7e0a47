// Scores are whole numbers of a small unit, so that their sums do not depend on the order of the terms.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace conformal {

using Cost = int64_t;
using Label = int32_t;

inline constexpr double kUnit = 0x1p-36;
// No term and no score exceeds this (16,777,216 as a score), so a threshold this high admits everything.
inline constexpr Cost kMaxCost = Cost{1} << 60;
// Sums stop here: still out of reach after taking two terms away, and safe to add to another such sum.
inline constexpr Cost kOutOfReach = 3 * kMaxCost;
inline constexpr Cost kBelowEverything = -2 * kMaxCost;
inline constexpr Label kNoLabel = -1;

inline Cost capped_sum(Cost a, Cost b) { return std::min(a + b, kOutOfReach); }

inline Cost capped_product(Cost cost, int64_t times) {
  return static_cast<double>(cost) * times > 4.0 * kMaxCost ? kOutOfReach : std::min(cost * times, kOutOfReach);
}

// What a label adds to the lower bound when it is on, and when it is off.
inline Cost cost_on(Cost gain) { return std::max<Cost>(gain, 0); }
inline Cost cost_off(Cost gain) { return std::max<Cost>(-gain, 0); }

// Rounds up where a double cannot hold the cost, so that to_score(cost) <= t exactly when cost <= to_threshold(t).
inline double to_score(Cost cost) {
  cost = std::min(cost, kMaxCost);
  const double nearest = static_cast<double>(cost);
  return (static_cast<Cost>(nearest) < cost ? std::nextafter(nearest, INFINITY) : nearest) * kUnit;
}

inline Cost to_threshold(double threshold) {
  return static_cast<Cost>(std::floor(std::clamp<double>(threshold / kUnit, kBelowEverything, kMaxCost)));
}

}  // namespace conformal
