// Python's view of the learned score. _catalogue.pyi documents the calls.
#include <atomic>
#include <utility>
#include <vector>

#include "entry_minima.h"
#include "merge.h"
#include "python.h"

namespace conformal::learned {
namespace {

using Outputs = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
template <class T>
using AnyShape = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;

template <class Array>
auto view(const Array& array) {
  return std::span(array.data(), array.size());
}

void require(bool condition) {
  if (!condition) throw std::invalid_argument("an array has the wrong shape or type");
}

template <class Container>
auto to_numpy(Container values) {
  return hand_over<std::ranges::range_value_t<Container>>(std::move(values), {values.size()});
}

// Views the `starts` and `labels` of a Python object, which has to outlive the view.
Lists lists_of(nb::handle source, int64_t n_labels) {
  const Lists lists{view(nb::cast<In<int64_t, 1>>(source.attr("starts"), false)),
                    view(nb::cast<In<int32_t, 1>>(source.attr("labels"), false))};
  require(lists.valid(n_labels));
  return lists;
}

// A model that keeps its arrays alive.
class Scorer {
 public:
  Scorer(bool probabilities, float scale, float shift, const nb::dict& arrays) {
    const auto floats = [&](const char* name) { return keep<float>(arrays[name]); };
    const Lists links{keep<int64_t>(arrays["link_starts"]), keep<int32_t>(arrays["link_labels"])};
    const Lists entries{keep<int64_t>(arrays["entry_starts"]), keep<int32_t>(arrays["entry_labels"])};
    const Catalogue catalogue{entries, keep<int32_t>(arrays["entry_costs"]), keep<int64_t>(arrays["entry_base_costs"])};
    model = {probabilities,
             scale,
             shift,
             floats("traits"),
             links,
             floats("link_weights"),
             floats("weights"),
             floats("label_weights"),
             keep<int32_t>(arrays["stacked"]),
             floats("stack_weights"),
             floats("class_weights"),
             floats("normaliser"),
             catalogue};
    model.check();
  }

  Model model;

 private:
  template <class T>
  std::span<const T> keep(nb::handle array) {
    AnyShape<T> checked;
    if (!nb::try_cast(array, checked, false)) throw std::invalid_argument(kDamaged);
    arrays_.push_back(nb::borrow(array));
    return view(checked);
  }

  std::vector<nb::object> arrays_;
};

// Calls `visit(state, first row, rows)` for each block of rows, with a `State` that has loaded their outputs.
template <class State, class Visit>
void for_blocks(const Model& model, const Outputs& outputs, int workers, const Visit& visit) {
  const int64_t rows = outputs.shape(0), c = model.n_labels();
  const bool single = outputs.dtype() == nb::dtype<float>();
  require(static_cast<int64_t>(outputs.shape(1)) == c && (single || outputs.dtype() == nb::dtype<double>()));
  share_rows_without_gil((rows + kLanes - 1) / kLanes, workers, [&](Worker& worker) {
    State state(model);
    for (int64_t block; worker.next(block);) {
      const int64_t first = block * kLanes;
      const int count = static_cast<int>(std::min<int64_t>(kLanes, rows - first));
      single ? state.load(static_cast<const float*>(outputs.data()) + first * c, count)
             : state.load(static_cast<const double*>(outputs.data()) + first * c, count);
      visit(state, first, count);
    }
  });
}

Result<float> features(const Scorer& scorer, Outputs outputs, nb::handle combinations) {
  const Lists wanted = lists_of(combinations, scorer.model.n_labels());
  require(wanted.starts.size() == outputs.shape(0) + 1);
  const auto out = new_result<float>({wanted.labels.size(), kFeatures});
  for_blocks<Features>(scorer.model, outputs, 1, [&](const Features& block, int64_t first, int rows) {
    Features::OfLabel found;
    for (int lane = 0; lane < rows; ++lane) {
      for (int64_t cell = wanted.starts[first + lane]; cell < wanted.starts[first + lane + 1]; ++cell) {
        block.of(wanted.labels[cell], found);
        float* line = out.data() + cell * kFeatures;
        for (int feature = 0; feature < kFeatures; ++feature) line[feature] = found[feature][lane];
      }
    }
  });
  return out;
}

Result<float> log_odds(const Scorer& scorer, Outputs outputs) {
  const int64_t c = scorer.model.n_labels();
  const auto out = new_result<float>({outputs.shape(0), outputs.shape(1)});
  for_blocks<Block>(scorer.model, outputs, 1, [&](const Block& block, int64_t first, int rows) {
    for (int lane = 0; lane < rows; ++lane) {
      float* line = out.data() + (first + lane) * c;
      for (int64_t label = 0; label < c; ++label) line[label] = -in_nats(block.label_cost(label, lane));
    }
  });
  return out;
}

Result<float> summaries(const Scorer& scorer, Outputs outputs) {
  const auto out = new_result<float>({outputs.shape(0), kSummaries});
  for_blocks<Block>(scorer.model, outputs, 1, [&](const Block& block, int64_t first, int rows) {
    for (int lane = 0; lane < rows; ++lane) {
      std::ranges::copy(block.summaries(lane), out.data() + (first + lane) * kSummaries);
    }
  });
  return out;
}

// A block, and the memory that one kind of question about it needs.
template <class Helper>
struct BlockWith : Block {
  explicit BlockWith(const Model& model) : Block(model), helper(model) {}
  Helper helper;
};

// One pass over a batch. Each answer begins with the costs that the pairwise search needs.
struct Pass {
  const Model& model;
  Outputs outputs;
  int64_t empty_cost, units_per_step;
  int workers;

