// What labels cost together: the sparse matrix mu, and a cost for the number of labels.
#pragma once

#include <bit>
#include <span>
#include <stdexcept>
#include <vector>

#include "cost.h"

namespace conformal {

// The layout is that of `Penalty` in penalty.py. It views arrays that the caller keeps alive.
struct Interactions {
  std::span<const Cost> diagonal;
  Cost rest;
  std::span<const int64_t> starts;
  std::span<const Label> others;
  std::span<const Cost> values;
  std::span<const Cost> size_costs;

  Label labels() const { return static_cast<Label>(diagonal.size()); }
  int64_t degree(Label label) const { return starts[label + 1] - starts[label]; }
  int64_t steps_to_look_up(Label label) const { return 1 + std::bit_width(static_cast<uint64_t>(degree(label))); }
  bool has_size_costs() const { return size_costs.back() > 0; }

  // For the label that joins `on` others.
  Cost size_cost(size_t on) const { return size_costs[std::min(on, size_costs.size() - 1)]; }

  Cost pair(Label label, Label other) const {
    const auto end = others.begin() + starts[label + 1];
    const auto found = std::lower_bound(others.begin() + starts[label], end, other);
    return found != end && *found == other ? value(found - others.begin()) : rest;
  }

  // Calls visit(other, cost) for the pairs that `label` lists.
  template <class Visit>
  void for_each_listed(Label label, Visit visit) const {
    for (int64_t k = starts[label]; k < starts[label + 1]; ++k) visit(others[k], value(k));
  }

  // The searches trust these arrays, which may come from a file.
  void validate() const {
    const auto in_range = [](Cost cost) { return 0 <= cost && cost <= kMaxCost; };
    bool sound = labels() > 0 && starts.size() == diagonal.size() + 1 && starts.front() == 0 &&
                 starts.back() == std::ssize(others) && std::ranges::is_sorted(starts) &&
                 (values.empty() || values.size() == others.size()) && in_range(rest) &&
                 std::ranges::all_of(values, in_range) && std::ranges::all_of(diagonal, in_range);
    for (Label label = 0; sound && label < labels(); ++label) {
      Label last = kNoLabel;
      for_each_listed(label, [&](Label other, Cost) {
        sound &= last < other && other < labels() && other != label;
        last = other;
      });
    }
    if (!sound) throw std::invalid_argument("the interaction matrix is damaged");
    if (size_costs.empty() || size_costs[0] != 0 || !std::ranges::is_sorted(size_costs) || !in_range(size_costs.back()))
      throw std::invalid_argument("size costs must start at 0 and never fall");
  }

 private:
  Cost value(int64_t k) const { return values.empty() ? 0 : values[k]; }
};

// A combination that grows label by label, and knows what each label's pairs with it cost.
class Combination {
 public:
  explicit Combination(const Interactions& mu) : mu_(mu) {}

  // Returns the steps that it took.
  int64_t add(Label label) {
    links_.resize(mu_.labels());
    on_.push_back(label);
    links_[label].on = true;
    mu_.for_each_listed(label, [&](Label other, Cost cost) {
      ++links_[other].listed;
      links_[other].cost = capped_sum(links_[other].cost, cost);
    });
    return 1 + mu_.degree(label);
  }

  void clear() {
    for (Label label : on_) {
      links_[label] = {};
      mu_.for_each_listed(label, [&](Label other, Cost) { links_[other] = {}; });
    }
    on_.clear();
  }

  // Of `label` with all the other labels that are on.
  Cost pairs(Label label) const {
    if (on_.empty()) return 0;
    const Link& link = links_[label];
    return capped_sum(link.cost, capped_product(mu_.rest, std::ssize(on_) - link.on - link.listed));
  }

  // What `label` adds, or has added, beyond its own gain.
  Cost interactions(Label label) const { return capped_sum(pairs(label), mu_.size_cost(on_.size() - has(label))); }

  bool has(Label label) const { return !on_.empty() && links_[label].on; }
  const std::vector<Label>& labels() const { return on_; }

 private:
  struct Link {
    Cost cost = 0;
    int32_t listed = 0;
    bool on = false;
  };

  const Interactions& mu_;
  std::vector<Label> on_;
  std::vector<Link> links_;
};

}  // namespace conformal
