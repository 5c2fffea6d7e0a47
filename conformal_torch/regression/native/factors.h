// Cholesky factors, and distances under them. Every sum has one fixed order, which the GPU's kernels follow too.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace conformal {

// Replaces the lower triangle of the m × m `matrix` with the Cholesky factor of weight · matrix + base, whose diagonal
// is first raised by the share `ridge`. Clears the upper triangle.
inline void blend_and_factor(double* matrix, int64_t m, double weight, const double* base, double ridge) {
  for (int64_t column = 0; column < m; ++column) {
    double* const top = matrix + column * m;
    const double variance = (weight * top[column] + base[column * m + column]) * (1 + ridge);
    double pivot = variance;
    for (int64_t at = 0; at < column; ++at) pivot -= top[at] * top[at];
    // The ridge keeps the true pivot above this floor, so only rounding can reach it.
    top[column] = std::sqrt(std::max(pivot, variance * (ridge / 2)));
    std::fill(top + column + 1, top + m, 0.0);
    for (int64_t row = column + 1; row < m; ++row) {
      double* const below = matrix + row * m;
      double entry = weight * below[column] + base[row * m + column];
      for (int64_t at = 0; at < column; ++at) entry -= below[at] * top[at];
      below[column] = entry / top[column];
    }
  }
}

// |L⁻¹(target − centre)|² of `kLanes` consecutive targets, by forward substitution. `solved` holds kLanes × m numbers.
template <int kLanes, class Number>
void whitened_norms(const double* factor, const double* centre, int64_t m, const Number* targets, double* solved,
                    double* out) {
  double norm[kLanes] = {};
  for (int64_t row = 0; row < m; ++row, factor += m) {
    double rest[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) rest[lane] = targets[lane * m + row] - centre[row];
    for (int64_t at = 0; at < row; ++at) {
      for (int lane = 0; lane < kLanes; ++lane) rest[lane] -= factor[at] * solved[at * kLanes + lane];
    }
    const double reciprocal = 1 / factor[row];
    for (int lane = 0; lane < kLanes; ++lane) {
      const double whitened = solved[row * kLanes + lane] = rest[lane] * reciprocal;
      norm[lane] += whitened * whitened;
    }
  }
  std::copy_n(norm, kLanes, out);
}

}  // namespace conformal
