// The learned score's pass over its catalogue, on random models, against plain loops.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>

#include "labelsets/learned/native/entry_minima.h"
#include "labelsets/learned/native/merge.h"

using namespace conformal::learned;

#define EXPECT(condition) ((condition) ? void() : (std::printf("line %d: %s\n", __LINE__, #condition), std::exit(1)))

namespace {

std::mt19937 generator(0);

int below(int limit) { return static_cast<int>(generator() % limit); }

std::vector<float> numbers(size_t count, float low, float high) {
  std::vector<float> values(count);
  for (float& value : values) value = std::uniform_real_distribution(low, high)(generator);
  return values;
}

using Combination = std::vector<int32_t>;

// Ordered as the catalogue is.
std::vector<Combination> every_combination(int labels) {
  std::vector<Combination> all(1 << labels);
  for (size_t bits = 0; bits < all.size(); ++bits) {
    for (int label = 0; label < labels; ++label) {
      if (bits >> label & 1) all[bits].push_back(label);
    }
  }
  std::ranges::sort(all, {}, [](const Combination& each) { return std::pair(each.size(), each); });
  return all;
}

// A combination's base score is the sum of its labels' costs, and for a few entries far more than 32 bits hold.
struct RandomModel {
  RandomModel(int labels, float spread, bool probabilities) {
    for (const Combination& combination : every_combination(labels)) {
      if (below(3) > 0) continue;
      entries.add(combination, 0);
      costs.push_back((below(9) - 5) * kStepsPerNat);
    }
    for (size_t entry = 0; entry < costs.size(); ++entry) base_costs.push_back(below(4) ? 0 : int64_t{1} << 40);
    for (int label = 0; label < labels; ++label) links.add(Combination(below(3), below(labels)), 0);
    for (int label = below(2); label < labels; label += 2) stacked.push_back(label);
    model = {probabilities,
             1.0f,
             0.0f,
             keep(labels * kTraits, -3, 1),
             {links.starts, links.labels},
             keep(links.labels.size() * kLinkWeights, 0, 1),
             keep(kFeatures, -spread, spread),
             keep(2 * labels, -spread, spread),
             stacked,
             keep(stacked.size() * stacked.size(), -spread, spread),
             keep(kSizeClasses * kClassFeatures, -spread, spread),
             keep(kSummaries + 2, -1, 1),
             {{entries.starts, entries.labels}, costs, base_costs}};
    model.check();
  }

  std::span<const float> keep(size_t count, float low, float high) {
    return kept.emplace_back(numbers(count, low, high));
  }

