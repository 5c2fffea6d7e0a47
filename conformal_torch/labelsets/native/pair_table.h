// Dense rows of the sparse mu, made when first needed, so that a search reads a pair's cost with one load.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "budget.h"
#include "buffer.h"
#include "interactions.h"

namespace conformal {

// With few labels, columns are labels and the rows serve a whole batch. With many, columns are the ranks of one
// walk's candidates, so that neither time nor memory depends on the labels that the row cannot afford.
class PairTable {
 public:
  explicit PairTable(const Interactions& mu) : mu_(mu), by_label_(mu.labels() <= kFewLabels) {
    if (by_label_) label_rows_.resize(mu.labels());
  }

  // Starts a walk over these labels, in order of rank.
  void begin(std::span<const Label> ranked) {
    ranked_ = ranked;
    if (by_label_) return;
    rank_of_.resize(mu_.labels());
    for (size_t rank = 0; rank < ranked.size(); ++rank) rank_of_[ranked[rank]] = static_cast<int32_t>(rank);
    forget_rank_rows();
  }

  Label column(int32_t rank) const { return by_label_ ? ranked_[rank] : rank; }

  // Valid until the next call, for the columns of the ranks below `reach()`.
  template <class Reach>
  const Cost* row(Label column, Reach reach, Budget& budget) {
    if (by_label_) return label_row(column);
    if (row_starts_[column] < 0) make_rank_row(column, reach(), budget);
    return rank_rows_.begin() + row_starts_[column];
  }

  Cost pair(Label label, Label other) { return by_label_ ? label_row(label)[other] : mu_.pair(label, other); }

 private:
  static constexpr Label kFewLabels = 1024;
  static constexpr size_t kMaxKept = 1 << 21;

  // Not charged to the budget: what a row may do must not depend on which rows its thread saw before.
  const Cost* label_row(Label label) {
    std::vector<Cost>& row = label_rows_[label];
    if (row.empty()) [[unlikely]] {
      row.assign(mu_.labels(), mu_.rest);
      mu_.for_each_listed(label, [&](Label other, Cost cost) { row[other] = cost; });
    }
    return row.data();
  }

  void forget_rank_rows() {
    rank_rows_.clear();
    row_starts_.assign(ranked_.size(), -1);
  }

  void make_rank_row(int32_t rank, int32_t reach, Budget& budget) {
    if (rank_rows_.size() > std::max(kMaxKept, ranked_.size())) forget_rank_rows();
    const Label label = ranked_[rank];
    Cost* row = rank_rows_.spare(reach);
    const int64_t looking_up = reach * mu_.steps_to_look_up(label), scanning = reach / 4 + mu_.degree(label);
    budget.spend(std::min(looking_up, scanning));
    if (looking_up < scanning) {
      for (int32_t other = 0; other < reach; ++other) row[other] = mu_.pair(label, ranked_[other]);
    } else {
      std::fill_n(row, reach, mu_.rest);
      mu_.for_each_listed(label, [&](Label other, Cost cost) {
        const int32_t place = rank_of_[other];  // Left over from an earlier walk, unless it points back.
        if (place < reach && ranked_[place] == other) row[place] = cost;
      });
    }
    row_starts_[rank] = rank_rows_.size();
    rank_rows_.set_size(rank_rows_.size() + reach);
  }

  const Interactions& mu_;
  const bool by_label_;
  std::vector<std::vector<Cost>> label_rows_;
  std::span<const Label> ranked_;
  std::vector<int32_t> rank_of_;
  std::vector<int64_t> row_starts_;
  Buffer<Cost> rank_rows_;
};

}  // namespace conformal
