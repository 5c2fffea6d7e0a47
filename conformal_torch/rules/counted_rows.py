"""Recognises the rows of tables that have updated a calibration, also with other digits or without their ids."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from conformal_torch.core.copies import digests_of
from conformal_torch.core.keys import id_key, row_keys, shuffled
from conformal_torch.core.near_copies import GRIDS, MOST_NUMBERS, Outlines, holds_copies
from conformal_torch.core.rows import Rows
from conformal_torch.rules.online import OnlinePredictor

_KEY = "counted"
_OF_EACH_ROW = "values", "inputs", "ids", "cells"
_NEARLY_ALL = 0.9
_RARE_TIES = 0.01


@dataclass(frozen=True)
class Marks:
    """What tells each of a table's rows from all others."""

    values: np.ndarray
    """int64: a digest of the outputs or the text, and of the truth."""
    inputs: np.ndarray
    """int32: a digest of the outputs or the text alone."""
    ids: np.ndarray
    """int32: a digest of the id, or 0 without one."""
    keys: np.ndarray
    """int64: the name under which the row is counted."""
    outlines: Outlines

    @classmethod
    def of(cls, rows: Rows, task: str, *, has_ids: bool) -> Self:
        """Marks one or more rows that have their targets."""
        inputs = digests_of(rows.preds) if rows.texts is None else row_keys(rows.texts, len(rows)).numpy()
        values, outlines = inputs ^ digests_of(rows.target, salt=1), Outlines.of(rows, task)
        if not has_ids or rows.ids is None:
            return cls(values, inputs.astype(np.int32), np.zeros(len(rows), np.int32), values, outlines)
        ids = shuffled(row_keys(list(map(id_key, rows.ids)), len(rows)), 0).numpy()
        # With the values, because many tables number their rows from 1 again.
        return cls(values, inputs.astype(np.int32), ids.astype(np.int32) | 1, ids ^ values, outlines)

    def take(self, index: np.ndarray) -> Self:
        """Keeps the rows that a mask or an index selects."""
        return type(self)(
            self.values[index], self.inputs[index], self.ids[index], self.keys[index], self.outlines.take(index)
        )


class CountedRows:
    """The marks of an online predictor's latest rows. They are kept in its `table_rows`, at a fixed size."""

    def __init__(self, online: OnlinePredictor) -> None:
        self._online = online
        if stored := (online.table_rows or {}).get(_KEY):
            arrays = {name: each.numpy() for name, each in stored.items()}
        else:
            arrays = {"count": np.zeros(1, np.int64), "steps": np.zeros(MOST_NUMBERS), "blurs": np.zeros(2)}
            arrays["inputs"], arrays["ids"] = np.zeros(online.memory, np.int32), np.zeros(online.memory, np.int32)
            arrays["values"] = np.zeros(online.memory, np.int64)
            arrays["cells"] = np.zeros((online.memory, GRIDS), np.int32)
        self._arrays, self._steps, self._blurs = arrays, arrays["steps"], arrays["blurs"].tolist()
        (count,) = arrays["count"]
        self._values, self._inputs, self._ids, self._cells = (arrays[name][:count] for name in _OF_EACH_ROW)

    def equal(self, marks: Marks) -> np.ndarray:
        """Marks the rows that were counted with these very values, or with this id and a label since corrected."""
        counted = self._online._ids.holds(marks.keys)
        if marks.ids.any():
            return self._corrected(marks, counted) | counted | _among(marks.values, self._values[self._ids == 0])
        found = _among(marks.values, self._values)
        # Where rows often have equal values, only their ids told them apart.
        if (found & ~counted).any() and len(np.unique(self._values)) < (1 - _RARE_TIES) * len(self._values):
            return counted
        return found | counted

    def rounded(self, marks: Marks) -> np.ndarray:
        """Marks the rows that have the id and nearly the values of a counted one, if ids still name the same rows."""
        found, places = np.zeros(len(marks.ids), bool), np.flatnonzero(_among(self._ids, marks.ids[marks.ids != 0]))
        if not len(places):
            return found
        places = places[::-1]  # An id names the latest row that had it.
        ids, first, uses = np.unique(self._ids[places], return_index=True, return_counts=True)
        known = np.flatnonzero(_among(marks.ids, ids))
        which, outlines = ids.searchsorted(marks.ids[known]), marks.outlines.take(known)
        cells, grid = self._cells[places[first[which]]], marks.outlines.coarsest_grid(self._steps, self._blurs)
        # Where each table starts at 1 again, a few rows are near by chance, and so may all of a very short table be.
        if outlines.are_near(cells[:, grid], self._steps, grid).sum() >= max(_NEARLY_ALL * len(known), uses.max()):
            found[known] = outlines.are_near(cells[:, -1], self._steps, GRIDS - 1)
        return found

    def are_copied_in(self, marks: Marks) -> bool:
        """Says whether the rows include copies of counted ones, whatever their ids. It cannot say which those are."""
        if not len(self._values) or not len(marks.values):
            return False
        grids = range(marks.outlines.coarsest_grid(self._steps, self._blurs) + 1)
        return holds_copies(self._values, marks.values) or any(
            holds_copies(self._cells[:, grid], marks.outlines.cells(self._steps, grid)) for grid in grids
        )

    def store(self, marks: Marks | None = None) -> None:
        """Puts the record into the predictor, with these rows in place of the oldest ones."""
        arrays = dict(self._arrays)
        if marks is not None and len(marks.values):
            is_first, outlines = not len(self._values), marks.outlines
            steps, blurs = (outlines.steps(), []) if is_first else (self._steps, self._blurs)
            cells = np.column_stack([outlines.cells(steps, grid) for grid in range(GRIDS)])
            count = min(len(self._values) + len(cells), self._online.memory)
            for name, new in zip(_OF_EACH_ROW, (marks.values, marks.inputs, marks.ids, cells), strict=True):
                old = arrays[name][: len(self._values)]
                arrays[name] = np.concatenate([np.concatenate([old, new])[-count:], arrays[name][count:]])
            blurs = sorted([*blurs, outlines.blur])
            arrays |= {"count": np.array([count]), "steps": steps, "blurs": np.array([blurs[0], blurs[-1]])}
        tensors = {name: torch.from_numpy(each) for name, each in arrays.items()}
        self._online.table_rows = (self._online.table_rows or {}) | {_KEY: tensors}

    def _corrected(self, marks: Marks, unchanged: np.ndarray) -> np.ndarray:
        """Marks the rows that have the id and the inputs of a counted one, if ids still name the same rows."""
        found = _among(_pairs(marks.ids, marks.inputs), _pairs(self._ids, self._inputs))
        # Where each table starts at 1 again, some outputs meet their id again by chance, and a constant one always.
        are_telling = 2 * len(np.unique(self._inputs)) > len(self._inputs)
        agreeing = (found if are_telling else unchanged).sum()
        return found & (agreeing >= _NEARLY_ALL * _among(marks.ids, self._ids).sum())


def _pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first.astype(np.int64) << 32) + second


def _among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Does what `np.isin` does with one sort."""
    others = np.sort(others)
    return others.take(others.searchsorted(values), mode="clip") == values if len(others) else values != values
