// The costs of a block of rows: of each label, of each catalogue entry, and the normaliser.
//
// Every entry is scored for every row, because the normaliser is a sum over them all. With the rows side by side that
// takes one vector addition for each label of an entry.
#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "features.h"

namespace conformal::learned {

// No entry's cost reaches either.
constexpr int32_t kLeastCost = std::numeric_limits<int32_t>::min(), kMostCost = std::numeric_limits<int32_t>::max();

class Block {
 public:
  explicit Block(const Model& model)
      : model_(model),
        features_(model),
        log_odds_(model.n_labels()),
        costs_(model.n_labels() * (1 + kSizeClasses)),
        entry_costs_(model.catalogue.entries.size()) {}

  template <class Real>
  void load(const Real* outputs, int rows) {
    features_.load(outputs, rows);
    evaluate();
  }

  int64_t n_entries() const { return std::ssize(entry_costs_); }

  // In steps. A combination's score is the normaliser, plus its labels' costs, plus what does not depend on the row.
  int64_t normaliser(int lane) const { return normalisers_[lane]; }
  int32_t label_cost(int64_t label, int lane) const { return costs_[label][lane]; }
  int64_t entry_score(int64_t entry, int lane) const { return normalisers_[lane] + entry_costs_[entry][lane]; }
  const Integers& entry_costs(int64_t entry) const { return entry_costs_[entry]; }

  // The cost of each row's best entry, or kMostCost if there is none.
  LANE_KERNEL Integers lowest_entry_costs() const {
    Integers lowest;
    lowest.fill(kMostCost);
    for (const Integers& costs : entry_costs_) {
      FOR_LANES(lane) lowest[lane] = std::min(lowest[lane], costs[lane]);
    }
    return lowest;
  }

  // What the pairwise search makes of an entry, without the normaliser. It fits in 32 bits if `has_small_base`.
  template <class T>
  void base_costs(int64_t entry, Lanes<T>& costs) const {
    costs.set(static_cast<T>(model_.catalogue.base_costs[entry]));
    for (const int32_t label : model_.catalogue.entries[entry]) {
      FOR_LANES(lane) costs[lane] += costs_[label][lane];
    }
  }
  bool has_small_base(int64_t entry) const {
    return model_.catalogue.base_costs[entry] <= kMaxEntryCost * kStepsPerNat;
  }

  // The first is the normaliser of independent labels, which the model corrects by a weighted sum of them all.
  std::array<float, kSummaries> summaries(int lane) const {
    const float expected = expected_[lane], gap = catalogue_gap(lane);
    return {independent_[lane],
            1.0f,
            expected,
            expected * expected,
            quick_log(expected + 1e-3f),
            concentration_[lane],
            top_[lane],
            softplus(gap + 6.0f),
            softplus(gap + 3.0f),
            softplus(gap),
            softplus(gap - 3.0f)};
  }

 private:
  static int32_t cost_of(float log_odds) {
    return static_cast<int32_t>(within(log_odds, kMaxLabelCost) * -static_cast<float>(kStepsPerNat));
  }

  float catalogue_gap(int lane) const { return quick_log(catalogue_share_[lane] + 1e-26f); }

  LANE_KERNEL void evaluate() {
    weigh_features();
    add_stack();
    cost_labels();
    cost_entries();
    const float lowest = model_.normaliser[kSummaries], highest = model_.normaliser[kSummaries + 1];
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto summary = summaries(lane);
      float correction = 0;
      for (int term = 0; term < kSummaries; ++term) correction += model_.normaliser[term] * summary[term];
      // Held to the range seen in fitting: too low a normaliser on one odd row would make its set enormous.
      correction = larger(correction < highest ? correction : highest, lowest);
      normalisers_[lane] = static_cast<int64_t>(static_cast<double>(summary[0] + correction) * kStepsPerNat);
    }
  }

  void weigh_features() {
    Features::OfLabel features;
    for (int64_t label = 0; label < model_.n_labels(); ++label) {
      features_.of(label, features);
      const float offset = model_.label_weights[2 * label], slope = model_.label_weights[2 * label + 1];
      Floats log_odds;
      FOR_LANES(lane) log_odds[lane] = offset + slope * features[kLogit][lane];
      add<kFeatures>(model_.weights.data(), features, log_odds);
      log_odds_[label].set(log_odds);
    }
  }

