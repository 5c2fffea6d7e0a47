// conformal_torch.regression._neighbors: neighbours, their covariances, and distances under those. See the .pyi file.
#include <stdexcept>

#include "factors.h"
#include "kd_tree.h"
#include "python.h"
#include "scan.h"

namespace conformal {
namespace {

const Kernels kFastest = available_kernels().front();

Matrix matrix(const In<double, 2>& array) {
  return {array.data(), static_cast<int64_t>(array.shape(0)), static_cast<int64_t>(array.shape(1))};
}

void require(bool holds) {
  if (!holds) throw std::invalid_argument("the arrays' shapes do not fit together");
}

// An index, with the array that it refers to.
template <class Index>
struct Held {
  explicit Held(In<double, 2> array, auto... options) : points(checked(array)), index(matrix(points), options...) {}

  static In<double, 2> checked(In<double, 2> array) {
    require(array.size() > 0 && array.shape(0) < (1u << 31) - 1024);
    return array;
  }

  int64_t checked_k(const In<double, 2>& queries, const Out<int32_t, 2>& out) const {
    require(queries.shape(1) == points.shape(1) && out.shape(0) == queries.shape(0));
    require(out.shape(1) > 0 && out.shape(1) <= points.shape(0));
    return out.shape(1);
  }

  In<double, 2> points;
  Index index;
};

void make_scan(Held<ScanIndex>* held, In<double, 2> points, bool pairs) {
  new (held) Held<ScanIndex>(points, pairs && kFastest.sift_pairs);
}

void scan_nearest(const Held<ScanIndex>& held, In<double, 2> array, Out<int32_t, 2> out, int threads) {
  const Matrix queries = matrix(array);
  const int64_t k = held.checked_k(array, out);
  const int64_t size = Scan::block_size(queries.rows, held.index.frame.words, k, std::max(threads, 1));
  share_rows_without_gil((queries.rows + size - 1) / size, threads, [&](Worker& worker) {
    Scan scan(held.index, kFastest, k, size);
    for (int64_t block; worker.next(block); worker.check()) {
      const int64_t first = block * size, rows = std::min(size, queries.rows - first);
      scan.nearest({queries[first], rows, queries.columns}, out.data() + first * k);
    }
  });
}

void tree_nearest(const Held<KdTree>& held, In<double, 2> array, Out<int32_t, 2> out, int threads) {
  const Matrix queries = matrix(array);
  const int64_t k = held.checked_k(array, out);
  share_rows_without_gil(queries.rows, threads, [&](Worker& worker) {
    std::vector<KdTree::Neighbor> heap;
    for (int64_t row; worker.next(row);) held.index.nearest(queries[row], k, heap, out.data() + row * k);
  });
}

void covariance(In<double, 2> array, Out<double, 2> out) {
  const Matrix rows = matrix(array);
  require(array.size() > 0 && out.shape(0) == array.shape(1) && out.shape(1) == array.shape(1));
  std::vector<int32_t> all(rows.rows);
  std::iota(all.begin(), all.end(), 0);
  std::vector<double> scratch;
  kFastest.covariance(rows, all.data(), rows.rows, scratch, out.data());
}

void local_factors(In<double, 2> array, In<int32_t, 2> neighbors, double weight, In<double, 2> base, double ridge,
                   Out<double, 3> out, int threads) {
  const Matrix residuals = matrix(array);
  const size_t m = residuals.columns, k = neighbors.shape(1);
  require(k > 0 && base.shape(0) == m && base.shape(1) == m);
  require(out.shape(0) == neighbors.shape(0) && out.shape(1) == m && out.shape(2) == m);
  share_rows_without_gil(neighbors.shape(0), threads, [&](Worker& worker) {
    std::vector<double> scratch;
    for (int64_t row; worker.next(row);) {
      double* const factor = out.data() + row * m * m;
      kFastest.covariance(residuals, neighbors.data() + row * k, k, scratch, factor);
      blend_and_factor(factor, m, weight, base.data(), ridge);
    }
  });
}

template <class Number>
void squared_distances(In<double, 3> factors, In<double, 2> centres, In<Number, 3> targets, Out<double, 2> out,
                       int threads) {
  constexpr int64_t kShare = 4096, kLanes = 8;
  const size_t rows = targets.shape(0), m = targets.shape(2);
  require((factors.shape(0) == rows || factors.shape(0) == 1) && factors.shape(1) == m && factors.shape(2) == m);
  require(centres.shape(0) == rows && centres.shape(1) == m && out.shape(0) == rows &&
          out.shape(1) == targets.shape(1));
  const int64_t candidates = targets.shape(1), total = out.size(), stride = factors.shape(0) == 1 ? 0 : m * m;
  share_rows_without_gil((total + kShare - 1) / kShare, threads, [&](Worker& worker) {
    std::vector<double> solved(kLanes * m);
    for (int64_t share; worker.next(share);) {
      const int64_t end = std::min(total, (share + 1) * kShare);
      for (int64_t at = share * kShare, row = at / candidates; at < end; ++row) {
        const double *const factor = factors.data() + row * stride, *const centre = centres.data() + row * m;
        const int64_t row_end = std::min(end, (row + 1) * candidates);
        for (; at + kLanes <= row_end; at += kLanes) {
          whitened_norms<kLanes>(factor, centre, m, targets.data() + at * m, solved.data(), out.data() + at);
        }
        for (; at < row_end; ++at) {
          whitened_norms<1>(factor, centre, m, targets.data() + at * m, solved.data(), out.data() + at);
        }
      }
    }
  });
}

}  // namespace
}  // namespace conformal

NB_MODULE(_neighbors, module) {
  using namespace conformal;
  nb::set_leak_warnings(false);  // Python need not free a fitted score before it exits.
  nb::class_<Held<ScanIndex>>(module, "Scan").def("__init__", make_scan).def("nearest", scan_nearest);
  nb::class_<Held<KdTree>>(module, "Tree").def(nb::init<In<double, 2>>()).def("nearest", tree_nearest);
  module.def("covariance", covariance);
  module.def("local_factors", local_factors);
  module.def("squared_distances", squared_distances<double>);
  module.def("squared_distances", squared_distances<float>);
}
