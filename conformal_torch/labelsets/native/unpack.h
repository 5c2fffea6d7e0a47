// Turns the records of a listing into plain lists of labels, and sums over such lists, for many rows in one call.
#pragma once

#include <nanobind/stl/vector.h>

#include "collector.h"
#include "python.h"

namespace conformal {

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// The records of one row, at one of the `places` that `Batch::members` gave.
struct PackedRow {
  std::span<const Record> members, stems;
};

using PackedBlocks = std::vector<std::vector<In<int64_t, 2>>>;

inline PackedRow packed_row(const PackedBlocks& blocks, const In<int64_t, 2>& places, size_t row) {
  require(places.shape(1) == 5, "a place has five numbers");
  const In<int64_t, 2>& block = blocks.at(places(row, 0)).at(places(row, 1));
  const size_t first = places(row, 2), members = places(row, 3), stems = places(row, 4);
  require(first + members + stems <= block.shape(0), "a place lies outside its block");
  const Record* records = reinterpret_cast<const Record*>(block.data()) + first;
  return {{records, members}, {records + members, stems}};
}

inline Result<double> unpack_scores(const PackedBlocks& blocks, In<int64_t, 2> places) {
  Buffer<double> scores(0);
  for (size_t row = 0; row < places.shape(0); ++row) {
    for (const Record& member : packed_row(blocks, places, row).members) scores.push_back(to_score(member.cost));
  }
  return hand_over<double>(std::move(scores), {scores.size()});
}

inline nb::tuple unpack_labels(const PackedBlocks& blocks, In<int64_t, 2> places, size_t max_labels) {
  size_t members = 0, at_most = 0;
  for (size_t row = 0; row < places.shape(0); ++row) {
    const PackedRow packed = packed_row(blocks, places, row);
    members += packed.members.size(), at_most += labels_at_most(packed.members, packed.stems);
  }
  require(at_most <= max_labels, "these members exceed the memory limit when unpacked");
  Buffer<int64_t> starts(members + 1);
  Buffer<Label> labels(at_most);
  starts.push_back(0);
  share_rows_without_gil(places.shape(0), 1, [&](Worker& worker) {
    const auto check = [&] { worker.check(); };
    for (int64_t row; worker.next(row);) {
      const PackedRow packed = packed_row(blocks, places, row);
      for_each_index(packed.members.size(), check, [&](size_t member) {
        append_labels(packed.members[member], packed.stems.data(), labels);
        starts.push_back(labels.size());
      });
    }
  });
  return nb::make_tuple(hand_over<int64_t>(std::move(starts), {starts.size()}),
                        hand_over<Label>(std::move(labels), {labels.size()}));
}

// For each row, the sum of the weights of its members, and of those that have each label.
inline nb::tuple sum_by_label(In<int64_t, 1> counts, In<int64_t, 1> starts, In<Label, 1> labels, In<double, 1> weights,
                              size_t n_labels) {
  const size_t rows = counts.size();
  auto totals = new_result<double>({rows}), sums = new_result<double>({rows, n_labels});
  std::fill_n(sums.data(), rows * n_labels, 0.0);
  require(starts.size() == weights.size() + 1 && starts(0) == 0, "starts do not fit the members");
  for (size_t row = 0, member = 0; row < rows; ++row) {
    require(static_cast<size_t>(counts(row)) <= weights.size() - member, "counts do not fit the members");
    double total = 0, *sum = sums.data() + row * n_labels;
    for (const size_t end = member + counts(row); member < end; ++member) {
      require(static_cast<size_t>(starts(member + 1)) <= labels.size(), "starts do not fit the labels");
      const double weight = weights(member);
      total += weight;
      for (int64_t place = starts(member); place < starts(member + 1); ++place) {
        require(static_cast<size_t>(labels(place)) < n_labels, "a label is out of range");
        sum[labels(place)] += weight;
      }
    }
    totals.data()[row] = total;
  }
  return nb::make_tuple(totals, sums);
}

// exp(x) for x <= 0. Unlike torch's, its last bit does not depend on the place in the array.
inline Result<double> exp_of_negatives(In<double, 1> values) {
  auto results = new_result<double>({values.size()});
  std::ranges::transform(span_of(values), results.data(), exp_negative);
  return results;
}

}  // namespace conformal
