// For each label, the lowest score with it on and with it off: what bounds and per-label p-values are made of.
#pragma once

#include <optional>
#include <vector>

#include "collector.h"
#include "greedy.h"

namespace conformal {

class Minima {
 public:
  explicit Minima(const Interactions& mu) : mu_(mu), root_(mu), walk_(mu), best_(mu) {}

  // With a threshold, each result need only be on the right side of it. False if some are only lower bounds.
  bool run(const RowCosts& costs, std::optional<Cost> threshold, Budget& budget, double* on, double* off) {
    threshold_ = threshold;
    best_.run(costs, budget);
    Cost lowest = costs.least_score;
    bool complete = true;
    if (!settled(lowest, best_.score)) {
      root_.reset(costs.least_score);
      for (Label label : best_.likely) root_.candidates.push_back({costs.gains[label], label, 0});
      const std::optional<Cost> found = search_below(best_.score, budget);
      if (found_.full()) {
        found_.best_labels(labels_);
        best_.replace(labels_, found_.best_score());
      }
      complete = found.has_value();
      // With a threshold the search stops at any member, which says nothing of the lowest score.
      if (found && (!threshold || *found > *threshold)) lowest = *found;
    }
    const std::optional<Cost> best = settled(lowest, best_.score);

    for (Label label = 0; label < costs.labels(); ++label) {
      const Cost gain = costs.gains[label];
      const Cost least_on = std::min(lowest + cost_on(gain), kMaxCost);
      const Cost least_off = std::min(std::max(lowest, costs.least_score + cost_off(gain)), kMaxCost);
      const bool is_on = best_.chosen.has(label);
      const Cost lower = is_on ? least_off : least_on, upper = best_.switched(costs, label);
      std::optional<Cost> switched = settled(lower, upper);
      if (!switched && budget.left() > 0) {
        start_with(costs, label, !is_on, budget);
        switched = search_below(upper, budget);
      }
      complete &= switched.has_value();
      (is_on ? off : on)[label] = to_score(switched.value_or(lower));
      (is_on ? on : off)[label] = to_score(best.value_or(is_on ? least_on : least_off));
    }
    return complete;
  }

 private:
  // The answer, if a lower bound and a score that some combination has already give it.
  std::optional<Cost> settled(Cost lower, Cost upper) const {
    if (upper <= lower || (threshold_ && upper <= *threshold_)) return upper;
    if (threshold_ && lower > *threshold_) return lower;
    return std::nullopt;
  }

  // Only likely labels can lower a score, so they are the only candidates.
  void start_with(const RowCosts& costs, Label fixed, bool on, Budget& budget) {
    root_.reset(costs.least_score + (on ? cost_on(costs.gains[fixed]) : cost_off(costs.gains[fixed])));
    if (on) root_.on.push_back(fixed);
    for (Label label : best_.likely) {
      if (label == fixed) continue;
      const Cost gain = costs.gains[label], cost = on ? gain + mu_.pair(fixed, label) + mu_.size_cost(1) : gain;
      root_.bound = capped_sum(root_.bound, cost_off(gain) - cost_off(cost));
      if (cost < 0) root_.candidates.push_back({cost, label, 0});
    }
    budget.spend(best_.likely.size() * mu_.steps_to_look_up(fixed));
  }

  // The answer for the combinations below the root, of which one scores `upper`. Nothing if the budget ran out.
  std::optional<Cost> search_below(Cost upper, Budget& budget) {
    const Cost up_to = threshold_.value_or(upper - 1);
    found_.reset(1, threshold_.value_or(kBelowEverything));
    found_.open(kBelowEverything, up_to);
    root_.settle(up_to, budget);
    if (!walk_.run(root_, found_, budget)) return std::nullopt;
    return found_.full() ? found_.best_score() : up_to + 1;
  }

  const Interactions& mu_;
  Root root_;
  Walk walk_;
  Greedy best_;
  Collector found_;
  std::optional<Cost> threshold_;
  Buffer<Label> labels_;
};

}  // namespace conformal
