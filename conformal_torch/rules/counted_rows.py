"""Recognises the rows of tables that have updated a calibration, also with other digits or without their ids."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch

from conformal_torch.core.copies import digests_of
from conformal_torch.core.keys import id_key, row_keys, shuffled
from conformal_torch.core.near_copies import GRIDS, MOST_NUMBERS, Outlines, holds_copies
from conformal_torch.core.rows import Rows
from conformal_torch.rules.online import OnlinePredictor

_KEY = "counted"
_OF_EACH_ROW = {"values": np.int64, "inputs": np.int32, "ids": np.int64, "tables": np.int32, "cells": np.int32}
_NEARLY_ALL, _TELLING_ROWS = 0.9, 10
_FALSE_MATCHES = 0.05  # In this share of updates, at most, a row or two are left out for a chance match.
_RARE = 1e-3


@dataclass(frozen=True)
class Marks:
    """What tells each of a table's rows from all others."""

    values: np.ndarray
    """int64: a digest of the outputs or the text, and of the truth."""
    inputs: np.ndarray
    """int32: a digest of the outputs or the text alone."""
    ids: np.ndarray
    """int64: a digest of the id, or 0 without one."""
    outlines: Outlines

    @classmethod
    def of(cls, rows: Rows, task: str, *, has_ids: bool) -> Self:
        """Marks one or more rows that have their targets."""
        inputs = digests_of(rows.preds) if rows.texts is None else row_keys(rows.texts, len(rows)).numpy()
        ids = np.zeros(len(rows), np.int64)
        if has_ids and rows.ids is not None:
            ids = shuffled(row_keys(list(map(id_key, rows.ids)), len(rows)), 0).numpy() | 1
        return cls(inputs ^ digests_of(rows.target, salt=1), inputs.astype(np.int32), ids, Outlines.of(rows, task))

    def take(self, index: np.ndarray) -> Self:
        """Keeps the rows that a mask or an index selects."""
        return type(self)(self.values[index], self.inputs[index], self.ids[index], self.outlines.take(index))


