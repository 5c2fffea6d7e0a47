// Runs each search over a batch of NumPy rows, on several threads and without the GIL.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "lister.h"
#include "mass.h"
#include "minima.h"
#include "python.h"
#include "sizer.h"
#include "unpack.h"

namespace conformal {

class Batch {
 public:
  using Values = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

  Batch(const Interactions& mu, Values values, In<Cost, 1> least_scores, bool probabilities, double power, int threads)
      : mu_(mu),
        values_(values),
        least_scores_(least_scores),
        rows_(values.shape(0)),
        labels_(mu.labels()),
        threads_(threads) {
    require(values.shape(1) == labels_ && least_scores.size() == rows_,
            "values and least_scores do not fit the interactions");
    if (values.dtype() == nb::dtype<float>()) outputs_.floats = static_cast<const float*>(values.data());
    if (values.dtype() == nb::dtype<double>()) outputs_.doubles = static_cast<const double*>(values.data());
    if (values.dtype() == nb::dtype<Cost>()) outputs_.gains = static_cast<const Cost*>(values.data());
    require(rows_ == 0 || outputs_.floats || outputs_.doubles || outputs_.gains, "values have the wrong dtype");
    outputs_.least_scores = least_scores.data();
    outputs_.loss = {probabilities, power};
  }

