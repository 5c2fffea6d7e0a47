// For each label, the lowest score of a catalogue entry with it on and with it off.
#pragma once

#include <bit>
#include <vector>

#include "queries.h"

namespace conformal::learned {

class EntryMinima {
 public:
  explicit EntryMinima(const Model& model) : entries_(model.catalogue.entries), on_(model.n_labels()) {}

  // Looks at the entries within the limits that hold each row's `required` label (unless it is negative), and none of
  // the labels that `banned` marks (unless it is empty).
  void find(const Block& block, const Limits& limits, const Integers& required, std::span<const bool> banned) {
    find_on(block, limits, required, banned);
    find_off();
  }

  void write(const Block& block, int lane, std::span<double> on, std::span<double> off) const {
    const auto score = [&](int32_t cost) {
      return cost == kMostCost ? kNever : in_nats(block.normaliser(lane) + cost);
    };
    for (size_t label = 0; label < on.size(); ++label) on[label] = score(on_[label][lane]);
    std::ranges::fill(off, score(best_[lane]));
    for (size_t place = 0; place < in_best_[lane].size(); ++place)
      off[in_best_[lane][place]] = score(off_[lane][place]);
  }

 private:
  LANE_KERNEL void find_on(const Block& block, const Limits& limits, const Integers& required,
                           std::span<const bool> banned) {
    Integers best, best_entry{}, needs_none;
    best.fill(kMostCost);
    std::ranges::fill(on_, best);
    FOR_LANES(lane) needs_none[lane] = required[lane] < 0;
    found_.clear(), found_costs_.clear();
    for_entries_within(block, limits.narrow, [&](int64_t entry) {
      const Labels labels = entries_[entry];
      if (!banned.empty() && std::ranges::any_of(labels, [&](int32_t label) { return banned[label]; })) return;
      Integers holds, costs;
      holds.set(needs_none), costs.set(block.entry_costs(entry));
      for (const int32_t label : labels) {
        FOR_LANES(lane) holds[lane] |= required[lane] == label;
      }
      FOR_LANES(lane) {
        costs[lane] = (holds[lane] & (costs[lane] <= limits.narrow[lane])) ? costs[lane] : kMostCost;
        best_entry[lane] = costs[lane] < best[lane] ? static_cast<int32_t>(entry) : best_entry[lane];
        best[lane] = std::min(best[lane], costs[lane]);
      }
      for (const int32_t label : labels) {
        Integers& on = on_[label];
        FOR_LANES(lane) on[lane] = std::min(on[lane], costs[lane]);
      }
      found_.push_back(labels), found_costs_.push_back(costs);
    });
    best_ = best;
    for (int lane = 0; lane < kLanes; ++lane) {
      in_best_[lane] = best[lane] == kMostCost ? Labels() : entries_[best_entry[lane]];
    }
  }

  // The best entry gives the answer for every label but its own.
  LANE_KERNEL void find_off() {
    Integers worst;  // Only an entry below this can improve an answer.
    for (int lane = 0; lane < kLanes; ++lane) {
      off_[lane].assign(in_best_[lane].size(), kMostCost);
      worst[lane] = off_[lane].empty() ? kLeastCost : kMostCost;
    }
    for (size_t next = 0; next < found_.size(); ++next) {
      const Integers& costs = found_costs_[next];
      uint32_t lanes = 0;
      FOR_LANES(lane) lanes |= static_cast<uint32_t>(costs[lane] < worst[lane]) << lane;
      for (; lanes != 0; lanes &= lanes - 1) {
        const int lane = std::countr_zero(lanes);
        std::vector<int32_t>& off = off_[lane];
        for (size_t place = 0; place < off.size(); ++place) {
          if (costs[lane] < off[place] && !std::ranges::binary_search(found_[next], in_best_[lane][place])) {
            off[place] = costs[lane];
          }
        }
        worst[lane] = std::ranges::max(off);
      }
    }
  }

  Lists entries_;
  std::vector<Labels> found_;
  std::vector<Integers> found_costs_;  // kMostCost in the rows for which the entry does not count.
  std::vector<Integers> on_;
  Integers best_{};
  std::array<Labels, kLanes> in_best_;
  std::array<std::vector<int32_t>, kLanes> off_;  // For each label of the row's best entry.
};

}  // namespace conformal::learned
