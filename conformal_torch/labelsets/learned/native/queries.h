// What the catalogue adds to the pairwise search. A combination's score is the lower of the two, so each answer here
// only has to mention the entries that beat their base score.
#pragma once

#include <bit>
#include <cmath>
#include <limits>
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

// A catalogue entry that is within a row's threshold, and beats its base score.
struct Hit {
  int64_t cost;  // Its score, in steps.
  int64_t entry;

  double score() const { return in_nats(cost); }
};

// Finds the hits of each row in a block. Tied hits keep the catalogue's order.
class Hits {
 public:
  explicit Hits(const Catalogue& catalogue) : catalogue_(catalogue) {}

  // Keeps at least the `limit` best hits of each row.
  void find(const Block& block, std::span<const double> thresholds, int64_t limit) {
    constexpr double kFarthest = 0x1p60;
    limit_ = std::min(limit, catalogue_.entries.size());
    affordable_.fill(-static_cast<int64_t>(kFarthest));  // Spare lanes find nothing.
    for (int lane = 0; lane < std::ssize(thresholds); ++lane) {
      const double steps = std::clamp(std::floor(thresholds[lane] * kStepsPerNat), -kFarthest, kFarthest);
      affordable_[lane] = static_cast<int64_t>(steps) - block.normaliser(lane);
      hits_[lane].clear();
    }
    scan(block);
  }

  // How many members the catalogue has that the pairwise search leaves out.
  int64_t added(int lane) const { return added_[lane]; }

  // The `limit` best hits, best first.
  std::span<const Hit> best(int lane) {
    trim(lane);
    return {hits_[lane].begin(), hits_[lane].size()};
  }

  // For each label, the lowest score with it on and with it off, among those that hold `required` (if not negative).
  void minima(int lane, int64_t required, std::span<double> on, std::span<double> off) {
    std::span<Hit> hits(hits_[lane].begin(), hits_[lane].size());
    const auto lacks = [&](const Hit& hit) { return !holds(hit, required); };
    if (required >= 0) hits = hits.first(hits.size() - std::ranges::remove_if(hits, lacks).size());
    std::ranges::fill(on, kNever);
    std::ranges::fill(off, kNever);
    if (hits.empty()) return;
    const Hit best = std::ranges::min(hits, {}, &Hit::cost);
    const Labels in_best = catalogue_.entries[best.entry];
    std::ranges::fill(off, best.score());
    for (const int32_t label : in_best) off[label] = kNever;
    for (const Hit& hit : hits) {
      for (const int32_t label : catalogue_.entries[hit.entry]) on[label] = std::min(on[label], hit.score());
      for (const int32_t label : in_best) {
        if (hit.score() < off[label] && !holds(hit, label)) off[label] = hit.score();
      }
    }
  }

 private:
  bool holds(const Hit& hit, int64_t label) const {
    return std::ranges::binary_search(catalogue_.entries[hit.entry], label);
  }

  static constexpr int kSkipped = 4;

  template <int Count>
  static bool any_within(const Block& block, int64_t first, const Integers& limits) {
    Integers lowest = block.entry_costs(first);
    for (int next = 1; next < Count; ++next) {
      FOR_LANES(lane) lowest[lane] = std::min(lowest[lane], block.entry_costs(first + next)[lane]);
    }
    uint32_t any = 0;
    FOR_LANES(lane) any |= lowest[lane] <= limits[lane];
    return any != 0;
  }

