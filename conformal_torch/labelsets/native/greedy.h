// A good combination at little cost: the likely labels, best first, as long as each still lowers the score.
#pragma once

#include <span>
#include <vector>

#include "budget.h"
#include "row_costs.h"

namespace conformal {

class Greedy {
 public:
  Combination chosen;
  Cost score = 0;
  // The labels that cost less on than off, best first. No other label can lower any combination's score.
  std::vector<Label> likely;

  explicit Greedy(const Interactions& mu) : chosen(mu) {}

  void run(const RowCosts& costs, Budget& budget) {
    likely.clear();
    for (Label label = 0; label < costs.labels(); ++label) {
      if (costs.gains[label] < 0) likely.push_back(label);
    }
    std::ranges::sort(likely, {}, [&](Label label) { return std::pair(costs.gains[label], label); });
    chosen.clear();
    score = costs.least_score;
    for (Label label : likely) {
      const Cost on = chosen.interactions(label), off = -costs.gains[label];
      score = std::min(score + std::min(on, off), kMaxCost);
      if (on < off) budget.spend(chosen.add(label));
    }
  }

  // Takes a better combination that a search found.
  void replace(std::span<const Label> labels, Cost better) {
    chosen.clear();
    for (Label label : labels) chosen.add(label);
    score = better;
  }

  // The score with one label switched.
  Cost switched(const RowCosts& costs, Label label) const {
    if (score == kMaxCost) return kMaxCost;
    const Cost change = costs.gains[label] + chosen.interactions(label);
    return std::min(chosen.has(label) ? score - change : score + change, kMaxCost);
  }
};

}  // namespace conformal
