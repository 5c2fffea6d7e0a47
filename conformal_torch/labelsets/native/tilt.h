// The distribution that size estimates sample from: a combination has weight exp(-lambda * excess), where its excess
// is its score above the root's bound. A mean-field model says roughly which lambda makes the slack a typical excess.
#pragma once

#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "root.h"

namespace conformal {

// A root's candidates, cheapest first, in doubles. These hold whole costs exactly up to a score of 131,072.
class Tilt {
 public:
  // A listed pair: its cost less `rest`.
  struct Link {
    int32_t other;
    double change;
  };

  // A state of the mean-field model, with a value for each label.
  struct Field {
    std::vector<double> chance;           // That the label is on.
    std::vector<double> beside_conflict;  // The same, given that a label in conflict with it is on.
    std::vector<double> influence;
  };

  // How a sampler foresees what a label's pairs with the later labels will cost.
  enum class Look {
    kBold,      // As the mean-field model says.
    kCautious,  // Weaker, and nearly the same for all labels, so that it hides no loose cluster from the sampler.
    kBackward,  // From each label's chance among the later ones alone: exact for blocks in which only one can be on.
  };

  Field field;
  double slack = 0, rest = 0, lambda = 0;
  std::vector<double> costs, size_costs;
  // What a unit of cost between an earlier label and this one is expected to take from the log of the weights to come.
  std::vector<double> influence;
  // The sum of those over a label's pairs with the later ones.
  std::vector<double> outlook;

  explicit Tilt(const Interactions& mu) : mu_(mu) {}

  int32_t size() const { return static_cast<int32_t>(costs.size()); }
  int64_t links() const { return std::ssize(links_); }
  std::span<const Link> earlier(int32_t j) const { return {links_.data() + starts_[j], links_.data() + middles_[j]}; }
  std::span<const Link> later(int32_t j) const { return {links_.data() + middles_[j], links_.data() + starts_[j + 1]}; }

  void reset(Root& root, Cost threshold, Budget& budget) {
    std::ranges::sort(root.candidates, {}, [](const Candidate& each) { return std::pair(each.cost, each.column); });
    slack = static_cast<double>(threshold - root.bound);
    // All costs beyond the slack mean the same, and large ones would round the others away.
    const auto capped = [&](Cost cost) { return std::min(static_cast<double>(cost), 2 * slack + 1); };
    rest = capped(mu_.rest);
    place_.assign(mu_.labels(), -1);
    costs.clear(), size_costs.clear(), links_.clear(), middles_.clear(), typical_.clear(), starts_.assign(1, 0);
    for (const Candidate& candidate : root.candidates) {
      place_[candidate.column] = size();
      costs.push_back(static_cast<double>(candidate.cost));
    }
    for (size_t on = root.on.size(); size_costs.empty() || on < mu_.size_costs.size(); ++on) {
      size_costs.push_back(capped(mu_.size_cost(on) - mu_.size_cost(root.on.size())));
    }
    for (int32_t j = 0; j < size(); ++j) {
      const Label label = root.candidates[j].column;
      mu_.for_each_listed(label, [&](Label other, Cost cost) {
        if (place_[other] >= 0 && capped(cost) != rest) links_.push_back({place_[other], capped(cost) - rest});
      });
      const auto first = links_.begin() + starts_.back();
      double sum = rest * (size() - 1 - (links_.end() - first)), squares = rest * sum;
      for (auto link = first; link != links_.end(); ++link) {
        sum += rest + link->change, squares += (rest + link->change) * (rest + link->change);
      }
      typical_.push_back(sum > 0 ? squares / sum : 0);
      const auto middle = std::stable_partition(first, links_.end(), [&](const Link& link) { return link.other < j; });
      middles_.push_back(middle - links_.begin()), starts_.push_back(links());
      budget.spend(mu_.degree(label));
    }
    for (auto* each : {&field.chance, &field.beside_conflict, &field.influence, &influence, &outlook})
      each->assign(size(), 0);

    // The log of the size is at least lambda times the slack above the best score, which bounds lambda.
    double low = -std::log(kLambdaMargin * (slack + 1)), high = std::log(kLambdaMargin * (size() + 1) / (slack + 1));
    for (int halving = 0; halving < kHalvings; ++halving) {
      lambda = std::exp((low + high) / 2);
      sweep(budget);
      (sweep(budget) > slack ? low : high) = (low + high) / 2;
    }
    lambda = std::exp((low + high) / 2);
    settle(budget);
  }

  // Lets the model follow a change of lambda.
  void settle(Budget& budget) {
    for (int round = 0; round < kSweeps; ++round) sweep(budget);
  }