  // Four labels at a time, because each addition to one sum has to wait for the one before.
  void add_stack() {
    const Labels stacked = model_.stacked;
    const size_t n = stacked.size();
    for (size_t first = 0; first < n; first += 4) {
      std::array<const float*, 4> weights;
      std::array<Floats*, 4> targets;
      for (size_t k = 0; k < 4; ++k) {
        const size_t place = std::min(first + k, n - 1);
        weights[k] = &model_.stack_weights[place * n], targets[k] = &log_odds_[stacked[place]];
      }
      Floats a = *targets[0], b = *targets[1], c = *targets[2], d = *targets[3];
      for (size_t other = 0; other < n; ++other) {
        const Floats& logits = features_.logits(stacked[other]);
        FOR_LANES(lane) {
          a[lane] += weights[0][other] * logits[lane];
          b[lane] += weights[1][other] * logits[lane];
          c[lane] += weights[2][other] * logits[lane];
          d[lane] += weights[3][other] * logits[lane];
        }
      }
      *targets[0] = a, *targets[1] = b, *targets[2] = c, *targets[3] = d;
    }
  }

  void cost_labels() {
    const int64_t c = model_.n_labels();
    Floats independent{}, expected{}, concentration{}, top;
    top.fill(-kMaxLabelCost);
    Features::OfLabel features;
    for (int64_t label = 0; label < c; ++label) {
      features_.leading(label, features);
      const Floats& log_odds = log_odds_[label];
      FOR_LANES(lane) {
        const float bounded = within(log_odds[lane], kMaxLabelCost), probability = sigmoid(bounded);
        independent[lane] += softplus(bounded);
        expected[lane] += probability;
        concentration[lane] += probability * probability;
        top[lane] = larger(top[lane], bounded);
        costs_[label][lane] = cost_of(bounded);
      }
      for (int size_class = 0; size_class < kSizeClasses; ++size_class) {
        Floats in_class;
        in_class.set(log_odds);
        add<kClassFeatures>(&model_.class_weights[size_class * kClassFeatures], features, in_class);
        Integers& costs = costs_[(1 + size_class) * c + label];
        FOR_LANES(lane) costs[lane] = cost_of(in_class[lane]);
      }
    }
    independent_ = independent, expected_ = expected, concentration_ = concentration, top_ = top;
  }

  template <int Count>
  static void add(const float* weights, const Features::OfLabel& features, Floats& sums) {
    for (int feature = 0; feature < Count; ++feature) {
      FOR_LANES(lane) sums[lane] += weights[feature] * features[feature][lane];
    }
  }

  void cost_entries() {
    const Catalogue& catalogue = model_.catalogue;
    constexpr int32_t kReach = 60 * kStepsPerNat;
    Integers even;  // The cost at which an entry would weigh as much as all combinations of independent labels.
    FOR_LANES(lane) even[lane] = static_cast<int32_t>(within(independent_[lane], kMaxEntryCost) * -kStepsPerNat);
    Floats share{};
    for (int64_t entry = 0; entry < catalogue.entries.size(); ++entry) {
      const Labels labels = catalogue.entries[entry];
      const Integers* costs = &costs_[std::min<size_t>(labels.size(), kSizeClasses) * model_.n_labels()];
      Integers& entry_costs = entry_costs_[entry];
      Integers sums;
      FOR_LANES(lane) sums[lane] = catalogue.costs[entry];
      for (const int32_t label : labels) {
        FOR_LANES(lane) sums[lane] += costs[label][lane];
      }
      FOR_LANES(lane) {
        const int32_t gap = even[lane] - std::clamp(sums[lane], even[lane] - kReach, even[lane] + kReach);
        share[lane] += rough_exp(static_cast<float>(gap) * (1.0f / kStepsPerNat));
        entry_costs[lane] = sums[lane];
      }
    }
    catalogue_share_ = share;
  }

  const Model& model_;
  Features features_;
  std::vector<Floats> log_odds_;
  std::vector<Integers> costs_;  // [1 + kSizeClasses, labels]: in any combination, then in an entry of each class.
  std::vector<Integers> entry_costs_;
  Floats independent_{}, expected_{}, concentration_{}, top_{}, catalogue_share_{};
  std::array<int64_t, kLanes> normalisers_{};
};

}  // namespace conformal::learned
