"""Fits the weights of the joint model, by telling each row's true combination from sampled ones."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from conformal_torch.labelsets.learned.choices import Choices, Prior, descend, product
from conformal_torch.labelsets.learned.combinations import Combinations
from conformal_torch.labelsets.learned.stacking import Stack, fit_stack
from conformal_torch.labelsets.learned.terms import Terms

_LABEL_PRECISIONS = np.array([10.0, 30.0])  # These belong to the priors on a label's own offset and slope.
_ROUNDS = 10


@dataclass(frozen=True)
class Contrasts:
    """The candidate combinations of some rows, with each row's truth first. A cell is one label in one row."""

    choices: Choices
    cells: Combinations
    """Each candidate lists its cells, by their places in `used`."""
    used: Combinations
    """Each row lists the labels that its candidates use."""
    cell_logits: np.ndarray

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        firsts = np.cumsum([0] + [len(part.cell_logits) for part in parts])
        cells = [Combinations(part.cells.starts, part.cells.labels + firsts[k]) for k, part in enumerate(parts)]
        used = Combinations.join([part.used for part in parts])
        logits = np.concatenate([part.cell_logits for part in parts])
        return cls(Choices.join([part.choices for part in parts]), Combinations.join(cells), used, logits)


class JointFit:
    """A fit in progress, which takes Newton steps in turn on the shared weights and on the labels' own."""

    def __init__(self, contrasts: Contrasts, terms: Terms, prior: Prior, start: np.ndarray, n_labels: int) -> None:
        self._contrasts, self._choices, self._bonus, self._prior = contrasts, contrasts.choices, terms.bonus, prior
        self.shared, self._own = start, np.zeros((n_labels, 2))
        self._own_utilities = np.zeros(len(self._choices.offsets))
        self._bonus_floor = -np.inf
        # A slope about the label's typical logit hardly moves its offset, so the two can be fitted separately.
        spread = self._cell_derivatives()[1]
        self._centres = self._by_label(spread * contrasts.cell_logits) / (self._by_label(spread) + 1e-9)
        self._centred = contrasts.cell_logits - self._centres[contrasts.used.labels]

    def run(self) -> None:
        """Fits the weights. A bonus held at 0 has no gradient, so it may be negative until its sign is found."""
        for floor in (-np.inf, 0.0):
            self._bonus_floor = floor
            for _ in range(_ROUNDS):
                if all([self._step_shared(), self._step_own()]):
                    break

    def add_stack(self, labels: np.ndarray, logits: np.ndarray) -> Stack:
        """Fits the stack, as the last step, from the logits `[rows, len(labels)]` of some ascending labels."""
        contrasts = self._contrasts
        cells = np.flatnonzero(np.isin(contrasts.used.labels, labels))
        places = contrasts.used.owners[cells], np.searchsorted(labels, contrasts.used.labels[cells])
        errors, spreads = np.zeros((2, *logits.shape))
        errors[places], spreads[places] = (each[cells] for each in self._cell_derivatives())
        stack = fit_stack(labels, logits, errors, spreads)
        changes = np.zeros(len(contrasts.used.labels))
        changes[cells] = (logits @ stack.weights.T + stack.offsets)[places]
        change, before = contrasts.cells.sums(changes[:, None])[:, 0], self._utilities(self.shared)
        (share,), _ = descend(lambda share: self._choices.loss(before + share * change), np.zeros(1), np.ones(1))
        self._own_utilities += share * change
        return Stack(labels, share * stack.weights, share * stack.offsets)

    @property
    def of_labels(self) -> np.ndarray:
        """Each label has an offset and a slope, about a logit of 0: `[c, 2]`."""
        offsets, slopes = self._own.T
        return np.stack([offsets - slopes * self._centres, slopes], axis=1)

    def log_totals(self) -> np.ndarray:
        """Estimates each row's normaliser."""
        return self._choices.log_totals(self._utilities(self.shared))

    def _utilities(self, shared: np.ndarray) -> np.ndarray:
        features, first = self._choices.features, self._bonus.start
        base = self._choices.offsets + self._own_utilities + product(features[:, :first], shared[:first])
        return base + np.maximum(self._bonuses(shared), self._bonus_floor)

    def _bonuses(self, shared: np.ndarray) -> np.ndarray:
        return product(self._choices.features[:, self._bonus], shared[self._bonus])

    def _step_shared(self) -> bool:
        features = self._choices.features.copy()
        features[self._bonuses(self.shared) < self._bonus_floor, self._bonus] = 0
        step = self._prior.newton_step(self.shared, *self._choices.derivatives(features, self._utilities(self.shared)))
        self.shared, settled = descend(
            lambda shared: self._choices.loss(self._utilities(shared)) + self._prior.loss(shared), self.shared, step
        )
        return settled

    def _step_own(self) -> bool:
        (errors, spread), cells = self._cell_derivatives(), self._contrasts.cells
        gradient = np.stack([self._by_label(errors), self._by_label(errors * self._centred)], axis=1)
        curvature = np.stack([self._by_label(spread), self._by_label(spread * self._centred**2)], axis=1)
        step = -(gradient + _LABEL_PRECISIONS * self._own) / (curvature + _LABEL_PRECISIONS)
        others = self._utilities(self.shared) - self._own_utilities

        def utilities(own: np.ndarray) -> np.ndarray:
            offsets, slopes = own[self._contrasts.used.labels].T
            return cells.sums((offsets + slopes * self._centred)[:, None])[:, 0]

        def objective(own: np.ndarray) -> float:
            return self._choices.loss(others + utilities(own)) + float((_LABEL_PRECISIONS * own**2).sum() / 2)

        self._own, settled = descend(objective, self._own, step)
        self._own_utilities = utilities(self._own)
        return settled

    def _cell_derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first and second derivatives of the loss by each cell's log odds."""
        cells, shares = self._contrasts.cells, self._choices.shares(self._utilities(self.shared))
        probabilities = np.bincount(cells.labels, shares[cells.owners], len(self._contrasts.used.labels)).astype(
            np.float64
        )
        errors = probabilities.copy()
        errors[cells[self._choices.chosen].labels] -= 1
        return errors, np.maximum(probabilities * (1 - probabilities), 0)

    def _by_label(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._contrasts.used.labels, values, len(self._own))
