// Exact nearest neighbours by a scan of all points: shortlisted in float32, and settled in float64 where that is close.
#pragma once

#include <numeric>
#include <utility>

#include "tiles.h"

namespace conformal {

class ScanIndex {
 public:
  // `points` must outlive the index.
  explicit ScanIndex(Matrix points) : ScanIndex(points, spread_sample(points.rows)) {}

  const Matrix points;
  const Frame frame;
  const Tiles all, sample;

  static constexpr int64_t kLargestSample = 1024;

 private:
  ScanIndex(Matrix points, const std::vector<int32_t>& chosen)
      : points(points), frame(points, chosen), all(points, frame, nullptr), sample(points, frame, &chosen) {}

  // One row from each stretch, at a scrambled place, so that neither sorted nor periodic rows bias it.
  static std::vector<int32_t> spread_sample(int64_t rows) {
    const int64_t size = std::min(rows, std::clamp<int64_t>(rows / 16 / kTile * kTile, 128, kLargestSample));
    std::vector<int32_t> chosen(size);
    uint64_t state = 0;
    for (int64_t at = 0; at < size; ++at) {
      const int64_t start = at * rows / size, length = (at + 1) * rows / size - start;
      state = state * 6364136223846793005u + 1442695040888963407u;
      chosen[at] = start + (state >> 33) % length;
    }
    return chosen;
  }
};

// One thread's search. Its memory grows with k, and not with the number of points.
class Scan {
 public:
  // Queries that share each pass over the points.
  static constexpr int kBlock = 4 * kGroup;

  Scan(const ScanIndex& index, const Kernels& kernels, int64_t k)
      : index_(index),
        kernels_(kernels),
        k_(k),
        features_(index.points.columns),
        full_(std::max(2 * k, ScanIndex::kLargestSample)),
        room_(std::min(full_, index.points.rows) + kPanelTiles * kTile + kTile + 16),
        values_(std::make_unique_for_overwrite<float[]>(kBlock * room_)),
        indices_(std::make_unique_for_overwrite<int32_t[]>(kBlock * room_)),
        groups_(kBlock * features_) {}

  // Writes the k nearest points of each of up to kBlock queries, by ascending index. Ties go to the lower index.
  void nearest(Matrix queries, int32_t* out) {
    queries_ = queries;
    const int groups = (queries.rows + kGroup - 1) / kGroup;
    float guesses[kBlock];
    for (int query = 0; query < groups * kGroup; ++query) {
      const bool real = query < queries.rows;
      lists_[query] = {&values_[query * room_], &indices_[query * room_], 0, real ? kInfinity : -kInfinity};
      float* const place = &groups_[query / kGroup * kGroup * features_ + query % kGroup];
      if (real) rounding_[query] = Rounding(index_.frame.place(queries[query], place, kGroup), features_);
    }
    for (int group = 0; group < groups; ++group) guess_limits(group);
    for (int query = 0; query < queries.rows; ++query) guesses[query] = lists_[query].limit;
    scan(0, groups);
    for (int query = 0; query < queries.rows; ++query) {
      if (lists_[query].size < k_ || trim(query) > guesses[query]) {
        // The guess kept out points that may be needed, so this query starts over without one.
        for (Shortlist& list : lists_) list.limit = -kInfinity;
        lists_[query].size = 0, lists_[query].limit = kInfinity;
        scan(query / kGroup, query / kGroup + 1);
        trim(query);
      }
      std::copy_n(lists_[query].index, k_, out + query * k_);
    }
  }

 private:
  static constexpr int64_t kPanelTiles = 8;

  const float* group_features(int group) const { return &groups_[group * kGroup * features_]; }

  // Sets limits that a little over k points are almost sure to meet, from a sample. Without them, most of the time
  // would go to shortlisting points that later ones push out.
  void guess_limits(int group) {
    const double expected = static_cast<double>(k_) * index_.sample.size() / index_.all.size();
    const int64_t rank = expected + 3 * std::sqrt(expected) + 3;
    if (2 * rank > index_.sample.size() || 2 * index_.sample.size() > index_.all.size()) return;
    kernels_.sift(index_.sample[0], index_.sample.count(), 0, features_, group_features(group),
                  lists_ + group * kGroup);
    for (int query = group * kGroup; query < std::min<int>(queries_.rows, (group + 1) * kGroup); ++query) {
      const Rounding& rounding = rounding_[query];
      const float value = kernels_.bracket(lists_[query], rank, rounding.resolution()).high;
      // Widened beyond the margin of `trim`, so that the guess holds even if the k-th nearest point ties with this one.
      lists_[query].size = 0, lists_[query].limit = rounding.above(rounding.above(rounding.above(value)));
    }
  }

  void scan(int first_group, int end_group) {
    // A panel of tiles stays in the cache while every group passes over it.
    const int64_t panel = std::clamp<int64_t>(128 / features_, 1, kPanelTiles), tiles = index_.all.count();
    for (int64_t tile = 0; tile < tiles; tile += panel) {
      for (int group = first_group; group < end_group; ++group) {
        kernels_.sift(index_.all[tile], std::min(panel, tiles - tile), tile * kTile, features_, group_features(group),
                      lists_ + group * kGroup);
        for (int query = group * kGroup; query < (group + 1) * kGroup; ++query) {
          if (lists_[query].size > full_) trim(query);
        }
      }
    }
  }

  // Cuts a shortlist down to exactly its k nearest. Returns a value above which no point can displace any of them.
  float trim(int query) {
    Shortlist& list = lists_[query];
    const Bracket bracket = kernels_.bracket(list, k_, rounding_[query].resolution());
    const float sure = rounding_[query].below(bracket.low), possible = rounding_[query].above(bracket.high);
    keep(list, [&](int64_t at) { return list.value[at] <= possible; });
    if (list.size > k_) settle(query, sure);
    list.limit = std::min(list.limit, possible);
    return possible;
  }

  // Decides in float64 among the points whose value is above `sure`.
  void settle(int query, float sure) {
    Shortlist& list = lists_[query];
    close_.clear();
    for (int64_t at = 0; at < list.size; ++at) {
      if (list.value[at] <= sure) continue;
      close_.emplace_back(squared_distance(queries_[query], index_.points[list.index[at]], features_), at);
    }
    const auto losers = close_.end() - (list.size - k_);
    std::nth_element(close_.begin(), losers, close_.end());
    for (auto loser = losers; loser != close_.end(); ++loser) list.index[loser->second] = -1;
    keep(list, [&](int64_t at) { return list.index[at] >= 0; });
  }

  template <class Condition>
  static void keep(Shortlist& list, Condition wanted) {
    int64_t kept = 0;
    for (int64_t at = 0, size = list.size; at < size; ++at) {
      const bool stays = wanted(at);
      list.value[kept] = list.value[at], list.index[kept] = list.index[at];
      kept += stays;
    }
    list.size = kept;
  }

  const ScanIndex& index_;
  const Kernels kernels_;
  const int64_t k_, features_, full_, room_;
  std::unique_ptr<float[]> values_;
  std::unique_ptr<int32_t[]> indices_;
  std::vector<float> groups_;
  std::vector<std::pair<double, int64_t>> close_;
  Matrix queries_{};
  Shortlist lists_[kBlock] = {};
  Rounding rounding_[kBlock];
};

}  // namespace conformal
