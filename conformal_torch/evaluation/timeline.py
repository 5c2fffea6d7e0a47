"""Coverage along the rows' order: how much neighbours depend on each other, and whether some period was bad."""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

import numpy as np

from conformal_torch.core.dependence import rows_per_independent_row
from conformal_torch.core.promise import Outcomes

_MOST_BLOCKS = 4096
_FIRST, _LAST, _ROWS, _WEIGHT, _COVERED, _CURVE, _CURVE_SQUARED = range(7)
# Chosen by simulation, so that steady rows show a bad period in fewer than 1 evaluation in 100.
_CLEAR_DEPENDENCE, _CLEAR_PERIOD = 3.5, 2.8
_FEWEST_INDEPENDENT_ROWS = 25
_LEAST_SHORTFALL = 0.2  # As a share of α.


@dataclass(frozen=True)
class Period:
    """The coverage of consecutive rows. `first` and `last` are row numbers from 1, or values of the time column."""

    first: float
    last: float
    name: str
    rows: int
    coverage: float


@dataclass
class Timeline:
    """Sums of outcomes over at most 4,096 equal spans of time. They do not depend on how the rows were batched."""

    exponent: int = -40
    """A span is 2 to this power long."""
    blocks: np.ndarray = field(default_factory=lambda: np.empty((0, 7)))
    unit: str = "row"
    """What the places are: a `"row"` number, a `"time"`, or a `"date"` in seconds since 1970."""

    def update(self, places: np.ndarray, outcomes: Outcomes, curve: np.ndarray | None = None) -> None:
        """Adds rows at these places. `curve` sums each row's outcomes at all levels."""
        value, weight = (each.cpu().numpy() for each in outcomes)
        curve = value if curve is None else curve
        lines = np.column_stack([places, places, np.ones(len(value)), weight, weight * value, curve, curve**2])
        self._add(lines[weight > 0])

    def merge(self, other: "Timeline") -> None:
        """Takes in the timeline of other rows."""
        self.exponent = max(self.exponent, other.exponent)
        self.unit = other.unit if len(other.blocks) else self.unit
        self._add(other.blocks)

    def to_json(self) -> list[Any]:
        """Gives JSON values that a rank can store and send."""
        return [self.exponent, self.blocks.ravel().tolist(), self.unit]

    @classmethod
    def from_json(cls, values: list[Any]) -> Self:
        """Rebuilds the timeline that gave `to_json`."""
        return cls(values[0], np.array(values[1]).reshape(-1, 7), values[2])

    def dependence(self) -> tuple[float, float]:
        """Gives the rows that are worth one independent row, for the coverage and for the curve of all levels.

        Both are exactly 1 unless the dependence is clear.
        """
        rows, weight, covered, curve, squared = self.blocks[:, _ROWS:].T
        if len(rows) < 2 * _FEWEST_INDEPENDENT_ROWS:
            return 1.0, 1.0
        share, mean = covered.sum() / weight.sum(), curve.sum() / rows.sum()
        series = [
            ((covered - share * weight) / weight.sum() * rows.sum(), share * (1 - share) * rows.mean()),
            (curve - mean * rows, (squared.sum() / rows.sum() - mean**2) * rows.mean()),
        ]
        factors = [rows_per_independent_row(sums, variance if variance > 1e-9 else 0) for sums, variance in series]
        sums, noise = series[1][0], 1 / math.sqrt(len(rows))
        neighbors = sums[1:] @ sums[:-1] > _CLEAR_DEPENDENCE * noise * (sums @ sums)
        if not neighbors and max(factors) < 1 + _CLEAR_DEPENDENCE * 12 * noise:
            return 1.0, 1.0
        # The estimates are noisy where few rows are independent, and one that is too low raises false alarms.
        coverage, all_levels = (each * (1 + 3 * math.sqrt((each - 1) / rows.sum())) for each in factors)
        # Misses are rare, so the curve often shows more of the dependence than they do.
        return max(coverage, 1 + (all_levels - 1) / 2), all_levels

    def bad_period(self, alpha: float, dependence: float) -> Period | None:
        """Finds the stretch that is covered most clearly less than the other rows, if it is also below the level."""
        totals = np.vstack([np.zeros(3), self.blocks[:, _ROWS : _COVERED + 1].cumsum(axis=0)])
        best, found, length = _CLEAR_PERIOD, None, 1
        while length < len(self.blocks):
            evidence = _evidence(totals[length:] - totals[:-length], totals[-1], alpha, dependence)
            if evidence[start := int(evidence.argmax())] > best:
                best, found = evidence[start], (start, start + length)
            length = math.ceil(length * 1.1)
        if found is None:
            return None
        start, stop = found
        for _ in range(2):  # Only some lengths were tried, so each end may be a little off.
            start = int(_evidence(totals[stop] - totals[:stop], totals[-1], alpha, dependence).argmax())
            stop = (
                start + 1 + int(_evidence(totals[start + 1 :] - totals[start], totals[-1], alpha, dependence).argmax())
            )
        return self._period(start, stop)

    def periods(self, count: int) -> list[Period]:
        """Cuts the rows into at most `count` periods of about equal size."""
        before = self.blocks[:, _ROWS].cumsum() - self.blocks[:, _ROWS]
        starts = np.unique(before * count // self.blocks[:, _ROWS].sum(), return_index=True)[1].tolist()
        return [self._period(*ends) for ends in zip(starts, [*starts[1:], len(self.blocks)], strict=False)]

    def curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Gives each span's middle, its coverage and its number of rows."""
        first, last, rows, weight, covered = self.blocks[:, :_CURVE].T
        return (first + last) / 2, covered / weight, rows

    def _period(self, start: int, stop: int) -> Period:
        blocks = self.blocks[start:stop]
        first, last, sums = float(blocks[0, _FIRST]), float(blocks[-1, _LAST]), blocks.sum(axis=0).tolist()
        name = " to ".join(dict.fromkeys(self._written(place) for place in (first, last)))
        prefix = "rows " if self.unit == "row" else "the period "
        return Period(first, last, prefix + name, round(sums[_ROWS]), sums[_COVERED] / sums[_WEIGHT])

    def _written(self, place: float) -> str:
        if self.unit == "date":
            return datetime.fromtimestamp(place, UTC).strftime("%Y-%m-%d %H:%M").removesuffix(" 00:00")
        return f"{place:,.0f}" if self.unit == "row" else f"{place:.15g}"

    def _add(self, lines: np.ndarray) -> None:
        lines = np.concatenate([self.blocks, lines])
        lines = lines[lines[:, _FIRST].argsort(kind="stable")]

        def first_lines(exponent: int) -> np.ndarray:
            return np.flatnonzero(np.diff(np.floor(np.ldexp(lines[:, _FIRST], -exponent)), prepend=-np.inf))

        for step in (8, 1):  # The first rows may need spans that are 2^60 times as long.
            while len(first_lines(self.exponent + step - 1)) > _MOST_BLOCKS:
                self.exponent += step
        starts = first_lines(self.exponent)
        self.blocks = np.add.reduceat(lines, starts)
        self.blocks[:, _FIRST] = lines[starts, _FIRST]
        self.blocks[:, _LAST] = np.maximum.reduceat(lines[:, _LAST], starts)


def _evidence(inside: np.ndarray, whole: np.ndarray, alpha: float, dependence: float) -> np.ndarray:
    """Says how clearly each stretch is worse than the rest. Each is given by its rows, weight and covered weight."""
    is_bad = inside[:, 2] / inside[:, 1] < min(whole[2] / whole[1], 1 - alpha * (1 + _LEAST_SHORTFALL))
    is_bad &= np.minimum(inside[:, 0], whole[0] - inside[:, 0]) >= _FEWEST_INDEPENDENT_ROWS * dependence
    evidence, inside = np.zeros(len(inside)), inside[is_bad]
    rows, share, rest = inside[:, 0], inside[:, 2] / inside[:, 1], whole - inside
    ratio = log_likelihood(rows, share) + log_likelihood(rest[:, 0], rest[:, 2] / rest[:, 1].clip(min=1e-12))
    ratio -= log_likelihood(whole[0], whole[2] / whole[1])
    # Short stretches are many, so each needs more evidence.
    evidence[is_bad] = np.sqrt(2 * ratio.clip(min=0) / dependence) - np.sqrt(2 * np.log(whole[0] / rows))
    return evidence


def log_likelihood(rows: Any, share: Any) -> Any:
    """Gives the log likelihood of `rows` hits and misses, at their own `share` of hits."""
    share = np.clip(share, 1e-12, 1 - 1e-12)
    return rows * (share * np.log(share) + (1 - share) * np.log1p(-share))
