"""Turns a table, a shard at a time, into the tensors that a predictor takes."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from conformal_torch.core.console import say
from conformal_torch.core.devices import scoring_device
from conformal_torch.core.rows import Rows, strings
from conformal_torch.core.unlabelled import LabelCounts
from conformal_torch.io.layout import Layout, NumberReader, find_layout, label_columns
from conformal_torch.io.missing_targets import MissingTargets
from conformal_torch.io.options import SMALLEST_SHARD, TableOptions, TextReader
from conformal_torch.io.tables import Batch, Table, asrs, open_table
from conformal_torch.io.tables.group_names import group_key
from conformal_torch.io.tables.label_columns import Truth

_BATCHES_SORTED_TOGETHER = 8
_SAVED_ROWS = 2048
_MOST_OUTPUTS = 1 << 22
_MOST_LISTED = 1 << 20
_USUAL_WHOLE_SET = 2_500  # Without a limit a row lists up to 10,000 members, but few rows come near that.


class _Truth(NamedTuple):
    """`Truth`, for labels and for regression."""

    values: np.ndarray
    unknown: np.ndarray
    others: dict[int, list[str]]


class Shard(NamedTuple):
    """Consecutive rows that are not converted yet, so a rank can pass over them cheaply."""

    batch: Batch
    ids: list[str]
    positions: np.ndarray
    groups: list[str] | None = None


@dataclass
class RowReader:
    """One pass over a table that has at least one row."""

    table: Table
    layout: Layout
    options: TableOptions
    model: TextReader | None
    with_truth: bool
    first: Batch
    later: Iterator[Batch]
    other_labels: bool = False
    """Whether a true label that the model lacks goes into `Rows.other_labels`, instead of being refused."""
    training_labels: LabelCounts | None = None
    """How many of the model's training rows have no label, if they were read."""
    empty_texts: int = 0
    """How many rows were left out for an empty text."""

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def has_ids(self) -> bool:
        """Whether a column names the rows."""
        return bool(self.layout.id_column or self.table.first(("id", asrs.ID)))

    @property
    def has_dates(self) -> bool:
        """Whether the time column holds dates, so that `times` are seconds since 1970."""
        column = self.options.time_column
        return column is not None and self.first.times(column, self.options.date_format).are_dates

    @property
    def device(self) -> torch.device:
        """Where rows are put. Label sets are searched on the CPU, and regions are computed where their rows are."""
        return scoring_device(self.options.device) if self.layout.is_regression else torch.device("cpu")

    def shards(self) -> Iterator[Shard]:
        """Yields every row once. All ids and groups are read, so each rank finds the same duplicates and spellings."""
        start, layout = 0, self.layout
        for batch in chain([self.first], self.later):
            groups = None if layout.group_column is None else batch.groups(layout.group_column, layout.groups)
            yield Shard(batch, batch.ids(layout.id_column), np.arange(start, start + len(batch)), groups)
            start += len(batch)

    def read(self, shard: Shard, wanted: np.ndarray | None = None, missing: MissingTargets | None = None) -> Rows:
        """Converts the shard's `wanted` rows, or all. The model runs on those alone.

        Rows whose truth is unknown are left out and counted in `missing`. Without it, they are refused.
        """
        batch, layout = shard.batch, self.layout
        keep = np.ones(len(batch), dtype=bool) if wanted is None else wanted
        texts = None if self.model is None or layout.input_columns else strings(self._texts(batch))
        if texts is not None:
            self.empty_texts += int((keep & (texts == "")).sum())
            keep = keep & (texts != "")
        truth = self._truth(batch)
        if truth is not None:
            lacking, keep = keep & truth.unknown, keep & ~truth.unknown
            if missing is None and lacking.any():
                raise ValueError(f"{_first_place(batch, lacking)}: the row's truth is unknown")
            if missing is not None:
                missing.add(int(lacking.sum()), _first_place(batch, lacking))
        rows = slice(None) if keep.all() else keep  # A slice copies nothing.
        features: torch.Tensor | None
        places = [] if self.model is None else [batch.place(row) for row in np.flatnonzero(keep).tolist()]
        if layout.input_columns and isinstance(self.model, NumberReader):
            preds, features = self.model.outputs_and_features(torch.from_numpy(self._inputs(batch)[rows]), places)
        else:
            columns = layout.feature_columns or ()
            features = (
                torch.from_numpy(batch.numbers(columns, missing=layout.fills_features)[rows]) if columns else None
            )
            if self.model is None or texts is None:
                preds = torch.from_numpy(self._saved_outputs(batch)[rows])
            else:
                preds = self.model.outputs(texts[rows].tolist(), layout.kind, places)
        if truth is not None and missing is not None and not layout.is_regression:
            labelled = keep.copy()
            labelled[list(truth.others)] = False
            counted = slice(None) if labelled.all() else labelled[keep]
            counts = LabelCounts.of(preds.numpy()[counted], truth.values[rows][counted], layout.kind)
            missing.add(0, None, vars(counts), _first_place(batch, labelled & ~truth.values.any(axis=1)))
        fields: dict[str, Any] = {
            "ids": strings(shard.ids),
            "groups": None if shard.groups is None or layout.group_column is None else strings(shard.groups),
            "texts": texts,
            "times": self.times(shard),
            "split_keys": self.split_keys(shard),
        }
        if truth is not None and self.other_labels and not layout.is_regression:
            others = (tuple(truth.others.get(row, ())) for row in range(len(batch)))
            fields["other_labels"] = np.fromiter(others, dtype=object)
        return Rows(
            keys=torch.from_numpy(shard.positions[rows]),
            preds=preds,
            target=None if truth is None else torch.from_numpy(truth.values[rows]),
            features=None if layout.feature_columns is None else features,
            **{name: values[rows] for name, values in fields.items() if values is not None},
        ).to(self.device)

    def times(self, shard: Shard) -> np.ndarray | None:
        """float64: the time of each of the shard's rows, if the options name a time column."""
        column = self.options.time_column
        return None if column is None else shard.batch.times(column, self.options.date_format).values

    def split_keys(self, shard: Shard) -> np.ndarray | None:
        """The key that each of the shard's rows shares with related rows, if the options name its columns."""
        columns = self.options.split_by
        return None if columns is None else strings(map(group_key, shard.batch.groups(columns)))

    def input_columns(self, shard: Shard, rows: Rows, columns: str | Sequence[str]) -> dict[str, list[str]]:
        """The cells of these columns as text, for the `rows` that `read` gave."""
        places = (rows.keys.numpy() - shard.positions[0]).tolist()
        return {name: [cells[place] for place in places] for name, cells in shard.batch.written(columns).items()}

    def training_rows(self, path: str) -> Iterator[tuple[Batch, np.ndarray]]:
        """Yields the batches of the model's training table, each with bool `[n, c]` for its rows with known labels."""
        layout, missing, counts = self.layout, MissingTargets(labels={}), LabelCounts()
        with table_at(path, self.options) as table:
            columns = label_columns(table, self.options, layout, layout.names)
            for batch in table.batches(max(1, min(_SAVED_ROWS, _MOST_OUTPUTS // len(layout.names)))):
                truth = self._labels(batch, columns, others=False)
                unknown = _unknown_rows(truth, self.options)
                missing.add(int(unknown.sum()), _first_place(batch, unknown))
                labels = truth.indicators[~unknown]
                counts += LabelCounts(len(labels), int((~labels.any(axis=1)).sum()))
                yield batch, labels
        missing.settle(self.options)
        self.training_labels = counts

    def contents(self, shard: Shard) -> tuple[list[str] | None, np.ndarray, np.ndarray]:
        """The shard's texts if a model reads any, and its saved outputs and its truth as `[B, ...]`. No model runs."""
        batch, truth = shard.batch, self._truth(shard.batch)
        texts = None if self.model is None or self.layout.input_columns else self._texts(batch)
        outputs = self._saved_outputs(batch) if self.model is None else np.empty((len(batch), 0))
        return texts, outputs.reshape(len(batch), -1), outputs[:, :0] if truth is None else truth.values

    def first_rows_digest(self) -> str:
        """Digests the first rows, which recognises the table also after it is saved in another format."""
        batch, digest = self.first, hashlib.blake2b(digest_size=16)
        arrays = [] if (truth := self._truth(batch)) is None else [truth.values]
        if self.model is None:
            arrays.append(self._saved_outputs(batch))
        elif self.layout.input_columns:
            arrays.append(self._inputs(batch))
        else:
            digest.update(repr(self._texts(batch)[:SMALLEST_SHARD]).encode())
        for array in arrays:
            digest.update(array[:SMALLEST_SHARD].astype("<f4").tobytes())
        return digest.hexdigest()

    def no_features(self) -> torch.Tensor | None:
        """Gives the features of no rows, which shows their number."""
        if (columns := self.layout.feature_columns) is None:
            return None
        width = len(columns) if self.layout.input_columns else self.first.numbers(columns, missing=True).shape[1]
        return torch.empty(0, width, dtype=torch.float64, device="cpu")

    def _inputs(self, batch: Batch) -> np.ndarray:
        columns = self.layout.input_columns or ()
        return batch.numbers(columns, len(columns), missing=True)

    def _texts(self, batch: Batch) -> list[str]:
        return batch.texts(self.layout.text_columns, missing=self.options.skip_empty_texts)

    def _truth(self, batch: Batch) -> _Truth | None:
        layout = self.layout
        if not self.with_truth:
            return None
        if layout.target_columns is not None:
            values = batch.numbers(layout.target_columns, len(layout.names), missing=True)
            return _Truth(values, np.isnan(values).any(axis=1), {})
        truth = self._labels(batch, layout.label_columns, others=self.other_labels)
        return _Truth(truth.indicators, _unknown_rows(truth, self.options), truth.others)

    def _labels(self, batch: Batch, columns: Any, *, others: bool) -> Truth:
        layout = self.layout
        return batch.truth(layout.names, columns, layout.label_separator, others, layout.stand_ins)

    def _saved_outputs(self, batch: Batch) -> np.ndarray:
        layout = self.layout
        outputs = batch.numbers(layout.output_columns or (), len(layout.names))
        if layout.upper_columns is not None:
            return np.stack([outputs, batch.numbers(layout.upper_columns, len(layout.names))], axis=2)
        if layout.kind == "probabilities" and (outside := (outputs < 0) | (outputs > 1)).any():
            row, label = np.argwhere(outside)[0].tolist()
            raise ValueError(
                f"{batch.place(row)}: the probability of {layout.names[label]!r} is {outputs[row, label]:g}, outside "
                "[0, 1]. If these are logits, name their columns with --logits"
            )
        return outputs


def _unknown_rows(truth: Truth, options: TableOptions) -> np.ndarray:
    """bool: the rows with an unknown label and, if the user says that they are not labelled yet, those with none."""
    if options.empty_labels != "unknown":
        return truth.unknown
    empty = np.asarray(~truth.indicators.any(axis=1))
    empty[list(truth.others)] = False
    return np.asarray(truth.unknown | empty)


def _first_place(batch: Batch, marked: np.ndarray) -> str | None:
    return batch.place(int(marked.argmax())) if marked.any() else None


def table_at(path: str, options: TableOptions, *, live: bool = False) -> AbstractContextManager[Table]:
    """Opens a table as the options say."""
    flags = ("encoding", "delimiter", "decimal", "sheet", "header_row", "columns")
    return open_table(path, live=live, **{flag: getattr(options, flag) for flag in flags})


@contextmanager
def open_rows(
    path: str,
    options: TableOptions,
    known: Layout,
    model: TextReader | None,
    *,
    with_truth: bool,
    other_labels: bool = False,
) -> Iterator[RowReader | None]:
    """Opens a table and finds its columns. A table without rows gives None.

    Rows without a truth are questions, so from a pipe each shard ends where nothing more has arrived.
    """
    with table_at(path, options, live=not with_truth) as table:
        batches = table.batches(options.shard_rows or _shard_rows(options, known, model))
        first = next(batches, None)
        if first is None:
            yield None
            return
        layout = find_layout(table, first, options, known, model, with_truth=with_truth)
        reader = RowReader(table, layout, options, model, with_truth, first, batches, other_labels)
        yield reader
        if reader.empty_texts:
            say(f"left out {reader.empty_texts:,} row{'s' * (reader.empty_texts != 1)} of {table.name} with no text")


def _shard_rows(options: TableOptions, known: Layout, model: TextReader | None) -> int:
    rows = _SAVED_ROWS if model is None else _BATCHES_SORTED_TOGETHER * options.batch_size
    width = len(model.names if model else known.names or "?")
    return max(SMALLEST_SHARD, min(rows, _MOST_OUTPUTS // width, _MOST_LISTED // (options.limit or _USUAL_WHOLE_SET)))
