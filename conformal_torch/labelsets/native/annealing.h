// A slower estimate of the number of members that needs no model: whole combinations are cooled from uniform ones.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "population.h"

namespace conformal {

class Annealing : Population {
 public:
  // Finds the values of lambda to pass through, in strides of half the excess's spread. Returns a rough log size, or
  // nothing if the strides are too many.
  std::optional<double> plan(const Tilt& tilt, int64_t most_strides, uint64_t seed, Budget& budget) {
    start(tilt, seed, budget);
    double log_total = tilt.size() * kLn2;
    for (lambdas_.assign(1, 0); strides() < most_strides;) {
      const SizeRun now = finish(lambdas_.back(), tilt.slack, log_total);
      const double spread = std::sqrt(now.variance);
      if (now.mean - tilt.slack <= spread / 2 || spread < 1) return now.log_size;
      lambdas_.push_back(lambdas_.back() + 0.5 / spread);
      log_total += cool(tilt, lambdas_.end()[-2], lambdas_.back(), budget);
    }
    return std::nullopt;
  }

  int64_t strides() const { return std::ssize(lambdas_) - 1; }

  // Unbiased, and the more precise the more `sweeps` a stride takes.
  double log_size(const Tilt& tilt, int64_t sweeps, uint64_t seed, Budget& budget) {
    start(tilt, seed, budget);
    double log_total = tilt.size() * kLn2, lambda = 0;
    for (int64_t stride = 0; stride < strides(); ++stride) {
      for (int64_t sweep = 1; sweep <= sweeps; ++sweep) {
        const double next = lambdas_[stride] + (lambdas_[stride + 1] - lambdas_[stride]) * sweep / sweeps;
        log_total += cool(tilt, std::exchange(lambda, next), next, budget);
      }
    }
    return finish(lambda, tilt.slack, log_total).log_size;
  }

 private:
  void start(const Tilt& tilt, uint64_t seed, Budget& budget) {
    random_ = seed;
    states_.assign(tilt.size() / 8 + 1, {});
    on_.fill(0), log_weights_.fill(0);
    sweep(tilt, 0, budget);
  }

  double cool(const Tilt& tilt, double from, double to, Budget& budget) {
    for (int p = 0; p < kCount; ++p) log_weights_[p] -= (to - from) * excess_[p];
    const double log_mean = resample_if_uneven(tilt.size() - 1);
    sweep(tilt, to, budget);
    return log_mean;
  }

  // The excess is summed afresh, because updating it would round away a tie with the slack.
  void sweep(const Tilt& tilt, double lambda, Budget& budget) {
    on_later_ = on_;
    on_.fill(0), excess_.fill(0);
    for (int32_t j = 0; j < tilt.size(); ++j) redraw(tilt, j, lambda, static_cast<uint32_t>(next_random()));
    budget.spend(int64_t{kCount} * tilt.size() + 8 * tilt.links());
  }

  // Draws label j for every particle, given all its other labels.
  CONFORMAL_VECTORISED void redraw(const Tilt& tilt, int32_t j, double lambda, uint32_t seed) {
    const States old = states_[j / 8];
    const uint8_t bit = bit_of(j);
    Values earlier, later, chosen;
    for (int p = 0; p < kCount; ++p) {
      on_later_[p] -= (old[p] & bit) != 0;
      earlier[p] = tilt.rest * on_[p], later[p] = tilt.rest * on_later_[p];
    }
    add_links(tilt.earlier(j), earlier), add_links(tilt.later(j), later);
    for (int p = 0; tilt.size_costs.size() > 1 && p < kCount; ++p) {
      earlier[p] += tilt.size_cost(on_[p]);
      later[p] += tilt.size_cost(on_[p] + on_later_[p]) - tilt.size_cost(on_[p]);
    }
    const double cost = tilt.costs[j], if_on = std::max(cost, 0.0), if_off = std::max(-cost, 0.0);
    for (int p = 0; p < kCount; ++p) {
      const double log_odds = -lambda * (cost + earlier[p] + later[p]), small = exp_negative(-std::abs(log_odds));
      const bool on = uniform(seed + p) * (1 + small) < (log_odds > 0 ? 1 : small);
      excess_[p] += on ? if_on + earlier[p] : if_off;
      chosen[p] = on ? 1 : 0;
      on_[p] += chosen[p];
    }
    store(j, chosen);
  }

  std::vector<double> lambdas_;
  Values on_later_{};
};

}  // namespace conformal
