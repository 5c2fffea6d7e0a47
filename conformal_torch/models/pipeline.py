"""A calibrated model as one callable, which answers as `conformal-torch predict` does."""

import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from conformal_torch.core.columns import AnswerOptions, Record
from conformal_torch.core.errors import StaleCalibrationError, warn
from conformal_torch.core.inputs import as_tensor
from conformal_torch.core.level import exact_alpha
from conformal_torch.core.named_rows import indexed_rows, is_series, named_row
from conformal_torch.core.request import Request
from conformal_torch.core.rows import Rows, strings
from conformal_torch.core.settings import whole_number
from conformal_torch.io.layout import Layout, find_layout
from conformal_torch.io.options import TableOptions
from conformal_torch.io.row_reader import RowReader
from conformal_torch.io.tables import Table
from conformal_torch.io.tables import raw_table as raw
from conformal_torch.io.tables.cells import as_text
from conformal_torch.io.tables.group_names import GroupNames
from conformal_torch.models.calibrated import ModelOptions, load_calibrated
from conformal_torch.models.regressor import TableModel
from conformal_torch.rules.stored_alarm import Drift, StoredAlarm

_ROWS_AT_ONCE = 256
_WATCHED_AT_ONCE = 64  # The alarm costs much the same for one row as for many.
_MOST_LISTED = 1_000_000


def pipeline(
    model: str | os.PathLike[str],
    *,
    calibration: str | os.PathLike[str] | None = None,
    alpha: float | None = None,
    limit: int | None = None,
    explain: bool = False,
    non_empty: bool = False,
    device: str | torch.device | None = None,
    batch_size: int = 32,
    allow_stale: bool = False,
) -> "Pipeline":
    """Loads a model with its calibration, checks that they belong together, and gives a callable that answers rows.

    `model` is a transformers folder or hub name, a PEFT adapter, or the regressor that `train/` exports. Each other
    argument is the flag of `conformal-torch predict` with the same name. Other weights or another tokenizer than the
    calibration's raise `StaleCalibrationError`.
    """
    if not isinstance(model, str | os.PathLike):
        raise ValueError(f"model must be a folder or a hub name, got a {type(model).__name__}: see ct.run_model")
    path, place = None if calibration is None else Path(calibration), None if device is None else str(device)
    options = ModelOptions(os.fspath(model), path, place, whole_number(batch_size, "batch_size", 1, None), allow_stale)
    most = None if limit is None else whole_number(limit, "limit", 1, _MOST_LISTED)
    return Pipeline(options, alpha, most, explain, non_empty)


