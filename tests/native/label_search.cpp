// Runs every label-set search on random problems, extreme ones included, against brute force.
#include <cstdio>
#include <memory>
#include <random>

#include "labelsets/native/lister.h"
#include "labelsets/native/mass.h"
#include "labelsets/native/minima.h"
#include "labelsets/native/sizer.h"

using namespace conformal;

#define CHECK(condition)                                               \
  if (!(condition)) {                                                  \
    std::printf("seed %d, line %d: %s\n", seed, __LINE__, #condition); \
    std::exit(1);                                                      \
  }

constexpr int64_t kPlenty = 1 << 30;

struct Problem {
  std::mt19937_64 random;
  std::vector<Cost> diagonal, values, size_costs{0};
  std::vector<int64_t> starts{0};
  std::vector<Label> others;
  std::vector<double> logits;
  Interactions mu;
  Outputs outputs;
  RowCosts costs;

  Problem(int seed, Label labels, bool extreme) : random(seed) {
    const auto cost = [&] {
      return extreme && random() % 3 == 0 ? kMaxCost >> random() % 3 : static_cast<Cost>(random() % 4) << 35;
    };
    std::vector<std::vector<std::pair<Label, Cost>>> listed(labels);
    for (Label label = 0; label < labels; ++label) {
      for (Label other = label + 1; other < std::min(labels, label + 12); ++other) {
        if (random() % 2) continue;
        listed[label].emplace_back(other, cost());
        listed[other].emplace_back(label, listed[label].back().second);
      }
      for (const auto& [other, value] : listed[label]) others.push_back(other), values.push_back(value);
      starts.push_back(std::ssize(others));
      diagonal.push_back(random() % 4 ? 0 : cost());
      const double logit = static_cast<int>(random() % 13) / 2.0 - 4;
      logits.push_back(extreme && random() % 2 ? (logit + 0.25) * (random() % 2 ? 2e6 : INFINITY) : logit);
    }
    while (random() % 3 == 0) size_costs.push_back(std::min(size_costs.back() + cost(), kMaxCost));
    mu = {diagonal, random() % 2 ? 0 : cost(), starts, others, values, size_costs};
    mu.validate();
    outputs.doubles = logits.data();
    outputs.loss = {false, static_cast<double>(random() % 4)};
    outputs.load(0, mu, costs);
  }

  Cost score(const std::vector<Label>& on) const {
    const auto target = std::make_unique<bool[]>(mu.labels());
    for (Label label : on) target[label] = true;
    Combination scratch(mu);
    return costs.score(target.get(), scratch);
  }

  // The scores that a listing reports, each checked against its labels.
  std::vector<Cost> list(int seed, Cost threshold, size_t limit, Algorithm algorithm, Budget budget) const {
    Blocks<Record> blocks;
    const Listed listed = Lister(mu, outputs).run(0, threshold, limit, algorithm, budget, blocks);
    const Buffer<Record>& records = blocks.all.back();
    std::vector<Cost> scores;
    for (size_t member = 0; member < listed.members; ++member) {
      Buffer<Label> on;
      append_labels(records[member], records.begin() + listed.members, on);
      CHECK(score({on.begin(), on.end()}) == records[member].cost && records[member].cost <= threshold);
      scores.push_back(records[member].cost);
    }
    return scores;
  }
};

void check_small(int seed, Worker& worker) {
  const Label labels = 1 + seed % 8;
  Problem problem(seed, labels, seed % 3 == 0);
  std::vector<Cost> scores, lowest_on(labels, kMaxCost), lowest_off(labels, kMaxCost);
  for (int set = 0; set < 1 << labels; ++set) {
    std::vector<Label> on;
    for (Label label = 0; label < labels; ++label) {
      if (set >> label & 1) on.push_back(label);
    }
    scores.push_back(problem.score(on));
    for (Label label = 0; label < labels; ++label) {
      Cost& lowest = (set >> label & 1 ? lowest_on : lowest_off)[label];
      lowest = std::min(lowest, scores.back());
    }
  }
  Budget budget(kPlenty, worker);
  const double lowest = to_score(std::ranges::min(scores));
  double mass = 0;
  for (Cost score : scores) mass += std::exp(lowest - to_score(score));
  CHECK(MassBound(problem.mu).log_bound(problem.costs, budget) > std::log(mass) - lowest - 1e-6);
  const Cost threshold = scores[problem.random() % scores.size()];
  std::erase_if(scores, [&](Cost score) { return score > threshold; });
  std::ranges::sort(scores);

  CHECK(Sizer(problem.mu).count(problem.costs, threshold, kPlenty, budget).first == std::ssize(scores));
  if (Budget none(0, worker); labels > 5 && seed % 5 == 0) {
    const LogSize size = Sizer(problem.mu).log_size(problem.costs, threshold, true, none);
    CHECK(std::abs(size.value - std::log(scores.size())) < (size.exact ? 1e-9 : 0.3 + 5 * size.standard_error));
  }
  const size_t limit = problem.random() % 100;
  scores.resize(std::min(limit, scores.size()));
  for (Algorithm algorithm : {Algorithm::kAuto, Algorithm::kEcp, Algorithm::kCaecp, Algorithm::kPbecp}) {
    CHECK(problem.list(seed, threshold, limit, algorithm, budget) == scores);
  }
  std::vector<double> on(labels), off(labels);
  CHECK(Minima(problem.mu).run(problem.costs, std::nullopt, budget, on.data(), off.data()));
  for (Label label = 0; label < labels; ++label) {
    CHECK(on[label] == to_score(lowest_on[label]) && off[label] == to_score(lowest_off[label]));
  }
}

// Too large for brute force, and mostly cut short by the budget.
void check_large(int seed, Worker& worker) {
  const Label labels = seed % 8 ? 30 + seed : 1100;
  Problem problem(seed, labels, seed % 3 == 0);
  const Cost threshold = std::min(kMaxCost, problem.costs.least_score + (Cost{1} << (33 + problem.random() % 28)));
  const Budget budget(20'000, worker);
  for (Algorithm algorithm : {Algorithm::kAuto, Algorithm::kEcp, Algorithm::kCaecp, Algorithm::kPbecp}) {
    CHECK(std::ranges::is_sorted(problem.list(seed, threshold, 20, algorithm, budget)));
  }
  Budget to_count = budget, to_bound = budget;
  CHECK(Sizer(problem.mu).log_size(problem.costs, threshold, labels > 1000, to_count).value <= labels * kLn2);
  std::vector<double> on(labels), off(labels);
  Minima(problem.mu).run(problem.costs, threshold, to_bound, on.data(), off.data());
  CHECK(std::ranges::min(on) >= to_score(problem.costs.least_score));
}

// Callers reach annealing only on hard rows, so it is compared with a count here, size costs and ties included.
void check_annealing(int seed, Worker& worker) {
  Problem problem(seed, 16, false);
  Budget budget(kPlenty, worker);
  const Cost threshold = problem.score({0, 5, 9});
  const int64_t count = Sizer(problem.mu).count(problem.costs, threshold, kPlenty, budget).first;
  Root root(problem.mu);
  Tilt tilt(problem.mu);
  Annealing annealing;
  root.reset(problem.costs, threshold, budget);
  tilt.reset(root, threshold, budget);
  CHECK(annealing.plan(tilt, 1000, seed, budget));
  double sum = 0;
  for (int run = 0; run < 8; ++run) sum += std::exp(annealing.log_size(tilt, 2, 1000 + run, budget));
  CHECK(std::abs(sum / 8 / count - 1) < 0.25);
}

// Sorting millions of members takes seconds, so each pass over them must offer to stop.
void check_long_sort(int seed) {
  std::mt19937_64 random(seed);
  const size_t count = kRecordsBetweenChecks + 1000;
  std::vector<Record> records(2 * count), sorted(count);
  for (Record& record : records) record.cost = static_cast<Cost>(random() >> 4);
  int checks = 0;
  sort_by_cost(records.data(), count, sorted.data(), [&] { ++checks; });
  CHECK(checks >= 4 && std::ranges::is_sorted(sorted, {}, &Record::cost));
}

// Each size up to a few hundred, and around those where the method changes; with ties, clusters and spread costs.
void check_sort(int seed) {
  std::mt19937_64 random(seed);
  const size_t count = seed < 300 ? seed + 1 : (size_t{1} << (9 + seed % 5)) + seed % 3 - 1;
  std::vector<Record> records(count), sorted(count);
  for (size_t index = 0; index < count; ++index) {
    const auto cost = static_cast<Cost>(random() >> (seed % 4 ? 3 + random() % 61 : 61));
    records[index] = {cost - 5, 0, static_cast<Label>(index)};
  }
  std::vector<Record> expected = records;
  std::ranges::stable_sort(expected, {}, &Record::cost);
  Buffer<Cost> scratch;
  const size_t rank = random() % count;
  const auto [cost, tied] = cost_at_rank<Record>(records, rank, scratch, [] {});
  CHECK(cost == expected[rank].cost && expected[rank + 1 - tied].cost == cost);
  CHECK(tied == rank + 1 || expected[rank - tied].cost < cost);
  records.resize(2 * count);
  sort_by_cost(records.data(), count, sorted.data(), [] {});
  CHECK(std::ranges::equal(sorted, expected, {}, &Record::label, &Record::label));
}

int main() {
  for (int seed = 0; seed < 315; ++seed) check_sort(seed);
  check_long_sort(0);
  constexpr int kSmall = 3000, kLarge = 32;
  share_rows(
      kSmall + kLarge, 2, [] { return false; },
      [](Worker& worker) {
        for (int64_t row; worker.next(row);) {
          row < kSmall ? check_small(row, worker) : check_large(row - kSmall, worker);
          if (row < kLarge) check_annealing(row, worker);
        }
      });
}
