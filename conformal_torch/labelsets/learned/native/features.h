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

  explicit Features(const Model& model) : model_(model), logits_(model.n_labels()), chances_(model.n_labels()) {}

  // Takes up to kLanes rows of outputs. Spare lanes repeat the last row.
  template <class Real>
  void load(const Real* outputs, int rows) {
    const int64_t c = model_.n_labels();
    for (int lane = 0; lane < kLanes; ++lane) {
      const Real* row = outputs + std::min(lane, rows - 1) * c;
      if (model_.probabilities) {
        // The complement is taken before rounding to float, which would lose it.
        for (int64_t label = 0; label < c; ++label) chances_[label][lane] = static_cast<float>(1 - row[label]);
      }
      for (int64_t label = 0; label < c; ++label) {
        logits_[label][lane] = static_cast<float>(std::clamp<Real>(row[label], -kMaxOutput, kMaxOutput));
      }
    }
    summarise();
  }

  const Floats& logits(int64_t label) const { return logits_[label]; }

  void of(int64_t label, OfLabel& features) const {
    // Labels that go with this one, or never do, are evidence about it that its own logit may have missed.
    Floats implied{}, companions{}, associates{}, attraction{}, repulsion{};
    for (int64_t link = model_.links.starts[label]; link < model_.links.starts[label + 1]; ++link) {
      const int32_t other = model_.links.labels[link];
      const float* weights = &model_.link_weights[link * kLinkWeights];
      const float odds = model_.traits[other * kTraits];
      FOR_LANES(lane) {
        const float chance = chances_[other][lane], evidence = logits_[other][lane] - odds;
        implied[lane] += weights[0] * chance;
        companions[lane] += weights[1] * evidence;
        associates[lane] += weights[2] * evidence;
        attraction[lane] += weights[3] * chance;
        repulsion[lane] += weights[4] * chance;
      }
    }
    const float commonness = model_.traits[label * kTraits + 1], unseen = model_.traits[label * kTraits + 2];
    const Floats logits = logits_[label], chances = chances_[label];
    FOR_LANES(lane) {
      // Factors are roughly centred, so that the prior on a product says little about the weights of its factors.
      const float z = logits[lane], centred = z + 2.0f, log_implied = quick_log(implied[lane] + 1e-4f) + 3.0f;
      features[0][lane] = z;
      features[1][lane] = 1.0f;
      features[2][lane] = commonness;
      features[3][lane] = chances[lane];
      features[4][lane] = top_[lane];
      features[5][lane] = unseen;
      features[6][lane] = larger(-6.0f - z, 0.0f);
      features[7][lane] = larger(-4.0f - z, 0.0f);
      features[8][lane] = larger(-2.0f - z, 0.0f);
      features[9][lane] = larger(z, 0.0f);
      features[10][lane] = larger(z - 2.0f, 0.0f);
      features[11][lane] = commonness * centred;
      features[12][lane] = log_expected_[lane];
      features[13][lane] = log_expected_[lane] * centred;
      features[14][lane] = log_implied;
      features[15][lane] = log_implied * commonness;
      features[16][lane] = log_implied * centred;
      features[17][lane] = companions[lane];
      features[18][lane] = associates[lane];
      features[19][lane] = attraction[lane];
      features[20][lane] = repulsion[lane];
    }
  }

 private:
  static constexpr float kMaxOutput = 1e5f, kMaxLogit = 30.0f, kLeastProbability = 1e-9f;

  LANE_KERNEL void summarise() {
    Floats top, expected{};
    top.fill(-kMaxLogit);
    const float scale = model_.scale, shift = model_.shift;
    for (int64_t label = 0; label < model_.n_labels(); ++label) {
      Floats logits = logits_[label], chances = chances_[label];
      if (model_.probabilities) {
        FOR_LANES(lane) {
          logits[lane] = quick_log(larger(logits[lane], kLeastProbability) / larger(chances[lane], kLeastProbability));
        }
      }
      FOR_LANES(lane) {
        logits[lane] = within(scale * logits[lane] + shift, kMaxLogit);
        chances[lane] = sigmoid(logits[lane]);
        top[lane] = larger(top[lane], logits[lane]);
        expected[lane] += chances[lane];
      }
      logits_[label] = logits;
      chances_[label] = chances;
    }
    top_ = top;
    FOR_LANES(lane) log_expected_[lane] = quick_log(expected[lane] + 1e-3f);
  }

  const Model& model_;
  std::vector<Floats> logits_, chances_;
  Floats top_{}, log_expected_{};
};

}  // namespace conformal::learned
