"""How strongly two labels attract once the other labels are accounted for.

Mutual information counts the same cause again for every pair in a cluster of labels. The couplings of an Ising model,
fitted by pseudo-likelihood, share it out.
"""

import numpy as np

from conformal_torch.labelsets.learned.combinations import Combinations

_ROUNDS = 30
_MOMENTUM = 0.7
_LARGEST_SIZE = 12  # Combinations with more labels share one term for their size.


def couplings(rows: Combinations, counts: np.ndarray, n_labels: int) -> np.ndarray:
    """Fits a symmetric float32 `[c, c]` matrix to distinct rows and their counts, with a standard normal prior."""
    counts = counts.astype(np.float32)
    on = np.zeros((len(rows), n_labels), np.float32)
    on[rows.owners, rows.labels] = 1
    columns = Combinations.of_cells(np.flatnonzero(on.T), n_labels, len(rows))
    others = np.minimum(rows.sizes[:, None] - on, _LARGEST_SIZE).astype(np.int64).ravel()

    def moments(states: np.ndarray) -> list[np.ndarray]:
        weighted = states * counts[:, None]
        pairs = columns.sums(weighted)
        np.fill_diagonal(pairs, 0)
        return [pairs + pairs.T, weighted.sum(axis=0), np.bincount(others, weighted.ravel()).astype(np.float32)]

    observed = moments(on)
    weights = [np.zeros_like(each) for each in observed]
    weights[1] += np.log((observed[1] + 0.5) / (counts.sum() + 1))
    velocities = [np.zeros_like(each) for each in observed]
    # A label's log odds move with the coupling to each other label of its row, so those steps have to be shorter.
    rates = [1.5 / (1 + np.average(rows.sizes, weights=counts)), 0.3, 0.3]
    for _ in range(_ROUNDS):
        log_odds = rows.sums(weights[0]) + weights[1] + weights[2][others].reshape(on.shape)
        expected = moments(1 / (1 + np.exp(-log_odds.clip(-30, 30))))
        priors = [2 * weights[0], 0, weights[2]]
        for weight, velocity, seen, wanted, prior, rate in zip(
            weights, velocities, observed, expected, priors, rates, strict=True
        ):
            velocity *= _MOMENTUM
            velocity += rate * (seen - wanted - prior) / (np.maximum(seen, wanted) + 2)
            weight += velocity
    return weights[0]