  Members entries, links;
  Combination stacked;
  std::vector<int32_t> costs;
  std::vector<int64_t> base_costs;
  std::vector<std::vector<float>> kept;
  Model model;
};

void check_minima(const Model& model, const Block& block, std::span<const double> thresholds) {
  const int labels = static_cast<int>(model.n_labels());
  Integers required;
  for (int32_t& label : required) label = below(2) ? -1 : below(labels);
  std::array<bool, 8> banned{};
  const bool bans = below(2);
  banned[below(labels)] = bans;
  EntryMinima minima(model);
  minima.find(block, Limits(block, thresholds), required, std::span(banned).first(bans ? labels : 0));
  for (int lane = 0; lane < std::ssize(thresholds); ++lane) {
    std::vector<double> expected_on(labels, kNever), expected_off(labels, kNever), on(labels), off(labels);
    for (int64_t entry = 0; entry < block.n_entries(); ++entry) {
      const Labels held = model.catalogue.entries[entry];
      const double score = in_nats(block.entry_score(entry, lane));
      if (score > thresholds[lane] || (required[lane] >= 0 && !std::ranges::count(held, required[lane]))) continue;
      if (std::ranges::any_of(held, [&](int32_t label) { return banned[label]; })) continue;
      for (int label = 0; label < labels; ++label) {
        double& lowest = (std::ranges::count(held, label) ? expected_on : expected_off)[label];
        lowest = std::min(lowest, score);
      }
    }
    minima.write(block, lane, on, off);
    EXPECT(on == expected_on && off == expected_off);
  }
}

void check_row(const Model& model, const Block& block, Hits& hits, int64_t limit, int lane, double threshold) {
  std::map<Combination, double> members;
  std::multimap<double, Combination> base;
  int64_t entries_found = 0;
  const double lowest = in_nats(block.normaliser(lane) + block.lowest_entry_costs()[lane]);
  double added_mass = 0;
  for (const Combination& combination : every_combination(static_cast<int>(model.n_labels()))) {
    int64_t steps = block.normaliser(lane);
    for (const int32_t label : combination) steps += block.label_cost(label, lane);
    const int64_t entry = model.catalogue.find(combination);
    EXPECT(entry == -1 || entry == entries_found++);
    if (entry >= 0) steps += model.catalogue.base_costs[entry];
    const double score = in_nats(entry < 0 ? steps : std::min(steps, block.entry_score(entry, lane)));
    if (score < in_nats(steps)) added_mass += std::exp(lowest - score) - std::exp(lowest - in_nats(steps));
    if (in_nats(steps) <= threshold) base.emplace(in_nats(steps), combination);
    if (score <= threshold) members[combination] = score;
  }
  EXPECT(entries_found == model.catalogue.entries.size());
  EXPECT(std::abs(std::exp(log_added_mass(block)[lane] + lowest) - added_mass) < 1e-9);

  Members best_of_base, merged;
  for (const auto& [score, combination] : base) {
    if (std::ssize(best_of_base.scores) < limit) best_of_base.add(combination, score);
  }
  conformal::Buffer<Hit> best;
  const bool filled = limit > 0 && std::cmp_equal(hits.take_best(lane, best), limit);
  EXPECT(filled || hits.added(lane) == std::ssize(members) - std::ssize(base));
  merge(model.catalogue, best, {best_of_base.starts, best_of_base.labels}, best_of_base.scores, limit, merged);
  std::vector<double> expected;
  for (const auto& member : members) expected.push_back(member.second);
  std::ranges::sort(expected);
  expected.resize(std::min<size_t>(expected.size(), limit));
  EXPECT(std::ranges::equal(merged.scores, expected));
  for (size_t place = 0; place < expected.size(); ++place) {
    const Labels listed = Lists{merged.starts, merged.labels}[place];
    const auto member = members.extract(Combination(listed.begin(), listed.end()));
    EXPECT(member && member.mapped() == expected[place]);
  }
}

void check_approximations() {
  for (const float x : numbers(2000, -40, 40)) {
    EXPECT(std::abs(quick_exp(x) / std::exp(x) - 1) < 1e-4);
    EXPECT(std::abs(rough_exp(x) / std::exp(x) - 1) < 0.045);
    EXPECT(std::abs(quick_log(std::exp(x)) - x) < 1e-4);
    EXPECT(std::abs(softplus(x) - std::log1p(std::exp(x))) < 1e-4);
  }
}

}  // namespace

int main() {
  check_approximations();
  for (int trial = 0; trial < 60; ++trial) {
    const int labels = 1 + trial % 6, rows = 1 + below(kLanes);
    const bool probabilities = trial % 5 == 0;
    const RandomModel random(labels, trial % 7 ? 0.2f : 1e4f, probabilities);
    std::vector<float> outputs = numbers(rows * labels, probabilities ? 0 : -6, probabilities ? 1 : 3);
    outputs.front() = probabilities ? 0 : -INFINITY, outputs.back() = probabilities ? 1 : INFINITY;
    Block block(random.model);
    block.load(outputs.data(), rows);
    std::vector<double> thresholds;
    for (int lane = 0; lane < rows; ++lane) {
      const int entries = static_cast<int>(random.costs.size());
      const double tie = entries ? in_nats(block.entry_score(below(entries), lane)) : 3.0;
      thresholds.push_back(std::array{tie, tie, std::nextafter(tie, -kNever), kNever, -kNever}[below(5)]);
    }
    const int64_t limit = below(2) ? below(6) : 1000;
    Hits hits(random.model);
    hits.find(block, Limits(block, thresholds), limit);
    for (int lane = 0; lane < rows; ++lane) check_row(random.model, block, hits, limit, lane, thresholds[lane]);
    check_minima(random.model, block, thresholds);
  }
}
