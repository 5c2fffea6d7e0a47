"""Fits the weights of the joint model, by telling each row's true combination from sampled ones."""

from dataclasses import dataclass

import numpy as np

from conformal_torch.labelsets.learned.choices import Choices, Prior, descend, times
from conformal_torch.labelsets.learned.combinations import Combinations
from conformal_torch.labelsets.learned.stacking import Stack, fit_stack
from conformal_torch.labelsets.learned.terms import Terms

_LABEL_PRECISIONS = np.array([10.0, 30.0])  # Of the priors on a label's own offset and slope.
_ROUNDS = 10


@dataclass(frozen=True)
class Contrasts:
    """Candidates, grouped by row with the truth first. A cell is one label in one row."""

    choices: Choices
    cells: Combinations
    """The cells of each candidate."""
    cell_rows: np.ndarray
    cell_labels: np.ndarray
    cell_logits: np.ndarray


class JointFit:
    """Takes Newton steps in turn on the shared weights and on the labels' own."""

    def __init__(self, contrasts: Contrasts, terms: Terms, prior: Prior, start: np.ndarray, n_labels: int) -> None:
        self._contrasts, self._choices, self._bonus, self._prior = contrasts, contrasts.choices, terms.bonus, prior
        self.shared, self._own = start, np.zeros((n_labels, 2))
        self._own_utilities = np.zeros(len(self._choices.offsets))
        self._bonus_floor = -np.inf
        # A slope about the label's typical logit hardly moves its offset, so the two can be fitted separately.
        spread = self._cell_derivatives()[1]
        self._centres = self._by_label(spread * contrasts.cell_logits) / (self._by_label(spread) + 1e-9)
        self._centred = contrasts.cell_logits - self._centres[contrasts.cell_labels]

    def run(self) -> None:
        """A bonus held at 0 has no gradient, so it may be negative until the fit has found its sign."""
        for floor in (-np.inf, 0.0):
            self._bonus_floor = floor
            for _ in range(_ROUNDS):
                if all([self._step_shared(), self._step_own()]):
                    break

    def add_stack(self, labels: np.ndarray, logits: np.ndarray) -> Stack:
        """The last step, given the logits `[rows, len(labels)]` of some ascending labels."""
        contrasts = self._contrasts
        cells = np.flatnonzero(np.isin(contrasts.cell_labels, labels))
        places = contrasts.cell_rows[cells], np.searchsorted(labels, contrasts.cell_labels[cells])
        errors, spreads = np.zeros((2, *logits.shape))
        errors[places], spreads[places] = (each[cells] for each in self._cell_derivatives())
        stack = fit_stack(labels, logits, errors, spreads)
        changes = np.zeros(len(contrasts.cell_labels))
        changes[cells] = (logits @ stack.weights.T + stack.offsets)[places]
        change, before = contrasts.cells.sums(changes[:, None])[:, 0], self._utilities(self.shared)
        (share,), _ = descend(lambda share: self._choices.loss(before + share * change), np.zeros(1), np.ones(1))
        self._own_utilities += share * change
        return Stack(labels, share * stack.weights, share * stack.offsets)

    @property
    def of_labels(self) -> np.ndarray:
        """`[c, 2]`: offsets and slopes, about a logit of 0."""
        offsets, slopes = self._own.T
        return np.stack([offsets - slopes * self._centres, slopes], axis=1)

    def log_totals(self) -> np.ndarray:
        """An estimate of each row's normaliser."""
        return self._choices.log_totals(self._utilities(self.shared))

    def _utilities(self, shared: np.ndarray) -> np.ndarray:
        features, first = self._choices.features, self._bonus.start
        base = self._choices.offsets + self._own_utilities + times(features[:, :first], shared[:first])
        return base + np.maximum(self._bonuses(shared), self._bonus_floor)

    def _bonuses(self, shared: np.ndarray) -> np.ndarray:
        return times(self._choices.features[:, self._bonus], shared[self._bonus])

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
            offsets, slopes = own[self._contrasts.cell_labels].T
            return cells.sums((offsets + slopes * self._centred)[:, None])[:, 0]

        def objective(own: np.ndarray) -> float:
            return self._choices.loss(others + utilities(own)) + float((_LABEL_PRECISIONS * own**2).sum() / 2)

        self._own, settled = descend(objective, self._own, step)
        self._own_utilities = utilities(self._own)
        return settled

    def _cell_derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and second derivatives of the loss by each cell's log odds."""
        cells, shares = self._contrasts.cells, self._choices.shares(self._utilities(self.shared))
        chances = np.bincount(cells.labels, shares[cells.owners], len(self._contrasts.cell_labels)).astype(np.float64)
        errors = chances.copy()
        errors[cells[self._choices.chosen].labels] -= 1
        return errors, np.maximum(chances * (1 - chances), 0)

    def _by_label(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._contrasts.cell_labels, values, len(self._own))
