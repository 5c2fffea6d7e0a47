// Sorts records by their int64 `cost`. A comparison sort would take longer than the search itself.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "buffer.h"
#include "sorting_network.h"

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

inline constexpr int kMaxDigitBits = 11;

// The costs of records of 16 bytes that begin with theirs. Functions with several instruction sets are no templates.
struct Costs {
  const char* records;
  size_t count;
  CONFORMAL_INLINED int64_t operator[](size_t index) const {
    return *reinterpret_cast<const int64_t*>(records + 16 * index);
  }
};

// The leading bits of a cost, among those that differ.
struct Key {
  int64_t least;
  int shift;
  CONFORMAL_INLINED uint32_t operator()(int64_t cost) const {
    return static_cast<uint32_t>(static_cast<uint64_t>(cost - least) >> shift);
  }
};

CONFORMAL_VECTORISED inline Key key_of(Costs costs, int bits) {
  int64_t least = costs[0], most = least;
  for (size_t i = 0; i < costs.count; ++i) least = std::min(least, costs[i]), most = std::max(most, costs[i]);
  return {least, std::max(0, static_cast<int>(std::bit_width(static_cast<uint64_t>(most - least))) - bits)};
}

#if defined(CONFORMAL_VECTOR_TYPES)
inline constexpr size_t kMostForNetwork = 8192;

CONFORMAL_VECTORISED inline void fill_keys(Costs costs, Key key, int index_bits, uint32_t* __restrict keys) {
  for (size_t i = 0; i < costs.count; ++i) keys[i] = key(costs[i]) << index_bits | static_cast<uint32_t>(i);
}

// Sorts words that hold a record's key above its index.
template <class Record>
Key order_by_network(const Record* from, Costs costs, Record* to) {
  using namespace network;
  const size_t count = costs.count, rows = std::max(kFewestRows, std::bit_ceil(count) / kColumns);
  const int index_bits = static_cast<int>(std::bit_width(count - 1));
  const Key key = key_of(costs, 32 - index_bits);
  alignas(64) uint32_t keys[kMostForNetwork];
  fill_keys(costs, key, index_bits, keys);
  std::fill(keys + count, keys + rows * kColumns, UINT32_MAX);
  sort(reinterpret_cast<Row*>(keys), rows);
  for (size_t column = 0, mask = (size_t{1} << index_bits) - 1; column * rows < count; ++column) {
    const size_t length = std::min(rows, count - column * rows);
    for (size_t row = 0; row < length; ++row) to[column * rows + row] = from[keys[row * kColumns + column] & mask];
  }
  return key;
}
#endif

// Two counting passes over keys of 2 * `bits` bits.
template <class Record, class KeyOf, class Check>
void order_by_digits(const Record* from, size_t count, KeyOf key, int bits, Record* scratch, Record* to,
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

// Orders the records by a key, and returns that. With about count^2 values, it leaves few records out of place.
template <class Record, class Check>
Key order_roughly(Record* from, size_t count, Record* to, const Check& check) {
  static_assert(sizeof(Record) == 16 && offsetof(Record, cost) == 0);
  const Costs costs{reinterpret_cast<const char*>(from), count};
#if defined(CONFORMAL_VECTOR_TYPES)
  if (count <= kMostForNetwork) return order_by_network(from, costs, to);
#endif
  const int digit_bits = std::min(static_cast<int>(std::bit_width(count)) - 1, kMaxDigitBits);
  const Key key = key_of(costs, 2 * digit_bits);
  order_by_digits(
      from, count, [key](const Record& record) { return key(record.cost); }, digit_bits, from + count, to, check);
  return key;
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

  const Key key = order_roughly(from, count, to, check);
  for (size_t i = 1, next_check = kRecordsBetweenChecks; i < count; ++i) {
    if (to[i - 1].cost <= to[i].cost) [[likely]] {
      continue;
    }
    size_t first = i - 1, end = i + 1;
    while (first > 0 && key(to[first - 1].cost) == key(to[i].cost)) --first;
    while (end < count && key(to[end].cost) == key(to[i].cost)) ++end;
    std::copy(to + first, to + end, from);
    sort_by_cost(from, end - first, to + first, check);
    if (end >= next_check) check(), next_check = end + kRecordsBetweenChecks;
    i = end - 1;
  }
}

}  // namespace conformal
