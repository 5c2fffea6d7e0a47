// One run of sequential Monte Carlo over the labels: an unbiased estimate of the number of members.
#pragma once

#include <array>
#include <bit>
#include <vector>

#include "modes.h"
#include "population.h"

namespace conformal {

class Particles : Population {
 public:
  static constexpr int32_t kJointLabels = 10;

  // After the tilt has changed. The likeliest labels are drawn jointly, from all their combinations: one at a time,
  // the first of two confident rivals would always win.
  void prepare(const Tilt& tilt) {
    joint_labels_ = std::min(tilt.size(), kJointLabels);
    joint_excess_.assign(1, 0), joint_weights_.assign(1, 0);
    for (int32_t j = 0; j < joint_labels_; ++j) {
      std::array<double, kJointLabels> pairs;
      pairs.fill(tilt.rest);
      for (const auto& link : tilt.earlier(j)) pairs[link.other] += link.change;
      for (uint32_t set = 0; set < 1u << j; ++set) {
        double field = 0;
        for (uint32_t left = set; left; left &= left - 1) field += pairs[std::countr_zero(left)];
        const double on = std::max(tilt.costs[j], 0.0) + field + tilt.size_cost(std::popcount(set));
        const double off = std::max(-tilt.costs[j], 0.0), log_weight = joint_weights_[set] + tilt.influence[j] * field;
        joint_excess_.push_back(joint_excess_[set] + on);
        joint_weights_.push_back(log_weight - tilt.lambda * on - tilt.outlook[j]);
        joint_excess_[set] += off;
        joint_weights_[set] = log_weight - tilt.lambda * off;
      }
    }
    joint_log_total_ = normalise(joint_weights_);
    states_.resize(tilt.size() / 8 + 1);
  }

  // With `modes`, only the members that are assigned to `mode` count.
  SizeRun run(const Tilt& tilt, uint64_t seed, Budget& budget, const Modes* modes = nullptr, size_t mode = 0) {
    random_ = seed;
    draw(joint_weights_);
    for (int p = 0; p < kCount; ++p) {
      excess_[p] = joint_excess_[drawn_[p]], on_[p] = std::popcount(drawn_[p]);
      for (int32_t j = 0; j < joint_labels_; j += 8) states_[j / 8][p] = static_cast<uint8_t>(drawn_[p] >> j);
    }
    log_weights_.fill(0), factors_.fill(1);
    double log_total = joint_log_total_;
    // Resampling copies every earlier label, so it happens a bounded number of times.
    const int32_t between_checks = std::max(8, tilt.size() / 32);
    for (int32_t j = joint_labels_; j < tilt.size(); ++j) {
      decide(tilt, j, static_cast<uint32_t>(next_random()));
      log_total -= tilt.lambda * std::max(-tilt.costs[j], 0.0);
      budget.spend(kCount + 8 * std::ssize(tilt.earlier(j)));
      if (j % kBetweenFolds == 0 || j % between_checks == 0) fold_factors();
      if (j % between_checks == 0) log_total += resample_if_uneven(tilt.links() > 0 || modes ? j : 0);
    }
    fold_factors();
    if (modes) keep_only(tilt, *modes, mode, budget);
    return finish(tilt.lambda, tilt.slack, log_total);
  }

 private:
  static constexpr int32_t kBetweenFolds = 512;

  void keep_only(const Tilt& tilt, const Modes& modes, size_t mode, Budget& budget) {
    for (int p = 0; p < kCount; ++p) {
      labels_.clear();
      for (int32_t first = 0; first < tilt.size(); first += 8) {
        for (unsigned left = states_[first / 8][p]; left; left &= left - 1) {
          // The last byte may hold bits of an earlier row.
          if (const int32_t j = first + std::countr_zero(left); j < tilt.size()) labels_.push_back(j);
        }
      }
      if (modes.likeliest(labels_) != mode) log_weights_[p] = -INFINITY;
      budget.spend(tilt.size() / 8 + modes.size() * labels_.size());
    }
  }

  // Draws label j for every particle, looking ahead by the mean-field model, and corrects the weights for that.
  CONFORMAL_VECTORISED void decide(const Tilt& tilt, int32_t j, uint32_t seed) {
    Values pairs, sized{};
    for (int p = 0; p < kCount; ++p) pairs[p] = tilt.rest * on_[p];
    add_links(tilt.earlier(j), pairs);
    if (tilt.size_costs.size() > 1) {
      for (int p = 0; p < kCount; ++p) sized[p] = tilt.size_cost(on_[p]);
    }
    const double cost = tilt.costs[j], lambda = tilt.lambda, outlook = tilt.outlook[j], influence = tilt.influence[j];
    const double if_on = std::max(cost, 0.0), if_off = std::max(-cost, 0.0);
    Values chosen;
    for (int p = 0; p < kCount; ++p) {
      const double field = pairs[p] + sized[p], log_odds = -lambda * (cost + field) - outlook;
      const double small = exp_negative(-std::abs(log_odds));
      const bool on = uniform(seed + p) * (1 + small) < (log_odds > 0 ? 1 : small);
      factors_[p] *= 1 + small;
      log_weights_[p] += (log_odds > 0 ? log_odds : 0) + influence * pairs[p];
      excess_[p] += on ? if_on + field : if_off;
      chosen[p] = on ? 1 : 0;
      on_[p] += chosen[p];
    }
    store(j, chosen);
  }

  // Products of factors up to 2 save a logarithm for each draw.
  CONFORMAL_VECTORISED void fold_factors() {
    for (int p = 0; p < kCount; ++p) log_weights_[p] += log_positive(factors_[p]), factors_[p] = 1;
  }

  int32_t joint_labels_ = 0;
  double joint_log_total_ = 0;
  std::vector<double> joint_excess_, joint_weights_;
  std::vector<int32_t> labels_;
  Values factors_{};
};

}  // namespace conformal
