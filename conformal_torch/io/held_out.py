"""Finds a table's held-out rows again, also after it was sorted, rounded or saved in another format."""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from conformal_torch.core import reuse
from conformal_torch.core.copies import SMALLEST_SHARE, SeenRows, digests_of, grid_digests, grid_steps, telling_numbers
from conformal_torch.core.keys import id_key, shuffled
from conformal_torch.core.predictor import Predictor
from conformal_torch.io.layout import Layout
from conformal_torch.io.row_reader import RowReader, Shard, open_rows
from conformal_torch.splitting import Split

_WAYS = _EXACT, _ID, _COARSE = range(3)
_STEPS_IN_A_SPREAD = 32
_NEARLY_ALL = 0.95
# Two unrelated sketches of 64 numbers correlate above 0.6 less than once in a million times.
_SAME_IDS, _SAME_POSITIONS = 0.6, 0.95

Wanted = Callable[[np.ndarray], np.ndarray]
"""Says which of the rows at some positions are to be evaluated."""


class ChangedTableError(ValueError):
    """The table is the one that was split, but its held-out rows cannot be found."""


class RowMarks:
    """Three digests of each row: of its values, of its id, and of its cell in a grid that rounding mostly keeps."""

    def __init__(self, steps: list[float] | None = None) -> None:
        self._steps = steps
        self._parts: list[np.ndarray] = []
        self._values: list[np.ndarray] = []
        self.has_ids = False

    def add(self, reader: RowReader, shard: Shard) -> None:
        """Takes the next shard. No model runs."""
        texts, outputs, truth = reader.contents(shard)
        if texts is not None:
            exact, coarse = reuse.text_digests(texts), reuse.text_digests(" ".join(text.split()) for text in texts)
            numbers = (coarse % 2)[:, None]
        else:
            numbers = np.nan_to_num(telling_numbers(outputs, truth if reader.layout.is_regression else None))
            self._steps = self._steps or grid_steps(numbers, _STEPS_IN_A_SPREAD)
            exact, coarse = digests_of(outputs, salt=1) ^ digests_of(truth), grid_digests(numbers, self._steps)
        self.has_ids = self.has_ids or shard.ids != [str(position + 1) for position in shard.positions]
        self._values.append(numbers)
        self._parts.append(np.column_stack([exact, reuse.text_digests(map(id_key, shard.ids)), coarse]))

    @property
    def digests(self) -> np.ndarray:
        """int64 `[n, 3]`."""
        return np.concatenate(self._parts)

    def sketch(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Sums the rows' ranks under 64 signs that each id draws. It shows whether ids still name the same rows."""
        values = np.concatenate(self._values)[rows]
        ranks = sum(np.sort(each).searchsorted(each) + np.sort(each).searchsorted(each, "right") for each in values.T)
        bits = shuffled(torch.from_numpy(self.digests[rows, _ID].copy()), 0).numpy()
        centred = ranks - np.mean(ranks)
        return np.array([centred @ ((bits >> place & 1) * 2 - 1) for place in range(64)])

    def state(self, held_out: np.ndarray) -> dict[str, Any]:
        """Gives what a calibration stores. Each kind of digest is sorted apart, so no id leads to a row's values."""
        parts = {"held_out": self.digests[held_out], "used": self.digests[~held_out], "sketch": self.sketch()}
        tensors = {
            name: torch.from_numpy(part if name == "sketch" else np.sort(part, axis=0)) for name, part in parts.items()
        }
        return tensors | {"steps": self._steps}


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
    used, new = stored["used"].numpy(), marks.digests
    old = np.concatenate([used, stored["held_out"].numpy()])
    known = [_paired(old[:, way], new[:, way]) for way in _WAYS]
    exact, coarse = (SeenRows.of(old[:, way]).copied_share(new[:, way]) >= SMALLEST_SHARE for way in (_EXACT, _COARSE))
    # Next month's table may number its rows from 1 again, so ids count only where the values agree too.
    sketches = stored["sketch"].numpy(), marks.sketch(known[_ID]) if known[_ID].any() else np.zeros(64)
    agreement = sketches[0] @ sketches[1] / max(math.prod(map(np.linalg.norm, sketches)), 1e-300)
    if marks.has_ids and agreement > _SAME_IDS:
        return ~_paired(used[:, _ID], new[:, _ID])
    if exact and known[_EXACT].sum() >= _NEARLY_ALL * known[_COARSE].sum():
        return ~_paired(used[:, _EXACT], new[:, _EXACT])
    if not marks.has_ids and agreement > _SAME_POSITIONS and len(new) >= len(old):
        return ~_paired(used[:, _ID], new[:, _ID])
    if not coarse:
        return None
    if known[_COARSE].sum() < _NEARLY_ALL * min(len(old), len(new)):
        raise ChangedTableError(
            f"{reader.name} is the table that was calibrated on, but it has no ids and was both rounded and reordered, "
            "so its held-out rows cannot be told from the others. Evaluate the original, or calibrate on this one"
        )
    # Rounding moves a few rows across an edge of the grid, and they would pass for new ones.
    return known[_COARSE] & ~_paired(used[:, _COARSE], new[:, _COARSE])


def _paired(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Marks as many of the `new` digests of each value as `old` has. Rows of equal values are interchangeable."""
    old, order = np.sort(old), new.argsort(kind="stable")
    ranked, paired = new[order], np.empty(len(new), dtype=bool)
    copies = old.searchsorted(ranked, side="right") - old.searchsorted(ranked)
    paired[order] = np.arange(len(new)) - ranked.searchsorted(ranked) < copies
    return paired
