"""The score of Najjar, Berthou and Vorobieva: each label's error, plus a penalty for labels that do not go together."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.settings import positive_number
from conformal_torch.core.state import State
from conformal_torch.labelsets import _search
from conformal_torch.labelsets.checks import checked_names, label_lists
from conformal_torch.labelsets.pairwise import Interactions, PairwiseSearch, to_units
from conformal_torch.labelsets.penalty import Penalty
from conformal_torch.labelsets.score import LabelScore

Phi = str | float | Callable[[Tensor], Tensor]

# Torch rounds the last few elements of each thread's share differently. Whole vectors on one thread avoid that.
_VECTOR, _BLOCK = 64, 2**14


class InteractionScore(LabelScore, kind="interaction_score"):
    """Σ φ(|ŷ − y|) + `weight` · Σ_{i≤j} μ_ij y_i y_j, for outputs ŷ `[B, c]` and a label combination y.

    Args:
        phi: `"log"` for the log loss −log(1 − x), a positive number for that power, or an increasing function on
            float64 tensors of errors in [0, 1]. A function cannot be saved. The paper uses `phi=2.0, weight=1.0`.
        weight: what the interactions count for.
        mu: a symmetric non-negative `[c, c]` matrix, in place of `fit`. `fit(target=train_labels)` sets μ to 1 for
            labels that never occur together in training, else 0. Both may be sparse (torch or SciPy).
        inputs: `"logits"` or `"probabilities"`. Without it they are logits, and plain probabilities are refused.
        label_names: a name for each column.
        drop_missing: Leaves rows with an unknown label (NaN, −1 or −100) out of fitting and calibration.

    >>> score = InteractionScore(label_names=["cat", "dog", "fish"]).fit(target=[[1, 1, 0], [0, 0, 1]])
    >>> score.region([[2.0, 0.5, -3.0]], threshold=2.0).members().names(0)
    [['cat', 'dog'], ['cat']]
    """

    learns_from_preds = False

    def __init__(
        self,
        phi: Phi = "log",
        weight: float = 2.0,
        mu: Array | None = None,
        inputs: str | None = None,
        label_names: Sequence[str] | None = None,
        drop_missing: bool = False,
    ) -> None:
        super().__init__(inputs, label_names, drop_missing)
        self._phi: Phi = _checked_phi(phi)
        self._weight = positive_number(weight, "weight", zero=True)
        self.penalty: Penalty | None = None
        self._mu_given: bool = mu is not None
        if mu is not None:
            self._set_penalty(Penalty.from_matrix(mu))

    @property
    def phi(self) -> Phi:
        """What a label's error costs. It cannot be changed, because a calibration depends on it."""
        return self._phi

    @property
    def weight(self) -> float:
        """What the interactions count for. It cannot be changed either."""
        return self._weight

    @property
    def mu(self) -> Tensor:
        """float64 `[c, c]`: a dense copy of μ, without `weight`. Refused above 16,384 labels."""
        if self.penalty is None:
            raise ValueError("the InteractionScore has no mu yet: call fit(target=...) first")
        return self.penalty.dense()

    @property
    def settings(self) -> State:
        # Without `mu`, which may be huge.
        return {"phi": self._phi, "weight": self._weight, **self.shared_state()}

    @property
    def penalises_pairs(self) -> bool:
        return self._weight > 0

    @property
    def n_labels(self) -> int | None:
        return None if self.penalty is None else len(self.penalty)

    def _fit(self, *, target: Array, preds: Array | None, features: Array | None) -> None:
        train = label_lists(target, drop_missing=self.drop_missing)
        if not self._mu_given:
            self._set_penalty(Penalty.never_together(train))
        elif train.n_labels != self.n_labels:
            raise ValueError(f"target has {train.n_labels} labels, but mu has {self.n_labels}")

    def _set_penalty(self, penalty: Penalty) -> None:
        checked_names(self.label_names, len(penalty))
        self._interactions = Interactions(penalty, self._weight)
        self.penalty = penalty

    def _search(self, outputs: np.ndarray) -> PairwiseSearch:
        probabilities = self.inputs == "probabilities"
        if not callable(self._phi):
            power = 0.0 if isinstance(self._phi, str) else self._phi
            unused = np.zeros(len(outputs), np.int64)
            return PairwiseSearch(self._interactions, outputs, unused, probabilities, power)
        off, on = _costs_of_function(self._phi, torch.from_numpy(outputs), probabilities)
        cheaper = torch.minimum(off, on)
        rough = cheaper.double().sum(dim=1)  # The integer sum wraps around where this one is out of range.
        least = torch.where(rough.abs() < 2 * _search.MAX_UNITS, cheaper.sum(dim=1), to_units(rough * _search.UNIT))
        return PairwiseSearch.of_costs(on - off, least, self._interactions)

    def state(self) -> State:
        names = checked_names(self.label_names, self.n_labels)
        return {**self.settings, "label_names": names, "penalty": self.penalty, "mu_given": self._mu_given}

    @classmethod
    def from_state(cls, state: State) -> Self:
        score = cls(state["phi"], state["weight"], **cls.shared_arguments(state))
        score._mu_given = state["mu_given"]
        if state["penalty"] is not None:
            score._set_penalty(state["penalty"])
        return score


def _checked_phi(phi: Phi) -> Phi:
    if callable(phi):
        costs = _apply(phi, torch.linspace(0, 1, 65, dtype=torch.float64, device="cpu"))
        if (costs[1:] < costs[:-1]).any():
            raise ValueError("phi must be increasing on [0, 1]")
        return phi
    if isinstance(phi, Real) and not isinstance(phi, bool) and 0 < float(phi) < math.inf:
        return float(phi)
    if isinstance(phi, str) and phi == "log":
        return phi
    raise ValueError(f'phi must be "log", a positive number or an increasing function, got {phi!r}')


def _costs_of_function(phi: Callable[[Tensor], Tensor], outputs: Tensor, probabilities: bool) -> Tensor:
    """int64 `[2, B, c]`: each label's cost off and on, whatever its place in the batch."""
    flat = outputs.flatten()
    padded = torch.cat([flat, flat[:1].repeat(-len(flat) % _VECTOR)])
    costs = torch.empty(2, len(padded), dtype=torch.int64, device="cpu")
    for start in range(0, len(padded), _BLOCK):
        block = padded[start : start + _BLOCK].double()
        errors = (block, 1 - block) if probabilities else (block.sigmoid(), (-block).sigmoid())
        costs[:, start : start + _BLOCK] = torch.stack([to_units(_apply(phi, each)) for each in errors])
    return costs[:, : len(flat)].reshape(2, *outputs.shape)


def _apply(phi: Callable[[Tensor], Tensor], errors: Tensor) -> Tensor:
    try:
        costs = as_tensor(phi(errors.clone()), "the result of phi")
    except (TypeError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"phi must take a tensor of errors and return a tensor of costs, but failed with: {error}. "
            "Wrap a function of one number in numpy.vectorize"
        ) from error
    if costs.shape != errors.shape:
        raise ValueError(f"phi turned errors of shape {tuple(errors.shape)} into shape {tuple(costs.shape)}")
    if costs.isnan().any():
        raise ValueError(f"phi gives NaN for an error of {float(errors[costs.isnan()][0]):g}")
    return costs
