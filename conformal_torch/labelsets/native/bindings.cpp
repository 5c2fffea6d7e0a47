// The extension conformal_torch.labelsets._search. It takes plain arrays and does not link libtorch.
#include "batch.h"
#include "pairs_seen.h"

namespace conformal {
namespace {

// Keeps the arrays that its `Interactions` view alive.
struct OwnedInteractions {
  In<Cost, 1> diagonal;
  Cost rest;
  In<int64_t, 1> starts;
  In<Label, 1> others;
  In<Cost, 1> values, size_costs;
  Interactions view{span_of(diagonal), rest, span_of(starts), span_of(others), span_of(values), span_of(size_costs)};
};

nb::tuple find_pairs_seen(In<int64_t, 1> starts, In<Label, 1> row_labels, Label labels, int64_t max_pairs) {
  PairsSeen seen;
  share_rows_without_gil(1, 1, [&](Worker& worker) {
    Budget unlimited(kMaxCost, worker);
    seen = pairs_seen(span_of(starts), span_of(row_labels), labels, max_pairs, unlimited);
  });
  return nb::make_tuple(hand_over<int64_t>(std::move(seen.starts), {seen.starts.size()}),
                        hand_over<Label>(std::move(seen.others), {seen.others.size()}));
}

}  // namespace

NB_MODULE(_search, module) {
  nb::set_leak_warnings(false);  // A score in a global variable outlives the module, which is no leak.
  nb::exception<TooMany>(module, "TooMany");
  module.attr("UNIT") = kUnit;
  module.attr("MAX_UNITS") = kMaxCost;
  module.def("pairs_seen", &find_pairs_seen);
  module.def("unpack_scores", &unpack_scores);
  module.def("unpack", &unpack);
  module.def("nested_lists", &nested_lists, nb::arg(), nb::arg(), nb::arg().none());
  module.def("labels_shared", &labels_shared);
  module.def("sum_by_label", &sum_by_label);
  module.def("exp_of_negatives", &exp_of_negatives);
  nb::class_<OwnedInteractions>(module, "Interactions")
      .def("__init__", [](OwnedInteractions* self, In<Cost, 1> diagonal, Cost rest, In<int64_t, 1> starts,
                          In<Label, 1> others, In<Cost, 1> values, In<Cost, 1> size_costs) {
        OwnedInteractions checked{diagonal, rest, starts, others, values, size_costs};
        checked.view.validate();
        new (self) OwnedInteractions(checked);
      });
  nb::class_<Batch>(module, "Batch")
      .def(
          "__init__",
          [](Batch* self, const OwnedInteractions& mu, Batch::Values values, In<Cost, 1> least_scores,
             bool probabilities, double power,
             int threads) { new (self) Batch(mu.view, values, least_scores, probabilities, power, threads); },
          nb::keep_alive<1, 2>())
      .def("score", &Batch::score)
      .def("count", &Batch::count)
      .def("size", &Batch::size)
      .def("minima", &Batch::minima, nb::arg().none(), nb::arg().none(), nb::arg())
      .def("log_mass_bound", &Batch::log_mass_bound)
      .def("members", &Batch::members);
}

}  // namespace conformal
