// Unites the catalogue's ranking of a row with that of the pairwise search.
#pragma once

#include <bit>
#include <vector>

#include "queries.h"

namespace conformal::learned {

// Says whether a combination is one of some hits. Looking it up in the whole catalogue takes several times as long.
class HitSet {
 public:
  HitSet(const Catalogue& catalogue, std::span<const Hit> hits)
      : entries_(catalogue.entries), slots_(std::bit_ceil(4 * hits.size() + 1), kFree) {
    for (const Hit& hit : hits) {
      size_t slot = first_slot(entries_[hit.entry]);
      while (slots_[slot] != kFree) slot = next(slot);
      slots_[slot] = static_cast<int32_t>(hit.entry);
    }
  }

  bool holds(Labels labels) const {
    for (size_t slot = first_slot(labels); slots_[slot] != kFree; slot = next(slot)) {
      if (std::ranges::equal(entries_[slots_[slot]], labels)) return true;
    }
    return false;
  }

 private:
  static constexpr int32_t kFree = -1;
  static constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

  size_t first_slot(Labels labels) const {
    uint64_t hash = 0;
    for (const int32_t label : labels) hash = (std::rotl(hash, 23) + label + 1) * kGoldenRatio;
    return (hash >> 32) & (slots_.size() - 1);
  }

  size_t next(size_t slot) const { return (slot + 1) & (slots_.size() - 1); }

  Lists entries_;
  std::vector<int32_t> slots_;
};

struct Members {
  Members() { starts.push_back(0); }

  void add(Labels member, double score) {
    int32_t* place = labels.spare(member.size());
    for (const int32_t label : member) *place++ = label;
    labels.set_size(labels.size() + member.size());
    starts.push_back(std::ssize(labels));
    scores.push_back(score);
  }

  Buffer<int64_t> starts;
  Buffer<int32_t> labels{0};
  Buffer<double> scores{0};
};

// Adds the `limit` best of one row's two rankings to `members`, each combination once and at its lower score.
//
// An entry that beats its base score but is not among `hits` has `limit` better ones before it, so it needs no care.
inline void merge(const Catalogue& catalogue, std::span<const Hit> hits, const Lists& base,
                  std::span<const double> base_scores, size_t limit, Members& members) {
  const HitSet listed(catalogue, base.size() > 0 ? hits : hits.first(0));
  const size_t end = members.scores.size() + limit;
  auto hit = hits.begin();
  for (int64_t next = 0; members.scores.size() < end && (hit != hits.end() || next < base.size());) {
    if (hit != hits.end() && (next == base.size() || hit->score() <= base_scores[next])) {
      members.add(catalogue.entries[hit->entry], hit->score());
      ++hit;
    } else {
      if (!listed.holds(base[next])) members.add(base[next], base_scores[next]);
      ++next;
    }
  }
}

}  // namespace conformal::learned
