// The search behind algorithm="auto": depth first, carrying down the list of labels that are still affordable.
//
// Candidates are ordered by their cost at the root. Interactions are never negative, so a cost only rises on the way
// down. Once no candidate has a negative cost, each one in a node's list gives a member without further tests.
#pragma once

#include <span>
#include <vector>

#include "pair_table.h"
#include "root.h"
#include "sort.h"

namespace conformal {

// The combinations made by adding one candidate to the current one.
struct Extensions {
  Cost score;  // Of the current combination.
  std::span<const Candidate> candidates;
  const Label* label_of_rank;
  bool all_are_members;
};

// The same for a node whose children have none of their own, so that it needs no list: its parent's candidates, each
// with what its pair with the node's last label adds. Most members are found here.
struct Leaves {
  Cost score;  // Of the current combination, with the size cost of one more label.
  std::span<const Candidate> candidates;
  const Cost* pairs;
  const Label* label_of_rank;
};

// A visitor has a `threshold`, which it may lower, and is told `enter(label)`, `leave()`, `offer(label, score)` for
// one combination, and `offer(Extensions)` or `offer(Leaves)` for several. `Collector` and `Counter` are the two.
class Walk {
 public:
  explicit Walk(const Interactions& mu) : mu_(mu), pairs_(mu) {}

  // The combinations scored since the caller last set it.
  int64_t generated = 0;

  // Offers every member below `root`, once. False if the budget ran out first.
  template <class Visitor>
  bool run(Root& root, Visitor& visitor, Budget& budget) {
    ++generated;
    if (root.bound > visitor.threshold) return true;
    const Cost root_slack = visitor.threshold - root.bound;
    const Cost root_debt = rank_candidates(root, root_slack);
    const auto count = static_cast<uint32_t>(lists_.size());
    for (Label label : root.on) visitor.enter(label);
    visitor.offer(kNoLabel, root.bound + root_debt);
    visitor.offer(Extensions{root.bound + root_debt, {lists_.begin(), count}, labels_.begin(), root_debt == 0});
    generated += count;
    frames_.assign(1, {root.bound, 0, count, root_debt > 0});
    budget.spend(count);

    const Cost* least = least_.begin();
    const bool sized = mu_.has_size_costs();
    while (true) {
      Frame& frame = frames_.back();
      const Cost slack = visitor.threshold - frame.bound;
      if (!has_next_parent(frame, slack)) {
        frames_.pop_back();
        if (frames_.empty()) return true;
        visitor.leave();
        continue;
      }
      const Candidate chosen = lists_[frame.next++];
      Cost room = slack - cost_on(chosen.cost);
      frame.bound += cost_off(chosen.cost);  // The later children go without it.
      if (room < cost_on(least[lists_[frame.next].rank])) continue;

      const uint32_t scanned = frame.end - frame.next;
      if (!budget.spend(scanned + kStepsPerNode) || frame.end + scanned > kMaxListed) return false;
      generated += scanned;
      const auto reach = [&] {
        return static_cast<int32_t>(std::ranges::upper_bound(least_, root_slack - cost_on(least[chosen.rank])) - least);
      };
      const Cost* pairs = pairs_.row(chosen.column, reach, budget);
      const size_t on = root.on.size() + frames_.size();
      const Cost crowding = sized ? mu_.size_cost(on) - mu_.size_cost(on - 1) : 0;
      lists_.set_size(frame.end);
      Candidate* const list = lists_.spare(scanned);
      const Candidate* const later = list - scanned;

      // Debt: what the candidates with negative costs could still take off the score.
      Cost debt = 0;
      for (const Candidate* each = later; frame.in_debt && each < list && least[each->rank] < 0 && room >= 0; ++each) {
        const Cost cost = each->cost + pairs[each->column] + crowding;
        room -= cost_off(each->cost) - cost_off(cost);
        debt = capped_sum(debt, cost_off(cost));
      }
      if (room < 0) continue;
      const auto two_fit = [&](const Candidate* two) {
        return cost_on(least[two[0].rank]) + cost_on(least[two[1].rank]) <= room;
      };
      visitor.enter(labels_[chosen.rank]);
      if (debt == 0 && (scanned < 2 || !two_fit(later))) {
        visitor.offer(Leaves{visitor.threshold - room + crowding, {later, scanned}, pairs, labels_.begin()});
        visitor.leave();
        continue;
      }
      const uint32_t kept = keep_affordable(later, scanned, pairs, crowding, room, list);
      const Frame child{visitor.threshold - room, frame.end, frame.end + kept, debt > 0};
      visitor.offer(Extensions{child.bound + debt, {list, kept}, labels_.begin(), debt == 0});
      if (kept > 1 && two_fit(list)) {
        frames_.push_back(child);
      } else {
        visitor.leave();
      }
    }
  }