  // Moves the model to where label j is on, and every label in conflict with it is off.
  void favour(int32_t j, Budget& budget) {
    field.influence[j] = typical_[j] > 0 ? -kLeastCost / typical_[j] : 0;
    // The first sweep removes its rivals, and the second lets in those that they suppressed.
    sweep(budget, j), sweep(budget, j);
    field.influence[j] = std::min(field.influence[j], lambda);
  }

  // The chance of a label if no pair cost anything.
  double chance_alone(int32_t j) const { return chance_of(lambda * (costs[j] + size_cost(1))); }

  bool has_conflicts() const {
    return std::ranges::any_of(typical_, [](double cost) { return cost > 0; });
  }

  void look_ahead(Look look) {
    const double mean = std::accumulate(field.influence.begin(), field.influence.end(), 0.0) / size();
    const double sized = size_cost(std::accumulate(field.chance.begin(), field.chance.end(), 0.0));
    double total_later = 0;
    for (int32_t j = size() - 1; j >= 0; --j) {
      outlook[j] = rest * total_later;
      for (const Link& link : later(j)) outlook[j] += link.change * influence[link.other];
      influence[j] = field.influence[j];
      if (look == Look::kCautious) influence[j] = kCautiousStrength * std::lerp(influence[j], mean, kCautiousBlend);
      if (look == Look::kBackward && typical_[j] > 0) {
        const double log_odds = -lambda * (costs[j] + sized) - outlook[j];
        influence[j] = (softplus(log_odds) - softplus(log_odds - lambda * typical_[j])) / typical_[j];
      }
      total_later += influence[j];
    }
  }

  double size_cost(double on) const {
    return size_costs[static_cast<size_t>(std::clamp<double>(on, 0, size_costs.size() - 1))];
  }

  // Updates the chance of each label but `fixed`, given the others', and returns the expected excess.
  double sweep(Budget& budget, int32_t fixed = -1) {
    auto& [chance, beside, modelled] = field;
    double all_influence = 0, all_beside = 0, on = 0, excess = 0;
    for (int32_t j = 0; j < size(); ++j) all_influence += modelled[j], all_beside += beside[j], on += chance[j];
    for (int32_t j = 0; j < size(); ++j) {
      if (j == fixed) continue;
      all_influence -= modelled[j], all_beside -= beside[j], on -= chance[j];
      double pressure = rest * all_influence, pairs = rest * all_beside;
      for (int64_t k = starts_[j]; k < starts_[j + 1]; ++k) {
        pressure += links_[k].change * modelled[links_[k].other];
        pairs += links_[k].change * beside[links_[k].other];
      }
      const double whole = std::floor(on), sized = std::lerp(size_cost(whole), size_cost(whole + 1), on - whole);
      const double p = chance_of(lambda * (costs[j] + sized) + pressure);
      const double spared = typical_[j] > 0 ? std::exp(-lambda * typical_[j]) : 1, remaining = 1 - p + p * spared;
      chance[j] = p;
      modelled[j] = typical_[j] > 0 ? -std::log(remaining) / typical_[j] : 0;
      beside[j] = p * spared / remaining;
      all_influence += modelled[j], all_beside += beside[j], on += p;
      excess += p * (std::max(costs[j], 0.0) + (pairs + sized) / 2) + (1 - p) * std::max(-costs[j], 0.0);
      budget.spend(kStepsPerUpdate + starts_[j + 1] - starts_[j]);
    }
    return excess;
  }

 private:
  // These constants steer the sampler. The weights correct for any values, so they change its variance and not its
  // mean. Lambda times the slack is sought from 1 / kLambdaMargin, where all members weigh the same, to kLambdaMargin a
  // label.
  static constexpr double kLambdaMargin = 100;
  // That many halvings of the range of log lambda fix it to within 1%. The model then settles in a few sweeps.
  static constexpr int kHalvings = 13, kSweeps = 3;
  // The cautious look ahead moves each label's influence this far towards the mean, and scales it down. Both are
  // empirical values.
  static constexpr double kCautiousBlend = 0.7, kCautiousStrength = 0.45;
  // Updating a label takes two exponentials and a logarithm, which cost about as much as this many links.
  static constexpr int kStepsPerUpdate = 40;
  // Between these, exp does not overflow and a label's chance stays below 1, so that the log of the rest is finite.
  static constexpr double kLeastCost = -30, kMostCost = 700;

  static double chance_of(double cost) { return 1 / (1 + std::exp(std::clamp(cost, kLeastCost, kMostCost))); }
  static double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

  const Interactions& mu_;
  std::vector<int32_t> place_;
  std::vector<Link> links_;
  std::vector<int64_t> starts_, middles_;
  std::vector<double> typical_;  // The usual cost of a label's costly pairs.
};

}  // namespace conformal
