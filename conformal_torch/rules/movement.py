"""Which labels or targets look most unlike they did at calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from conformal_torch.core.state import State, Storable

_HALF_LIFE = 200
_RECENT_ROWS = 20 * _HALF_LIFE  # Earlier rows weigh less than a millionth.


class Movement(NamedTuple):
    """How one label or target has changed between the calibration rows and the later ones."""

    name: str
    """Its name or, where there are no names, the number of its column."""
    measure: str
    """`"mean error"` (truth minus output), `"spread of errors"`, `"mean output"` or `"spread of outputs"`."""
    before: float
    now: float
    shift: float
    """`now` − `before`, in standard deviations of one row."""

    def __str__(self) -> str:
        return f"{self.name} ({self.measure} from {self.before:.3g} to {self.now:.3g})"


@dataclass(frozen=True, eq=False)
class ColumnMoments(Storable, kind="column_moments"):
    """Each column's mean and spread, in the reference rows and in the later ones."""

    pivot: np.ndarray
    """`[c]`: values near the means. Squares of the deviations from them lose no digits."""
    before: np.ndarray
    """`[3, c]`: the `sums` of the reference rows."""
    later: np.ndarray
    """`[3, c]`: the `sums` of the later rows."""
    of_labels: bool
    """Only a label's mean is compared: its spread follows from that, and is far noisier."""

    @classmethod
    def start(cls, reference: np.ndarray, of_labels: bool) -> Self:
        """Starts from `[n, c]` reference values."""
        before, later = np.zeros((2, 3, reference.shape[1]))
        empty = cls(reference.mean(axis=0), before, later, of_labels)
        return replace(empty, before=empty.sums(reference))

    def sums(self, values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """`[3, c]`: the weighted sums of 1, of the deviations of `[B, c]` values, and of their squares."""
        weights, deviations = np.ones(len(values)) if weights is None else weights, values - self.pivot
        first, second = weights @ deviations, weights @ np.square(deviations, out=deviations)
        return np.stack([np.full(len(self.pivot), weights.sum()), first, second])

    def fading_into(self, values: np.ndarray) -> Self:
        """Gives the moments that have also seen these `[B, c]` values, and in which older rows count less."""
        latest = values[-_RECENT_ROWS:]
        weights = 0.5 ** (np.arange(len(latest))[::-1] / _HALF_LIFE)
        return replace(self, later=self.later * 0.5 ** (len(values) / _HALF_LIFE) + self.sums(latest, weights))

    def movements(self, names: Sequence[str] | None, noun: str, limit: int) -> list[Movement]:
        """Lists the columns that moved most, each with the measure in which it did."""
        if not self.later[0].all():
            return []
        before, now = _mean_and_spread(self.before), _mean_and_spread(self.later)
        # Both periods set the scale, so that a label that was all but absent does not lead by its first occurrence.
        scale = np.maximum(np.hypot(before[1], now[1]) / 2**0.5, 1e-6 * abs(now[0]) + 1e-300)
        shifts = (now - before) / scale
        weighed = abs(shifts[:1] if self.of_labels else shifts)
        found = []
        for column in np.argsort(-weighed.max(axis=0), kind="stable")[:limit].tolist():
            spread = int(weighed[:, column].argmax())
            measure, offset = (f"spread of {noun}s", 0.0) if spread else (f"mean {noun}", self.pivot[column])
            values = (before[spread, column] + offset, now[spread, column] + offset, shifts[spread, column])
            name = names[column] if names and len(names) == len(self.pivot) else str(column)
            found.append(Movement(name, measure, *map(float, values)))
        return found

    def state(self) -> State:
        return vars(self) | {name: torch.from_numpy(getattr(self, name)) for name in ("pivot", "before", "later")}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(state["pivot"].numpy(), state["before"].numpy(), state["later"].numpy(), state["of_labels"])


def _mean_and_spread(sums: np.ndarray) -> np.ndarray:
    mean = sums[1] / sums[0]
    return np.stack([mean, np.sqrt((sums[2] / sums[0] - mean**2).clip(min=0))])
