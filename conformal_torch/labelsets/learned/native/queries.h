// What the catalogue adds to the pairwise search. A combination's score is the lower of the two, so each answer here
// only has to mention the entries that beat their base score.
#pragma once

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "block.h"
#include "buffer.h"
#include "sort.h"

namespace conformal::learned {

constexpr double kNever = std::numeric_limits<double>::infinity();

inline double in_nats(int64_t steps) { return static_cast<double>(steps) / kStepsPerNat; }

// One row's costs as the pairwise search takes them, in its units. Returns their lowest possible sum.
//
// That search knows no cost for the empty combination. So every label is `empty_cost` cheaper, every score is that much
// higher, and the size costs take it back from every label but the first.
inline int64_t write_gains(const Block& block, int lane, int64_t empty_cost, int64_t units_per_step,
                           std::span<int64_t> gains) {
  int64_t least = block.normaliser(lane) + empty_cost;
  for (int64_t label = 0; label < std::ssize(gains); ++label) {
    const int64_t gain = block.label_cost(label, lane) - empty_cost;
    least += std::min<int64_t>(gain, 0);
    gains[label] = gain * units_per_step;
  }
  return least * units_per_step;
}

// The most that an entry may cost in each row of a block: the row's threshold less its normaliser, in steps.
struct Limits {
  Limits(const Block& block, std::span<const double> thresholds) {
    constexpr double kFarthest = 0x1p60;
    wide.fill(-static_cast<int64_t>(kFarthest));  // Spare lanes find nothing.
    for (int lane = 0; lane < std::ssize(thresholds); ++lane) {
      const double steps = std::clamp(std::floor(thresholds[lane] * kStepsPerNat), -kFarthest, kFarthest);
      wide[lane] = static_cast<int64_t>(steps) - block.normaliser(lane);
    }
    for (int lane = 0; lane < kLanes; ++lane) narrow[lane] = std::clamp<int64_t>(wide[lane], kLeastCost, kMostCost);
  }

  Longs wide;
  Integers narrow;
};

// Calls `visit(entry)` for the entries that cost at most `reach` in some row. `visit` may lower `reach`.
template <class Visit>
void for_entries_within(const Block& block, const Integers& reach, const Visit& visit) {
  constexpr int kChunk = 128;
  std::array<int32_t, kChunk> found;
  for (int64_t first = 0; first < block.n_entries(); first += kChunk) {
    // Which entries pass cannot be predicted, so they are picked out without a branch.
    int count = 0;
    for (int64_t entry = first, end = std::min(first + kChunk, block.n_entries()); entry < end; ++entry) {
      const Integers& costs = block.entry_costs(entry);
      int32_t any = 0;
      FOR_LANES(lane) any |= -(costs[lane] <= reach[lane]);
      found[count] = static_cast<int32_t>(entry);
      count -= any;
    }
    for (int next = 0; next < count; ++next) visit(found[next]);
  }
}

// A catalogue entry that is within a row's threshold, and beats its base score.
struct Hit {
  int64_t cost;  // Its score, in steps.
  int64_t entry;

  double score() const { return in_nats(cost); }
};

// Finds the hits of each row in a block. Tied hits keep the catalogue's order.
class Hits {
 public:
  explicit Hits(const Model& model) : catalogue_(model.catalogue) {}

  // Keeps at least the `limit` best hits of each row.
  void find(const Block& block, const Limits& limits, int64_t limit) {
    limit_ = std::min(limit, catalogue_.entries.size());
    for (Buffer<Hit>& hits : hits_) hits.clear();
    scan(block, limits);
  }

  // How many members the catalogue has that the pairwise search leaves out. Unless `limit` is 0, the count
  // may stop once the row has more hits than that.
  int64_t added(int lane) const { return added_[lane]; }

  // How many hits the rows have kept in all.
  size_t most() const {
    return std::transform_reduce(hits_.begin(), hits_.end(), size_t{0}, std::plus(), std::ranges::size);
  }

  // Moves a row's `limit` best hits to the end of `to`, best first, and returns their number.
  size_t take_best(int lane, Buffer<Hit>& to) {
    Buffer<Hit>& hits = hits_[lane];
    const size_t count = std::min<size_t>(hits.size(), limit_);
    hits.spare(hits.size());
    sort_by_cost(hits.begin(), hits.size(), to.spare(hits.size()), [] {});
    to.set_size(to.size() + count);
    hits.clear();
    return count;
  }

 private:
  LANE_KERNEL void scan(const Block& block, const Limits& limits) {
    Integers added{}, reach = limits.narrow;  // It falls once a row has enough hits.
    const size_t trim_at = 2 * limit_ + 8;
    for_entries_within(block, reach, [&](int64_t entry) {
      const Integers& costs = block.entry_costs(entry);
      uint32_t lanes = 0;
      const auto compare = [&]<class T>(const Lanes<T>& affordable) {
        Lanes<T> base;
        block.base_costs(entry, base);
        FOR_LANES(lane) {
          const int32_t within = costs[lane] <= reach[lane];
          added[lane] += within & (base[lane] > affordable[lane]);
          lanes |= static_cast<uint32_t>(within & (costs[lane] < base[lane])) << lane;
        }
      };
      block.has_small_base(entry) ? compare(limits.narrow) : compare(limits.wide);
      for (; lanes != 0 && limit_ > 0; lanes &= lanes - 1) {
        const int lane = std::countr_zero(lanes);
        hits_[lane].push_back({block.entry_score(entry, lane), entry});
        if (hits_[lane].size() < trim_at) continue;
        trim(lane);
        reach[lane] = static_cast<int32_t>(hits_[lane][limit_ - 1].cost - block.normaliser(lane) - 1);
      }
    });
    added_ = added;
  }

  [[gnu::noinline]] void trim(int lane) {
    take_best(lane, sorted_);
    std::swap(hits_[lane], sorted_);
  }

  const Catalogue& catalogue_;
  int64_t limit_ = 0;
  Integers added_{};
  std::array<Buffer<Hit>, kLanes> hits_;
  Buffer<Hit> sorted_;
};

// For each row, the log of what the catalogue adds to the pairwise search's sum of exp(-score).
LANE_KERNEL inline Lanes<double> log_added_mass(const Block& block) {
  Lanes<double> mass{};
  const Integers lowest = block.lowest_entry_costs();
  for (int64_t entry = 0; entry < block.n_entries(); ++entry) {
    const Integers& costs = block.entry_costs(entry);
    Longs base;
    block.base_costs(entry, base);
    Integers bonus;  // Beyond 1,000 nats the base score's weight is nothing in any case.
    FOR_LANES(lane) {
      bonus[lane] = static_cast<int32_t>(std::clamp<int64_t>(base[lane] - costs[lane], 0, 1000 * kStepsPerNat));
    }
    FOR_LANES(lane) {
      const double gap = (static_cast<double>(lowest[lane]) - costs[lane]) / kStepsPerNat;
      mass[lane] += exp_negative(gap) * (1 - exp_negative(bonus[lane] * (-1.0 / kStepsPerNat)));
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    mass[lane] = mass[lane] > 0 ? log_positive(mass[lane]) - in_nats(block.normaliser(lane) + lowest[lane]) : -kNever;
  }
  return mass;
}

}  // namespace conformal::learned
