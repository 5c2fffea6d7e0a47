"""Fits a conditional logit by Newton's method: in each group of candidates, the first one was chosen.

It is NumPy with hand-written derivatives, so it works under inference mode and autocast alike.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from conformal_torch.labelsets.learned.combinations import Combinations

_HALVINGS = 12
_DAMPING = 0.05
_SETTLED = 0.2  # Nats over all groups. Chance alone moves the optimum by half a nat for each weight.


@dataclass(frozen=True)
class Choices:
    """Groups of candidates to choose from. A candidate's utility is its offset plus its features times the weights."""

    features: np.ndarray
    """Each candidate has a line of this float32 `[N, d]` matrix."""
    offsets: np.ndarray
    """A candidate's offset is minus the log of the rate at which such a candidate was sampled."""
    sizes: np.ndarray
    """The groups lie end to end, and have these sizes."""

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        arrays = zip(*((part.features, part.offsets, part.sizes) for part in parts), strict=True)
        return cls(*map(np.concatenate, arrays))

    @cached_property
    def groups(self) -> Combinations:
        return Combinations.of_sizes(self.sizes, np.arange(len(self.offsets)))

    @property
    def chosen(self) -> np.ndarray:
        return self.groups.starts[:-1]

    def log_totals(self, utilities: np.ndarray) -> np.ndarray:
        """Returns each group's log Σ exp."""
        top = np.maximum.reduceat(utilities, self.chosen)
        return top + np.log(np.add.reduceat(np.exp(utilities - top[self.groups.owners]), self.chosen))

    def shares(self, utilities: np.ndarray) -> np.ndarray:
        """Returns each candidate's probability in its group."""
        # Tiny shares would make subnormal products, which are very slow.
        return np.exp(np.maximum(utilities - self.log_totals(utilities)[self.groups.owners], -30))

    def loss(self, utilities: np.ndarray) -> float:
        return float((self.log_totals(utilities) - utilities[self.chosen]).sum())

    def derivatives(self, features: np.ndarray, utilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the gradient of the loss, and its Hessian with some damping."""
        shares = self.shares(utilities).astype(np.float32)
        centred = features - np.repeat(self.groups.sums(features, shares), self.sizes, axis=0)
        gradient = -centred[self.chosen].sum(axis=0, dtype=np.float64)
        # Where a chosen candidate has almost no share, the true curvature vanishes and a step would have no bound.
        shares[self.chosen] += _DAMPING
        centred *= np.sqrt(shares)[:, None]
        return gradient, (centred.T @ centred).astype(np.float64)


@dataclass(frozen=True)
class Prior:
    """Independent normal priors on weights. Those marked `non_negative` are cut off at 0."""

    mean: np.ndarray
    precision: np.ndarray
    non_negative: np.ndarray

    def loss(self, weights: np.ndarray) -> float:
        return float((self.precision * (weights - self.mean) ** 2).sum() / 2)

    def newton_step(self, weights: np.ndarray, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
        """Returns the step to the minimum of the quadratic model of the posterior, within the bounds."""
        gradient, hessian = gradient + self.precision * (weights - self.mean), hessian + np.diag(self.precision)
        held = np.zeros(len(weights), bool)
        for _ in range(int(self.non_negative.sum()) ** 2 + 1):
            step = np.where(held, -weights, 0.0)
            step[~held] = np.linalg.solve(hessian[~held][:, ~held], -(gradient + hessian @ step)[~held])
            wrong = np.where(held, gradient + hessian @ step < 0, self.non_negative & (weights + step < 0))
            if not wrong.any():
                break
            held[wrong.argmax()] ^= True
        return np.where(self.non_negative, np.maximum(step, -weights), step)


def product(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Multiplies in float32, which saves a copy of `features`."""
    return (features @ weights.astype(np.float32)).astype(np.float64)


def refuse_divergence(*values: float | np.ndarray) -> None:
    if not all(np.isfinite(each).all() for each in values):
        raise ValueError("fitting the LearnedInteractionScore diverged: check that preds are the model's outputs")


def descend(objective: Callable[[np.ndarray], float], weights: np.ndarray, step: np.ndarray) -> tuple[np.ndarray, bool]:
    """Takes as much of `step` as lowers the objective, and says whether that made no real difference."""
    before = objective(weights)
    refuse_divergence(before, step)
    for halvings in range(_HALVINGS):
        moved = weights + step / 2**halvings
        after = objective(moved)
        if after < before:
            return moved, before - after < _SETTLED
    return weights, True


def fit_weights(choices: Choices, prior: Prior, rounds: int = 25) -> np.ndarray:
    """Returns the most probable weights."""

    def utilities(weights: np.ndarray) -> np.ndarray:
        return choices.offsets + product(choices.features, weights)

    weights = prior.mean
    for _ in range(rounds):
        step = prior.newton_step(weights, *choices.derivatives(choices.features, utilities(weights)))
        weights, settled = descend(lambda moved: choices.loss(utilities(moved)) + prior.loss(moved), weights, step)
        if settled:
            break
    return weights
