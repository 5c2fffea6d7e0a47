"""Recognises a table's rows after they were saved again with other digits, by their cells in three grids."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from conformal_torch.core.copies import GRID_OFFSET, digests_of
from conformal_torch.core.reuse import SMALLEST_REUSE, text_digests
from conformal_torch.core.rows import Rows

MOST_NUMBERS = 4
GRIDS = 3
_BLURS_IN_A_CELL = 8
_MOST_DECIMALS = 12
_STORED_CELLS = 4096
_FALSE_FINDINGS = 1e-6  # An update makes two tests in each of up to 11 sets of digests, and states 1 in 10,000.


class Outlines(NamedTuple):
    """What rounding leaves of each of `B` rows."""

    numbers: np.ndarray
    """float64 `[B, k]`: a few sums of the outputs and of a regressor's targets."""
    sizes: np.ndarray
    """float64 `[B, k]`: what a change of each number is small beside, such as the row's error."""
    exact: np.ndarray
    """int64: a digest of the labels and the text, which no rounding changes."""
    blurs: np.ndarray
    """float64: about how far the rounding of this table has moved the numbers."""

    @classmethod
    def of(cls, rows: Rows, task: str) -> Self:
        """Outlines one or more rows that have their targets."""
        preds, target = (each.reshape(len(rows), -1).cpu() for each in (rows.preds, rows.target))
        exact = digests_of(target) if task == "labels" else np.zeros(len(rows), np.int64)
        if rows.texts is not None:
            texts, none = text_digests("".join(text.split()) for text in rows.texts), np.empty((len(rows), 0))
            return cls(none, none, exact ^ texts, np.zeros(len(rows)))
        outputs = np.nan_to_num(preds.double().numpy()).clip(-1e30, 1e30)
        largest = abs(outputs).max(axis=1)
        decimals = np.sum([largest.round(places) != largest for places in range(_MOST_DECIMALS)], axis=0)
        if task == "labels":
            numbers = _sums(outputs, MOST_NUMBERS)
            sizes = np.broadcast_to(largest[:, None], numbers.shape)
        else:
            centers = _sums(outputs.reshape(*target.shape, -1).mean(axis=2), MOST_NUMBERS // 2)
            truth = _sums(target.double().numpy(), MOST_NUMBERS // 2)
            numbers, sizes = np.hstack([centers, truth]), np.tile(abs(truth - centers), 2)
        return cls(numbers, sizes, exact, math.sqrt(target.shape[1]) / 10.0**decimals)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Puts one or more parts end to end."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, index: np.ndarray) -> Self:
        """Keeps the rows that a mask or an index selects."""
        return type(self)(*(each[index] for each in self))

    @property
    def blur(self) -> float:
        """The blur of the table. One row may end in zeros by chance."""
        return float(np.quantile(self.blurs, 0.5, method="lower"))

    def steps(self) -> np.ndarray:
        """float64 `[MOST_NUMBERS]`: the widths of the coarsest grid's cells that suit these rows."""
        usual = [np.median(each[each > 0]) if (each > 0).any() else 1.0 for each in self.sizes.T] or [1.0]
        return np.resize(usual, MOST_NUMBERS) / 2

    def cells(self, steps: np.ndarray, grid: int, shift: Any = 0.0) -> np.ndarray:
        """int32: a digest of each row's cell in one grid, after moving the row by `shift` cells."""
        places = np.floor(self.numbers / self._widths(steps, grid)[: self.numbers.shape[1]] + GRID_OFFSET + shift)
        # In two parts, because a digest reads float32, which far cells would share.
        return ((digests_of(np.hstack(np.divmod(places, 1 << 20)), salt=2) ^ self.exact) >> 8).astype(np.int32)

    def are_near(self, cells: np.ndarray, steps: np.ndarray, grid: int) -> np.ndarray:
        """Marks the rows that are within half a cell of their entry in `cells`."""
        shifts = product((-0.5, 0.5), repeat=self.numbers.shape[1])
        return np.any([self.cells(steps, grid, np.array(shift)) == cells for shift in shifts], axis=0)

    def coarsest_grid(self, steps: np.ndarray, blurs: Sequence[float]) -> int:
        """Gives the finest grid whose cells are wide beside the rounding, here and in earlier tables with `blurs`."""
        if min(blurs) == self.blur == max(blurs):
            return 0  # With the same digits a copy is equal, and a row that is only close is another one.
        needed = _BLURS_IN_A_CELL * max(self.blur, *blurs)
        return sum(self._widths(steps, grid).min() < needed for grid in range(GRIDS - 1))

    def _widths(self, steps: np.ndarray, grid: int) -> np.ndarray:
        # Fewer numbers need finer cells to tell as many rows apart.
        return steps / {1: 64, 2: 24}.get(self.numbers.shape[1], 8) ** (GRIDS - 1 - grid)


def sample_of(outlines: Outlines) -> dict[str, Any]:
    """Makes a record, of bounded size, by which `holds_sample` recognises these rows."""
    steps, cells, cutoffs = outlines.steps(), [], []
    for grid in range(GRIDS):
        values, counts = np.unique(outlines.cells(steps, grid), return_counts=True)
        cells.append(torch.from_numpy(values[:_STORED_CELLS].repeat(counts[:_STORED_CELLS].clip(max=3))))
        cutoffs.append(int(values[_STORED_CELLS - 1]) if len(values) > _STORED_CELLS else 2**31)
    return {"steps": steps.tolist(), "blur": outlines.blur, "cells": cells, "cutoffs": cutoffs}


def holds_sample(outlines: Outlines, sample: dict[str, Any], *, any_rounding: bool = False) -> bool:
    """Says whether the rows include copies of those in `sample`.

    `any_rounding` is for outputs that a model made from rounded inputs, whose digits do not show it.
    """
    steps = np.array(sample["steps"])
    for grid in range(GRIDS if any_rounding else outlines.coarsest_grid(steps, [sample["blur"]]) + 1):
        cells = outlines.cells(steps, grid).astype(np.int64)
        if holds_copies(sample["cells"][grid].numpy(), cells[cells <= sample["cutoffs"][grid]]):
            return True
    return False


def holds_copies(old: np.ndarray, new: np.ndarray) -> bool:
    """Says whether the `new` digests repeat `old` ones more than drawn rows do, however the two sets differ.

    The number of drawn rows with some digest is about Poisson in each set, with any mean. Copies put one row into
    each set more often than any such means allow.
    """
    values, place = np.unique(np.concatenate([old, new]), return_inverse=True)
    before, now = (np.bincount(part, minlength=len(values)) for part in np.split(place, [len(old)]))
    if ((before == 1) & (now > 0)).sum() < SMALLEST_REUSE * min(len(old), len(new)):
        return False
    pairs, met = np.bincount(before[before + now == 2], minlength=3), np.bincount(before[now > 0], minlength=3)[:3]
    # The first test is the stronger for a few copies, and the second for a small table beside a crowded grid.
    return _middle_is_high(pairs, 2.0) or _middle_is_high(met, math.sqrt(2))


def _middle_is_high(counts: np.ndarray, factor: float) -> bool:
    """Tests, by the ratio of likelihoods, that three counts are in the proportions 1 : factor·t : t² for some t."""
    if counts[1] <= factor * math.sqrt(counts[0] * counts[2]):
        return False
    weights = np.geomspace(1e-7, 1e7, 4001)[:, None] ** np.arange(3) * [1, factor, 1]
    allowed = (np.log(weights / weights.sum(axis=1, keepdims=True)) @ counts).max()
    return bool(np.log(counts.clip(min=1) / counts.sum()) @ counts - allowed >= -math.log(_FALSE_FINDINGS))


def _sums(values: np.ndarray, most: int) -> np.ndarray:
    """Adds the columns up into at most `most`. The weights differ, because probabilities may always sum to one."""
    weighted = values * np.linspace(1, 2, values.shape[1])
    return np.column_stack([weighted[:, first::most].sum(axis=1) for first in range(min(most, values.shape[1]))])
