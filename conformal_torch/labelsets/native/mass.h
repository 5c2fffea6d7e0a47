// An upper bound on the sum of exp(-score) over all of a row's combinations.
//
// Pairs only add to a score, so leaving them out bounds the sum by a product over the labels. The heaviest branches
// are split by their next label, which counts that label's pairs and so tightens the bound where it matters.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "greedy.h"

namespace conformal {

class MassBound {
 public:
  explicit MassBound(const Interactions& mu) : mu_(mu), greedy_(mu) {}

  // The bound holds whatever the budget, and is tighter with more.
  double log_bound(const RowCosts& costs, Budget& budget) {
    const Label labels = costs.labels();
    order_.resize(labels), place_.resize(labels);
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::sort(order_, {}, [&](Label label) { return std::pair(costs.gains[label], label); });
    std::vector<double>& gains = levels_[0].costs;
    gains.resize(labels);
    double empty_score = costs.least_score * kUnit;
    for (Label place = 0; place < labels; ++place) {
      place_[order_[place]] = place;
      gains[place] = costs.gains[order_[place]] * kUnit;
      empty_score -= std::min(gains[place], 0.0);
    }
    greedy_.run(costs, budget);
    negligible_ = -to_score(greedy_.score) - kNegligible;
    splits_left_ = std::min<int64_t>(kMostSplits, kMostCells / labels);
    // Scores stop at kMaxCost, so no combination weighs less than one with that score.
    return log_sum(branch(0, 0, empty_score, budget), labels * kLn2 - to_score(kMaxCost));
  }

 private:
  // A branch is not split if it weighs less than e^-kNegligible times a good combination.
  static constexpr double kNegligible = 4;
  // These bound the time, the memory and the depth of the recursion.
  static constexpr int64_t kMostSplits = 256, kMostCells = 1 << 22;

  // For a combination of as many labels as the level's number, each later label has these.
  struct Level {
    std::vector<double> costs;   // What adding it costs.
    std::vector<double> beyond;  // The log of the bound on what the labels after it then multiply the weight by.
    std::vector<double> terms;   // The log of the bound on its branch.
  };

  static double log_sum(double a, double b) { return std::max(a, b) + log_one_plus(exp_negative(-std::abs(a - b))); }

  // The bound for a combination of `on` labels with this score, and all that add labels from the place `first` on.
  double branch(size_t on, Label first, double score, Budget& budget) {
    Level& level = levels_[on];
    const Label labels = mu_.labels();
    const double crowding = (mu_.size_cost(on + 1) - mu_.size_cost(on)) * kUnit;
    level.beyond.resize(labels), level.terms.resize(labels);
    bound_branches(level, first, score, crowding);
    for (Label place = first; place < labels; ++place) {
      // Where the later labels weigh little, their pairs cannot change much.
      const double doubt = level.terms[place] + log_positive(std::min(level.beyond[place], 1.0));
      if (doubt < negligible_) continue;
      if (splits_left_ <= 0 || !budget.spend(labels + mu_.degree(order_[place]))) break;
      --splits_left_;
      std::vector<double>& costs = levels_[on + 1].costs;
      costs.resize(labels);
      for (Label later = place + 1; later < labels; ++later) costs[later] = level.costs[later] + mu_.rest * kUnit;
      mu_.for_each_listed(order_[place], [&](Label other, Cost pair) {
        costs[place_[other]] = level.costs[place_[other]] + pair * kUnit;
      });
      for (Label later = place + 1; later < labels; ++later) costs[later] += crowding;
      level.terms[place] = branch(on + 1, place + 1, score + level.costs[place], budget);
    }
    return add_up(level, first, -score);
  }

  CONFORMAL_VECTORISED static void bound_branches(Level& level, Label first, double score, double crowding) {
    const auto labels = static_cast<Label>(level.costs.size());
    for (Label place = first; place < labels; ++place) level.terms[place] = log_sum(0, -level.costs[place] - crowding);
    double beyond = 0;
    for (Label place = labels - 1; place >= first; --place) {
      level.beyond[place] = beyond;
      beyond += level.terms[place];
      level.terms[place] = level.beyond[place] - score - level.costs[place];
    }
  }

  CONFORMAL_VECTORISED static double add_up(Level& level, Label first, double own) {
    const std::span terms = std::span(level.terms).subspan(first);
    double largest = own;
    for (double term : terms) largest = std::max(largest, term);
    for (double& term : terms) term = exp_negative(term - largest);
    return largest + log_positive(std::accumulate(terms.begin(), terms.end(), exp_negative(own - largest)));
  }

  const Interactions& mu_;
  Greedy greedy_;
  std::vector<Label> order_, place_;  // Cheapest first, and each label's place in that order.
  std::vector<Level> levels_ = std::vector<Level>(kMostSplits + 1);
  double negligible_ = 0;
  int64_t splits_left_ = 0;
};

}  // namespace conformal