  LANE_KERNEL void scan(const Block& block) {
    constexpr int64_t kLeast = std::numeric_limits<int32_t>::min(), kMost = std::numeric_limits<int32_t>::max();
    const Longs affordable = affordable_;
    Integers limits, added{};
    FOR_LANES(lane) limits[lane] = static_cast<int32_t>(std::clamp(affordable[lane], kLeast, kMost));
    Integers wanted = limits;  // Falls once a row has enough hits.
    if (limit_ == 0) wanted.fill(kLeast);
    const size_t trim_at = 2 * limit_ + 8;
    for (int64_t entry = 0; entry < catalogue_.entries.size(); ++entry) {
      // Most entries are far from every threshold, and asking across lanes is slow, so several are skipped at once.
      while (entry % kSkipped == 0 && entry + kSkipped < catalogue_.entries.size() &&
             !any_within<kSkipped>(block, entry, limits)) {
        entry += kSkipped;
      }
      if (!any_within<1>(block, entry, limits)) continue;
      const Integers& costs = block.entry_costs(entry);
      const Longs base = block.base_costs(entry);
      uint32_t lanes = 0;
      FOR_LANES(lane) {
        added[lane] += (costs[lane] <= limits[lane]) & (base[lane] > affordable[lane]);
        lanes |= static_cast<uint32_t>((costs[lane] <= wanted[lane]) & (costs[lane] < base[lane])) << lane;
      }
      for (; lanes != 0; lanes &= lanes - 1) {
        const int lane = std::countr_zero(lanes);
        hits_[lane].push_back({block.entry_score(entry, lane), entry});
        if (hits_[lane].size() < trim_at) continue;
        trim(lane);
        wanted[lane] = static_cast<int32_t>(hits_[lane][limit_ - 1].cost - block.normaliser(lane) - 1);
      }
    }
    added_ = added;
  }

  [[gnu::noinline]] void trim(int lane) {
    Buffer<Hit>& hits = hits_[lane];
    hits.spare(hits.size());
    sort_by_cost(hits.begin(), hits.size(), sorted_.spare(hits.size()), [] {});
    hits.set_size(std::min<size_t>(hits.size(), limit_));
    std::copy_n(sorted_.begin(), hits.size(), hits.begin());
  }

  const Catalogue& catalogue_;
  int64_t limit_ = 0;
  Longs affordable_{};  // Each row's threshold less its normaliser, in steps.
  Integers added_{};
  std::array<Buffer<Hit>, kLanes> hits_;
  Buffer<Hit> sorted_;
};

// Says whether a combination is one of some hits. Looking it up in the whole catalogue takes several times as long.
class HitSet {
 public:
  HitSet(const Catalogue& catalogue, std::span<const Hit> hits)
      : entries_(catalogue.entries), slots_(std::bit_ceil(4 * hits.size() + 1), kFree) {
    for (const Hit& hit : hits) {
      size_t slot = first_slot(entries_[hit.entry]);
      while (slots_[slot] != kFree) slot = next(slot);
      slots_[slot] = static_cast<int32_t>(hit.entry);
    }
  }

  bool holds(Labels labels) const {
    for (size_t slot = first_slot(labels); slots_[slot] != kFree; slot = next(slot)) {
      if (std::ranges::equal(entries_[slots_[slot]], labels)) return true;
    }
    return false;
  }

 private:
  static constexpr int32_t kFree = -1;
  static constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

  size_t first_slot(Labels labels) const {
    uint64_t hash = 0;
    for (const int32_t label : labels) hash = (std::rotl(hash, 23) + label + 1) * kGoldenRatio;
    return (hash >> 32) & (slots_.size() - 1);
  }

  size_t next(size_t slot) const { return (slot + 1) & (slots_.size() - 1); }

  Lists entries_;
  std::vector<int32_t> slots_;
};

struct Members {
  std::vector<int64_t> starts{0};
  std::vector<int32_t> labels;
  std::vector<double> scores;

  void add(Labels member, double score) {
    labels.insert(labels.end(), member.begin(), member.end());
    starts.push_back(std::ssize(labels));
    scores.push_back(score);
  }
};

// The `limit` best of one row's two rankings, each combination once and at its lower score.
//
// An entry that beats its base score but is not among `hits` has `limit` better ones before it, so it needs no care.
inline Members merge(const Catalogue& catalogue, std::span<const Hit> hits, const Lists& base,
                     std::span<const double> base_scores, int64_t limit) {
  const HitSet listed(catalogue, base.size() > 0 ? hits : hits.first(0));
  Members members;
  const size_t most = hits.size() + base_scores.size();
  members.starts.reserve(most + 1), members.scores.reserve(most), members.labels.reserve(4 * most);
  auto hit = hits.begin();
  for (int64_t next = 0; std::ssize(members.scores) < limit && (hit != hits.end() || next < base.size());) {
    if (hit != hits.end() && (next == base.size() || hit->score() <= base_scores[next])) {
      members.add(catalogue.entries[hit->entry], hit->score());
      ++hit;
    } else {
      if (!listed.holds(base[next])) members.add(base[next], base_scores[next]);
      ++next;
    }
  }
  return members;
}

}  // namespace conformal::learned