class CountedRows:
    """The marks of an online predictor's latest rows. They are kept in its `table_rows`, at a fixed size.

    Ids may start at 1 in each table, and coarse values recur. So a match counts only with an earlier table that has
    more matches than chance explains.
    """

    def __init__(self, online: OnlinePredictor) -> None:
        self._online = online
        if stored := (online.table_rows or {}).get(_KEY):
            arrays = {name: each.numpy() for name, each in stored.items()}
        else:
            arrays = {name: np.zeros(online.memory, dtype) for name, dtype in _OF_EACH_ROW.items()}
            arrays["cells"] = np.zeros((online.memory, GRIDS), np.int32)
            arrays |= {"count": np.zeros(1, np.int64), "steps": np.zeros(MOST_NUMBERS), "blurs": np.zeros(2)}
        self._arrays, self._steps, self._blurs = arrays, arrays["steps"], arrays["blurs"].tolist()
        (count,) = arrays["count"]
        self._values, self._inputs, self._ids, tables, self._cells = (arrays[name][:count] for name in _OF_EACH_ROW)
        self._tables = tables - tables[:1]

    def matches(self, marks: Marks) -> tuple[np.ndarray, np.ndarray]:
        """Marks the rows that were counted, with these very values or a label since corrected, and the unclear ones.

        An unclear row may correct a counted one, or be a new row of a store whose forecast is steady.
        """
        if not marks.ids.any():
            return self._by_values(marks, np.arange(len(self._ids))), np.zeros(len(marks.ids), bool)
        counted, unclear = self._by_ids(marks)
        return counted | self._by_values(marks, np.flatnonzero(self._ids == 0)), unclear

    def rounded(self, marks: Marks) -> np.ndarray:
        """Marks the rows that have the id of a counted one, if nearly equal values show that it names the same row."""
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
            # With other digits, a corrected label cannot be told from a new output.
            has_other_digits = set(self._blurs) != {marks.outlines.blur}
            found[known] = has_other_digits | outlines.are_near(cells[:, -1], self._steps, GRIDS - 1)
        return found

    def are_copied_in(self, marks: Marks) -> bool:
        """Says whether the rows include copies of counted ones, whatever their ids. It cannot say which those are."""
        if not len(self._values) or not len(marks.values):
            return False
        grids = range(marks.outlines.coarsest_grid(self._steps, self._blurs) + 1)
        return holds_copies(self._values, marks.values) or any(
            holds_copies(self._cells[:, grid], marks.outlines.cells(self._steps, grid)) for grid in grids
        )

    def keys(self, marks: Marks) -> torch.Tensor:
        """Names new rows for the predictor, which knows a sample of older rows too. A name may not recur by chance."""
        keys, ledger = marks.values ^ marks.ids, self._online._ids
        ties = self._tie_chance * (len(self._values) + len(keys)) > _RARE
        if marks.ids.any():
            salts = ledger.count * (ledger.holds(keys) | (ties & _among(marks.ids, self._ids)))
        else:
            salts = ledger.count + np.arange(len(keys)) if ties else ledger.count * ledger.holds(keys)
        return torch.from_numpy(keys + salts)

    def store(self, marks: Marks | None = None) -> None:
        """Puts the record into the predictor, with these rows in place of the oldest ones."""
        arrays = dict(self._arrays)
        if marks is not None and len(marks.values):
            before, outlines = len(self._values), marks.outlines
            steps, blurs = (self._steps, self._blurs) if before else (outlines.steps(), [])
            cells = np.column_stack([outlines.cells(steps, grid) for grid in range(GRIDS)])
            table = np.full(len(cells), arrays["tables"].max() + 1, np.int32)
            count = min(before + len(cells), self._online.memory)
            for name, new in zip(_OF_EACH_ROW, (marks.values, marks.inputs, marks.ids, table, cells), strict=True):
                latest = np.concatenate([arrays[name][:before], new])[-count:]
                arrays[name] = np.concatenate([latest, arrays[name][count:]])
            blurs = sorted([*blurs, outlines.blur])
            arrays |= {"count": np.array([count]), "steps": steps, "blurs": np.array([blurs[0], blurs[-1]])}
        tensors = {name: torch.from_numpy(each) for name, each in arrays.items()}
        self._online.table_rows = (self._online.table_rows or {}) | {_KEY: tensors}

    @cached_property
    def _tie_chance(self) -> float:
        """The chance that two drawn rows are equal. The calibration rows show it before any row has been counted."""
        used = self._online.usage.table
        at_first = used["sample"].get("by_chance", 0.0) / max(used["sample"]["of"], 1) if used else 0.0
        return max(_chance_of_a_tie(self._values), at_first)

    def _by_values(self, marks: Marks, old: np.ndarray) -> np.ndarray:
        """Marks the rows that equal one of the counted rows `old`."""
        tables, rows = self._tables[old], len(marks.values)
        inputs = np.bincount(tables, _among(self._inputs[old], marks.inputs)).clip(max=rows)
        values = np.bincount(tables, _among(self._values[old], marks.values))
        has_copies = self._have_copies(values, inputs, rows * np.bincount(tables))
        return _among(marks.values, self._values[old[has_copies[tables]]])

    def _by_ids(self, marks: Marks) -> np.ndarray:
        """bool `[2, B]`: the rows with the id and inputs of a counted one that are that row, and those that may be."""
        found, old, order = np.zeros((2, len(marks.ids)), bool), _among(self._ids, marks.ids), marks.ids.argsort()
        new, tables = order[marks.ids[order].searchsorted(self._ids[old])], self._tables[old]
        same_inputs, same_values = self._inputs[old] == marks.inputs[new], self._values[old] == marks.values[new]
        shared, inputs, values = (np.bincount(tables, each) for each in (None, same_inputs, same_values))
        needed = np.maximum(_NEARLY_ALL * shared, min(np.bincount(new).max(initial=0), _TELLING_ROWS))
        has_same_rows, has_copies = values >= needed, self._have_copies(values, inputs, shared)
        found[0, new[(has_same_rows[tables] & same_inputs) | (has_copies[tables] & same_values)]] = True
        if _chance_of_a_tie(self._inputs) < 0.5:  # Otherwise most rows have the same output anyway.
            found[1, new[(inputs >= needed)[tables] & same_inputs & ~found[0, new]]] = True
        if found[1].mean() <= 1 - _NEARLY_ALL:  # A few corrections come along with new rows.
            found[0], found[1] = found.any(axis=0), False
        return found

    def _have_copies(self, values: np.ndarray, inputs: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """Marks the earlier tables with copies, from how many of each one's `pairs` of rows agree in these two ways."""
        expected = self._tie_chance * pairs
        # Where the same outputs also come back with another truth, equal values recur more often than ties show.
        are_telling = (values >= _NEARLY_ALL * inputs) | (expected < _FALSE_MATCHES)
        return are_telling & _beyond_chance(values, expected)


def _chance_of_a_tie(values: np.ndarray) -> float:
    counts = np.unique(values, return_counts=True)[1]
    return float(counts @ (counts - 1)) / max(len(values) * (len(values) - 1), 1)


def _beyond_chance(counts: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Marks the counts that are too high for their Poisson means, by Chernoff's bound on any of them being so."""
    means = np.maximum(expected, 1e-100)
    counts = np.maximum(counts, means)
    return counts * np.log(counts / means) - counts + means > np.log1p(len(counts) / _FALSE_MATCHES)


def _among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Does what `np.isin` does with one sort."""
    others = np.sort(others)
    return others.take(others.searchsorted(values), mode="clip") == values if len(others) else values != values
