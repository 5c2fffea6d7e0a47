// Keeps the best members that a search offers, in 16 bytes each however many labels there are.
#pragma once

#include <functional>
#include <span>
#include <stdexcept>
#include <vector>

#include "blocks.h"
#include "walk.h"

namespace conformal {

// A combination: that of its `stem`, with one label switched. Stems are records too, and come before their children.
struct Record {
  Cost cost;
  int32_t stem;
  Label label;
};

inline constexpr int32_t kNoStem = -1;

// Appends the ascending labels of a record.
inline void append_labels(Record record, const Record* stems, Buffer<Label>& labels) {
  const size_t first = labels.size();
  for (;; record = stems[record.stem]) {
    if (record.label != kNoLabel) labels.push_back(record.label);
    if (record.stem == kNoStem) break;
  }
  std::sort(labels.begin() + first, labels.end());
  size_t kept = first;
  for (size_t next = first; next < labels.size(); ++next) {
    const bool switched_twice = next + 1 < labels.size() && labels[next] == labels[next + 1];
    if (switched_twice) {
      ++next;
    } else {
      labels[kept++] = labels[next];
    }
  }
  labels.set_size(kept);
}

// How many labels `append_labels` handles for all these members.
inline size_t labels_at_most(std::span<const Record> members, std::span<const Record> stems) {
  std::vector<size_t> depths;
  const auto depth = [&](const Record& record) { return 1 + (record.stem == kNoStem ? 0 : depths.at(record.stem)); };
  for (const Record& stem : stems) depths.push_back(depth(stem));
  size_t total = 0;
  for (const Record& member : members) total += depth(member);
  return total;
}

struct TooMany : std::exception {};

class Collector {
 public:
  // Finding this many members, short of `keep`, throws TooMany.
  size_t too_many = SIZE_MAX;
  // Called now and then while millions of members are put in order. It may throw.
  std::function<void()> check = [] {};

  // Falls once `keep` members are known: only a strictly better one is then worth finding, so ties end a search.
  Cost threshold = 0;

  // `enough`: a score so low that the search may stop once the members kept reach it.
  void reset(size_t keep, Cost enough = kBelowEverything) {
    keep_ = keep, trim_at_ = std::min(keep, too_many);
    enough_ = enough;
    members_.clear(), stems_.clear();
    stems_in_use_ = 0;
  }

  // Starts a pass that takes the scores in (above, up_to], beside the members of earlier passes.
  void open(Cost above, Cost up_to) {
    above_ = above, threshold = up_to;
    current_ = kNoStem;
    stems_.set_size(stems_in_use_);
  }

  void enter(Label label) {
    if (stems_.size() >= kMaxStems) throw std::invalid_argument("one row's members exceed the memory limit of 2 GiB");
    stems_.push_back({0, current_, label});
    current_ = static_cast<int32_t>(stems_.size() - 1);
  }

  void leave() {
    current_ = stems_[current_].stem;
    stems_.set_size(std::max(stems_in_use_, static_cast<size_t>(current_ + 1)));
  }

  void offer(Label label, Cost score) {
    *members_.spare(1) = {score, current_, label};
    accept(above_ < score && score <= threshold);
  }

  void offer(const Extensions& extensions) {
    Record* out = members_.spare(extensions.candidates.size());
    const Cost above = above_, up_to = threshold, base = extensions.score;
    const int32_t stem = current_;
    size_t taken = 0;
    for (const Candidate& candidate : extensions.candidates) {
      const Cost score = base + candidate.cost;
      out[taken] = {score, stem, extensions.label_of_rank[candidate.rank]};
      taken += (above < score) & (score <= up_to);
    }
    accept(taken);
  }

