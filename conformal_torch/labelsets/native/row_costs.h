// Turns one row of a model's outputs into whole-number costs. Scoring and every search start from these.
#pragma once

#include <cmath>
#include <vector>

#include "elementary.h"
#include "interactions.h"

namespace conformal {

// How the error |output - y| becomes a cost: to this power, or by the log loss for a power of 0.
struct Loss {
  bool probabilities;
  double power;
};

// A combination scores least_score + the sum of cost_on(gain) or cost_off(gain) over the labels + its interactions.
struct RowCosts {
  // The score with every label in its cheaper state and no pair counted: a lower bound.
  Cost least_score = 0;
  // What each label costs on, less what it costs off. It includes mu's diagonal unless `load` was told not to.
  std::vector<Cost> gains;

  Label labels() const { return static_cast<Label>(gains.size()); }

  // From then on, the combinations without `label` are out of reach.
  void require(Label label) {
    least_score = std::min(least_score + cost_on(gains[label]), kMaxCost);
    gains[label] = -kMaxCost;
  }

  Cost score(const bool* target, Combination& scratch) const {
    Cost total = least_score;
    scratch.clear();
    for (Label label = 0; label < labels(); ++label) {
      total = capped_sum(total, target[label] ? cost_on(gains[label]) : cost_off(gains[label]));
      if (target[label]) {
        total = capped_sum(total, scratch.interactions(label));
        scratch.add(label);
      }
    }
    return std::min(total, kMaxCost);
  }
};

namespace detail {

// For a whole number from 0 to 2^52. Unlike a cast, this vectorises without AVX-512.
CONFORMAL_INLINED Cost small_whole_number(double value) {
  return std::bit_cast<Cost>(value + 0x1p52) - std::bit_cast<Cost>(0x1p52);
}

// For a cost from 0 to 2^15.
CONFORMAL_INLINED Cost few_units(double cost) { return small_whole_number(std::floor(cost * (1 / kUnit) + 0.5)); }

// For 0 <= cost.
CONFORMAL_INLINED Cost to_units(double cost) {
  const double rough = cost * (1 / kUnit) + 0.5, units = rough < 0x1p60 ? rough : 0x1p60;
  const double high = std::floor(units * 0x1p-32);
  return (small_whole_number(high) << 32) + small_whole_number(std::floor(units - high * 0x1p32));
}

// `costs` maps an output to the costs of its likelier and its less likely state.
template <class Real, class Costs>
CONFORMAL_INLINED Cost fill_gains(const Real* outputs, Label labels, double middle, Cost* gains, Costs costs) {
  Cost least_score = 0;  // No overflow: the likelier state costs at most 1.
  for (Label label = 0; label < labels; ++label) {
    const double output = outputs[label];
    const auto [likely, unlikely] = costs(output);
    const Cost cheap = few_units(likely), extra = std::max<Cost>(to_units(unlikely) - cheap, 0);
    gains[label] = output > middle ? -extra : extra;
    least_score += cheap;
  }
  return least_score;
}

struct Two {
  double likely, unlikely;
};

template <class Real, class Phi>
CONFORMAL_INLINED Cost fill_gains_by_error(const Real* outputs, Label labels, bool probabilities, Cost* gains,
                                           Phi phi) {
  if (probabilities) {
    return fill_gains(outputs, labels, 0.5, gains, [=](double p) {
      const double small = p < 0.5 ? p : 1 - p, large = p < 0.5 ? 1 - p : p;
      return Two{phi(small, large), phi(large, small)};
    });
  }
  return fill_gains(outputs, labels, 0, gains, [=](double logit) {
    const double odds = exp_negative(-std::abs(logit)), large = 1 / (1 + odds), small = odds * large;
    return Two{phi(small, large), phi(large, small)};
  });
}

template <class Real>
CONFORMAL_INLINED Cost gains_of_outputs(const Real* outputs, Label labels, Loss loss, Cost* gains) {
  if (loss.power == 0 && !loss.probabilities) {
    // Softplus, because the sigmoid of a large logit is exactly 1.
    return fill_gains(outputs, labels, 0, gains, [](double logit) {
      const double likely = log_one_plus(exp_negative(-std::abs(logit)));
      return Two{likely, likely + std::abs(logit)};
    });
  }
  // Each phi gets the error and 1 - error, both at full precision.
  if (loss.power == 0)
    return fill_gains_by_error(outputs, labels, loss.probabilities, gains,
                               [](double, double rest) { return -log_positive(rest); });
  if (loss.power == 1)
    return fill_gains_by_error(outputs, labels, loss.probabilities, gains, [](double error, double) { return error; });
  if (loss.power == 2)
    return fill_gains_by_error(outputs, labels, loss.probabilities, gains,
                               [](double error, double) { return error * error; });
  return fill_gains_by_error(outputs, labels, loss.probabilities, gains, [power = loss.power](double error, double) {
    const double cost = exp_negative(power * log_positive(error));
    return error > 0 ? cost : 0;
  });
}

}  // namespace detail

// Fills `gains` without mu's diagonal, and returns the least score.
CONFORMAL_VECTORISED inline Cost gains_of_floats(const float* outputs, Label labels, Loss loss, Cost* gains) {
  return detail::gains_of_outputs(outputs, labels, loss, gains);
}

CONFORMAL_VECTORISED inline Cost gains_of_doubles(const double* outputs, Label labels, Loss loss, Cost* gains) {
  return detail::gains_of_outputs(outputs, labels, loss, gains);
}

// Moves mu's diagonal into the gains, and returns how far that lifts the least score.
CONFORMAL_VECTORISED inline Cost add_diagonal(const Cost* diagonal, Label labels, Cost* gains) {
  // Summed in two halves, which cannot overflow and still vectorises.
  Cost high = 0, low = 0;
  for (Label label = 0; label < labels; ++label) {
    const Cost lift = std::min(diagonal[label], cost_off(gains[label]));
    high += lift >> 30, low += lift & ((1 << 30) - 1);
    gains[label] += diagonal[label];
  }
  return capped_sum(capped_product(1 << 30, high), low);
}

// One batch of rows: outputs as floats or doubles, or gains that are already whole numbers.
struct Outputs {
  const float* floats = nullptr;
  const double* doubles = nullptr;
  const Cost* gains = nullptr;
  const Cost* least_scores = nullptr;
  Loss loss{};

  void load(int64_t row, const Interactions& mu, RowCosts& costs, bool with_diagonal = true) const {
    const Label labels = mu.labels();
    costs.gains.resize(labels);
    Cost* out = costs.gains.data();
    if (floats) costs.least_score = gains_of_floats(floats + row * labels, labels, loss, out);
    if (doubles) costs.least_score = gains_of_doubles(doubles + row * labels, labels, loss, out);
    if (gains) {
      const auto capped = [](Cost cost) { return std::clamp(cost, -kMaxCost, kMaxCost); };
      std::transform(gains + row * labels, gains + (row + 1) * labels, out, capped);
      costs.least_score = capped(least_scores[row]);
    }
    if (with_diagonal)
      costs.least_score = std::min(costs.least_score + add_diagonal(mu.diagonal.data(), labels, out), kMaxCost);
  }
};

}  // namespace conformal
