// Sorts records by their int64 `cost` in linear time. A comparison sort would take longer than the search itself.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace conformal {

// Stable. `scratch` has room for `count` records. Costs differ by less than 2^63, and `count` is below 2^32.
template <class Record>
void sort_by_cost(Record* records, size_t count, Record* scratch) {
  constexpr size_t kFew = 12;
  constexpr int kMaxBits = 11;
  if (count <= kFew) {
    for (size_t next = 1; next < count; ++next) {
      const Record moved = records[next];
      size_t place = next;
      for (; place > 0 && records[place - 1].cost > moved.cost; --place) records[place] = records[place - 1];
      records[place] = moved;
    }
    return;
  }
  int64_t least = records[0].cost, most = least;
  for (size_t i = 1; i < count; ++i) least = std::min(least, records[i].cost), most = std::max(most, records[i].cost);
  if (least == most) return;

  // Two counting passes order the leading bits, about count^2 values, which leaves few records out of place.
  const int bits = std::clamp(static_cast<int>(std::bit_width(count)) - 1, 5, kMaxBits);
  const int shift = std::max(0, static_cast<int>(std::bit_width(static_cast<uint64_t>(most - least))) - 2 * bits);
  const uint32_t buckets = 1u << bits;
  const auto key = [=](const Record& record) { return static_cast<uint32_t>((record.cost - least) >> shift); };
  std::array<uint32_t, 1 << kMaxBits> low, high;
  std::fill_n(low.begin(), buckets, 0);
  std::fill_n(high.begin(), buckets, 0);
  for (size_t i = 0; i < count; ++i) ++low[key(records[i]) & (buckets - 1)], ++high[key(records[i]) >> bits];
  for (uint32_t bucket = 0, low_start = 0, high_start = 0; bucket < buckets; ++bucket) {
    const uint32_t low_count = low[bucket], high_count = high[bucket];
    low[bucket] = low_start, high[bucket] = high_start;
    low_start += low_count, high_start += high_count;
  }
  for (size_t i = 0; i < count; ++i) scratch[low[key(records[i]) & (buckets - 1)]++] = records[i];
  for (size_t i = 0; i < count; ++i) records[high[key(scratch[i]) >> bits]++] = scratch[i];

  for (size_t i = 1; i < count; ++i) {
    if (records[i - 1].cost <= records[i].cost) [[likely]] {
      continue;
    }
    size_t first = i - 1, end = i + 1;
    while (first > 0 && key(records[first - 1]) == key(records[i])) --first;
    while (end < count && key(records[end]) == key(records[i])) ++end;
    sort_by_cost(records + first, end - first, scratch);
    i = end - 1;
  }
}

}  // namespace conformal