  Result<double> score(In<bool, 2> target) const {
    require(target.shape(0) == rows_ && target.shape(1) == labels_, "target does not fit the outputs");
    auto scores = new_result<double>({rows_});
    // Starting a thread costs as much as scoring this many labels.
    const auto threads = static_cast<int>(std::min<size_t>(threads_, 1 + rows_ * labels_ / 50'000));
    for_each_row<Combination>(threads, kMaxCost, [&](int64_t row, RowCosts& costs, Combination& scratch, Budget&) {
      scores.data()[row] = to_score(costs.score(target.data() + row * labels_, scratch));
    });
    return scores;
  }

  nb::tuple count(In<double, 1> thresholds, int64_t limit, int64_t steps) const {
    const double* threshold = one_a_row(thresholds);
    auto counts = new_result<int64_t>({rows_});
    auto complete = new_result<bool>({rows_});
    for_each_row<Sizer>(threads_, steps, [&](int64_t row, RowCosts& costs, Sizer& sizer, Budget& budget) {
      std::tie(counts.data()[row], complete.data()[row]) =
          sizer.count(costs, to_threshold(threshold[row]), limit, budget);
    });
    return nb::make_tuple(counts, complete);
  }

  nb::tuple size(In<double, 1> thresholds, bool quick, int64_t steps) const {
    const double* threshold = one_a_row(thresholds);
    auto values = new_result<double>({rows_}), errors = new_result<double>({rows_});
    auto exact = new_result<bool>({rows_});
    for_each_row<Sizer>(threads_, steps, [&](int64_t row, RowCosts& costs, Sizer& sizer, Budget& budget) {
      const LogSize size = sizer.log_size(costs, to_threshold(threshold[row]), quick, budget);
      values.data()[row] = size.value, exact.data()[row] = size.exact, errors.data()[row] = size.standard_error;
    });
    return nb::make_tuple(values, exact, errors);
  }

  nb::tuple minima(std::optional<In<double, 1>> thresholds, std::optional<In<int64_t, 1>> required,
                   int64_t steps) const {
    const double* threshold = thresholds ? one_a_row(*thresholds) : nullptr;
    const int64_t* label = required ? one_a_row(*required) : nullptr;
    auto on = new_result<double>({rows_, labels_}), off = new_result<double>({rows_, labels_});
    auto complete = new_result<bool>({rows_});
    for_each_row<Minima>(threads_, steps, [&](int64_t row, RowCosts& costs, Minima& minima, Budget& budget) {
      require(!label || static_cast<size_t>(label[row]) < labels_, "a required label is out of range");
      if (label) costs.require(static_cast<Label>(label[row]));
      const auto up_to = threshold ? std::optional(to_threshold(threshold[row])) : std::nullopt;
      complete.data()[row] = minima.run(costs, up_to, budget, on.data() + row * labels_, off.data() + row * labels_);
    });
    return nb::make_tuple(on, off, complete);
  }

  Result<double> log_mass_bound(int64_t steps) const {
    auto bounds = new_result<double>({rows_});
    for_each_row<MassBound>(threads_, steps, [&](int64_t row, RowCosts& costs, MassBound& mass, Budget& budget) {
      bounds.data()[row] = mass.log_bound(costs, budget);
    });
    return bounds;
  }

  // Throws TooMany as soon as the rows have `too_many` members in all.
  nb::tuple members(In<double, 1> thresholds, size_t limit, const std::string& name, int64_t steps, size_t too_many,
                    bool whole_only) const {
    static const std::map<std::string, Algorithm> algorithms{{"auto", Algorithm::kAuto},
                                                             {"ecp", Algorithm::kEcp},
                                                             {"caecp", Algorithm::kCaecp},
                                                             {"pbecp", Algorithm::kPbecp}};
    const Algorithm algorithm = algorithms.at(name);
    const double* threshold = one_a_row(thresholds);
    auto places = new_result<int64_t>({rows_, 5}), generated = new_result<int64_t>({rows_});
    auto complete = new_result<bool>({rows_}), ranked = new_result<bool>({rows_});
    std::vector<Blocks<Record>> by_thread(std::clamp<size_t>(rows_, 1, std::max(threads_, 1)));
    std::atomic<size_t> threads_started{0}, total{0};
    share_rows_without_gil(rows_, threads_, [&](Worker& worker) {
      Lister lister(mu_, outputs_, too_many, [&] { worker.check(); });
      lister.whole_only = whole_only;
      Blocks<Record> blocks;
      const size_t thread = threads_started++;
      for (int64_t row; worker.next(row);) {
        Budget budget(steps, worker);
        const Listed listed = lister.run(row, to_threshold(threshold[row]), limit, algorithm, budget, blocks);
        if ((total += listed.members) >= too_many) throw TooMany();
        const size_t first = blocks.all.back().size() - listed.members - listed.stems;
        const size_t place[] = {thread, blocks.all.size() - 1, first, listed.members, listed.stems};
        std::ranges::copy(place, places.data() + std::size(place) * row);
        complete.data()[row] = listed.complete, ranked.data()[row] = listed.ranked;
        generated.data()[row] = listed.generated;
      }
      by_thread[thread] = std::move(blocks);
    });
    std::vector<std::vector<Result<int64_t>>> handed(by_thread.size());
    for (size_t thread = 0; thread < by_thread.size(); ++thread) {
      for (Buffer<Record>& block : by_thread[thread].all) {
        handed[thread].push_back(hand_over<int64_t>(std::move(block), {block.size(), 2}));
      }
    }
    return nb::make_tuple(handed, places, complete, ranked, generated);
  }

 private:
  template <class T>
  const T* one_a_row(const In<T, 1>& values) const {
    require(values.size() == rows_, "expected one value for each row");
    return values.data();
  }

  // Each thread has one `Tool`, whose scratch space serves all its rows.
  template <class Tool, class Work>
  void for_each_row(int threads, int64_t steps, Work work) const {
    share_rows_without_gil(rows_, threads, [&](Worker& worker) {
      Tool tool(mu_);
      RowCosts costs;
      for (int64_t row; worker.next(row);) {
        Budget budget(steps, worker);
        outputs_.load(row, mu_, costs);
        work(row, costs, tool, budget);
      }
    });
  }

  const Interactions& mu_;
  Values values_;
  In<Cost, 1> least_scores_;
  Outputs outputs_;
  size_t rows_, labels_;
  int threads_;
};

}  // namespace conformal