  void offer(const Leaves& leaves) {
    Record* const first = members_.spare(leaves.candidates.size());
    Record* out = first;
    // One unsigned comparison tests both ends of (above_, threshold].
    const uint64_t lowest = above_ + 1, width = std::max<Cost>(threshold - above_, 0);
    const auto [base, candidates, pairs, label_of_rank] = leaves;
    const int32_t stem = current_;
    for (const Candidate& candidate : candidates) {
      const Cost score = base + candidate.cost + pairs[candidate.column];
      const Label label = label_of_rank[candidate.rank];
      out->cost = score, out->stem = stem, out->label = label;
      out = score - lowest < width ? out + 1 : out;
    }
    accept(out - first);
  }

  // One whole combination, between passes.
  void offer(std::span<const Label> labels, Cost score) {
    open(kBelowEverything, score);
    for (Label label : labels) enter(label);
    offer(kNoLabel, score);
  }

  size_t size() const { return members_.size(); }
  bool full() const { return members_.size() >= keep_; }

  Cost worst_score() const { return std::ranges::max(members_, {}, &Record::cost).cost; }

  // Of a collector that keeps one.
  Cost best_score() const { return members_[0].cost; }
  void best_labels(Buffer<Label>& labels) const {
    labels.clear();
    append_labels(members_[0], stems_.begin(), labels);
  }

  // Appends the `limit` best members in order, then their stems. Returns the two counts.
  std::pair<size_t, size_t> write(size_t limit, Blocks<Record>& out) {
    const size_t found = members_.size(), count = std::min(limit, found);
    stems_.set_size(stems_in_use_);
    members_.spare(found);
    Record* place = out.spare(found + stems_.size());
    sort_by_cost(members_.begin(), found, place, check);
    if (full() || found > limit) drop_unused_stems({place, count});
    std::ranges::copy(stems_, place + count);
    out.keep(count + stems_.size());
    return {count, stems_.size()};
  }

 private:
  static constexpr size_t kMaxStems = 1 << 27;

  void accept(size_t taken) {
    stems_in_use_ = taken ? stems_.size() : stems_in_use_;
    members_.set_size(members_.size() + taken);
    if (members_.size() >= trim_at_) [[unlikely]] {
      trim();
    }
  }

  [[gnu::noinline]] void trim() {
    if (!full()) throw TooMany();
    // Of those that tie, the earliest stay. std::nth_element would leave that choice to the standard library.
    const auto [worst, tied] = cost_at_rank(std::span<const Record>(members_), keep_ - 1, costs_, check);
    size_t kept = 0, ties_left = tied;
    for_each_index(members_.size(), check, [&, worst = worst](size_t index) {
      const Record member = members_[index];
      const bool tie = (member.cost == worst) & (ties_left > 0);
      members_[kept] = member;
      kept += (member.cost < worst) | tie, ties_left -= tie;
    });
    members_.set_size(keep_);
    threshold = worst <= enough_ ? kBelowEverything : worst - 1;
    trim_at_ = keep_ + 1 + keep_ / 2;
  }

  void drop_unused_stems(std::span<Record> members) {
    constexpr int32_t kUsed = 0;
    renumbered_.assign(stems_.size(), kNoStem);
    for_each_index(members.size(), check, [&](size_t member) {
      int32_t stem = members[member].stem;
      for (; stem != kNoStem && renumbered_[stem] != kUsed; stem = stems_[stem].stem) renumbered_[stem] = kUsed;
    });
    const auto renumber = [&](Record& record) {
      record.stem = record.stem == kNoStem ? kNoStem : renumbered_[record.stem];
    };
    int32_t kept = 0;
    for_each_index(stems_.size(), check, [&](size_t stem) {
      if (renumbered_[stem] != kUsed) return;
      renumber(stems_[stem]);
      stems_[kept] = stems_[stem];
      renumbered_[stem] = kept++;
    });
    stems_.set_size(kept);
    for_each_index(members.size(), check, [&](size_t member) { renumber(members[member]); });
  }

  size_t keep_ = 1, trim_at_ = 1, stems_in_use_ = 0;
  Cost above_ = 0, enough_ = 0;
  int32_t current_ = kNoStem;
  Buffer<Record> members_, stems_;
  Buffer<Cost> costs_;
  std::vector<int32_t> renumbered_;
};

}  // namespace conformal
