// Weighted random combinations of a tilt's labels: what both estimates of a set's size work with.
#pragma once

#include <array>
#include <numeric>
#include <vector>

#include "elementary.h"
#include "tilt.h"

namespace conformal {

struct SizeRun {
  double log_size;
  double mean, variance;  // Of the excess under the tilt.
};

class Population {
 public:
  static constexpr int kCount = 128;

 protected:
  using Values = std::array<double, kCount>;
  using States = std::array<uint8_t, kCount>;

  static uint8_t bit_of(int32_t label) { return static_cast<uint8_t>(1 << (label & 7)); }

  // Adds, for each particle, the links whose other label is on.
  CONFORMAL_VECTORISED void add_links(std::span<const Tilt::Link> links, Values& __restrict pairs) const {
    // Links of one cost, which under the never-together mu is all of them, are counted in bytes and priced once.
    while (!links.empty()) {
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
  }

  CONFORMAL_VECTORISED void store(int32_t j, const Values& __restrict chosen) {
    States& states = states_[j / 8];
    const int bit = bit_of(j);
    for (int p = 0; p < kCount; ++p) states[p] = (states[p] & ~bit) | static_cast<int32_t>(chosen[p] * bit);
  }

  // Returns the log of the mean weight that it took out. The states of labels after `last` are not kept.
  double resample_if_uneven(int32_t last) {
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
    std::for_each_n(states_.begin(), last / 8 + 1, copy_drawn);
    log_weights_.fill(0);
    return log_mean;
  }

  // For particles weighted as exp(-lambda * excess), given the log of that weight's total before `log_weights_`.
  SizeRun finish(double lambda, double slack, double log_total) const {
    if (std::ranges::max(log_weights_) == -INFINITY) return {-INFINITY, slack, 0};
    Values weights = log_weights_, members;
    normalise(weights);
    SizeRun run{-INFINITY, 0, 0};
    for (int p = 0; p < kCount; ++p) run.mean += weights[p] * excess_[p];
    bool any = false;
    for (int p = 0; p < kCount; ++p) {
      run.variance += weights[p] * (excess_[p] - run.mean) * (excess_[p] - run.mean);
      members[p] = excess_[p] <= slack ? log_weights_[p] + lambda * excess_[p] : -INFINITY;
      any |= members[p] > -INFINITY;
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
  std::vector<States> states_;  // A bit for each label, so that resampling copies eight at a time.
  Values excess_{}, on_{}, log_weights_{};
  std::array<uint32_t, kCount> drawn_{};
};

}  // namespace conformal
