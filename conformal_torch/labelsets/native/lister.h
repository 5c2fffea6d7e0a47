// Lists one row's members with the algorithm that the caller chose.
#pragma once

#include "best_members.h"
#include "pbecp.h"

namespace conformal {

enum class Algorithm { kAuto, kEcp, kCaecp, kPbecp };

struct Listed {
  size_t members, stems;
  bool complete, ranked;
  int64_t generated;
};

class Lister {
 public:
  Lister(
      const Interactions& mu, const Outputs& outputs, size_t too_many = SIZE_MAX, std::function<void()> check = [] {})
      : mu_(mu), outputs_(outputs), best_(mu), ecp_(mu), pbecp_(ecp_) {
    found_.too_many = too_many;
    found_.check = std::move(check);
  }

  // Whether a row that exceeds the limit or the budget gets no members, which saves ranking them.
  bool whole_only = false;

  // Appends the row's records to `out`.
  Listed run(int64_t row, Cost threshold, size_t limit, Algorithm algorithm, Budget& budget, Blocks<Record>& out) {
    const size_t keep = limit + 1;  // One more than is listed shows that the set goes on.
    bool ranked = false;
    int64_t generated = 0;
    if (algorithm != Algorithm::kAuto && threshold < kMaxCost) {
      ranked = run_paper(row, threshold, keep, algorithm, true, budget);
      generated = ecp_.generated;
    }
    if (whole_only && !ranked) {
      if (algorithm == Algorithm::kAuto || threshold == kMaxCost) {
        outputs_.load(row, mu_, costs_);
        ranked = best_.run_any(costs_, threshold, keep, budget, found_);
        generated = best_.generated();
      }
      if (!ranked || found_.full()) {
        out.spare(0);
        return {0, 0, false, found_.full(), generated};
      }
    }
    // The paper's algorithms have no notion of the k best: they run again, at the threshold that leaves about k.
    if (!ranked && budget.left() >= 0) {
      outputs_.load(row, mu_, costs_);
      ranked = best_.run(costs_, threshold, keep, budget, found_);
      generated = best_.generated();
      if (algorithm != Algorithm::kAuto && ranked) {
        const Cost tightest = found_.full() ? found_.worst_score() : threshold;
        if (tightest < kMaxCost) {
          ranked = run_paper(row, tightest, keep, algorithm, false, budget);
          generated = ecp_.generated;
        }
      }
    }
    const bool complete = ranked && !found_.full();
    const auto [members, stems] = found_.write(limit, out);
    return {members, stems, complete, ranked, generated};
  }

 private:
  bool run_paper(int64_t row, Cost threshold, size_t keep, Algorithm algorithm, bool stop_when_full, Budget& budget) {
    outputs_.load(row, mu_, costs_, false);
    ecp_.prepare(costs_);
    found_.reset(keep);
    found_.open(kBelowEverything, threshold);
    if (algorithm == Algorithm::kPbecp) return pbecp_.run(stop_when_full, found_, budget);
    return ecp_.run(algorithm == Algorithm::kCaecp, stop_when_full, found_, budget);
  }

  const Interactions& mu_;
  const Outputs& outputs_;
  RowCosts costs_;
  Collector found_;
  BestMembers best_;
  Ecp ecp_;
  Pbecp pbecp_;
};

}  // namespace conformal
