// What the model sees of each label in a block of rows. Fitting and scoring both read it from here.
#pragma once

#include <cmath>
#include <vector>

#include "lanes.h"
#include "model.h"

namespace conformal::learned {

class Features {
 public:
  using OfLabel = std::array<Floats, kFeatures>;

  explicit Features(const Model& model) : model_(model), logits_(model.n_labels()), probabilities_(model.n_labels()) {}

  // Takes up to kLanes rows of outputs. Spare lanes repeat the last row.
  template <class Real>
  void load(const Real* outputs, int rows) {
    const int64_t c = model_.n_labels();
    for (int lane = 0; lane < kLanes; ++lane) {
      const Real* row = outputs + std::min(lane, rows - 1) * c;
      if (model_.probabilities) {
        // The complement is taken before rounding to float, which would lose it.
        for (int64_t label = 0; label < c; ++label) probabilities_[label][lane] = static_cast<float>(1 - row[label]);
      }
      for (int64_t label = 0; label < c; ++label) {
        logits_[label][lane] = static_cast<float>(std::clamp<Real>(row[label], -kMaxOutput, kMaxOutput));
      }
    }
    summarise();
  }

  const Floats& logits(int64_t label) const { return logits_[label]; }

  // Fills in the first kClassFeatures, which take no work.
  void leading(int64_t label, OfLabel& features) const {
    const float commonness = model_.traits[label * kTraits + kCommonnessTrait];
    FOR_LANES(lane) {
      features[kLogit][lane] = logits_[label][lane];
      features[kOne][lane] = 1.0f;
      features[kCommonness][lane] = commonness;
      features[kProbability][lane] = probabilities_[label][lane];
      features[kTopLogit][lane] = top_[lane];
    }
  }

  void of(int64_t label, OfLabel& features) const {
    // Labels that go with this one, or never do, are evidence about it that its own logit may have missed.
    Floats implied, companions, associates, attraction, repulsion;
    implied.set(0), companions.set(0), associates.set(0), attraction.set(0), repulsion.set(0);
    for (int64_t link = model_.links.starts[label]; link < model_.links.starts[label + 1]; ++link) {
      const int32_t other = model_.links.labels[link];
      const float* weights = &model_.link_weights[link * kLinkWeights];
      const float odds = model_.traits[other * kTraits + kLogOddsTrait];
      FOR_LANES(lane) {
        const float probability = probabilities_[other][lane], evidence = logits_[other][lane] - odds;
        implied[lane] += weights[0] * probability;
        companions[lane] += weights[1] * evidence;
        associates[lane] += weights[2] * evidence;
        attraction[lane] += weights[3] * probability;
        repulsion[lane] += weights[4] * probability;
      }
    }
    const float commonness = model_.traits[label * kTraits + kCommonnessTrait];
    const float unseen = model_.traits[label * kTraits + kNeverSeenTrait];
    const Floats& logits = logits_[label];
    leading(label, features);
    FOR_LANES(lane) {
      // Factors are roughly centred, so that the prior on a product says little about the weights of its factors.
      const float z = logits[lane], centred = z + 2.0f, log_implied = quick_log(implied[lane] + 1e-4f) + 3.0f;
      features[kNeverSeen][lane] = unseen;
      features[kLogitBelowMinus6][lane] = larger(-6.0f - z, 0.0f);
      features[kLogitBelowMinus4][lane] = larger(-4.0f - z, 0.0f);
      features[kLogitBelowMinus2][lane] = larger(-2.0f - z, 0.0f);
      features[kLogitAbove0][lane] = larger(z, 0.0f);
      features[kLogitAbove2][lane] = larger(z - 2.0f, 0.0f);
      features[kCommonnessByLogit][lane] = commonness * centred;
      features[kLogExpectedSize][lane] = log_expected_[lane];
      features[kLogExpectedSizeByLogit][lane] = log_expected_[lane] * centred;
      features[kLogImplied][lane] = log_implied;
      features[kLogImpliedByCommonness][lane] = log_implied * commonness;
      features[kLogImpliedByLogit][lane] = log_implied * centred;
      features[kCompanions][lane] = companions[lane];
      features[kAssociates][lane] = associates[lane];
      features[kAttraction][lane] = attraction[lane];
      features[kRepulsion][lane] = repulsion[lane];
    }
  }

 private:
  static constexpr float kMaxOutput = 1e5f, kMaxLogit = 30.0f, kLeastProbability = 1e-9f;

  LANE_KERNEL void summarise() {
    Floats top, expected{};
    top.fill(-kMaxLogit);
    const float scale = model_.scale, shift = model_.shift;
    for (int64_t label = 0; label < model_.n_labels(); ++label) {
      Floats &logits = logits_[label], &probabilities = probabilities_[label];
      if (model_.probabilities) {
        FOR_LANES(lane) {
          logits[lane] =
              quick_log(larger(logits[lane], kLeastProbability) / larger(probabilities[lane], kLeastProbability));
        }
      }
      FOR_LANES(lane) {
        logits[lane] = within(scale * logits[lane] + shift, kMaxLogit);
        probabilities[lane] = sigmoid(logits[lane]);
        top[lane] = larger(top[lane], logits[lane]);
        expected[lane] += probabilities[lane];
      }
    }
    top_ = top;
    FOR_LANES(lane) log_expected_[lane] = quick_log(expected[lane] + 1e-3f);
  }

  const Model& model_;
  std::vector<Floats> logits_, probabilities_;
  Floats top_{}, log_expected_{};
};

}  // namespace conformal::learned
