// PBECP with its prefix selection EPS: Algorithms 4 and 3 of Najjar, Berthou and Vorobieva.
//
// The first l1 labels are likely and carry no penalty together. EPS walks the ways of switching some of them off,
// and CAECP completes each prefix that it selects, at once, so that the prefixes need not be stored.
#pragma once

#include <vector>

#include "ecp.h"

namespace conformal {

class Pbecp {
 public:
  explicit Pbecp(Ecp& caecp) : caecp_(caecp) {}

  // After `Ecp::prepare`. False if the budget ran out, or if `stop_when_full` and the collector is.
  bool run(bool stop_when_full, Collector& found, Budget& budget) {
    const int32_t l1 = find_l1(budget);
    for (int32_t position = 0; position < l1; ++position) found.enter(caecp_.label(position));
    zeros_.clear(), selected_.clear();
    generate({caecp_.least_score(), l1, 0}, found.threshold);
    while (!selected_.empty()) {
      const Prefix prefix = selected_.back();
      selected_.pop_back();
      for (; std::ssize(zeros_) >= std::max(prefix.zeros, 1); zeros_.pop_back()) found.leave();
      if (prefix.zeros > 0) {
        zeros_.push_back(prefix.first_zero);
        found.enter(caecp_.label(prefix.first_zero));
      }
      if (!complete(prefix, l1, stop_when_full, found, budget)) return false;

      // With l1 = 0 the root is a leaf, and with l1 = 1 its only child is.
      if (prefix.first_zero == 0) continue;
      const int32_t before = prefix.first_zero - 1;
      const Prefix right{prefix.g - caecp_.gain(before), before, prefix.zeros + 1};
      const bool is_root = prefix.zeros == 0;
      if (is_root || generate({right.g + caecp_.gain(prefix.first_zero), before, prefix.zeros}, found.threshold)) {
        generate(right, found.threshold);
      }
    }
    return true;
  }

 private:
  // Its zeros are `first_zero` and the first `zeros - 1` entries of `zeros_` at the time when it is taken.
  struct Prefix {
    Cost g;
    int32_t first_zero, zeros;
  };

  int32_t find_l1(Budget& budget) {
    std::vector<int32_t>& ones = caecp_.ones;
    for (int32_t next = 0; next < caecp_.labels() && caecp_.gain(next) < 0; ++next) {
      if (!budget.spend(next) || caecp_.penalty_of_adding(next) > 0) break;
      ones.push_back(next);
    }
    return static_cast<int32_t>(ones.size());
  }

  bool generate(Prefix prefix, Cost threshold) {
    ++caecp_.generated;
    if (prefix.g <= threshold) selected_.push_back(prefix);
    return prefix.g <= threshold;
  }

  // Tests the prefix itself, and runs CAECP from each of its first-stage completions.
  bool complete(const Prefix& prefix, int32_t l1, bool stop_when_full, Collector& found, Budget& budget) {
    found.offer(kNoLabel, caecp_.score(prefix.g, l1));
    caecp_.ones.clear();
    auto zero = zeros_.rbegin();
    for (int32_t position = 0; position < l1; ++position) {
      if (zero != zeros_.rend() && *zero == position) {
        ++zero;
      } else {
        caecp_.ones.push_back(position);
      }
    }
    if (!budget.spend(1 + l1) || (stop_when_full && found.full())) return false;
    return caecp_.descend(prefix.g, l1, true, stop_when_full, found, budget);
  }

  Ecp& caecp_;
  std::vector<Prefix> selected_;
  std::vector<int32_t> zeros_;  // Of the current prefix, descending.
};

}  // namespace conformal