 private:
  static constexpr int kStepsPerNode = 8;
  static constexpr uint32_t kMaxListed = 1 << 24;  // 256 MB of lists along one path.

  // A node's candidates are lists_[next, end). Those before `next` have been tried, and are off from here on.
  struct Frame {
    Cost bound;
    uint32_t next, end;
    bool in_debt;
  };

  // Without branches, which would be mispredicted about once for each member.
  static uint32_t keep_affordable(const Candidate* from, uint32_t count, const Cost* pairs, Cost crowding, Cost room,
                                  Candidate* to) {
    uint32_t kept = 0;
    for (uint32_t index = 0; index < count; ++index) {
      Candidate candidate = from[index];
      candidate.cost += pairs[candidate.column] + crowding;
      to[kept] = candidate;
      kept += candidate.cost <= room;
    }
    return kept;
  }

  // Drops the candidates that the next one cannot afford beside it; the later ones cost more, so they cannot either.
  bool has_next_parent(Frame& frame, Cost slack) const {
    if (slack < 0 || frame.next + 1 >= frame.end) return false;
    const Cost room = slack - cost_on(least_[lists_[frame.next].rank]);
    while (frame.end > frame.next + 1 && least_[lists_[frame.end - 1].rank] > room) --frame.end;
    return frame.end > frame.next + 1;
  }

  // Makes the root's list, and returns its debt.
  Cost rank_candidates(Root& root, Cost slack) {
    lists_.clear();
    Candidate* list = lists_.spare(3 * root.candidates.size());
    Candidate* unsorted = list + root.candidates.size();
    size_t count = 0;
    for (const Candidate& candidate : root.candidates) {
      unsorted[count] = candidate;
      count += candidate.cost <= slack;
    }
    lists_.set_size(count);
    sort_by_cost(unsorted, count, list, [] {});
    labels_.clear(), least_.clear();
    Label* labels = labels_.spare(count);
    Cost* least = least_.spare(count);
    labels_.set_size(count), least_.set_size(count);
    for (size_t rank = 0; rank < count; ++rank) labels[rank] = list[rank].column, least[rank] = list[rank].cost;
    pairs_.begin({labels, count});
    for (int32_t rank = 0; rank < static_cast<int32_t>(count); ++rank) {
      list[rank].column = pairs_.column(rank), list[rank].rank = rank;
    }
    Cost debt = 0;
    for (size_t rank = 0; rank < count && least[rank] < 0; ++rank) debt = capped_sum(debt, -least[rank]);
    return debt;
  }

  const Interactions& mu_;
  PairTable pairs_;
  Buffer<Label> labels_;  // By rank.
  Buffer<Cost> least_;    // By rank: the cost at the root.
  Buffer<Candidate> lists_;
  std::vector<Frame> frames_;
};

// Counts members without storing them, and stops the walk once there are more than `limit`.
struct Counter {
  Cost threshold;
  int64_t limit;
  int64_t count = 0;

  void enter(Label) {}
  void leave() {}
  void offer(Label, Cost score) { add(score <= threshold); }
  void offer(const Extensions& extensions) {
    if (extensions.all_are_members) return add(std::ssize(extensions.candidates));
    const auto fits = [&](const Candidate& each) { return extensions.score + each.cost <= threshold; };
    add(std::ranges::count_if(extensions.candidates, fits));
  }
  void offer(const Leaves& leaves) {
    const Cost room = threshold - leaves.score;
    int64_t members = 0;
    for (const Candidate& each : leaves.candidates) members += each.cost + leaves.pairs[each.column] <= room;
    add(members);
  }

 private:
  void add(int64_t members) {
    count += members;
    if (count > limit) threshold = kBelowEverything;
  }
};

}  // namespace conformal
