// Exact nearest neighbours by a scan of all points: shortlisted in few bits, and settled in float64 where it is close.
#pragma once

#include <numeric>
#include <utility>

#include "tiles.h"

namespace conformal {

class ScanIndex {
 public:
  // `points` must outlive the index. With `pairs`, only kernels that have `sift_pairs` can search it.
  ScanIndex(Matrix points, bool pairs) : ScanIndex(points, pairs, spread_sample(points.rows)) {}

  const Matrix points;
  const Frame frame;
  const Tiles all, sample;

  static constexpr int64_t kLargestSample = 1024;

 private:
  ScanIndex(Matrix points, bool pairs, const std::vector<int32_t>& chosen)
      : points(points), frame(points, chosen, pairs), all(points, frame, nullptr), sample(points, frame, &chosen) {}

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
  static constexpr int kLargestBlock = 16 * kGroup;

  // How many of `rows` queries should share each pass over the points. More of them save trips to main memory, as long
  // as their features and shortlists stay in the second-level cache and every thread has a block.
  static int64_t block_size(int64_t rows, int64_t words, int64_t k, int threads) {
    const int64_t cached = std::clamp<int64_t>((80 << 10) / (words + k), 4 * kGroup, kLargestBlock) / kGroup * kGroup;
    const int64_t blocks = std::max<int64_t>(1, (rows + cached * threads - 1) / (cached * threads)) * threads;
    return std::max<int64_t>(1, (rows + blocks * kGroup - 1) / (blocks * kGroup)) * kGroup;
  }

  Scan(const ScanIndex& index, const Kernels& kernels, int64_t k, int64_t block)
      : index_(index),
        kernels_(kernels),
        sift_(index.frame.pairs ? kernels.sift_pairs : kernels.sift),
        k_(k),
        words_(index.frame.words),
        full_(std::max(2 * k, ScanIndex::kLargestSample)),
        room_(std::min(full_, index.points.rows) + kPanelTiles * kTile + kTile + 16),
        values_(std::make_unique_for_overwrite<float[]>(block * room_)),
        indices_(std::make_unique_for_overwrite<int32_t[]>(block * room_)),
        groups_(block * words_) {}

  // Writes the k nearest points of each of up to `block` queries, by ascending index. Ties go to the lower index.
  void nearest(Matrix queries, int32_t* out) {
    queries_ = queries;
    const int groups = (queries.rows + kGroup - 1) / kGroup;
    float guesses[kLargestBlock];
    for (int query = 0; query < groups * kGroup; ++query) {
      const bool real = query < queries.rows;
      lists_[query] = {&values_[query * room_], &indices_[query * room_], 0, real ? kInfinity : -kInfinity};
      float* const place = &groups_[query / kGroup * kGroup * words_ + query % kGroup];
      if (real)
        rounding_[query] = Rounding(index_.frame.place(queries[query], place, kGroup, scratch_), index_.frame.gamma());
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
  static constexpr size_t kTogether = 4;

  const float* group_words(int group) const { return &groups_[group * kGroup * words_]; }

  // Sets limits that a little over k points are almost sure to meet, from a sample. Without them, most of the time
  // would go to shortlisting points that later ones push out.
  void guess_limits(int group) {
    const double expected = static_cast<double>(k_) * index_.sample.size() / index_.all.size();
    const int64_t rank = expected + 3 * std::sqrt(expected) + 3;
    if (2 * rank > index_.sample.size() || 2 * index_.sample.size() > index_.all.size()) return;
    sift_(index_.sample[0], index_.sample.count(), 0, words_, group_words(group), lists_ + group * kGroup,
          {index_.sample[0], 0});
    for (int query = group * kGroup; query < std::min<int>(queries_.rows, (group + 1) * kGroup); ++query) {
      const Rounding& rounding = rounding_[query];
      const float value = kernels_.bracket(lists_[query], rank, rounding.resolution()).high;
      // Widened beyond the margin of `trim`, so that the guess holds even if the k-th nearest point ties with this one.
      lists_[query].size = 0, lists_[query].limit = rounding.above(rounding.above(rounding.above(value)));
    }
  }

  void scan(int first_group, int end_group) {
    // A panel of tiles stays in the cache while every group passes over it.
    const int64_t panel = std::clamp<int64_t>(128 / words_, 1, kPanelTiles), tiles = index_.all.count();
    for (int64_t tile = 0; tile < tiles; tile += panel) {
      // Each group fetches its share of the next panel.
      const bool whole = tile + 3 * panel < tiles;
      const int64_t step = whole ? (kTile - 1) / (end_group - first_group) + 1 : 0;
      Lookahead ahead{index_.all[whole ? tile + panel : tile], step};
      for (int group = first_group; group < end_group; ++group, ahead.start += panel * words_ * step) {
        sift_(index_.all[tile], std::min(panel, tiles - tile), tile * kTile, words_, group_words(group),
              lists_ + group * kGroup, ahead);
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
      if (!(list.value[at] <= sure)) close_.emplace_back(0, at);
    }
    for (size_t first = 0; first < close_.size(); first += kTogether) {
      const auto call = [&](size_t at) -> auto& { return close_[std::min(first + at, close_.size() - 1)]; };
      std::array<const double*, kTogether> points;
      for (size_t at = 0; at < kTogether; ++at) points[at] = index_.points[list.index[call(at).second]];
      const auto distances = squared_distances(queries_[query], points, queries_.columns);
      for (size_t at = 0; at < kTogether; ++at) call(at).first = distances[at];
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
  Sift* const sift_;
  const int64_t k_, words_, full_, room_;
  std::unique_ptr<float[]> values_;
  std::unique_ptr<int32_t[]> indices_;
  std::vector<float> groups_;
  std::vector<std::pair<double, int64_t>> close_;
  Frame::Scratch scratch_;
  Matrix queries_{};
  Shortlist lists_[kLargestBlock] = {};
  Rounding rounding_[kLargestBlock];
};

}  // namespace conformal
