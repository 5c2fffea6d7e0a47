// Arithmetic on several rows at once. Every row goes through the same operations in its own lane, so its result
// depends neither on its neighbours nor on the instruction set.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "elementary.h"

// GCC would unroll so short a loop, or jam the loop around it into it, and then fail to vectorise it. It would also
// turn a copy into narrow moves, which stall the wide loads that follow: so hot loops copy lanes with `set`.
// Other compilers, and a build with CONFORMAL_PLAIN_LOOPS, get the same loops without the hints, and the same bits.
#if defined(__GNUC__) && __GNUC__ >= 12 && !defined(__clang__) && !defined(CONFORMAL_PLAIN_LOOPS)
#define LANE_KERNEL    \
  CONFORMAL_VECTORISED \
  __attribute__((optimize("no-loop-unroll-and-jam", "no-tree-loop-distribute-patterns", "fp-contract=off")))
#define FOR_LANES(lane) _Pragma("GCC ivdep") _Pragma("GCC unroll 1") for (int lane = 0; lane < kLanes; ++lane)
#else
#define LANE_KERNEL
#define FOR_LANES(lane) for (int lane = 0; lane < kLanes; ++lane)
#endif

namespace conformal::learned {

constexpr int kLanes = 16;

template <class T>
struct alignas(64) Lanes : std::array<T, kLanes> {
  void set(const Lanes& other) { FOR_LANES(lane)(*this)[lane] = other[lane]; }
  void set(T value) { FOR_LANES(lane)(*this)[lane] = value; }
};
using Floats = Lanes<float>;
using Integers = Lanes<int32_t>;
using Longs = Lanes<int64_t>;

// The functions below only shape the score, and any fixed score is valid: they trade digits for speed.

inline float larger(float a, float b) { return a > b ? a : b; }
inline float within(float x, float limit) { return larger(x < limit ? x : limit, -limit); }

// e^x to a relative 2e-5, for x in [-80, 80]; constant beyond.
inline float quick_exp(float x) {
  const float power = within(x, 80.0f) * 1.442695f + 127.0f;
  const int32_t whole = static_cast<int32_t>(power);
  const float f = power - static_cast<float>(whole);
  const float mantissa = 1.0f + f * (0.6930448f + f * (0.2412802f + f * (0.0522425f + f * 0.0134267f)));
  return std::bit_cast<float>(whole << 23) * mantissa;
}

// e^x to 4%, for x in [-80, 80]: enough for a term of a sum of thousands.
inline float rough_exp(float x) { return std::bit_cast<float>(static_cast<int32_t>(x * 12102203.0f + 1064872507.0f)); }

// log(1 + x) to a relative 2e-5, for x in [0, 1].
inline float quick_log1p(float x) {
  const float ratio = x / (2.0f + x), square = ratio * ratio;
  return ratio * (2.0f + square * (0.6666667f + square * (0.4f + square * 0.31f)));
}

// For positive normal x.
inline float quick_log(float x) {
  const int32_t bits = std::bit_cast<int32_t>(x);
  const float mantissa = std::bit_cast<float>((bits & 0x7fffff) | 0x3f800000);
  return static_cast<float>((bits >> 23) - 127) * 0.6931472f + quick_log1p(mantissa - 1.0f);
}

inline float softplus(float x) { return larger(x, 0.0f) + quick_log1p(quick_exp(-larger(x, -x))); }
inline float sigmoid(float x) { return 1.0f / (1.0f + quick_exp(-x)); }

}  // namespace conformal::learned
