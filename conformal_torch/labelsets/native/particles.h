// One run of sequential Monte Carlo over the labels: an unbiased estimate of the number of members.
#pragma once

#include <array>
#include <bit>
#include <numeric>
#include <vector>

#include "elementary.h"
#include "tilt.h"

namespace conformal {

class Particles {
 public:
  static constexpr int kCount = 128;

  struct Run {
    double log_size;
    double mean, variance;  // Of the excess under the tilt.
  };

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

  Run run(const Tilt& tilt, uint64_t seed, Budget& budget) {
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
      if (j % kBetweenFolds == 0) fold_factors();
      if (j % between_checks == 0) log_total += resample_if_uneven(tilt, j);
    }
    return finish(tilt, log_total);
  }

 private:
  static constexpr int32_t kJointLabels = 10, kBetweenFolds = 512;
  using Values = std::array<double, kCount>;
  using States = std::array<uint8_t, kCount>;

  static uint8_t bit_of(int32_t label) { return static_cast<uint8_t>(1 << (label & 7)); }

  // Draws label j for every particle, looking ahead by the mean-field model, and corrects the weights for that.
  CONFORMAL_VECTORISED void decide(const Tilt& tilt, int32_t j, uint32_t seed) {
    Values pairs, sized{};
    for (int p = 0; p < kCount; ++p) pairs[p] = tilt.rest * on_[p];
    // Links of one cost, which under the never-together mu is all of them, are counted in bytes and priced once.
    for (auto links = tilt.earlier(j); !links.empty();) {
      const double change = links[0].change;
      States met{};
      size_t taken = 0;
      for (; taken < std::min<size_t>(links.size(), UINT8_MAX) && links[taken].change == change; ++taken) {
        const States& other = states_[links[taken].other / 8];
        const uint8_t bit = bit_of(links[taken].other);
        for (int p = 0; p < kCount; ++p) met[p] += (other[p] & bit) != 0;
      }
      for (int p = 0; p < kCount; ++p) pairs[p] += change * met[p];
      links = links.subspan(taken);
    }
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
    States& states = states_[j / 8];
    const int bit = bit_of(j);
    for (int p = 0; p < kCount; ++p) states[p] = (states[p] & (bit - 1)) | static_cast<int32_t>(chosen[p] * bit);
  }

  // Products of factors up to 2 save a logarithm for each draw.
  CONFORMAL_VECTORISED void fold_factors() {
    for (int p = 0; p < kCount; ++p) log_weights_[p] += log_positive(factors_[p]), factors_[p] = 1;
  }

  // Returns the log of the mean weight that it took out.
  double resample_if_uneven(const Tilt& tilt, int32_t last) {
    fold_factors();
    Values weights = log_weights_;
    const double log_mean = normalise(weights) - std::log(kCount);
    double squares = 0;
    for (double weight : weights) squares += weight * weight;
    if (squares * kCount < 1.5) return 0;
    draw(weights);
    const auto copy_drawn = [&](auto& values) {
      const auto old = values;
      for (int p = 0; p < kCount; ++p) values[p] = old[drawn_[p]];
    };
    copy_drawn(excess_), copy_drawn(on_);
    if (tilt.links() > 0) std::for_each_n(states_.begin(), last / 8 + 1, copy_drawn);
    log_weights_.fill(0);
    return log_mean;
  }

  Run finish(const Tilt& tilt, double log_total) {
    fold_factors();
    Values weights = log_weights_, members;
    normalise(weights);
    Run run{-INFINITY, 0, 0};
    for (int p = 0; p < kCount; ++p) run.mean += weights[p] * excess_[p];
    bool any = false;
    for (int p = 0; p < kCount; ++p) {
      run.variance += weights[p] * (excess_[p] - run.mean) * (excess_[p] - run.mean);
      members[p] = excess_[p] <= tilt.slack ? log_weights_[p] + tilt.lambda * excess_[p] : -INFINITY;
      any |= excess_[p] <= tilt.slack;
    }
    if (any) run.log_size = log_total + normalise(members) - std::log(kCount);
    return run;
  }

  // Turns log weights into shares, and returns the log of their sum.
  CONFORMAL_VECTORISED static double normalise(std::span<double> weights) {
    const double largest =
        std::reduce(weights.begin(), weights.end(), weights[0], [](double a, double b) { return std::max(a, b); });
    for (double& weight : weights) weight = exp_negative(weight - largest);
    double total = 0;
    for (double weight : weights) total += weight;
    for (double& weight : weights) weight *= 1 / total;
    return largest + log_positive(total);
  }

  // Systematic resampling.
  void draw(std::span<const double> shares) {
    const double offset = uniform(static_cast<uint32_t>(next_random()));
    uint32_t index = 0;
    double reached = shares[0];
    for (int p = 0; p < kCount; ++p) {
      while (reached * kCount < p + offset && index + 1 < shares.size()) reached += shares[++index];
      drawn_[p] = index;
    }
  }

  // Hashes of a counter: the same numbers on every machine, and they vectorise.
  uint64_t next_random() {
    uint64_t x = random_ += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  static double uniform(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return (static_cast<int32_t>(x ^ x >> 16) + 0.5) * 0x1p-32 + 0.5;
  }

  uint64_t random_ = 0;
  int32_t joint_labels_ = 0;
  double joint_log_total_ = 0;
  std::vector<double> joint_excess_, joint_weights_;
  std::vector<States> states_;  // A bit for each label, so that resampling copies eight at a time.
  Values excess_{}, on_{}, log_weights_{}, factors_{};
  std::array<uint32_t, kCount> drawn_{};
};

}  // namespace conformal
