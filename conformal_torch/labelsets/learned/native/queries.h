// What the catalogue adds to the pairwise search. A combination's score is the lower of the two, so each answer here
// only has to mention the entries that beat their base score.
#pragma once

#include <cmath>
#include <compare>
#include <limits>
#include <vector>

#include "block.h"

namespace conformal::learned {

constexpr double kNever = std::numeric_limits<double>::infinity();

inline double in_nats(int64_t steps) { return static_cast<double>(steps) / kStepsPerNat; }

// One row's costs as the pairwise search takes them, in its units. Returns their floor.
//
// That search knows no cost for the empty combination. So every label is `empty_cost` cheaper, the floor is that much
// dearer, and the size costs take it back from every label but the first.
inline int64_t write_gains(const Block& block, int lane, int64_t empty_cost, int64_t units_per_step,
                           std::span<int64_t> gains) {
  int64_t floor = block.normaliser(lane) + empty_cost;
  for (int64_t label = 0; label < std::ssize(gains); ++label) {
    const int64_t gain = block.label_cost(label, lane) - empty_cost;
    floor += std::min<int64_t>(gain, 0);
    gains[label] = gain * units_per_step;
  }
  return floor * units_per_step;
}

struct Hit {
  double score;
  int64_t entry;
  auto operator<=>(const Hit&) const = default;
};

// Finds the entries of each row in a block that score at most its threshold.
class Hits {
 public:
  explicit Hits(const Catalogue& catalogue) : catalogue_(catalogue) {}

  void find(const Block& block, std::span<const double> thresholds) {
    Integers limits;
    limits.fill(std::numeric_limits<int32_t>::min());  // Below any cost, so that spare lanes find nothing.
    for (int lane = 0; lane < std::ssize(thresholds); ++lane) {
      const double steps = std::floor(thresholds[lane] * kStepsPerNat) - static_cast<double>(block.normaliser(lane));
      limits[lane] = static_cast<int32_t>(std::clamp<double>(steps, limits[lane], std::numeric_limits<int32_t>::max()));
      hits_[lane].clear();
      added_[lane] = 0;
    }
    mark(block, limits);
    for (int64_t entry = 0; entry < catalogue_.entries.size(); ++entry) {
      for (uint32_t lanes = marks_[entry]; lanes != 0; lanes &= lanes - 1) {
        const int lane = std::countr_zero(lanes);
        const int64_t score = block.entry_score(entry, lane), base = block.base_score(entry, lane);
        if (score < base) hits_[lane].push_back({in_nats(score), entry});
        added_[lane] += in_nats(base) > thresholds[lane];
      }
    }
  }

  // How many of them the pairwise search leaves out.
  int64_t added(int lane) const { return added_[lane]; }

  // The `limit` best of those that beat their base score, best first.
  std::span<const Hit> best(int lane, int64_t limit) {
    std::vector<Hit>& hits = hits_[lane];
    const auto end = hits.begin() + std::min<int64_t>(limit, std::ssize(hits));
    std::nth_element(hits.begin(), end, hits.end());
    std::sort(hits.begin(), end);
    return {hits.begin(), end};
  }

  // For each label, the lowest score with it on and with it off, among those that hold `required` (if not negative).
  void minima(int lane, int64_t required, std::span<double> on, std::span<double> off) {
    std::vector<Hit>& hits = hits_[lane];
    if (required >= 0) std::erase_if(hits, [&](const Hit& hit) { return !holds(hit, required); });
    std::ranges::fill(on, kNever);
    std::ranges::fill(off, kNever);
    if (hits.empty()) return;
    const Hit best = std::ranges::min(hits);
    const Labels in_best = catalogue_.entries[best.entry];
    std::ranges::fill(off, best.score);
    for (const int32_t label : in_best) off[label] = kNever;
    for (const Hit& hit : hits) {
      for (const int32_t label : catalogue_.entries[hit.entry]) on[label] = std::min(on[label], hit.score);
      for (const int32_t label : in_best) {
        if (hit.score < off[label] && !holds(hit, label)) off[label] = hit.score;
      }
    }
  }

 private:
  bool holds(const Hit& hit, int64_t label) const {
    return std::ranges::binary_search(catalogue_.entries[hit.entry], label);
  }

  LANE_KERNEL void mark(const Block& block, const Integers& limits) {
    marks_.resize(catalogue_.entries.size());
    for (int64_t entry = 0; entry < std::ssize(marks_); ++entry) {
      const Integers& costs = block.entry_costs(entry);
      uint32_t lanes = 0;
      FOR_LANES(lane) lanes |= static_cast<uint32_t>(costs[lane] <= limits[lane]) << lane;
      marks_[entry] = lanes;
    }
  }

  const Catalogue& catalogue_;
  std::vector<uint32_t> marks_;  // For each entry, a bit for each row that can afford it.
  std::array<std::vector<Hit>, kLanes> hits_;
  std::array<int64_t, kLanes> added_{};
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
  std::vector<int64_t> listed(hits.size());
  std::ranges::transform(hits, listed.begin(), &Hit::entry);
  std::ranges::sort(listed);
  Members members;
  auto hit = hits.begin();
  for (int64_t next = 0; std::ssize(members.scores) < limit && (hit != hits.end() || next < base.size());) {
    if (hit != hits.end() && (next == base.size() || hit->score <= base_scores[next])) {
      members.add(catalogue.entries[hit->entry], hit->score);
      ++hit;
    } else {
      if (!std::ranges::binary_search(listed, catalogue.find(base[next]))) members.add(base[next], base_scores[next]);
      ++next;
    }
  }
  return members;
}

}  // namespace conformal::learned
