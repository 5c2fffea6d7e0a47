// ECP and CAECP: Algorithms 1 and 2 of Najjar, Berthou and Vorobieva, with their names for things.
//
// Positions count from 0 in order of falling probability. A node's children each add one label after its last.
// Scores are kept as whole-number differences from the parent, so they equal those of every other search.
#pragma once

#include <numeric>
#include <vector>

#include "collector.h"

namespace conformal {

class Ecp {
 public:
  // The paper's Card G, since `prepare`.
  int64_t generated = 0;
  // The positions that are on in the current node, ascending.
  std::vector<int32_t> ones;

  explicit Ecp(const Interactions& mu) : mu_(mu), pairs_(mu) {}

  // `costs` are without mu's diagonal, which the paper counts among the pairs.
  void prepare(const RowCosts& costs) {
    order_.resize(costs.labels());
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(order_, {}, [&](Label label) { return costs.gains[label]; });
    gains_.clear();
    for (Label label : order_) gains_.push_back(costs.gains[label]);
    zeros_from_.assign(order_.size() + 1, 0);
    for (int32_t i = labels() - 1; i >= 0; --i) zeros_from_[i] = capped_sum(zeros_from_[i + 1], cost_off(gains_[i]));
    least_score_ = costs.least_score;
    generated = 0;
    ones.clear();
  }

  // From the null vector. False if the budget ran out, or if `stop_when_full` and the collector is.
  bool run(bool anticipate, bool stop_when_full, Collector& found, Budget& budget) {
    ++generated;
    found.offer(kNoLabel, score(least_score_, 0));
    return !expands(least_score_, 0, anticipate, found.threshold) ||
           descend(least_score_, 0, anticipate, stop_when_full, found, budget);
  }

  // Generates the children, from position `next` on, of the node `ones` whose lower bound is `m`, and explores them.
  bool descend(Cost m, int32_t next, bool anticipate, bool stop_when_full, Collector& found, Budget& budget) {
    path_.assign(1, {m, next});
    while (true) {
      Node& parent = path_.back();
      if (parent.next == labels()) {
        path_.pop_back();
        if (path_.empty()) return true;
        ones.pop_back();
        found.leave();
        continue;
      }
      if (!budget.spend(1 + ones.size()) || (stop_when_full && found.full())) return false;
      ++generated;
      const int32_t position = parent.next++;
      const Cost child = capped_sum(parent.m + cost_on(gains_[position]), penalty_of_adding(position));
      parent.m = capped_sum(parent.m, cost_off(gains_[position]));  // The later children have a 0 here.
      found.offer(order_[position], score(child, position + 1));
      if (expands(child, position + 1, anticipate, found.threshold)) {
        path_.push_back({child, position + 1});
        ones.push_back(position);
        found.enter(order_[position]);
      }
    }
  }

  // What mu adds when `position` joins `ones`.
  Cost penalty_of_adding(int32_t position) {
    Cost penalty = mu_.diagonal[order_[position]] + mu_.size_cost(ones.size());
    for (int32_t one : ones) penalty = capped_sum(penalty, pairs_.pair(order_[one], order_[position]));
    return penalty;
  }

  // s from m: the positions from `next` on are 0, where m takes their likelier state.
  Cost score(Cost m, int32_t next) const { return m + zeros_from_[next]; }

  int32_t labels() const { return static_cast<int32_t>(order_.size()); }
  Label label(int32_t position) const { return order_[position]; }
  Cost gain(int32_t position) const { return gains_[position]; }
  Cost least_score() const { return least_score_; }

 private:
  struct Node {
    Cost m;
    int32_t next;
  };

  // ECP asks m <= q. CAECP asks Q <= q, where Q also pays for the cheapest child's label.
  bool expands(Cost m, int32_t next, bool anticipate, Cost threshold) const {
    return next < labels() && m + (anticipate ? cost_on(gains_[next]) : 0) <= threshold;
  }

  const Interactions& mu_;
  PairTable pairs_;
  std::vector<Label> order_;
  std::vector<Cost> gains_, zeros_from_;
  Cost least_score_ = 0;
  std::vector<Node> path_;
};

}  // namespace conformal
