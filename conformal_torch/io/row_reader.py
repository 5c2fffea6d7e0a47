"""Turns a table, a shard at a time, into the tensors that a predictor takes."""

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import torch

from conformal_torch.core.console import say
from conformal_torch.core.devices import scoring_device
from conformal_torch.core.rows import Rows, strings
from conformal_torch.io.layout import Layout, find_layout
from conformal_torch.io.options import SMALLEST_SHARD, TableOptions, TextReader
from conformal_torch.io.tables import Batch, Table, open_table

_BATCHES_SORTED_TOGETHER = 8
_SAVED_ROWS = 1024
_MOST_OUTPUTS = 1 << 22
_MOST_LISTED = 1 << 20


@dataclass
class MissingTargets:
    """The rows that were left out for lack of a true value."""

    count: int = 0
    first: str | None = None

    def add(self, count: int, first: str | None) -> None:
        """Counts further such rows, of which the `first` is at this place."""
        self.count, self.first = self.count + count, self.first or first

    def settle(self, options: TableOptions) -> None:
        """Raises if there were any, unless the caller allowed leaving them out."""
        problem = f"{self.count:,} row{' lacks' if self.count == 1 else 's lack'} a true value, first at {self.first}"
        if self.count and not options.drop_missing_targets:
            raise ValueError(f"{problem}. Fill them in, or leave such rows out with --drop-missing-targets")
        if self.count:
            say(f"left out: {problem}")


class Shard(NamedTuple):
    """Consecutive rows that are not converted yet, so a rank can pass over them cheaply."""

    batch: Batch
    ids: list[str]
    positions: np.ndarray


@dataclass
class RowReader:
    """One pass over a table that has at least one row."""

    name: str
    layout: Layout
    options: TableOptions
    model: TextReader | None
    with_truth: bool
    first: Batch
    later: Iterator[Batch]

    @property
    def device(self) -> torch.device:
        """Where rows are put. Label sets are searched on the CPU, and regions are computed where their rows are."""
        return scoring_device(self.options.device) if self.layout.is_regression else torch.device("cpu")

    def shards(self) -> Iterator[Shard]:
        """Yields every row once. All ids are read, so each rank finds a duplicate wherever it is."""
        start = 0
        for batch in chain([self.first], self.later):
            yield Shard(batch, batch.ids(self.layout.id_column), np.arange(start, start + len(batch)))
            start += len(batch)

    def read(self, shard: Shard, wanted: np.ndarray | None = None, missing: MissingTargets | None = None) -> Rows:
        """Converts the shard's `wanted` rows, or all. The model runs on those alone."""
        batch, layout = shard.batch, self.layout
        keep = np.ones(len(batch), dtype=bool) if wanted is None else wanted
        target = self._target(batch)
        if target is not None and missing is not None and layout.is_regression:
            lacking = np.isnan(target).any(axis=1) & keep
            missing.add(int(lacking.sum()), batch.place(int(lacking.argmax())) if lacking.any() else None)
            keep = keep & ~lacking
        if self.model is None:
            texts, preds = None, torch.from_numpy(self._saved_outputs(batch)[keep])
        else:
            texts = strings(compress(batch.texts(layout.text_columns), keep))
            places = [batch.place(row) for row in np.flatnonzero(keep).tolist()]
            preds = self.model.outputs(texts.tolist(), layout.kind, places)
        features = None if layout.feature_columns is None else batch.numbers(layout.feature_columns)
        return Rows(
            keys=torch.from_numpy(shard.positions[keep]),
            ids=strings(compress(shard.ids, keep)),
            preds=preds,
            target=None if target is None else torch.from_numpy(target[keep]),
            features=None if features is None else torch.from_numpy(features[keep]),
            groups=None if layout.group_column is None else strings(compress(batch.groups(layout.group_column), keep)),
            texts=texts,
        ).to(self.device)

    def first_rows_digest(self) -> str:
        """Digests the first rows, which recognises the table also after it is saved in another format."""
        batch, digest = self.first, hashlib.blake2b(digest_size=16)
        arrays = [self._target(batch)]
        if self.model is None:
            arrays.append(self._saved_outputs(batch))
        else:
            digest.update(repr(batch.texts(self.layout.text_columns)[:SMALLEST_SHARD]).encode())
        for array in arrays:
            if array is not None:
                digest.update(array[:SMALLEST_SHARD].astype("<f4").tobytes())
        return digest.hexdigest()

    def _target(self, batch: Batch) -> np.ndarray | None:
        layout = self.layout
        if not self.with_truth:
            return None
        if layout.target_columns is not None:
            return batch.numbers(layout.target_columns, len(layout.names), missing=True)
        return batch.indicators(layout.names, layout.label_columns, layout.label_separator)

    def _saved_outputs(self, batch: Batch) -> np.ndarray:
        layout = self.layout
        outputs = batch.numbers(layout.output_columns or (), len(layout.names))
        if layout.kind == "probabilities" and (outside := (outputs < 0) | (outputs > 1)).any():
            row, label = np.argwhere(outside)[0].tolist()
            raise ValueError(
                f"{batch.place(row)}: the probability of {layout.names[label]!r} is {outputs[row, label]:g}, outside "
                "[0, 1]. If these are logits, name their columns with --logits"
            )
        return outputs


def table_at(path: str, options: TableOptions) -> AbstractContextManager[Table]:
    """Opens a table as the options say."""
    flags = ("encoding", "delimiter", "decimal", "sheet", "header_row")
    return open_table(path, **{flag: getattr(options, flag) for flag in flags})


@contextmanager
def open_rows(
    path: str, options: TableOptions, known: Layout, model: TextReader | None, *, with_truth: bool
) -> Iterator[RowReader | None]:
    """Opens a table and finds its columns. A table without rows gives None."""
    with table_at(path, options) as table:
        batches = table.batches(options.shard_rows or _shard_rows(options, known, model))
        first = next(batches, None)
        if first is None:
            yield None
            return
        layout = find_layout(table, first, options, known, model, with_truth=with_truth)
        yield RowReader(table.name, layout, options, model, with_truth, first, batches)


def _shard_rows(options: TableOptions, known: Layout, model: TextReader | None) -> int:
    rows = _SAVED_ROWS if model is None else _BATCHES_SORTED_TOGETHER * options.batch_size
    width = len(model.names if model else known.names or "?")
    return max(SMALLEST_SHARD, min(rows, _MOST_OUTPUTS // width, _MOST_LISTED // options.limit))
