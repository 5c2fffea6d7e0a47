// Which labels occur together in the training rows, in time and memory that follow the pairs and not labels^2.
#pragma once

#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "budget.h"
#include "cost.h"

namespace conformal {

struct PairsSeen {
  std::vector<int64_t> starts{0};
  std::vector<Label> others;
};

// Row r has the distinct labels row_labels[row_starts[r], row_starts[r + 1]).
inline PairsSeen pairs_seen(std::span<const int64_t> row_starts, std::span<const Label> row_labels, Label labels,
                            int64_t max_pairs, Budget& budget) {
  const auto refuse_above_limit = [&](int64_t pairs) {
    if (pairs <= max_pairs) return;
    throw std::invalid_argument("more than " + std::to_string(max_pairs / 2) +
                                " pairs of labels occur together in target, which is the limit");
  };
  const auto row = [&](int64_t r) { return row_labels.subspan(row_starts[r], row_starts[r + 1] - row_starts[r]); };

  std::vector<int64_t> ends(labels + 1, 0), rows_of_label(row_labels.size());
  for (Label label : row_labels) ++ends.at(static_cast<size_t>(label) + 1);
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  for (int64_t r = 0; r + 1 < std::ssize(row_starts); ++r) {
    refuse_above_limit(std::ssize(row(r)) * (std::ssize(row(r)) - 1));
    for (Label label : row(r)) rows_of_label[ends[label]++] = r;
  }

  PairsSeen seen;
  std::vector<Label> last_seen_with(labels, kNoLabel);
  for (Label label = 0; label < labels; ++label) {
    const int64_t first = std::ssize(seen.others);
    last_seen_with[label] = label;
    for (int64_t k = label ? ends[label - 1] : 0; k < ends[label] && std::ssize(seen.others) - first < labels - 1;
         ++k) {
      for (Label other : row(rows_of_label[k])) {
        if (std::exchange(last_seen_with[other], label) != label) seen.others.push_back(other);
      }
      budget.spend(std::ssize(row(rows_of_label[k])));
    }
    refuse_above_limit(std::ssize(seen.others));
    std::sort(seen.others.begin() + first, seen.others.end());
    seen.starts.push_back(std::ssize(seen.others));
  }
  return seen;
}

}  // namespace conformal
