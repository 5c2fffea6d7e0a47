// The inner loops, compiled once for each family of vector instructions and chosen when the program runs.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <string_view>
#include <vector>

#if defined(__GNUC__) && !defined(CONFORMAL_PLAIN_LOOPS)
#define CONFORMAL_VECTOR_EXTENSIONS
#define CONFORMAL_UNROLL_ROWS _Pragma("GCC unroll 12")
#else
#define CONFORMAL_UNROLL_ROWS
#include "plain_vector.h"
#endif

#if defined(CONFORMAL_VECTOR_EXTENSIONS) && defined(__x86_64__)
#define CONFORMAL_X86_KERNELS
#include <immintrin.h>
#endif

namespace conformal {

// Points are stored in tiles, as [tile][1 + word][kTile]: half the squared norm, then the point's 32-bit words. Those
// are its features as floats or, in an index of pairs, its unit as a float and then pairs of 16-bit multiples of that.
constexpr int kTile = 32;
// Queries go through the tiles in groups, stored as [word][kGroup].
constexpr int kGroup = 12;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The points that may be among one query's nearest, by ascending index. A point's value is |x|²/2 − q·x in float32,
// which ranks points as their distance does, up to rounding.
struct Shortlist {
  float* value;
  int32_t* index;
  int64_t size;
  float limit;  // Points with a larger value stay out.
};

// At most k values are ≤ low, and at least k are ≤ high.
struct Bracket {
  float low, high;
};

// A row-major float64 matrix that someone else owns.
struct Matrix {
  const double* data;
  int64_t rows, columns;

  const double* operator[](int64_t row) const { return data + row * columns; }
};

// Memory that will be needed next. Each step of a loop asks the cache for a little of it, so that nothing waits.
struct Lookahead {
  const float* start = nullptr;
  int64_t step = 0;

  void fetch([[maybe_unused]] int64_t steps) const {
#if defined(CONFORMAL_VECTOR_EXTENSIONS)
    __builtin_prefetch(start + steps * step, 0, 2);
#endif
  }
};

using Sift = void(const float* tiles, int64_t count, int32_t first, int64_t words, const float* group, Shortlist*,
                  Lookahead);

struct Kernels {
  std::string_view name;
  // Appends to each of a group's shortlists the points of `count` tiles that are within its limit.
  Sift* sift;
  // The same for an index of pairs. It is null where that would be no faster.
  Sift* sift_pairs;
  // Brackets the k-th smallest value, about as tightly as `tolerance`. Overwrites up to kTile values beyond the list.
  Bracket (*bracket)(Shortlist& list, int64_t k, float tolerance);
  // The sample covariance of the chosen rows, written to the lower triangle of `out`. Sums run in the order of `chosen`
  // and fuse nothing, so all instruction sets give the same bits.
  void (*covariance)(Matrix rows, const int32_t* chosen, int64_t k, std::vector<double>& scratch, double* out);
};

namespace portable {
#define CONFORMAL_KERNEL inline
constexpr std::string_view kName = "portable";
constexpr int kRows = 4;
#if defined(CONFORMAL_VECTOR_EXTENSIONS)
using Floats = float __attribute__((vector_size(16)));
using Doubles = double __attribute__((vector_size(16)));
CONFORMAL_KERNEL uint32_t at_most(Floats values, float limit) {
  const auto bits = (values <= limit) & decltype(values <= limit){1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}
#else
using Floats = PlainVector<float, 4>;
using Doubles = PlainVector<double, 2>;
CONFORMAL_KERNEL uint32_t at_most(Floats values, float limit) {
  uint32_t bits = 0;
  for (int lane = 0; lane < 4; ++lane) bits |= static_cast<uint32_t>(values[lane] <= limit) << lane;
  return bits;
}
#endif
CONFORMAL_KERNEL Floats minus_product(Floats sum, float a, Floats b) { return sum - a * b; }
#include "kernel_loops.h"
#undef CONFORMAL_KERNEL
}  // namespace portable

#if defined(CONFORMAL_X86_KERNELS)
namespace avx2 {
#define CONFORMAL_KERNEL __attribute__((target("avx2,fma,popcnt"))) inline
constexpr std::string_view kName = "avx2";
constexpr int kRows = 6;
using Floats = float __attribute__((vector_size(32)));
using Doubles = double __attribute__((vector_size(32)));
CONFORMAL_KERNEL Floats minus_product(Floats sum, float a, Floats b) {
  return _mm256_fnmadd_ps(_mm256_set1_ps(a), b, sum);
}
CONFORMAL_KERNEL uint32_t at_most(Floats values, float limit) {
  return _mm256_movemask_ps(_mm256_cmp_ps(values, _mm256_set1_ps(limit), _CMP_LE_OQ));
}
#include "kernel_loops.h"
using Integers = int32_t __attribute__((vector_size(32)));
CONFORMAL_KERNEL Integers plus_pair_products(Integers sum, Integers a, Integers b) {
  return sum + Integers(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
#include "pair_loops.h"
#undef CONFORMAL_KERNEL
}  // namespace avx2

namespace avx512 {
#define CONFORMAL_KERNEL __attribute__((target("avx512f,popcnt"))) inline
constexpr std::string_view kName = "avx512";
constexpr int kRows = 12;
using Floats = float __attribute__((vector_size(64)));
using Doubles = double __attribute__((vector_size(64)));
CONFORMAL_KERNEL Floats minus_product(Floats sum, float a, Floats b) {
  return _mm512_fnmadd_ps(_mm512_set1_ps(a), b, sum);
}
CONFORMAL_KERNEL uint32_t at_most(Floats values, float limit) {
  return _mm512_cmp_ps_mask(values, _mm512_set1_ps(limit), _CMP_LE_OQ);
}
#include "kernel_loops.h"
#undef CONFORMAL_KERNEL
#define CONFORMAL_KERNEL __attribute__((target("avx512f,avx512vnni,popcnt"))) inline
using Integers = int32_t __attribute__((vector_size(64)));
CONFORMAL_KERNEL Integers plus_pair_products(Integers sum, Integers a, Integers b) {
  return Integers(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}
#include "pair_loops.h"
#undef CONFORMAL_KERNEL
}  // namespace avx512
#endif

// Those that this processor can run, fastest first. All give the same results.
inline std::vector<Kernels> available_kernels() {
  std::vector<Kernels> available;
#if defined(CONFORMAL_X86_KERNELS)
  if (__builtin_cpu_supports("avx512f")) {
    available.push_back(avx512::kKernels);
    if (__builtin_cpu_supports("avx512vnni")) available.back().sift_pairs = avx512::sift_pairs;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    available.push_back(avx2::kKernels);
    available.back().sift_pairs = avx2::sift_pairs;
  }
#endif
  available.push_back(portable::kKernels);
  return available;
}

// The distance that defines "nearest", on every device: float64, summed in feature order, with nothing fused. Each sum
// waits for its last addition, so several take no longer than one.
template <size_t kCount>
std::array<double, kCount> squared_distances(const double* query, std::array<const double*, kCount> points,
                                             int64_t features) {
  std::array<double, kCount> sums{};
  for (int64_t feature = 0; feature < features; ++feature) {
    for (size_t at = 0; at < kCount; ++at) {
      const double gap = query[feature] - points[at][feature];
      sums[at] += gap * gap;
    }
  }
  return sums;
}

inline double squared_distance(const double* query, const double* point, int64_t features) {
  return squared_distances<1>(query, {point}, features)[0];
}

}  // namespace conformal
