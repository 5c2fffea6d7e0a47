// Batcher's bitonic sort on vectors of eight keys. It never branches on a key.
//
// The keys form a table of eight columns, which ends up in order column by column. So most comparisons are between
// whole rows, and only the last three merges move keys between the lanes of a vector.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "vectors.h"

#if defined(CONFORMAL_VECTOR_TYPES)
namespace conformal::network {

inline constexpr size_t kColumns = 8, kFewestRows = 8;
using Row = uint32_t __attribute__((vector_size(4 * kColumns), may_alias));

CONFORMAL_INLINED void exchange(Row& low, Row& high) {
  const Row a = low, b = high;
  low = a < b ? a : b, high = a < b ? b : a;
}

// One stage among eight rows: each is compared with the one whose number differs by the bits of kMask.
template <int kMask>
CONFORMAL_INLINED void stage(Row (&rows)[8]) {
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row) {
    if (row < (row ^ kMask)) exchange(rows[row], rows[row ^ kMask]);
  }
}

// Several stages while eight rows stay in registers: four from `lower` and four from `upper`, `stride` apart.
template <int... kMasks>
CONFORMAL_INLINED void stages(Row* lower, Row* upper, size_t stride) {
  Row rows[8];
#pragma GCC unroll 4
  for (int row = 0; row < 4; ++row) rows[row] = lower[row * stride], rows[row + 4] = upper[row * stride];
  (stage<kMasks>(rows), ...);
#pragma GCC unroll 4
  for (int row = 0; row < 4; ++row) lower[row * stride] = rows[row], upper[row * stride] = rows[row + 4];
}

// Sorts each bitonic run of `length` rows.
CONFORMAL_INLINED void finish_merges(Row* rows, Row* end, size_t length) {
  for (; length >= 8; length /= 8) {
    for (Row* run = rows; run < end; run += length) {
      for (Row* row = run; row < run + length / 8; ++row) stages<4, 2, 1>(row, row + length / 2, length / 8);
    }
  }
  for (Row* run = rows; length == 4 && run < end; run += 8) stages<2, 1>(run, run + 4, 1);
  for (Row* run = rows; length == 2 && run < end; run += 8) stages<1>(run, run + 4, 1);
}

// Compares each lane of `one` with the lane of `other` whose number differs by kMask. The lower lane gets the lesser.
template <int kMask, int... kLane>
CONFORMAL_INLINED void exchange_lanes(Row& one, Row& other, std::integer_sequence<int, kLane...>) {
  Row low = one, high = __builtin_shufflevector(other, other, (kLane ^ kMask)...);
  exchange(low, high);
  other = __builtin_shufflevector(low, high, ((kLane ^ kMask) + (kLane < (kLane ^ kMask) ? 0 : 8))...);
  one = __builtin_shufflevector(low, high, (kLane + (kLane < (kLane ^ kMask) ? 0 : 8))...);
}

// Merges pairs of sorted runs, each of (kMirror + 1) / 2 columns.
template <int kMirror, int... kMasks>
CONFORMAL_INLINED void merge_columns(Row* rows, size_t count) {
  constexpr auto kLanes = std::make_integer_sequence<int, kColumns>();
  for (size_t row = 0; row < count / 2; ++row) {
    Row one = rows[row], other = rows[count - 1 - row];
    exchange_lanes<kMirror>(one, other, kLanes);
    ((exchange_lanes<kMasks>(one, one, kLanes), exchange_lanes<kMasks>(other, other, kLanes)), ...);
    rows[row] = one, rows[count - 1 - row] = other;
  }
  finish_merges(rows, rows + count, count);
}

// `count` is a power of two, and at least kFewestRows.
CONFORMAL_VECTORISED inline void sort(Row* rows, size_t count) {
  Row* const end = rows + count;
  for (Row* run = rows; run < end; run += 8) stages<1, 3, 1, 7, 2, 1>(run, run + 4, 1);
  for (size_t length = 16; length <= count; length *= 2) {
    // A merge begins by comparing a run's first half with the mirror image of its second.
    const size_t stride = length / 8;
    for (Row* run = rows; run < end; run += length) {
      for (size_t row = 0; row < stride; ++row) stages<7, 2, 1>(run + row, run + 5 * stride - 1 - row, stride);
    }
    finish_merges(rows, end, stride);
  }
  merge_columns<1>(rows, count), merge_columns<3, 1>(rows, count), merge_columns<7, 2, 1>(rows, count);
}

}  // namespace conformal::network
#endif
