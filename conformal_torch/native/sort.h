// Sorts records by their int64 `cost`. A comparison sort would take longer than the search itself.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <utility>

#include "buffer.h"
#include "elementary.h"

namespace conformal {

// A loop over millions of records lets its caller stop it, by throwing from `check`, after each this many.
inline constexpr size_t kRecordsBetweenChecks = 1 << 20;

template <class Check, class Visit>
void for_each_index(size_t count, const Check& check, Visit visit) {
  for (size_t i = 0;; check()) {
    for (const size_t end = std::min(count, i + kRecordsBetweenChecks); i < end; ++i) visit(i);
    if (i == count) return;
  }
}

namespace detail {

inline constexpr int kIndexBits = 8, kRankedBits = 31 - kIndexBits, kMaxDigitBits = 11;

// The leading bits of a cost, among those that differ.
struct Key {
  int64_t least;
  int shift;
  template <class Record>
  uint32_t operator()(const Record& record) const {
    return static_cast<uint32_t>((record.cost - least) >> shift);
  }
};

// Each record's place is the number of smaller keys. That is quadratic, but it vectorises and never branches.
template <class Record>
CONFORMAL_VECTORISED void order_by_rank(const Record* from, size_t count, Key key, Record* to) {
  constexpr size_t kLanes = 64;
  std::array<int32_t, 1 << kIndexBits> keys{};
  for (size_t i = 0; i < count; ++i) keys[i] = static_cast<int32_t>(key(from[i]) << kIndexBits | i);
  for (size_t first = 0; first < count; first += kLanes) {
    std::array<int32_t, kLanes> ranks{};
    for (size_t other = 0; other < count; ++other) {
      for (size_t lane = 0; lane < kLanes; ++lane) ranks[lane] += keys[other] < keys[first + lane];
    }
    for (size_t i = first; i < std::min(count, first + kLanes); ++i) to[ranks[i - first]] = from[i];
  }
}

// Two counting passes over keys of 2 * `bits` bits.
template <class Record, class Check>
void order_by_digits(const Record* from, size_t count, Key key, int bits, Record* scratch, Record* to,
                     const Check& check) {
  const uint32_t buckets = 1u << bits;
  std::array<uint32_t, 1 << kMaxDigitBits> low, high;
  std::fill_n(low.begin(), buckets, 0);
  std::fill_n(high.begin(), buckets, 0);
  for_each_index(count, check, [&](size_t i) { ++low[key(from[i]) & (buckets - 1)], ++high[key(from[i]) >> bits]; });
  for (uint32_t bucket = 0, low_start = 0, high_start = 0; bucket < buckets; ++bucket) {
    const uint32_t low_count = low[bucket], high_count = high[bucket];
    low[bucket] = low_start, high[bucket] = high_start;
    low_start += low_count, high_start += high_count;
  }
  for_each_index(count, check, [&](size_t i) { scratch[low[key(from[i]) & (buckets - 1)]++] = from[i]; });
  for_each_index(count, check, [&](size_t i) { to[high[key(scratch[i]) >> bits]++] = scratch[i]; });
}

template <class Record>
CONFORMAL_VECTORISED Key key_of(const Record* records, size_t count, int bits) {
  int64_t least = records[0].cost, most = least;
  for (size_t i = 0; i < count; ++i) least = std::min(least, records[i].cost), most = std::max(most, records[i].cost);
  return {least, std::max(0, static_cast<int>(std::bit_width(static_cast<uint64_t>(most - least))) - bits)};
}

template <class Record>
void insertion_sort(const Record* from, size_t count, Record* to) {
  for (size_t next = 0; next < count; ++next) {
    const Record moved = from[next];
    size_t place = next;
    for (; place > 0 && to[place - 1].cost > moved.cost; --place) to[place] = to[place - 1];
    to[place] = moved;
  }
}

}  // namespace detail

// The cost at this rank, counted from 0, and how many records up to that rank have it.
template <class Record, class Check>
std::pair<int64_t, size_t> cost_at_rank(std::span<const Record> records, size_t rank, Buffer<int64_t>& scratch,
                                        const Check& check) {
  constexpr int kBits = 6;
  size_t count = records.size();
  int64_t* costs = scratch.spare(count);
  for_each_index(count, check, [&](size_t i) { costs[i] = records[i].cost; });
  // Each round keeps the costs whose leading bits are those of the one that is sought.
  while (true) {
    int64_t least = costs[0], most = least;
    for (size_t i = 1; i < count; ++i) least = std::min(least, costs[i]), most = std::max(most, costs[i]);
    if (least == most) return {least, rank + 1};
    const int shift = std::max(0, static_cast<int>(std::bit_width(static_cast<uint64_t>(most - least))) - kBits);
    std::array<uint32_t, 1 << kBits> sizes{};
    for_each_index(count, check, [&](size_t i) { ++sizes[(costs[i] - least) >> shift]; });
    int64_t bucket = 0;
    while (rank >= sizes[bucket]) rank -= sizes[bucket++];
    size_t kept = 0;
    for_each_index(count, check, [&](size_t i) {
      const int64_t cost = costs[kept] = costs[i];
      kept += (cost - least) >> shift == bucket;
    });
    count = kept;
  }
}

// Stable. `from` has room for 2 * `count` records, which it loses. Costs differ by less than 2^63; `count` < 2^32.
template <class Record, class Check>
void sort_by_cost(Record* from, size_t count, Record* to, const Check& check) {
  using namespace detail;
  if (count <= 8) return insertion_sort(from, count, to);

  // Ordering by at least count^2 values of the leading bits leaves few records out of place.
  const bool few = count <= 1 << kIndexBits;
  const int digit_bits = std::min(static_cast<int>(std::bit_width(count)) - 1, kMaxDigitBits);
  const Key key = key_of(from, count, few ? kRankedBits : 2 * digit_bits);
  if (few) {
    order_by_rank(from, count, key, to);
  } else {
    order_by_digits(from, count, key, digit_bits, from + count, to, check);
  }

  for (size_t i = 1, next_check = kRecordsBetweenChecks; i < count; ++i) {
    if (to[i - 1].cost <= to[i].cost) [[likely]] {
      continue;
    }
    size_t first = i - 1, end = i + 1;
    while (first > 0 && key(to[first - 1]) == key(to[i])) --first;
    while (end < count && key(to[end]) == key(to[i])) ++end;
    std::copy(to + first, to + end, from);
    sort_by_cost(from, end - first, to + first, check);
    if (end >= next_check) check(), next_check = end + kRecordsBetweenChecks;
    i = end - 1;
  }
}

}  // namespace conformal