  size_t rows() const { return outputs.shape(0); }

  // Calls `visit(block, first row, rows)` for each block, and returns the costs.
  template <class State = Block, class Visit>
  nb::tuple run(const Visit& visit) const {
    const size_t c = outputs.shape(1);
    const auto gains = new_result<int64_t>({rows(), c}), least_scores = new_result<int64_t>({rows()});
    for_blocks<State>(model, outputs, workers, [&](State& block, int64_t first, int count) {
      for (int64_t lane = 0, row = first; lane < count; ++lane, ++row) {
        least_scores.data()[row] =
            write_gains(block, lane, empty_cost, units_per_step, view(gains).subspan(row * c, c));
      }
      visit(block, first, count);
    });
    return nb::make_tuple(gains, least_scores);
  }

  nb::tuple score(In<bool, 2> target) const {
    require(target.shape(0) == rows() && target.shape(1) == outputs.shape(1));
    const auto scores = new_result<double>({rows()});
    const nb::tuple costs = run([&](const Block& block, int64_t first, int count) {
      std::vector<int32_t> labels;
      for (int lane = 0; lane < count; ++lane) {
        labels.clear();
        for (int32_t label = 0; label < model.n_labels(); ++label) {
          if (target(first + lane, label)) labels.push_back(label);
        }
        const int64_t entry = model.catalogue.find(labels);
        scores.data()[first + lane] = entry < 0 ? kNever : in_nats(block.entry_score(entry, lane));
      }
    });
    return nb::make_tuple(costs, scores);
  }

  nb::tuple lowest() const {
    const auto scores = new_result<double>({rows()});
    const nb::tuple costs = run([&](const Block& block, int64_t first, int count) {
      const Integers lowest = block.lowest_entry_costs();
      for (int lane = 0; lane < count; ++lane) {
        scores.data()[first + lane] = block.n_entries() ? in_nats(block.normaliser(lane) + lowest[lane]) : kNever;
      }
    });
    return nb::make_tuple(costs, scores);
  }

  nb::tuple added_mass() const {
    const auto logs = new_result<double>({rows()});
    const nb::tuple costs = run([&](const Block& block, int64_t first, int count) {
      std::copy_n(log_added_mass(block).begin(), count, logs.data() + first);
    });
    return nb::make_tuple(costs, logs);
  }

  nb::object members(In<double, 1> thresholds, int64_t limit, size_t most) const {
    require(limit >= 0 && thresholds.size() == rows());
    std::vector<int64_t> added(rows()), starts(rows() + 1);
    std::atomic<size_t> total = 0;
    std::vector<Buffer<Hit>> of_block((rows() + kLanes - 1) / kLanes);
    const nb::tuple costs = run<BlockWith<Hits>>([&](BlockWith<Hits>& block, int64_t first, int count) {
      if (total > most) return;
      block.helper.find(block, Limits(block, view(thresholds).subspan(first, count)), limit);
      Buffer<Hit>& kept = of_block[first / kLanes];
      kept = Buffer<Hit>(block.helper.most());
      for (int lane = 0; lane < count; ++lane) {
        starts[first + lane + 1] = block.helper.take_best(lane, kept);
        added[first + lane] = block.helper.added(lane);
      }
      total += kept.size();
    });
    if (total > most) return nb::none();
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    const auto entries = new_result<int32_t>({static_cast<size_t>(starts.back())});
    const auto scores = new_result<double>({entries.size()});
    for (size_t place = 0; Buffer<Hit>& hits : of_block) {
      for (const Hit& hit : std::exchange(hits, {}))
        entries.data()[place] = hit.entry, scores.data()[place++] = hit.score();
    }
    return nb::make_tuple(costs, to_numpy(std::move(added)), to_numpy(std::move(starts)), entries, scores);
  }

