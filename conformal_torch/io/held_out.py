"""Finds a table's held-out rows again, also after it was sorted, rounded or saved in another format."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from conformal_torch.core import reuse
from conformal_torch.core.copies import SMALLEST_SHARE, SeenRows, digests_of
from conformal_torch.core.predictor import Predictor
from conformal_torch.io.layout import Layout
from conformal_torch.io.row_reader import RowReader, Shard, open_rows
from conformal_torch.splitting import Split

_EXACT, _ID, _COARSE = range(3)
_COARSE_COLUMNS = 4
_STEPS_IN_A_SPREAD = 64
_GRID_OFFSET = 0.318309886  # No round decimal lies on an edge of the grid.
_SAME_TABLE = 0.9

Wanted = Callable[[np.ndarray], np.ndarray]
"""Says which of the rows at some positions are to be evaluated."""


class RowMarks:
    """Three digests of each row: of its values, of its id, and of a few values on a grid that rounding keeps."""

    def __init__(self, steps: list[float] | None = None) -> None:
        self._steps = steps
        self._parts: list[np.ndarray] = []

    def add(self, reader: RowReader, shard: Shard) -> None:
        """Takes the next shard. No model runs."""
        texts, outputs, truth = reader.contents(shard)
        if texts is not None:
            exact, coarse = reuse.text_digests(texts), reuse.text_digests(" ".join(text.split()) for text in texts)
        else:
            exact = digests_of(outputs, salt=1) ^ digests_of(truth)
            numbers, coarse = outputs[:, :_COARSE_COLUMNS], np.zeros_like(exact)
            if not reader.layout.is_regression:
                coarse = digests_of(truth)
            elif outputs.shape == truth.shape:  # Errors can be far smaller than the predictions' spread.
                numbers = np.hstack([numbers, truth[:, :_COARSE_COLUMNS] - numbers])
            else:
                numbers = np.hstack([numbers, truth[:, :_COARSE_COLUMNS]])
            numbers = np.nan_to_num(numbers)
            if self._steps is None:
                spreads = np.subtract(*np.percentile(numbers, [84, 16], axis=0)) / 2
                self._steps = np.where(spreads > 0, spreads / _STEPS_IN_A_SPREAD, 1.0).tolist()
            coarse ^= digests_of(np.floor(numbers / np.resize(self._steps, numbers.shape[1]) + _GRID_OFFSET), salt=1)
        self._parts.append(np.column_stack([exact, reuse.text_digests(shard.ids), coarse]))

    @property
    def digests(self) -> np.ndarray:
        """int64 `[n, 3]`."""
        return np.concatenate(self._parts)

    def state(self, held_out: np.ndarray) -> dict[str, Any]:
        """Gives what a calibration stores, with which of the rows it `held_out`."""
        return {"digests": torch.from_numpy(self.digests), "held_out": torch.from_numpy(held_out), "steps": self._steps}


def held_out_rows(predictor: Predictor, reader: RowReader, path: str) -> Wanted | None:
    """Selects the held-out rows and any new ones, if the table at `path` is the one that the calibration split."""
    table, marks = predictor.usage.table, (predictor.table_rows or {}).get("marks")
    if table is None or not table["hold_out"]:
        return None
    if marks is not None and (os.path.isfile(path) or os.path.isdir(path)):
        with open_rows(
            path, reader.options, Layout.of(predictor), reader.model, with_truth=True, other_labels=True
        ) as again:
            wanted = None if again is None else _by_digests(marks, again)
        return None if wanted is None else wanted.__getitem__
    # A pipe is read only once, and files of format 1 have no digests.
    if table.get("opening") != reader.first_rows_digest():
        return None
    split = Split(table["hold_out"], seed=table["seed"])
    return lambda positions: split.held_out(positions) | (positions >= table["rows"])


def _by_digests(stored: dict[str, Any], reader: RowReader) -> np.ndarray | None:
    marks = RowMarks(stored["steps"])
    for shard in reader.shards():
        marks.add(reader, shard)
    old, new, held_out = stored["digests"].numpy(), marks.digests, stored["held_out"].numpy()
    known = [_paired(old[:, way], new[:, way]) for way in (_EXACT, _ID, _COARSE)]
    # Next month's table may number its rows from 1 again, so ids count only where the values agree too.
    agreeing = _paired(old[:, _ID] ^ old[:, _COARSE], new[:, _ID] ^ new[:, _COARSE]).sum()
    ways = [_ID] if agreeing >= _SAME_TABLE * min(len(old), len(new)) else []
    ways += [way for way in (_EXACT, _COARSE) if SeenRows.of(old[:, way]).copied_share(new[:, way]) >= SMALLEST_SHARE]
    if not ways:
        return None
    way = max(sorted(ways), key=lambda way: known[way].sum())
    wanted = ~_paired(old[~held_out, way], new[:, way])
    # Rounding moves a few rows across an edge of the grid, and they would pass for new ones.
    return wanted & known[way] if way == _COARSE and len(new) <= len(old) else wanted


def _paired(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Marks as many of the `new` digests of each value as `old` has. Rows of equal values are interchangeable."""
    old, order = np.sort(old), new.argsort(kind="stable")
    ranked, paired = new[order], np.empty(len(new), dtype=bool)
    copies = old.searchsorted(ranked, side="right") - old.searchsorted(ranked)
    paired[order] = np.arange(len(new)) - ranked.searchsorted(ranked) < copies
    return paired
