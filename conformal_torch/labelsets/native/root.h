// Where a search starts: the labels already on, and the labels still worth deciding.
#pragma once

#include <vector>

#include "budget.h"
#include "buffer.h"
#include "row_costs.h"

namespace conformal {

// A label that is still to be decided, with what switching it costs given the labels decided so far.
struct Candidate {
  Cost cost;
  Label column;  // In a `Root` the label itself; during a walk, its column in the `PairTable`.
  int32_t rank;
};

class Root {
 public:
  // A lower bound on every score below this root: it takes each candidate in its cheaper state, without pairs.
  Cost bound = 0;
  std::vector<Label> on;
  // A label that is also in `on` is switched off by choosing it.
  Buffer<Candidate> candidates;

  explicit Root(const Interactions& mu) : mu_(mu), scratch_(mu) {}

  // Starts from a whole row, without the labels that cost more than `threshold` allows.
  void reset(const RowCosts& costs, Cost threshold, Budget& budget) {
    reset(costs.least_score);
    const Cost slack = threshold - bound;
    const Cost* gains = costs.gains.data();
    Candidate* out = candidates.spare(costs.labels());
    size_t kept = 0;
    for (Label label = 0, labels = costs.labels(); label < labels; ++label) {
      out[kept] = {gains[label], label, 0};
      kept += gains[label] <= slack;
    }
    candidates.set_size(kept);
    budget.spend(costs.labels());
    settle(threshold, budget);
  }

  void reset(Cost least_score) {
    bound = least_score;
    on.clear();
    candidates.clear();
  }

  // A walk pays for each likely label with a pass over all candidates. Where there are many, decide them in bulk.
  void settle(Cost threshold, Budget& budget) {
    for (int round = 0; bound <= threshold && has_many_likely(); ++round) {
      if (round == kRounds || !switch_on_forced(threshold, budget)) return switch_on_isolated(budget);
    }
  }

 private:
  static constexpr int kManyLikely = 24, kRounds = 8;

  bool has_many_likely() const {
    int likely = 0;
    for (const Candidate& candidate : candidates) likely += candidate.cost < 0;
    return likely > kManyLikely;
  }

  // Forced: leaving it off would already cost too much. Returns whether there were any.
  bool switch_on_forced(Cost threshold, Budget& budget) {
    const Cost slack = threshold - bound, size_cost_so_far = mu_.size_cost(on.size());
    const auto extra = [&](Label label) {
      return capped_sum(scratch_.pairs(label), mu_.size_cost(on.size()) - size_cost_so_far);
    };
    scratch_.clear();
    budget.spend(candidates.size());
    for (const Candidate& candidate : candidates) {
      if (cost_off(candidate.cost) <= slack) continue;
      bound = capped_sum(bound, extra(candidate.column));
      if (bound > threshold) return true;
      on.push_back(candidate.column);
      budget.spend(scratch_.add(candidate.column));
    }
    for (Candidate& candidate : candidates) {
      if (scratch_.has(candidate.column)) continue;
      const Cost cost = candidate.cost + extra(candidate.column);
      bound = capped_sum(bound, cost_off(candidate.cost) - cost_off(cost));
      candidate.cost = cost;
    }
    const auto decided = [&](const Candidate& each) {
      return scratch_.has(each.column) || each.cost > threshold - bound;
    };
    candidates.set_size(std::remove_if(candidates.begin(), candidates.end(), decided) - candidates.begin());
    return !scratch_.labels().empty();
  }

  // A likely label that interacts with no other candidate starts on; switching it off then has a plain cost.
  void switch_on_isolated(Budget& budget) {
    if (mu_.has_size_costs()) return;
    scratch_.clear();
    for (const Candidate& candidate : candidates) budget.spend(scratch_.add(candidate.column));
    for (Candidate& candidate : candidates) {
      if (candidate.cost >= 0 || scratch_.pairs(candidate.column) > 0) continue;
      on.push_back(candidate.column);
      candidate.cost = -candidate.cost;
    }
  }

  const Interactions& mu_;
  Combination scratch_;
};

}  // namespace conformal
