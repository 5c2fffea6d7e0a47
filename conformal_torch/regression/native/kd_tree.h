// Exact nearest neighbours by a k-d tree, which beats the scan for few features and few neighbours among many points.
#pragma once

#include <numeric>
#include <utility>

#include "kernels.h"

namespace conformal {

class KdTree {
 public:
  // Squared distance and index: the order of these pairs is the order of nearness.
  using Neighbor = std::pair<double, int32_t>;

  explicit KdTree(Matrix points) : features_(points.columns), order_(points.rows) {
    std::iota(order_.begin(), order_.end(), 0);
    build(points, 0, points.rows);
    points_.reserve(points.rows * features_);
    for (int32_t index : order_) points_.insert(points_.end(), points[index], points[index + 1]);
  }

  // Writes the k nearest points by ascending index. Ties go to the lower index.
  void nearest(const double* query, int64_t k, std::vector<Neighbor>& heap, int32_t* out) const {
    heap.assign(k, {std::numeric_limits<double>::infinity(), std::numeric_limits<int32_t>::max()});
    visit(0, query, heap);
    for (int64_t at = 0; at < k; ++at) out[at] = heap[at].second;
    std::sort(out, out + k);
  }

 private:
  static constexpr int32_t kLeafSize = 32;

  // The first child follows its parent. A leaf has no second child.
  struct Node {
    int32_t begin, end, lowest_index, second_child;
  };

  int32_t build(Matrix points, int32_t begin, int32_t end) {
    const int32_t node = nodes_.size();
    const auto first = order_.begin() + begin, last = order_.begin() + end;
    nodes_.push_back({begin, end, *std::min_element(first, last), 0});
    for (int corner = 0; corner < 2; ++corner) boxes_.insert(boxes_.end(), points[*first], points[*first + 1]);
    double *const low = &boxes_[2 * node * features_], *const high = low + features_;
    int64_t widest = 0;
    for (auto at = first; at != last; ++at) {
      for (int64_t feature = 0; feature < features_; ++feature) {
        low[feature] = std::min(low[feature], points[*at][feature]);
        high[feature] = std::max(high[feature], points[*at][feature]);
      }
    }
    for (int64_t feature = 1; feature < features_; ++feature) {
      if (high[feature] - low[feature] > high[widest] - low[widest]) widest = feature;
    }
    if (end - begin > kLeafSize) {
      const int32_t middle = begin + (end - begin) / 2;
      // Duplicates split by index, so that the search can skip the later ones.
      std::nth_element(first, order_.begin() + middle, last, [&](int32_t a, int32_t b) {
        return std::pair(points[a][widest], a) < std::pair(points[b][widest], b);
      });
      build(points, begin, middle);
      const int32_t second_child = build(points, middle, end);
      nodes_[node].second_child = second_child;
    }
    return node;
  }

  // No point of the node comes before this. It rounds as `squared_distance` does, so the bound holds to the last bit.
  Neighbor bound(int32_t node, const double* query) const {
    const double *const low = &boxes_[2 * node * features_], *const high = low + features_;
    double sum = 0;
    for (int64_t feature = 0; feature < features_; ++feature) {
      const double gap = query[feature] - std::clamp(query[feature], low[feature], high[feature]);
      sum += gap * gap;
    }
    return {sum, nodes_[node].lowest_index};
  }

  void visit(int32_t node, const double* query, std::vector<Neighbor>& heap) const {
    if (nodes_[node].second_child == 0) {
      for (int64_t at = nodes_[node].begin; at < nodes_[node].end; ++at) {
        const Neighbor found{squared_distance(query, &points_[at * features_], features_), order_[at]};
        if (found >= heap.front()) continue;
        std::pop_heap(heap.begin(), heap.end());
        heap.back() = found;
        std::push_heap(heap.begin(), heap.end());
      }
      return;
    }
    std::pair near{bound(node + 1, query), node + 1};
    std::pair far{bound(nodes_[node].second_child, query), nodes_[node].second_child};
    if (far < near) std::swap(near, far);
    if (near.first < heap.front()) visit(near.second, query, heap);
    if (far.first < heap.front()) visit(far.second, query, heap);
  }

  int64_t features_;
  std::vector<int32_t> order_;
  std::vector<Node> nodes_;
  std::vector<double> boxes_, points_;
};

}  // namespace conformal
