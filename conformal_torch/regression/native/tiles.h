// The fitting points in few bits, laid out for `Kernels::sift`, and how far its values can be from the truth.
#pragma once

#include <cmath>
#include <memory>

#include "buffer.h"
#include "kernels.h"

namespace conformal {

// Centres and scales features before they are rounded: far from zero, float32 would keep only the offset.
class Frame {
 public:
  Frame(Matrix points, const std::vector<int32_t>& sample, bool pairs)
      : pairs(pairs), words(pairs ? 1 + (points.columns + 1) / 2 : points.columns), centre_(points.columns) {
    // The median, because one wild row would drag a mean away from all the others.
    std::vector<double> column(std::min<size_t>(sample.size(), 64));
    for (int64_t feature = 0; feature < points.columns; ++feature) {
      for (size_t at = 0; at < column.size(); ++at) {
        column[at] = points[sample[at * sample.size() / column.size()]][feature];
      }
      std::nth_element(column.begin(), column.begin() + column.size() / 2, column.end());
      centre_[feature] = column[column.size() / 2];
    }
    std::vector<double> reach(points.columns, 1e-150);
    for (int64_t row = 0; row < points.rows; ++row) {
      for (int64_t feature = 0; feature < points.columns; ++feature) {
        reach[feature] = std::max(reach[feature], std::abs(points[row][feature] - centre_[feature]));
      }
    }
    scale_ = std::ldexp(1.0, 30 - std::ilogb(std::ranges::max(reach)));
  }

  struct Scratch {
    std::vector<float> floats;
    std::vector<int16_t> integers;
  };

  const bool pairs;
  const int64_t words;

  // Writes a point's words `stride` apart, and returns its squared norm. That is inf, and the words are zero, for a
  // query so far out that float32 would overflow.
  double place(const double* point, float* out, int64_t stride, Scratch& scratch) const {
    scratch.floats.resize(centre_.size());
    const double norm = round_to_floats(point, scratch.floats.data());
    if (!pairs) {
      for (int64_t word = 0; word < words; ++word) out[word * stride] = scratch.floats[word];
      return norm;
    }
    scratch.integers.resize(2 * (words - 1));  // A zero completes the last pair.
    round_to_pairs(norm, scratch.floats.data(), scratch.integers.data());
    *out = std::isinf(norm) ? 0 : std::sqrt(norm) / kUnits;
    for (int64_t word = 1; word < words; ++word) {
      std::memcpy(out + word * stride, &scratch.integers[2 * (word - 1)], sizeof(float));
    }
    return norm;
  }

  // A value's error, as `Rounding` takes it. Floats lose 2⁻²⁴ in each of d sums. Pairs are summed exactly, but each
  // feature is off by half a unit. Both have room to spare.
  double gamma() const {
    const double features = centre_.size();
    return pairs ? 1.1 * std::sqrt(features) / (2 * kUnits) + 0x1p-20 : (features + 8) * 0x1.1p-24;
  }

 private:
  // A point is this many of its units long. So a feature fits in 16 bits, and a sum of products in 32.
  static constexpr double kUnits = 32767;

  double round_to_floats(const double* point, float* out) const {
    constexpr size_t kLanes = 4;  // One sum would make every feature wait for the one before.
    double norms[kLanes] = {};
    const auto place_feature = [&](size_t feature, double& norm) {
      const double placed = std::min(std::max((point[feature] - centre_[feature]) * scale_, -0x1p60), 0x1p60);
      out[feature] = static_cast<float>(placed);
      norm += placed * placed;
    };
    size_t done = 0;
    for (; done + kLanes <= centre_.size(); done += kLanes) {
      for (size_t lane = 0; lane < kLanes; ++lane) place_feature(done + lane, norms[lane]);
    }
    for (; done < centre_.size(); ++done) place_feature(done, norms[0]);
    const double norm = norms[0] + norms[1] + norms[2] + norms[3];
    if (norm < 0x1p110) return norm;
    std::fill_n(out, centre_.size(), 0.0f);
    return kInfinity;
  }

  void round_to_pairs(double norm, const float* features, int16_t* out) const {
    // A point too short for its unit to be a float counts as zero, which `Rounding` allows for as underflow.
    const float per_unit = norm > 0x1p-200 ? kUnits / std::sqrt(norm) : 0;
    for (size_t feature = 0; feature < centre_.size(); ++feature) {
      out[feature] = static_cast<int32_t>(features[feature] * per_unit + 32768.5f) - 32768;  // To the nearest.
    }
  }

  std::vector<double> centre_;
  double scale_;
};

class Tiles {
 public:
  // Holds the `chosen` points, or all if that is null.
  Tiles(Matrix points, const Frame& frame, const std::vector<int32_t>* chosen)
      : size_(chosen ? std::ssize(*chosen) : points.rows),
        stride_((1 + frame.words) * kTile),
        memory_(count() * stride_ + kLine / sizeof(float)),
        first_(memory_.begin() + -reinterpret_cast<uintptr_t>(memory_.begin()) % kLine / sizeof(float)) {
    std::fill_n(first_ + (count() - 1) * stride_, stride_, 0.0f);
    Frame::Scratch scratch;
    for (int64_t at = 0; at < count() * kTile; ++at) {
      float* const point = first_ + at / kTile * stride_ + at % kTile;
      // NaN keeps the padding of the last tile out of every shortlist.
      *point =
          at < size_
              ? static_cast<float>(frame.place(points[chosen ? (*chosen)[at] : at], point + kTile, kTile, scratch) / 2)
              : std::numeric_limits<float>::quiet_NaN();
    }
  }

  int64_t size() const { return size_; }
  int64_t count() const { return (size_ + kTile - 1) / kTile; }
  const float* operator[](int64_t tile) const { return first_ + tile * stride_; }

 private:
  static constexpr size_t kLine = 64;  // A load that spans two cache lines takes twice as long.

  int64_t size_, stride_;
  Buffer<float> memory_;
  float* first_;
};

// Bounds the rounding error of one query's float32 values.
//
// A value v stands for the squared distance D ≈ |q|² + 2v. Rounding the features and summing their products moves that
// by at most γ(|q| + |x|)², with the frame's γ. As |x| ≤ |q| + √D, this is at most γ(8|q|² + 2D): it depends on the
// query and the distance alone, so that far-off points loosen nothing.
class Rounding {
 public:
  Rounding() = default;
  Rounding(double norm, double gamma) : norm_(norm), gamma_(gamma) {
    constexpr double kUnderflow = 0x1p-100;
    error_ = gamma_ < 0.05 ? 8 * gamma_ * norm + kUnderflow : kInfinity;
  }

  // No point with a larger value than this is as near as any point with `value` or less.
  float above(float value) const {
    if (std::isinf(error_)) return kInfinity;
    const double farthest = (norm_ + 2.0 * value + error_) / (1 - 2 * gamma_);
    return std::nextafter(static_cast<float>((farthest * (1 + 2 * gamma_) + error_ - norm_) / 2), kInfinity);
  }

  // A point with this value or less is nearer than all points with more than `value`.
  float below(float value) const {
    if (std::isinf(error_)) return -kInfinity;
    const double nearest = (norm_ + 2.0 * value - error_) / (1 + 2 * gamma_);
    return std::nextafter(static_cast<float>((nearest * (1 - 2 * gamma_) - error_ - norm_) / 2), -kInfinity);
  }

  // Values that are closer than this cannot be told apart.
  float resolution() const { return static_cast<float>(error_ / 2); }

 private:
  double norm_ = 0, gamma_ = 0, error_ = 0;
};

}  // namespace conformal
