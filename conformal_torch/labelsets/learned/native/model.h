// What a fitted score holds. It views arrays that the caller keeps alive.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <stdexcept>

namespace conformal::learned {

// Costs are whole numbers of steps, so that their sums do not depend on the order.
constexpr int32_t kStepsPerNat = 1 << 16;
// With these three limits, the cost of a catalogue entry fits in 32 bits.
constexpr int kMaxEntrySize = 256;
constexpr int kMaxLabelCost = 100;
constexpr int kMaxEntryCost = 4000;

// What the model sees of one label in one row; features.h computes them. Stored weights are in this order.
enum Feature {
  kLogit,
  kOne,
  kCommonness,  // The label's log odds in training, less the mean over all labels.
  kProbability,
  kTopLogit,  // The highest logit in the row.
  kNeverSeen,
  kLogitBelowMinus6,  // These five bend the line through the logit.
  kLogitBelowMinus4,
  kLogitBelowMinus2,
  kLogitAbove0,
  kLogitAbove2,
  kCommonnessByLogit,
  kLogExpectedSize,  // The log of the sum of the row's probabilities.
  kLogExpectedSizeByLogit,
  kLogImplied,  // The log of the probability that the linked labels imply for this one.
  kLogImpliedByCommonness,
  kLogImpliedByLogit,
  kCompanions,  // The evidence for linked labels, weighted by how often they occur with this one.
  kAssociates,  // The same, weighted by how strongly they attract it.
  kAttraction,  // The probabilities of the linked labels that attract it.
  kRepulsion,   // The probabilities of those that repel it.
  kFeatures
};

// What the training labels say about one label.
enum Trait { kLogOddsTrait, kCommonnessTrait, kNeverSeenTrait, kTraits };

constexpr int kClassFeatures = kNeverSeen;  // The features before this one count differently in each size class.
constexpr int kSizeClasses = 4;             // Catalogue entries have one label, two, three, or more.
constexpr int kLinkWeights = 5;             // A link from a label to a related one has this many weights.
constexpr int kSummaries = 11;              // A row's normaliser is made from this many numbers.

// Far beyond any fit, and far from overflow.
constexpr float kMaxWeight = 1e6f;
constexpr int64_t kMaxBaseCost = int64_t{1} << 56;
constexpr const char* kDamaged = "the arrays of the learned score are damaged";

using Labels = std::span<const int32_t>;

// Lists of ascending labels, end to end.
struct Lists {
  std::span<const int64_t> starts;
  Labels labels;

  int64_t size() const { return std::ssize(starts) - 1; }
  Labels operator[](int64_t list) const { return labels.subspan(starts[list], starts[list + 1] - starts[list]); }

  bool valid(int64_t n_labels) const {
    return !starts.empty() && starts.front() == 0 && starts.back() == std::ssize(labels) &&
           std::ranges::is_sorted(starts) &&
           std::ranges::all_of(labels, [&](int32_t label) { return 0 <= label && label < n_labels; });
  }
};

// The combinations seen in training, ordered by size and then by their labels.
struct Catalogue {
  Lists entries;
  std::span<const int32_t> costs;       // What does not depend on the row.
  std::span<const int64_t> base_costs;  // The same, had the entry not been seen.

  // The entry with exactly these labels, or -1.
  int64_t find(Labels wanted) const {
    int64_t low = 0, high = entries.size();
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      const Labels entry = entries[middle];
      const bool before = entry.size() != wanted.size() ? entry.size() < wanted.size()
                                                        : std::ranges::lexicographical_compare(entry, wanted);
      before ? low = middle + 1 : high = middle;
    }
    return low < entries.size() && std::ranges::equal(entries[low], wanted) ? low : -1;
  }
};

struct Model {
  bool probabilities;
  float scale, shift;
  std::span<const float> traits;  // [labels, kTraits]
  Lists links;
  std::span<const float> link_weights;   // [links, kLinkWeights]
  std::span<const float> weights;        // [kFeatures]
  std::span<const float> label_weights;  // [labels, 2]: an offset, and a slope on the logit.
  Labels stacked;                        // Ascending. Each of them also gets a weighted sum of the logits of them all.
  std::span<const float> stack_weights;  // [stacked, stacked]
  std::span<const float> class_weights;  // [kSizeClasses, kClassFeatures]
  std::span<const float> normaliser;     // kSummaries weights, then the lowest and highest correction.
  Catalogue catalogue;

  int64_t n_labels() const { return links.size(); }

  // A model comes from a file, and nothing later checks an index.
  void check() const {
    const int64_t c = n_labels(), entries = catalogue.entries.size();
    bool sound = c > 0 && links.valid(c) && catalogue.entries.valid(c) && std::ssize(traits) == c * kTraits &&
                 link_weights.size() == links.labels.size() * kLinkWeights && weights.size() == kFeatures &&
                 std::ssize(label_weights) == 2 * c && class_weights.size() == kSizeClasses * kClassFeatures &&
                 normaliser.size() == kSummaries + 2 && std::ssize(catalogue.costs) == entries &&
                 std::ssize(catalogue.base_costs) == entries &&
                 stack_weights.size() == stacked.size() * stacked.size() &&
                 std::ranges::all_of(stacked, [&](int32_t label) { return 0 <= label && label < c; });
    for (int64_t entry = 0; sound && entry < entries; ++entry) {
      const int32_t cost = catalogue.costs[entry], limit = kMaxEntryCost * kStepsPerNat;
      sound = catalogue.entries[entry].size() <= kMaxEntrySize && -limit <= cost && cost <= limit &&
              0 <= catalogue.base_costs[entry] && catalogue.base_costs[entry] <= kMaxBaseCost;
    }
    for (const auto values : {traits, link_weights, weights, label_weights, stack_weights, class_weights, normaliser}) {
      sound = sound && std::ranges::all_of(values, [](float value) { return std::abs(value) <= kMaxWeight; });
    }
    if (!sound) throw std::invalid_argument(kDamaged);
  }
};

}  // namespace conformal::learned
