// The k best members of a set, at a cost that follows k and not the size of the set.
#pragma once

#include <array>
#include <bit>
#include <memory>
#include <vector>

#include "collector.h"
#include "greedy.h"

namespace conformal {

class BestMembers {
 public:
  explicit BestMembers(const Interactions& mu) : root_(mu), walk_(mu), greedy_(mu), scratch_(mu) {}

  int64_t generated() const { return walk_.generated; }

  // Leaves the `keep` best in `found`. False if the budget ran out: they are members, but maybe not the best.
  bool run(const RowCosts& costs, Cost threshold, size_t keep, Budget& budget, Collector& found) {
    walk_.generated = 0;
    const bool ranked = search(costs, std::min(threshold, kMaxCost - 1), keep, budget, found);
    if (threshold == kMaxCost && (ranked || found.size() == 0)) add_capped(costs, !ranked, budget, found);
    return ranked;
  }

  // As `run`, but it stops at any `keep` members.
  bool run_any(const RowCosts& costs, Cost threshold, size_t keep, Budget& budget, Collector& found) {
    walk_.generated = 0;
    found.reset(keep, kMaxCost);
    const bool finished = pass(costs, kBelowEverything, std::min(threshold, kMaxCost - 1), budget, found);
    if (threshold == kMaxCost && finished) add_capped(costs, false, budget, found);
    return finished;
  }

 private:
  static constexpr Cost kSmallestWidth = Cost{1} << 28;
  static constexpr size_t kFew = 8;

  bool pass(const RowCosts& costs, Cost above, Cost up_to, Budget& budget, Collector& found) {
    found.open(above, up_to);
    root_.reset(costs, up_to, budget);
    return walk_.run(root_, found, budget);
  }

  bool search(const RowCosts& costs, Cost threshold, size_t keep, Budget& budget, Collector& found) {
    if (threshold == kMaxCost - 1 && keep <= kFew) threshold = bound_of_few(costs, keep, budget.another(kMaxCost));

    // Most sets are small, and one pass lists them.
    const int64_t short_pass = std::min<int64_t>(budget.left(), 8 * keep + 32 * int64_t{costs.labels()} + 4096);
    Budget first = budget.another(short_pass);
    found.reset(keep);
    if (pass(costs, kBelowEverything, threshold, first, found)) return true;
    if (found.full()) threshold = found.threshold + 1;

    // In a large set a depth-first pass loses itself among poor members, so widen from a good one instead.
    greedy_.run(costs, budget);
    found.reset(keep);
    Cost above = kBelowEverything;
    for (Cost width = first_width(costs, keep);; width = std::max(2 * width, kSmallestWidth)) {
      const Cost up_to = std::min(threshold, greedy_.score + width);
      const bool finished = pass(costs, above, up_to, budget, found);
      if (finished && (found.full() || up_to == threshold)) return true;
      if (!finished) {
        if (found.size() == 0 && greedy_.score <= up_to) found.offer(greedy_.chosen.labels(), greedy_.score);
        Budget last = budget.another(short_pass);
        if (!found.full()) pass(costs, up_to, threshold, last, found);
        return false;
      }
      above = up_to;
    }
  }

  // A score that `keep` combinations reach: the greedy one, and its best neighbours. It rules out most labels.
  Cost bound_of_few(const RowCosts& costs, size_t keep, Budget budget) {
    greedy_.run(costs, budget);
    std::array<Cost, kFew> lowest;
    lowest.fill(kMaxCost - 1);
    const auto offer = [&](Cost score) {
      for (size_t rank = 0; rank < keep; ++rank) {
        if (score < lowest[rank]) std::swap(score, lowest[rank]);
      }
    };
    offer(greedy_.score);
    for (Label label = 0; label < costs.labels(); ++label) {
      // Interactions only add to the cost of a label that is off.
      if (costs.gains[label] < lowest[keep - 1] - greedy_.score || greedy_.chosen.has(label))
        offer(greedy_.switched(costs, label));
    }
    return lowest[keep - 1];
  }

  // `keep` combinations differ in at least log2(keep) labels, so the width starts at the cost of switching that many.
  Cost first_width(const RowCosts& costs, size_t keep) {
    switched_.resize(costs.labels());
    for (Label label = 0; label < costs.labels(); ++label) switched_[label] = greedy_.switched(costs, label);
    const auto needed = switched_.begin() + std::min<size_t>(std::bit_width(keep - 1), switched_.size() - 1);
    std::ranges::nth_element(switched_, needed);
    return cost_on(*needed - greedy_.score);
  }

  // All other combinations tie at the highest score, so any of them will do. With `just_one`, any score does.
  void add_capped(const RowCosts& costs, bool just_one, Budget& budget, Collector& found) {
    if (found.full()) return;
    const auto target = std::make_unique<bool[]>(costs.labels());
    while (!found.full()) {
      const Cost score = costs.score(target.get(), scratch_);
      if (score == kMaxCost || just_one) found.offer(scratch_.labels(), score);
      budget.spend(costs.labels());
      Label carry = 0;
      for (; carry < costs.labels() && target[carry]; ++carry) target[carry] = false;
      if (carry == costs.labels() || just_one) return;
      target[carry] = true;
    }
  }

  Root root_;
  Walk walk_;
  Greedy greedy_;
  Combination scratch_;
  std::vector<Cost> switched_;
};

}  // namespace conformal
