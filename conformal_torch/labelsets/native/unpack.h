// Turns the records of a listing into plain lists of labels, and sums over such lists, for many rows in one call.
#pragma once

#include <nanobind/stl/optional.h>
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

// Returns the starts, the labels and the scores of the members.
inline nb::tuple unpack(const PackedBlocks& blocks, In<int64_t, 2> places, size_t max_labels) {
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
                        hand_over<Label>(std::move(labels), {labels.size()}), unpack_scores(blocks, places));
}

// Unpacked members, whose arrays are checked because any search may have made them.
class LabelLists {
 public:
  LabelLists(const In<int64_t, 1>& starts, const In<Label, 1>& labels, size_t n_labels)
      : starts_(span_of(starts)), labels_(span_of(labels)) {
    require(
        !starts_.empty() && starts_[0] == 0 && starts_.back() == std::ssize(labels_) && std::ranges::is_sorted(starts_),
        "starts do not fit the labels");
    require(std::ranges::all_of(labels_, [&](Label label) { return static_cast<size_t>(label) < n_labels; }),
            "a label is out of range");
  }

  size_t size() const { return starts_.size() - 1; }
  std::span<const Label> of(size_t first, size_t end) const {
    return labels_.subspan(starts_[first], starts_[end] - starts_[first]);
  }

  // Calls visit(row, first member, end) for rows that have `counts` members.
  template <class Visit>
  void for_each_row(const In<int64_t, 1>& counts, Visit visit) const {
    for (size_t row = 0, first = 0; row < counts.size(); first += counts(row++)) {
      require(static_cast<size_t>(counts(row)) <= size() - first, "counts do not fit the members");
      visit(row, first, first + counts(row));
    }
  }

 private:
  std::span<const int64_t> starts_;
  std::span<const Label> labels_;
};

// A Python list for each member, of its label numbers or of their `names`.
inline nb::list nested_lists(In<int64_t, 1> starts, In<Label, 1> labels, std::optional<nb::sequence> names) {
  const LabelLists members(starts, labels, names ? nb::len(*names) : SIZE_MAX);
  nb::list lists;
  for (size_t member = 0; member < members.size(); ++member) {
    nb::list list;
    for (Label label : members.of(member, member + 1)) names ? list.append((*names)[label]) : list.append(label);
    lists.append(list);
  }
  return lists;
}

// For each row, the labels that are in all of its members, and those that are in some.
inline nb::tuple labels_shared(In<int64_t, 1> counts, In<int64_t, 1> starts, In<Label, 1> labels, size_t n_labels) {
  const LabelLists members(starts, labels, n_labels);
  auto in_all = new_result<bool>({counts.size(), n_labels}), in_some = new_result<bool>({counts.size(), n_labels});
  std::fill_n(in_all.data(), in_all.size(), false), std::fill_n(in_some.data(), in_some.size(), false);
  std::vector<size_t> times(n_labels);
  members.for_each_row(counts, [&](size_t row, size_t first, size_t end) {
    for (Label label : members.of(first, end)) {
      in_some.data()[row * n_labels + label] = true;
      in_all.data()[row * n_labels + label] = ++times[label] == end - first;
    }
    for (Label label : members.of(first, end)) times[label] = 0;
  });
  return nb::make_tuple(in_all, in_some);
}

// For each row, the sum of the weights of its members, and of those that have each label.
inline nb::tuple sum_by_label(In<int64_t, 1> counts, In<int64_t, 1> starts, In<Label, 1> labels, In<double, 1> weights,
                              size_t n_labels) {
  const LabelLists members(starts, labels, n_labels);
  require(weights.size() == members.size(), "expected one weight for each member");
  auto totals = new_result<double>({counts.size()}), sums = new_result<double>({counts.size(), n_labels});
  std::fill_n(totals.data(), totals.size(), 0.0), std::fill_n(sums.data(), sums.size(), 0.0);
  members.for_each_row(counts, [&](size_t row, size_t first, size_t end) {
    for (size_t member = first; member < end; ++member) {
      totals.data()[row] += weights(member);
      for (Label label : members.of(member, member + 1)) sums.data()[row * n_labels + label] += weights(member);
    }
  });
  return nb::make_tuple(totals, sums);
}

// exp(x) for x <= 0. Unlike torch's, its last bit does not depend on the place in the array.
inline Result<double> exp_of_negatives(In<double, 1> values) {
  auto results = new_result<double>({values.size()});
  std::ranges::transform(span_of(values), results.data(), exp_negative);
  return results;
}

}  // namespace conformal
