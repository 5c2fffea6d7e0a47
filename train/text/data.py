"""Labelled texts, from a file, from the hub, or generated."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from conformal_torch.core import reuse
from conformal_torch.core.console import say
from conformal_torch.core.rows import strings
from conformal_torch.core.usage import Usage
from conformal_torch.io.column_names import TRUTH
from conformal_torch.io.tables import Table
from conformal_torch.io.tables.batch import _TEXTS as TEXTS
from train.data import Outputs, SplitData
from train.source import FileFormat, OtherColumns, expanded, open_file, open_hub
from train.splits import NAMES, Placing, Splits
from train.text.label_names import Labels, refuse_class_numbers, refuse_joined_names, without_unknown_words
from train.text.tickets import generate_tickets


class LabelledTexts(SplitData):
    """Texts with any number of labels each, for `TextClassifier`. `target` is 0/1 `[n, c]`.

    The labels are sorted by name, unless `names` gives their order.
    """

    task = "multi-label"
    export_names: ClassVar = [*(f"{split}.jsonl" for split in NAMES), "logits.npz"]

    def __init__(
        self,
        ids: list[str],
        texts: list[str],
        labels: list[list[str]],
        splits: Splits | None,
        batch_size: int,
        names: list[str] | None = None,
        placing: Placing | None = None,
    ) -> None:
        if not any(labels):
            raise ValueError("no row has a label: check data.label_column")
        names = names or sorted({name for row in labels for name in row})
        super().__init__(_indicators(labels, names), splits, batch_size, placing)
        self.ids, self.texts, self.target_names = ids, texts, names
        self._misleading_columns: list[str] = []
        self._inputs: Callable[[list[int]], Any] | None = None

    def prepare_data(self) -> None:
        # Lightning calls this on one rank first, so the others find the embedding cache filled.
        self.setup("fit")

    def setup(self, stage: str) -> None:
        if self._inputs is None:
            trainer: Any = self.trainer
            used = torch.cat(list(self.rows.values())).tolist()
            self._position = {row: position for position, row in enumerate(used)}
            texts = [self.texts[row] for row in used]
            self._inputs = trainer.lightning_module.prepare(texts, trainer.strategy.root_device)

    def inputs(self, rows: list[int]) -> Any:
        assert self._inputs is not None, "a Trainer calls setup first"
        return self._inputs([self._position[row] for row in rows])

    def export(self, folder: Path, outputs: dict[str, Outputs]) -> None:
        """`SPLIT.jsonl` with ids, texts, labels and the table's other columns, and `logits.npz` for the benchmarks."""
        for split, rows in self.rows.items():
            kept = self.kept_columns(split, ["id", "text", "labels", *self._misleading_columns])
            with (folder / f"{split}.jsonl").open("w", encoding="utf-8") as file:
                for place, row in enumerate(rows.tolist()):
                    print(
                        json.dumps(self._record(row) | {name: cells[place] for name, cells in kept.items()}), file=file
                    )
        arrays: dict[str, Any] = {"label_names": self.target_names, "train_labels": self.target[self.rows["train"]]}
        for split, key in (("validation", "tune"), ("calibration", "calibration"), ("test", "test")):
            arrays |= {f"{key}_logits": outputs[split]["preds"], f"{key}_labels": self.target[self.rows[split]]}
        np.savez_compressed(folder / "logits.npz", **arrays)

    def row_digests(self, split: str, model: Path) -> np.ndarray:
        return reuse.text_digests(self.texts[row] for row in self.rows[split].tolist())

    def _record(self, row: int) -> dict[str, Any]:
        labels = [self.target_names[label] for label in self.target[row].nonzero()[:, 0].tolist()]
        return {"id": self.ids[row], "text": self.texts[row], "labels": labels}


