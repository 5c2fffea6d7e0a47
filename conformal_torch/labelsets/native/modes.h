// The modes of a tilt: the different states in which its mean-field model can settle.
//
// Where labels fall into families that exclude each other, each family is a mode, and a sampler that looks ahead by one
// mode never sees the others. So each combination is assigned to one mode, and each mode's part is estimated alone.
#pragma once

#include <span>
#include <vector>

#include "tilt.h"

namespace conformal {

class Modes {
 public:
  // True where the modes that were found are not all: either the budget ran out, or choices in separate parts of the
  // labels combine freely, which makes exponentially many.
  bool incomplete = false;

  size_t size() const { return modes_.size(); }
  const Tilt::Field& field(size_t mode) const { return modes_[mode].field; }

  // Starts from the tilt's present state, and tries in turn to bring in each label that all modes so far suppress.
  void find(Tilt& tilt, Budget budget) {
    modes_.clear();
    // A second mode mostly shows itself at once, so most of the budget is kept for finding the rest.
    const int64_t kept = budget.left() - budget.left() / 8;
    incomplete = false;
    hidden_.resize(tilt.size());
    for (int32_t j = 0; j < tilt.size(); ++j) hidden_[j] = tilt.chance_alone(j);
    settle_and_add(tilt, budget);
    for (int32_t j = 0, tried = 0; j < tilt.size(); ++j) {
      if (hidden_[j] == 0) continue;
      if (std::accumulate(hidden_.begin(), hidden_.end(), 0.0) < kApart) break;
      if (tried++ >= kFewestTries && (budget.left() < (size() > 1 ? 0 : kept) || size() == kMostModes)) {
        incomplete = size() > 1;
        break;
      }
      tilt.field = field(0);
      tilt.favour(j, budget);
      uncover(tilt);
      settle_and_add(tilt, budget);
      hidden_[j] = 0;
    }
    tilt.field = field(0);
  }

  // The mode under which independent labels would most likely give the combination with these labels on.
  size_t likeliest(std::span<const int32_t> on) const {
    size_t best = 0;
    double highest = -INFINITY;
    for (size_t mode = 0; mode < size(); ++mode) {
      double log_chance = modes_[mode].log_all_off;
      for (int32_t j : on) log_chance += modes_[mode].log_odds[j];
      if (log_chance > highest) highest = log_chance, best = mode;
    }
    return best;
  }

 private:
  // Distances between states are expected numbers of labels. Two states are one mode if they are less than kApart
  // apart, and a state has settled when a sweep moves it by less than kSettled.
  static constexpr double kApart = 0.5, kSettled = 0.02;
  // A mode suppresses a label when that has less than this share of the chance that it would have alone.
  static constexpr double kSuppressed = 0.2;
  // No chance is taken to be nearer to 0 or 1, so that one odd label does not rule a mode out.
  static constexpr double kLeastChance = 1e-4;
  static constexpr int kMostSweeps = 20, kFewestTries = 8;
  static constexpr size_t kMostModes = 256;

  struct Mode {
    Tilt::Field field;
    size_t parent;  // The nearest earlier mode.
    std::vector<double> log_odds{};
    double log_all_off = 0;
  };

  static double distance(const std::vector<double>& one, const std::vector<double>& other) {
    double total = 0;
    for (size_t j = 0; j < one.size(); ++j) total += std::abs(one[j] - other[j]);
    return total;
  }

  void uncover(const Tilt& tilt) {
    for (int32_t j = 0; j < tilt.size(); ++j) {
      if (tilt.field.chance[j] >= kSuppressed * hidden_[j]) hidden_[j] = 0;
    }
  }

  // Adds the state in which the tilt settles, unless it is a known mode.
  void settle_and_add(Tilt& tilt, Budget& budget) {
    const std::vector<double>& chance = tilt.field.chance;
    size_t parent = 0;
    for (int sweep = 0; sweep < kMostSweeps; ++sweep) {
      before_ = chance;
      tilt.sweep(budget);
      double least = INFINITY;
      for (size_t mode = 0; mode < size(); ++mode) {
        if (const double apart = distance(chance, field(mode).chance); apart < least) least = apart, parent = mode;
      }
      budget.spend(size() * chance.size());
      if (least < kApart) return;
      if (distance(chance, before_) < kSettled) break;
    }
    uncover(tilt);
    Mode mode{tilt.field, parent};
    for (double each : chance) {
      const double p = std::clamp(each, kLeastChance, 1 - kLeastChance);
      mode.log_odds.push_back(std::log(p / (1 - p)));
      mode.log_all_off += std::log(1 - p);
    }
    for (size_t other = 1; other < size(); ++other) {
      incomplete |= modes_[other].parent == parent && change_separate_labels(mode, modes_[other]);
    }
    modes_.push_back(std::move(mode));
  }

  // If two modes differ from their parent in separate labels, both changes together make yet another.
  bool change_separate_labels(const Mode& one, const Mode& other) const {
    const std::vector<double>& parent = field(one.parent).chance;
    double shared = 0;
    for (size_t j = 0; j < parent.size(); ++j) {
      shared += std::min(std::abs(one.field.chance[j] - parent[j]), std::abs(other.field.chance[j] - parent[j]));
    }
    return shared < kApart;
  }

  std::vector<Mode> modes_;
  std::vector<double> hidden_;  // A label's chance alone, or 0 once some state did not suppress it.
  std::vector<double> before_;
};

}  // namespace conformal
