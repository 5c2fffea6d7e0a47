// The neighbour searches against a sort, and the covariance kernels against each other, on every instruction set.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "regression/native/factors.h"
#include "regression/native/kd_tree.h"
#include "regression/native/scan.h"

using namespace conformal;

namespace {

enum Kind { kNormal, kOffset, kLattice, kIdentical, kOutliers, kKinds };

void expect(bool holds, std::string_view what) {
  if (holds) return;
  std::fprintf(stderr, "wrong result: %s\n", what.data());
  std::exit(1);
}

// Exactly as long as its values, so that the address sanitizer sees any read beyond them.
std::vector<double> draw(int kind, int64_t size, std::mt19937& random) {
  std::vector<double> values(size);
  for (double& value : values) {
    value = std::normal_distribution<>()(random);
    if (kind == kOffset) value += 1e7;
    if (kind == kLattice) value = std::round(value);
    if (kind == kIdentical) value = 0.1;
    if (kind == kOutliers && random() % 50 == 0) value *= size < 200 ? 1e140 : 1e30;
  }
  return values;
}

std::vector<int32_t> nearest_by_sorting(Matrix points, Matrix queries, int64_t k) {
  std::vector<int32_t> nearest;
  for (int64_t query = 0; query < queries.rows; ++query) {
    std::vector<KdTree::Neighbor> all;
    for (int32_t at = 0; at < points.rows; ++at) {
      all.emplace_back(squared_distance(queries[query], points[at], points.columns), at);
    }
    std::partial_sort(all.begin(), all.begin() + k, all.end());
    for (int64_t at = 0; at < k; ++at) nearest.push_back(all[at].second);
    std::sort(nearest.end() - k, nearest.end());
  }
  return nearest;
}

void check_searches(int kind, int64_t n, int64_t d, int64_t k, int64_t rows, std::mt19937& random) {
  const auto point_values = draw(kind, n * d, random), query_values = draw(kind, rows * d, random);
  const Matrix points{point_values.data(), n, d}, queries{query_values.data(), rows, d};
  const auto expected = nearest_by_sorting(points, queries, k);
  for (const bool pairs : {false, true}) {
    const ScanIndex index(points, pairs);
    for (const Kernels& kernels : available_kernels()) {
      if (pairs && !kernels.sift_pairs) continue;
      std::vector<int32_t> found(rows * k);
      Scan(index, kernels, k, Scan::block_size(rows, d, k, 1)).nearest(queries, found.data());
      expect(found == expected, kernels.name);
    }
  }
  const KdTree tree(points);
  std::vector<KdTree::Neighbor> heap;
  std::vector<int32_t> found(rows * k);
  for (int64_t row = 0; row < rows; ++row) tree.nearest(queries[row], k, heap, &found[row * k]);
  expect(found == expected, "tree");
}

// Under their own sample covariance, the squared distances of k rows from their mean add up to m (k − 1).
void check_covariance(int64_t k, int64_t m, std::mt19937& random) {
  const auto values = draw(kNormal, k * m, random);
  std::vector<int32_t> all(k);
  std::iota(all.begin(), all.end(), 0);
  std::vector<double> scratch, factor(m * m), other(m * m), mean(m), solved(m), zero(m * m);
  portable::kKernels.covariance({values.data(), k, m}, all.data(), k, scratch, factor.data());
  for (const Kernels& kernels : available_kernels()) {
    kernels.covariance({values.data(), k, m}, all.data(), k, scratch, other.data());
    expect(other == factor, "the same covariance on every instruction set");
  }
  blend_and_factor(factor.data(), m, 1, zero.data(), 0);
  for (int64_t at = 0; at < k * m; ++at) mean[at % m] += values[at] / k;
  double total = 0;
  for (int64_t row = 0; row < k; ++row) {
    double squared;
    whitened_norms<1>(factor.data(), mean.data(), m, &values[row * m], solved.data(), &squared);
    total += squared;
  }
  expect(std::abs(total / (m * (k - 1)) - 1) < 1e-9, "distances");
}

}  // namespace

int main() {
  std::mt19937 random(0);
  for (int kind = 0; kind < kKinds; ++kind) {
    check_searches(kind, 1, 1, 1, 1, random);
    check_searches(kind, 33, 130, 33, Scan::kLargestBlock, random);
    check_searches(kind, 3001, 1, 1, 13, random);
    check_searches(kind, 3001, 5, 40, 13, random);
    check_searches(kind, 3001, 2, 700, 3, random);
  }
  for (int64_t m : {1, 2, 3, 7, 8, 9, 17}) {
    for (int64_t k : {20, 64, 129}) check_covariance(k, m, random);
  }
}
