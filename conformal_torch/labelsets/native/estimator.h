// Estimates the size of a set from independent Monte Carlo runs, with a standard error.
//
// Every sampler here is unbiased, so it can well be far too low but hardly far too high. Runs that all miss the same
// members agree with each other, so their spread counts as the error only where the set's modes are accounted for.
#pragma once

#include <optional>
#include <vector>

#include "annealing.h"
#include "particles.h"

namespace conformal {

struct LogSize {
  double value;
  bool exact;
  double standard_error;
};

class Estimator {
 public:
  explicit Estimator(Tilt& tilt) : tilt_(tilt) {}

  // For a tilt that was just reset.
  LogSize run(uint64_t seed, bool quick, Budget& budget) {
    seed_ = seed, effort_ = quick ? kQuick : kThorough;
    // A link is listed twice, and takes 8 steps for all particles together.
    steps_per_run_ = int64_t{Population::kCount} * tilt_.size() + 4 * tilt_.links() + 1;
    runs_per_round_ = std::clamp<int64_t>(kStepsPerRound / steps_per_run_, kFewestRuns, kMostRuns);
    mode_.reset();
    correct_lambda(Look::kBold, true, budget);
    first_round(budget);
    LogSize estimate = more_rounds(runs_per_round_, effort_.error, budget);
    if (!tilt_.has_conflicts()) return checked(estimate, false, false, budget);

    const double lambda = tilt_.lambda;
    modes_.find(tilt_, budget.another(effort_.mode_steps));
    // The mean-field model can take two confident rivals to be on at once.
    const bool rivals = std::ranges::count_if(tilt_.costs, is_likely) > Particles::kJointLabels;
    if (rivals || modes_.size() > 1 || estimate.standard_error > effort_.poor_error) {
      estimate = better(estimate, look_backward(budget));
    }
    if (modes_.size() > 1) estimate = better(estimate, sum_over_modes(lambda, budget.another(4 * effort_.mode_steps)));
    return checked(estimate, modes_.incomplete, rivals && modes_.size() == 1, budget);
  }

 private:
  using Look = Tilt::Look;

  struct Effort {
    int rounds;               // Rounds of runs are added until there are this many,
    double error;             // or until the standard error of the log size is this small.
    double poor_error;        // An estimate whose error stays above this is checked by annealing.
    int64_t mode_steps;       // For finding modes. Estimating their parts may take four times as many.
    int64_t annealing_steps;  // 400 million take about a second.
    int64_t most_sweeps;      // Over all labels, in one stride of annealing.
  };
  static constexpr Effort kQuick{3, 0.07, 0.15, 20'000'000, 60'000'000, 4};
  static constexpr Effort kThorough{12, 0.04, 0.07, 120'000'000, 400'000'000, 8};
  // A round takes as many steps as counting did, with enough runs for their spread to give an error.
  static constexpr int64_t kStepsPerRound = 600'000, kFewestRuns = 8, kMostRuns = 32;
  // The most Newton steps that correct lambda.
  static constexpr int kCorrections = 5;
  // Above this standard error a few runs outweigh the rest, and rarer ones that outweigh those are likely.
  static constexpr double kUnreliableError = 0.2;
  // Among many modes, the rare runs that find the most are often missing from so few, whose spread is then too small.
  static constexpr double kAllowanceForSkew = 2;
  // The bold look ahead can miss whole clusters, so it is kept only if its mean log size leads by this much.
  static constexpr double kLeadOfCaution = 0.1;

  static bool is_likely(double cost) { return cost < 0; }

  static bool clearly_more(LogSize one, LogSize other) {
    return one.value - other.value > 3 * std::hypot(one.standard_error, other.standard_error);
  }

  // The one that found clearly more, or else the more precise. Its error then reaches towards a higher other one.
  static LogSize better(LogSize one, LogSize other) {
    if (one.value < other.value) std::swap(one, other);
    if (other.value == -INFINITY || clearly_more(one, other) || one.standard_error <= other.standard_error) return one;
    const double gap = one.value - other.value;
    return gap / 2 > one.standard_error ? one : LogSize{other.value, false, std::max(other.standard_error, gap / 2)};
  }

  // A linear congruential generator, with Knuth's multiplier.
  uint64_t next_seed() { return seed_ = seed_ * 0x5851f42d4c957f2d + 1; }

  SizeRun run_once(Budget& budget) {
    return particles_.run(tilt_, next_seed(), budget, mode_ ? &modes_ : nullptr, mode_.value_or(0));
  }

  // Returns the mean of their logs.
  double add_runs(int64_t runs, Budget& budget) {
    for (int64_t run = 0; run < runs; ++run) runs_.push_back(run_once(budget).log_size);
    return std::accumulate(runs_.end() - runs, runs_.end(), 0.0) / static_cast<double>(runs);
  }

  // Tries two ways of looking ahead, and keeps the better. Each is unbiased, so that one has the higher mean log.
  void first_round(Budget& budget) {
    runs_.clear();
    const double bold = add_runs(runs_per_round_, budget);
    if (!tilt_.has_conflicts()) return;
    look_ahead(Look::kCautious);
    if (add_runs(runs_per_round_, budget) + kLeadOfCaution > bold) {
      runs_.erase(runs_.begin(), runs_.begin() + runs_per_round_);
    } else {
      runs_.resize(runs_per_round_);
      look_ahead(Look::kBold);
    }
  }