class Pipeline:
    """What `pipeline` gives. Calls from several threads are safe, and take turns."""

    def __init__(self, options: ModelOptions, alpha: float | None, limit: int | None, explain: bool, non_empty: bool):
        level = None if alpha is None else float(exact_alpha(alpha))
        try:
            loaded = load_calibrated(options)
        except StaleCalibrationError as error:
            raise StaleCalibrationError(str(error).replace("--allow-stale", "allow_stale=True")) from None
        assert loaded.model is not None
        self.predictor, self._model = loaded.predictor, loaded.model
        self._known, self._options = Layout.of(self.predictor), TableOptions(device=options.device)
        shown = AnswerOptions(self._model.names, limit, explain)
        self._request = Request(self.predictor, level or self.predictor.alpha, non_empty, shown)
        self._alarm, self._has_sounded = StoredAlarm(self.predictor, with_labels=False), False
        self._unwatched: list[torch.Tensor] = []
        # A tokenizer, and a network such as BigBird, change their own settings during a call.
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"Pipeline({self._model.name!r}, {self.predictor.description}, alpha={self._request.alpha:g})"

    def __call__(self, inputs: Any, *, group: str | int | None = None) -> Any:
        """Answers one row with a dict, and several with a list of dicts.

        A row is a text, or a dict or another named row with the columns that a line of JSON Lines would have. A data
        frame holds several. A regressor also takes an array of its features, in the order of training. `group` is the
        group of all rows.
        """
        rows, is_single = self._listed(inputs)
        if group is not None and not self.predictor.has_groups:
            raise ValueError("group was given, but the model was calibrated without groups")
        are_texts = all(isinstance(row, str) for row in rows)
        answers: list[Record] = []
        with self._lock:
            for part in self._of_texts(rows, group) if are_texts else self._of_records(rows, group):
                answers += self._request.records(part, self._request.region(part))
                self._unwatched.append(part.preds)
                if sum(map(len, self._unwatched)) >= _WATCHED_AT_ONCE:
                    self._watch()
        return answers[0] if is_single else answers

    @property
    def drift(self) -> Drift | None:
        """What the drift alarm makes of all rows so far. It is None if the calibration holds nothing for an alarm."""
        with self._lock:
            return self._watch()

    def _watch(self) -> Drift | None:
        if self._unwatched:
            preds, self._unwatched = torch.cat([each.cpu() for each in self._unwatched]), []
            self._alarm.add(self._alarm.read(Rows(keys=torch.arange(len(preds), device="cpu"), preds=preds)))
        drift = self._alarm.result(self._model.names)
        if drift is not None and drift.alarm_row is not None and not self._has_sounded:
            self._has_sounded = True
            warn(drift.text)
        return drift

    def _listed(self, inputs: Any) -> tuple[list[Any], bool]:
        """Gives texts or mappings, and whether they came as a single one."""
        if isinstance(inputs, str):
            return [inputs], True
        if hasattr(inputs, "iloc") and inputs.ndim == 2:
            return _frame_rows(inputs), False
        if named_row(inputs) is not None or (is_series(inputs) and self._is_one_row(inputs)):
            return _records([inputs], with_ids=False), True
        for method in ("to_pylist", "to_dicts"):  # The tables of Arrow and Polars.
            inputs = getattr(inputs, method)() if hasattr(inputs, method) else inputs
        if not isinstance(inputs, Iterable) or isinstance(inputs, bytes | set | frozenset):
            raise ValueError(f"a pipeline takes a text, a dict or a list of them, not {type(inputs).__name__}")
        rows = list(inputs)
        if all(isinstance(row, str) for row in rows):
            return rows, False
        if records := _records(rows, with_ids=True):
            return records, False
        if hasattr(inputs, "columns"):
            raise ValueError(f"cannot read the columns of a {type(inputs).__name__} by name: pass a list of dicts")
        if not isinstance(self._model, TableModel):
            kind = Mapping if isinstance(rows[0], Mapping) else str
            number, odd = next((number, row) for number, row in enumerate(rows, 1) if not isinstance(row, kind))
            raise ValueError(f"the rows must be all texts or all dicts, but row {number} is {odd!r:.40}")
        values, names = as_tensor(inputs if hasattr(inputs, "shape") else rows, "the input"), self._model.input_names
        if values.ndim > 2 or values.shape[-1] != len(names):
            raise ValueError(f"the input has shape {tuple(values.shape)}, but the model takes {len(names)} features")
        return [dict(zip(names, row, strict=True)) for row in values.reshape(-1, len(names)).tolist()], values.ndim == 1

    def _is_one_row(self, series: Any) -> bool:
        """Tells one row of a data frame from a column of texts, whose index does not name the text."""
        known = self._known.text_columns or "text"
        names = {name.strip().lower() for name in (known.split(",") if isinstance(known, str) else known)}
        return isinstance(self._model, TableModel) or any(str(label).lower() in names for label in series.index)

    def _of_texts(self, texts: list[str], group: str | int | None) -> Iterator[Rows]:
        """Makes no table, whose cost would show beside a small model's."""
        texts = list(map(as_text, texts))
        if not all(texts):
            raise ValueError(f"text {texts.index('') + 1} is empty")
        if texts and self.predictor.has_groups and group is None:
            raise ValueError("the calibration has a threshold for each group: say which one with group=")
        spelled = None if group is None else GroupNames(self._known.groups)[as_text(group)]
        for start in range(0, len(texts), _ROWS_AT_ONCE):
            part = texts[start : start + _ROWS_AT_ONCE]
            ids = [str(start + row + 1) for row in range(len(part))]
            yield Rows(
                keys=torch.arange(start, start + len(part), device="cpu"),
                ids=strings(ids),
                preds=self._model.outputs(part, self._known.kind, [f"text {number}" for number in ids]),
                groups=None if spelled is None else strings([spelled] * len(part)),
            )

    def _of_records(self, records: list[Mapping[Any, Any]], group: str | int | None) -> Iterator[Rows]:
        """Reads the rows as the command reads a file."""
        if group is not None:
            records = [{**record, self._known.group_column: group} for record in records]
        with ExitStack() as stack:
            table = Table(_raw_table(records), ".", stack)
            batches = table.batches(_ROWS_AT_ONCE)
            first = next(batches)
            layout = find_layout(table, first, self._options, self._known, self._model, with_truth=False)
            reader = RowReader(table, layout, self._options, self._model, False, first, batches)
            yield from map(reader.read, reader.shards())


def _frame_rows(frame: Any) -> list[dict[Any, Any]]:
    if not frame.columns.is_unique:
        raise ValueError("the data frame has several columns of the same name")
    return _with_ids(frame.astype(object).where(frame.notna(), None).to_dict("records"), frame.index)


def _records(items: list[Any], *, with_ids: bool) -> list[dict[Any, Any]]:
    """Gives rows that have names as dicts, and an empty list if no row has any."""
    found, index = indexed_rows(items)
    named = [row for row in found if row is not None]
    if not named or any(isinstance(item, str) for item in items):
        return []
    if len(named) < len(items):
        raise ValueError(f"row {found.index(None) + 1} has no names, but others do: give all rows in one form")
    rows = [{key: None if _is_gap(cell) else cell for key, cell in row.items()} for row in named]
    return _with_ids(rows, index) if with_ids and index is not None else rows


def _is_gap(cell: Any) -> bool:
    return (isinstance(cell, float) and math.isnan(cell)) or type(cell).__name__ in ("NAType", "NaTType")


def _with_ids(rows: list[dict[Any, Any]], index: Any) -> list[dict[Any, Any]]:
    if not rows or "id" in map(str.lower, map(str, rows[0])) or not index.is_unique:
        return rows
    if index.name is None and index.tolist() == list(range(len(rows))):
        return rows  # An index that only counts the rows says nothing.
    return [{"id": str(name), **row} for name, row in zip(index, rows, strict=True)]


def _raw_table(records: list[Mapping[Any, Any]]) -> raw.RawTable:
    keys = list(dict.fromkeys(key for record in records for key in record))
    table = raw.RawTable("the input", "row")
    table.has_nulls, table.columns = True, list(map(str, keys))
    lines = ([record.get(key, raw.ABSENT) for key in keys] for record in records)
    plain = ([cell.tolist() if hasattr(cell, "tolist") else cell for cell in line] for line in lines)
    return table.load(raw.Record(number, cells, len(cells)) for number, cells in enumerate(plain, 1))
