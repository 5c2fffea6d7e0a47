// Splits a root's candidates into families, such that no member has labels of two families.
#pragma once

#include <utility>
#include <vector>

#include "root.h"

namespace conformal {

using Family = std::vector<Candidate>;

// Gives no families unless a pair that mu does not list costs more than `slack`.
inline std::vector<Family> exclusive_families(const Root& root, Cost slack, const Interactions& mu, Budget& budget) {
  std::vector<Family> families;
  if (mu.rest <= slack) return families;
  std::vector<const Candidate*> waiting(mu.labels(), nullptr);
  for (const Candidate& candidate : root.candidates) waiting[candidate.column] = &candidate;
  for (const Candidate& first : root.candidates) {
    if (!std::exchange(waiting[first.column], nullptr)) continue;
    Family& family = families.emplace_back(1, first);
    for (size_t next = 0; next < family.size(); ++next) {
      const Label label = family[next].column;
      mu.for_each_listed(label, [&](Label other, Cost cost) {
        if (cost <= slack && waiting[other]) family.push_back(*std::exchange(waiting[other], nullptr));
      });
      budget.spend(mu.degree(label));
    }
  }
  return families;
}

}  // namespace conformal