class TextData(LabelledTexts):
    """Labelled texts from a file or from the hub.

    Args:
        path: JSON Lines, CSV, TSV, Parquet or xlsx. Environment variables are expanded.
        hub_name: A data set on the Hugging Face hub, in place of `path`.
        text_column: One column or several. By default `text`, or `title` and `abstract`.
        label_column: One column of lists or joined names, or several 0/1 columns. By default `labels`.
        label_separator: What joins the names in a cell, where that is ambiguous.
        label_after: Keeps what follows the last such mark in each label: `cs.CV` of `Archive->cs.CV` for `->`.
        id_column: By default `id`, or else the row's number.
        group_column: Calibrates each of this column's values on its own, so that each has the guarantee.
        splits: Which rows each split gets.
        format: How to read an ambiguous file.
        batch_size: Rows per step and device.
        hub_config: Which of a hub data set's configs to read, where it has several.
        label_names: All labels, in the order of the model's outputs. Class numbers count them from 0.
        keep_class_numbers: Lets labels that are only class numbers be called by those numbers.
        drop_missing_targets: Leaves out the rows whose labels are unknown: null, `NA`, -1, or a gap beside zeros.
        empty_labels: Whether a row without labels truly has `none`, or is `unknown` and so left out.
        skip_empty_texts: Leaves out the rows whose text is empty.
    """

    def __init__(
        self,
        path: str | None = None,
        hub_name: str | None = None,
        text_column: str | list[str] | None = None,
        label_column: str | list[str] | None = None,
        label_separator: str | None = None,
        label_after: str | None = None,
        id_column: str | None = None,
        group_column: str | None = None,
        splits: Splits | None = None,
        format: FileFormat | None = None,
        batch_size: int = 128,
        hub_config: str | None = None,
        label_names: list[str] | None = None,
        keep_class_numbers: bool = False,
        drop_missing_targets: bool = False,
        empty_labels: Literal["none", "unknown"] = "none",
        skip_empty_texts: bool = False,
    ) -> None:
        if (path is None) == (hub_name is None):
            raise ValueError(
                "give exactly one of --data.path and --data.hub_name; a config's value is removed with null"
            )
        ids, texts, groups, placings = [], [], [], []
        splits = splits or Splits()
        published: dict[str, range] = {}
        found: list[Labels] = []
        with ExitStack() as stack:
            if path is not None:
                table = stack.enter_context(open_file(path, format))
            else:
                table, published = stack.enter_context(open_hub(str(hub_name), hub_config))
            others = OtherColumns(table, _used_columns(table, id_column, text_column, label_column, label_names))
            for batch in table.batches():
                placings.append(splits.read(batch))
                others.add(batch)
                ids += batch.ids(id_column)
                texts += batch.texts(text_column, missing=skip_empty_texts)
                read = batch.row_labels(label_column, label_names, label_separator)
                found += read.names
                groups += batch.groups(group_column) if group_column else []
        if not ids:
            raise ValueError(f"{table.name} has no rows")
        # Class numbers must mean the same to the trained model, so their names keep their order.
        names = label_names or read.classes
        found = found if names else without_unknown_words(found)
        if empty_labels == "unknown":
            found = [row or None for row in found]
        kept = _usable_rows(table.name, ids, found, published, drop_missing_targets or empty_labels == "unknown")
        if empty := sum(not texts[row] for row in kept):
            say(f"left out {empty:,} of {len(ids):,} rows, which have no text")
            kept = [row for row in kept if texts[row]]
        labels = [list(found[row] or ()) for row in kept]
        seen = {name for row in labels for name in row}
        if not names and read.form == "text" and label_separator is None:
            refuse_joined_names(seen)
        if not names and not keep_class_numbers and read.form != "columns":
            refuse_class_numbers(seen)
        if label_after:
            short = {name: name.rpartition(label_after)[2].strip() for name in (*(names or ()), *seen)}
            labels = [[short[name] for name in row] for row in labels]
            names = names and list(dict.fromkeys(map(short.__getitem__, names)))
        placing = Placing.join(placings)
        if splits.published and published:
            placing = replace(
                placing, published=np.repeat(strings(map(str.casefold, published)), list(map(len, published.values())))
            )
        ids, texts = [ids[row] for row in kept], [texts[row] for row in kept]
        super().__init__(ids, texts, labels, splits, batch_size, names, placing.take(kept))
        self.source, self.other_columns = None if path is None else expanded(path), others.take(kept)
        # Under its own name, such a column would rival the labels in the splits.
        rivals = [*table.label_candidates(self.target_names), *filter(table.has, (*TRUTH.exact, *TRUTH.patterns))]
        self._misleading_columns = [name for spec in rivals for name in table.select(spec)]
        self.group_column, self.groups = group_column, [groups[row] for row in kept] if groups else None
        self._layout: dict[str, Any] = {
            "id_column": id_column,
            "text_columns": text_column,
            "label_columns": label_column,
            "label_separator": label_separator,
        }

    def usage(self) -> Usage:
        return replace(super().usage(), **{key: value for key, value in self._layout.items() if value})


class TicketData(LabelledTexts):
    """Generated support tickets, for trying things out with no data.

    Args:
        rows: How many to generate.
        seed: Of the generator.
        splits: Which rows each split gets.
        batch_size: Rows per step and device.
    """

    def __init__(self, rows: int = 4000, seed: int = 0, splits: Splits | None = None, batch_size: int = 64) -> None:
        ids = [f"ticket-{row + 1}" for row in range(rows)]
        super().__init__(ids, *generate_tickets(rows, seed), splits, batch_size)


def _used_columns(table: Table, ids: str | None, texts: Any, labels: Any, names: list[str] | None) -> list[str]:
    """The columns that the splits hold as `id`, `text` and `labels`, and so need not keep."""
    labels = labels or next(iter(table.label_candidates(names or ())), None)
    specs = (None if ids else "id", texts or table.first(TEXTS), labels)
    return [name for spec in specs if spec and table.has(spec) for name in table.select(spec)]


def _usable_rows(
    name: str, ids: list[str], labels: list[Labels], published: dict[str, range], drop_missing: bool
) -> list[int]:
    """The rows whose labels are known. A `published` split with no label at all has hidden them."""
    hidden: set[int] = set()
    for split, rows in published.items():
        if any(labels) and not any(labels[row] for row in rows):
            say(f"left out the split {split!r} of {name}, which has no labels")
            hidden.update(rows)
    unknown = [row for row, names in enumerate(labels) if names is None and row not in hidden]
    if unknown and not drop_missing:
        raise ValueError(
            f"{name}: the labels of {len(unknown):,} of {len(ids):,} rows are unknown, the first with id "
            f"{ids[unknown[0]]}. Pass --data.drop_missing_targets true to leave them out or, if a word such as NA is "
            "a label, list all labels in --data.label_names"
        )
    if unknown:
        say(f"left out {len(unknown):,} of {len(ids):,} rows, whose labels are unknown")
    return [row for row, names in enumerate(labels) if names is not None and row not in hidden]


def _indicators(labels: list[list[str]], names: list[str]) -> torch.Tensor:
    column = {name: number for number, name in enumerate(names)}
    target = np.zeros((len(labels), len(names)), dtype=np.uint8)
    for row, present in enumerate(labels):
        target[row, [column[name] for name in present]] = 1
    return torch.from_numpy(target)
