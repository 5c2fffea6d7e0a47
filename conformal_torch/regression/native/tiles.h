// The fitting points in float32, laid out for `Kernels::sift`, and how far its values can be from the truth.
#pragma once

#include <cmath>
#include <memory>

#include "kernels.h"

namespace conformal {

// Centres and scales features before they are rounded: far from zero, float32 would keep only the offset.
class Frame {
 public:
  Frame(Matrix points, const std::vector<int32_t>& sample) : centre_(points.columns) {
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

  // Writes the features `stride` apart, and returns their squared norm. That is inf, and the features are zero, for a
  // query so far out that float32 would overflow.
  double place(const double* point, float* out, int64_t stride) const {
    double norm = 0;
    for (size_t feature = 0; feature < centre_.size(); ++feature) {
      const double placed = std::clamp((point[feature] - centre_[feature]) * scale_, -0x1p60, 0x1p60);
      out[feature * stride] = static_cast<float>(placed);
      norm += placed * placed;
    }
    if (norm < 0x1p110) return norm;
    for (size_t feature = 0; feature < centre_.size(); ++feature) out[feature * stride] = 0;
    return kInfinity;
  }

 private:
  std::vector<double> centre_;
  double scale_;
};

class Tiles {
 public:
  // Holds the `chosen` points, or all if that is null.
  Tiles(Matrix points, const Frame& frame, const std::vector<int32_t>* chosen)
      : size_(chosen ? std::ssize(*chosen) : points.rows), stride_((1 + points.columns) * kTile) {
    lines_.resize(count() * stride_ / kTile);
    for (int64_t at = 0; at < count() * kTile; ++at) {
      float* const point = reinterpret_cast<float*>(lines_.data()) + at / kTile * stride_ + at % kTile;
      // NaN keeps the padding of the last tile out of every shortlist.
      *point = at < size_
                   ? static_cast<float>(frame.place(points[chosen ? (*chosen)[at] : at], point + kTile, kTile) / 2)
                   : std::numeric_limits<float>::quiet_NaN();
    }
  }

  int64_t size() const { return size_; }
  int64_t count() const { return (size_ + kTile - 1) / kTile; }
  const float* operator[](int64_t tile) const { return reinterpret_cast<const float*>(lines_.data()) + tile * stride_; }

 private:
  struct alignas(64) Line {
    float values[kTile];
  };

  int64_t size_, stride_;
  std::vector<Line> lines_;
};

// Bounds the rounding error of one query's float32 values.
//
// A value v stands for the squared distance D ≈ |q|² + 2v. Rounding the features and summing d products moves that by
// at most γ(|q| + |x|)², with γ = (d + 8)·2⁻²⁴ and some room to spare. As |x| ≤ |q| + √D, this is at most
// γ(8|q|² + 2D): it depends on the query and the distance alone, so that far-off points loosen nothing.
class Rounding {
 public:
  Rounding() = default;
  Rounding(double norm, int64_t features) : norm_(norm), gamma_((features + 8) * 0x1.1p-24) {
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
