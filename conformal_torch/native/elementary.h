// exp and log from additions, multiplications and divisions alone, to a relative 1e-14.
// Unlike the C library's they vectorise, and give the same bits on every processor and at every place in an array.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "vectors.h"

namespace conformal {

inline constexpr double kLn2 = 0.6931471805599453;

// e^x for x <= 0. Below -700 it stays at e^-700.
CONFORMAL_INLINED double exp_negative(double x) {
  constexpr double kRounder = 0x1.8p52, kLn2High = 0x1.62e42fee00000p-1, kLn2Low = 0x1.a39ef35793c76p-33;
  x = x < -700 ? -700 : x;
  const double shifted = x * (1 / kLn2) + kRounder, twos = shifted - kRounder;
  const double r = x - twos * kLn2High - twos * kLn2Low, r2 = r * r, r4 = r2 * r2;
  const double low = (1 + r) + r2 * (1. / 2 + r * (1. / 6));
  const double middle = (1. / 24 + r * (1. / 120)) + r2 * (1. / 720 + r * (1. / 5040));
  const double high = (1. / 40320 + r * (1. / 362880)) + r2 * (1. / 3628800 + r * (1. / 39916800));
  return (low + r4 * (middle + r4 * high)) * std::bit_cast<double>((std::bit_cast<uint64_t>(shifted) + 1023) << 52);
}

// log((1 + s) / (1 - s)) for |s| <= 1/3.
CONFORMAL_INLINED double log_ratio(double s) {
  const double s2 = s * s, s4 = s2 * s2, s8 = s4 * s4;
  const double first = (1 + s2 * (1. / 3)) + s4 * (1. / 5 + s2 * (1. / 7));
  const double second = (1. / 9 + s2 * (1. / 11)) + s4 * (1. / 13 + s2 * (1. / 15));
  const double third = (1. / 17 + s2 * (1. / 19)) + s4 * (1. / 21 + s2 * (1. / 23));
  return 2 * s * (first + s8 * (second + s8 * (third + s8 * (1. / 25 + s2 * (1. / 27)))));
}

// log(1 + x) for 0 <= x <= 1.
CONFORMAL_INLINED double log_one_plus(double x) { return log_ratio(x / (2 + x)); }

// log(x) for finite x >= 0. Below 2^-1022 it stays at about -708.
CONFORMAL_INLINED double log_positive(double x) {
  const uint64_t bits = std::bit_cast<uint64_t>(x < 0x1p-1022 ? 0x1p-1022 : x);
  const double twos = std::bit_cast<double>(bits >> 52 | std::bit_cast<uint64_t>(0x1p52)) - (0x1p52 + 1023);
  const double mantissa = std::bit_cast<double>((bits << 12 >> 12) | std::bit_cast<uint64_t>(1.0));
  const double near_one = mantissa > 1.5 ? mantissa * 0.5 : mantissa;
  return (mantissa > 1.5 ? twos + 1 : twos) * kLn2 + log_ratio((near_one - 1) / (near_one + 1));
}

}  // namespace conformal
