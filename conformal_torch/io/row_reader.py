"""Turns a table, a shard at a time, into the tensors that a predictor takes."""

import hashlib
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from conformal_torch.cli.arguments import SMALLEST_SHARD
from conformal_torch.core.console import say
from conformal_torch.core.devices import scoring_device
from conformal_torch.io.layout import Layout, Memory, find_layout
from conformal_torch.io.tables import Batch, Table, open_table
from conformal_torch.models.text import TextModel

_BATCHES_SORTED_TOGETHER = 8
_SAVED_ROWS = 1024
_MOST_OUTPUTS = 1 << 22
_MOST_LISTED = 1 << 20


@dataclass(frozen=True)
class Rows:
    """`B` rows with the model's outputs."""

    ids: list[str]
    positions: np.ndarray
    """In the table, from 0."""
    preds: Tensor
    target: Tensor | None = None
    features: Tensor | None = None
    groups: list[str] | None = None
    texts: list[str] | None = None
    without_target: list[str] = field(default_factory=list)
    """The places of other rows, which were left out for lack of a true value."""

    def __len__(self) -> int:
        return len(self.ids)


class Shard(NamedTuple):
    """Consecutive rows that are not converted yet, so a rank can pass over them cheaply."""

    batch: Batch
    ids: list[str]
    positions: np.ndarray


class Source:
    """One pass over a table that has at least one row."""

    def __init__(
        self,
        table: Table,
        batches: Iterator[Batch],
        first: Batch,
        layout: Layout,
        model: TextModel | None,
        arguments: Namespace,
        *,
        with_truth: bool,
    ) -> None:
        self.name, self.layout = table.name, layout
        self._batches, self._first = chain([first], batches), first
        self._model, self._with_truth = model, with_truth
        # Label sets are searched on the CPU. Regions are computed where their rows are.
        self._device = scoring_device(arguments.device) if layout.is_regression else torch.device("cpu")

    def shards(self) -> Iterator[Shard]:
        """Every row once. All ids are read, so each rank finds a duplicate wherever it is."""
        start = 0
        for batch in self._batches:
            yield Shard(batch, batch.ids(self.layout.id_column), np.arange(start, start + len(batch)))
            start += len(batch)

    def read(self, shard: Shard, wanted: np.ndarray | None = None) -> Rows:
        """The shard's `wanted` rows, or all. The model runs on those alone."""
        batch, layout = shard.batch, self.layout
        keep = np.ones(len(batch), dtype=bool) if wanted is None else wanted
        target = self._target(batch)
        without_target = []
        if target is not None and layout.is_regression:
            lacking = np.isnan(target).any(axis=1)
            without_target = [batch.place(row) for row in np.flatnonzero(lacking & keep).tolist()]
            keep = keep & ~lacking
        if self._model is None:
            texts, preds = None, torch.from_numpy(self._saved_outputs(batch)[keep])
        else:
            texts = list(compress(batch.texts(layout.text_columns), keep))
            places = np.flatnonzero(keep).tolist()
            preds = model_outputs(self._model, texts, layout.kind, [batch.place(row) for row in places])
        features = None if layout.feature_columns is None else batch.numbers(layout.feature_columns)
        return Rows(
            ids=list(compress(shard.ids, keep)),
            positions=shard.positions[keep],
            preds=preds.to(self._device),
            target=None if target is None else torch.from_numpy(target[keep]).to(self._device),
            features=None if features is None else torch.from_numpy(features[keep]).to(self._device),
            groups=None if layout.group_column is None else list(compress(batch.groups(layout.group_column), keep)),
            texts=texts,
            without_target=without_target,
        )

    def opening(self) -> str:
        """A digest of the first rows, which recognises the table also after it is saved in another format."""
        batch, digest = self._first, hashlib.blake2b(digest_size=16)
        arrays = [self._target(batch)]
        if self._model is None:
            arrays.append(self._saved_outputs(batch))
        else:
            digest.update(repr(batch.texts(self.layout.text_columns)[:SMALLEST_SHARD]).encode())
        for array in arrays:
            if array is not None:
                digest.update(array[:SMALLEST_SHARD].astype("<f4").tobytes())
        return digest.hexdigest()

    def _target(self, batch: Batch) -> np.ndarray | None:
        layout = self.layout
        if not self._with_truth:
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


def model_outputs(model: TextModel, texts: Sequence[str], kind: str, places: Sequence[str]) -> Tensor:
    """The `kind` of output that the calibration takes."""
    outputs = model.outputs(texts)
    broken = outputs.isnan().any(dim=1).nonzero().flatten().tolist()
    if broken:
        raise ValueError(f"{places[broken[0]]}: the model gives NaN for this text; are its weights sound?")
    return outputs.double().sigmoid() if kind == "probabilities" else outputs


def table_at(path: str, arguments: Namespace) -> AbstractContextManager[Table]:
    """`open_table` with the command's flags."""
    flags = ("encoding", "delimiter", "decimal", "sheet", "header_row")
    return open_table(path, **{flag: getattr(arguments, flag) for flag in flags})


@contextmanager
def open_source(
    path: str, arguments: Namespace, memory: Memory, model: TextModel | None, *, with_truth: bool
) -> Iterator[Source | None]:
    """None for a table without rows."""
    with table_at(path, arguments) as table:
        batches = table.batches(arguments.shard_rows or _shard_rows(arguments, memory, model))
        first = next(batches, None)
        if first is None:
            yield None
            return
        layout = find_layout(table, first, arguments, memory, model, with_truth=with_truth)
        yield Source(table, batches, first, layout, model, arguments, with_truth=with_truth)


def _shard_rows(arguments: Namespace, memory: Memory, model: TextModel | None) -> int:
    rows = _SAVED_ROWS if model is None else _BATCHES_SORTED_TOGETHER * arguments.batch_size
    width = len(model.names if model else memory.get("names") or "?")
    return max(SMALLEST_SHARD, min(rows, _MOST_OUTPUTS // width, _MOST_LISTED // getattr(arguments, "limit", 1)))


def account_for_missing_targets(count: int, first: str | None, arguments: Namespace) -> None:
    """Rows without a true value are an error, unless the flag allows leaving them out."""
    if not count:
        return
    problem = f"{count:,} row{' lacks' if count == 1 else 's lack'} a true value, first at {first}"
    if not arguments.drop_missing_targets:
        raise ValueError(f"{problem}. Fill them in, or leave such rows out with --drop-missing-targets")
    say(f"left out: {problem}")