  LogSize more_rounds(int64_t runs, double wanted_error, Budget& budget) {
    LogSize estimate = combine_runs();
    for (int round = 1; round < effort_.rounds && estimate.standard_error > wanted_error; ++round) {
      add_runs(runs, budget);
      estimate = combine_runs();
    }
    return estimate;
  }

  void look_ahead(Look look) {
    tilt_.look_ahead(look);
    particles_.prepare(tilt_);
  }

  // The mean-field model can be off, so trial runs move lambda until the slack is a typical excess.
  void correct_lambda(Look look, bool model_follows, Budget& budget) {
    look_ahead(look);
    for (int correction = 0; correction < kCorrections; ++correction) {
      const SizeRun trial = run_once(budget);
      const double miss = trial.mean - tilt_.slack, spread = std::sqrt(trial.variance);
      const bool most_are_members = miss < 0 && tilt_.lambda * (spread - miss) < 1;
      if (std::abs(miss) <= spread / 2 || most_are_members) return;
      tilt_.lambda = std::clamp(tilt_.lambda + miss / (trial.variance + 1), tilt_.lambda / 2, tilt_.lambda * 2);
      if (model_follows) tilt_.settle(budget);
      look_ahead(look);
    }
  }

  LogSize look_backward(Budget& budget) {
    correct_lambda(Look::kBackward, false, budget);
    runs_.clear();
    add_runs(runs_per_round_, budget);
    return more_rounds(runs_per_round_, effort_.error, budget);
  }

  LogSize sum_over_modes(double lambda, Budget budget) {
    const int64_t runs = std::max<int64_t>(runs_per_round_ / modes_.size(), kFewestRuns / 2);
    LogSize sum{-INFINITY, false, INFINITY};
    for (mode_ = 0; *mode_ < modes_.size() && budget.left() >= 0; ++*mode_) {
      tilt_.lambda = lambda, tilt_.field = modes_.field(*mode_);
      correct_lambda(Look::kBold, false, budget);  // A model that followed lambda might leave the mode.
      runs_.clear();
      add_runs(runs, budget);
      // The smaller a mode's share of the sum so far, the less its error matters.
      const double lead = std::clamp(sum.value - std::max(combine_runs().value, 0.0), 0.0, 10.0);
      sum = add(sum, more_rounds(runs, effort_.error * std::exp(lead / 2), budget));
    }
    modes_.incomplete |= *mode_ < modes_.size();
    return sum;
  }

  static LogSize add(LogSize one, LogSize other) {
    if (one.value < other.value) std::swap(one, other);
    if (other.value == -INFINITY) return one;
    const double ratio = std::exp(other.value - one.value);
    // An error above 1 is the lead of one run over all others, and does not say that the part may be so much larger.
    // The errors add up in full, because parts that have so few runs all tend to fall short.
    const double error = (one.standard_error + ratio * std::min(other.standard_error, 1.0)) / (1 + ratio);
    return {one.value + std::log1p(ratio), false, error};
  }

  // Anneals where the estimate is in doubt. If that cannot settle the doubt, the estimate is only a lower bound.
  LogSize checked(LogSize estimate, bool modes_unknown, bool rivals, Budget& budget) {
    const bool poor = estimate.standard_error > effort_.poor_error;
    if (!poor && !modes_unknown && !rivals) return estimate;
    const bool unreliable = modes_unknown || estimate.standard_error > kUnreliableError;
    const LogSize bound{estimate.value, false, INFINITY};
    const int64_t sweeps_per_run = effort_.annealing_steps / kFewestRuns / steps_per_run_;
    const std::optional<double> rough = annealing_.plan(tilt_, sweeps_per_run, next_seed(), budget);
    if (!rough) return unreliable ? bound : estimate;
    if (!poor && !modes_unknown && *rough < estimate.value + 1) return estimate;

    const int64_t sweeps = std::min(effort_.most_sweeps, sweeps_per_run / std::max<int64_t>(annealing_.strides(), 1));
    runs_.resize(kFewestRuns);
    for (double& run : runs_) run = annealing_.log_size(tilt_, sweeps, next_seed(), budget);
    const LogSize annealed = combine_runs();
    if (!unreliable) return better(estimate, annealed);
    // Here only annealing can vouch for an error, and only if no other sampler found clearly more than it did.
    if (clearly_more(estimate, annealed) || annealed.value == -INFINITY) return bound;
    return {annealed.value, false, kAllowanceForSkew * annealed.standard_error};
  }

  LogSize combine_runs() const {
    const double largest = std::ranges::max(runs_), count = static_cast<double>(runs_.size());
    if (largest == -INFINITY) return {-INFINITY, false, INFINITY};
    double sum = 0, squares = 0, second = -INFINITY;
    for (double run : runs_) {
      const double size = std::exp(run - largest);
      sum += size, squares += size * size;
      if (run < largest) second = std::max(second, run);
    }
    const double error = std::sqrt(std::max(0.0, count * squares / (sum * sum) - 1) / (count - 1));
    // That error cannot exceed 1. Where one run outweighs all others, its lead says more.
    return {largest + std::log(sum / count), false, sum < 2 ? std::max(error, largest - second) : error};
  }

  Tilt& tilt_;
  Particles particles_;
  Modes modes_;
  Annealing annealing_;
  Effort effort_{};
  int64_t steps_per_run_ = 0, runs_per_round_ = 0;
  std::optional<size_t> mode_;  // The mode whose part the runs estimate, if any.
  std::vector<double> runs_;
  uint64_t seed_ = 0;
};

}  // namespace conformal