  nb::tuple minima(In<double, 1> thresholds, In<int64_t, 1> required, In<bool, 1> banned) const {
    const size_t c = outputs.shape(1);
    require(thresholds.size() == rows() && required.size() == rows() && (banned.size() == 0 || banned.size() == c));
    const auto on = new_result<double>({rows(), c}), off = new_result<double>({rows(), c});
    const nb::tuple costs = run<BlockWith<EntryMinima>>([&](BlockWith<EntryMinima>& block, int64_t first, int count) {
      Integers labels{};
      std::copy_n(required.data() + first, count, labels.begin());
      block.helper.find(block, Limits(block, view(thresholds).subspan(first, count)), labels, view(banned));
      for (int64_t lane = 0, row = first; lane < count; ++lane, ++row) {
        block.helper.write(block, lane, view(on).subspan(row * c, c), view(off).subspan(row * c, c));
      }
    });
    return nb::make_tuple(costs, on, off);
  }
};

// Row `r` has the hits from `places[r, 0]` to `places[r, 1]`, and the next `places[r, 2]` members of `base_rows`.
nb::tuple merge_rows(const Scorer& scorer, In<int32_t, 1> entries, In<double, 1> scores, nb::handle base_rows,
                     In<int64_t, 2> places, size_t limit) {
  const Catalogue& catalogue = scorer.model.catalogue;
  const Lists base = lists_of(base_rows, scorer.model.n_labels());
  const auto base_scores = nb::cast<In<double, 1>>(base_rows.attr("scores"));
  require(base.starts.size() == base_scores.size() + 1 && entries.size() == scores.size() && places.shape(1) == 3);
  Members members;
  share_rows_without_gil(places.shape(0), 1, [&](Worker& worker) {
    std::vector<Hit> hits;
    for (int64_t row, first = 0; worker.next(row); first += places(row, 2)) {
      const int64_t count = places(row, 2);
      require(0 <= places(row, 0) && places(row, 1) <= std::ssize(entries) && 0 <= count &&
              first + count <= base.size());
      hits.clear();
      for (int64_t hit = places(row, 0); hit < places(row, 1); ++hit) {
        require(0 <= entries(hit) && entries(hit) < catalogue.entries.size());
        hits.push_back({static_cast<int64_t>(scores(hit) * kStepsPerNat), entries(hit)});
      }
      const Lists of_row{base.starts.subspan(first, count + 1), base.labels};
      merge(catalogue, hits, of_row, view(base_scores).subspan(first, count), limit, members);
    }
  });
  return nb::make_tuple(to_numpy(std::move(members.starts)), to_numpy(std::move(members.labels)),
                        to_numpy(std::move(members.scores)));
}

Result<int64_t> find(const Scorer& scorer, nb::handle combinations) {
  const Lists wanted = lists_of(combinations, scorer.model.n_labels());
  std::vector<int64_t> entries(wanted.size());
  for (int64_t list = 0; list < wanted.size(); ++list) entries[list] = scorer.model.catalogue.find(wanted[list]);
  return to_numpy(std::move(entries));
}

}  // namespace

NB_MODULE(_catalogue, module) {
  nb::set_leak_warnings(false);  // Scores in module-level variables outlive the module, harmlessly.
  module.attr("STEPS_PER_NAT") = kStepsPerNat;
  module.attr("MAX_ENTRY_SIZE") = kMaxEntrySize;
  module.attr("MAX_ENTRY_COST") = kMaxEntryCost;
  module.attr("FEATURES") = int{kFeatures};
  module.attr("LOGIT") = int{kLogit};
  module.attr("ONE") = int{kOne};
  module.attr("NEVER_SEEN") = int{kNeverSeen};
  module.attr("CLASS_FEATURES") = kClassFeatures;
  module.attr("SIZE_CLASSES") = kSizeClasses;
  module.attr("SUMMARIES") = kSummaries;
  nb::class_<Scorer>(module, "Scorer")
      .def(nb::init<bool, float, float, const nb::dict&>())
      .def("features", features)
      .def("log_odds", log_odds)
      .def("summaries", summaries)
      .def("find", find)
      .def("merge", merge_rows);
  nb::class_<Pass>(module, "Pass")
      .def(
          "__init__",
          [](Pass* self, const Scorer& scorer, Outputs outputs, int64_t empty_cost, int64_t units_per_step,
             int workers) { new (self) Pass{scorer.model, outputs, empty_cost, units_per_step, workers}; },
          nb::keep_alive<1, 2>())
      .def("score", &Pass::score)
      .def("lowest", &Pass::lowest)
      .def("added_mass", &Pass::added_mass)
      .def("members", &Pass::members)
      .def("minima", &Pass::minima);
}

}  // namespace conformal::learned
