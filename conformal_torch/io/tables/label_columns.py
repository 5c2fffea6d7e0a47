"""Finds the columns that hold a table's labels, and reads them in whichever form they have."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, compress, pairwise
from typing import NamedTuple

import numpy as np

from conformal_torch.core.errors import warn
from conformal_torch.io.tables import asrs
from conformal_torch.io.tables.cells import Unreadable, filled, folded, is_blank, is_unknown, unexpected
from conformal_torch.io.tables.columns import ColumnFinder, Spec
from conformal_torch.io.tables.errors import CellError, TableError, listed, shown, suggestion
from conformal_torch.io.tables.header import usual_names
from conformal_torch.io.tables.labels import LabelReader
from conformal_torch.io.tables.marks import MarkReader, are_marks, is_name
from conformal_torch.io.tables.raw_table import ABSENT, Block, RawTable
from conformal_torch.io.tables.vocabulary import Vocabulary

_USUAL = ("labels", asrs.LABELS, "label", "categories")
_OF_LABELLING_TOOLS = ("annotations", "cats")


class Truth(NamedTuple):
    """The labels of `B` rows, set against a model's `c` labels."""

    indicators: np.ndarray
    """bool `[B, c]`."""
    unknown: np.ndarray
    """bool `[B]`: whether any of the row's labels is unknown."""
    others: dict[int, list[str]]
    """By row, the labels that the model lacks."""


def _stem(column: str) -> str:
    return folded(column).rstrip("0123456789").rstrip("_.")


def _numbered(table: ColumnFinder) -> tuple[int, ...]:
    """The positions of columns such as `Label`, `Label 2` and `Label 3`."""
    return tuple(position for position, name in enumerate(table.raw.columns) if _stem(name) == "label")


def label_candidates(table: ColumnFinder, known: Sequence[str]) -> list[Spec]:
    """The columns that could hold the labels by their names, with the one that is read unasked first."""
    numbered = [table.raw.columns[position] for position in _numbered(table)]
    specs: list[Spec] = [spec for spec in (*_USUAL, known, "label_*", *_OF_LABELLING_TOOLS) if table.has(spec)]
    if len(numbered) > 1 and not table.has("labels") and _hold_names(table.raw, _numbered(table)):
        return [numbered, *(spec for spec in specs if spec not in ("label", "label_*"))]
    return specs


def _hold_names(raw: RawTable, positions: Sequence[int]) -> bool:
    """Whether a row's labels are spread over the columns, which differ only by a number."""
    alike = len({_stem(raw.columns[position]) for position in positions}) == 1
    cells = raw.head.cells(positions) if alike else []
    return 2 * sum(map(is_name, cells)) > filled(cells)


class LabelColumns:
    """The labels' `positions`. 0/1 columns have `names` and are read by `marks`; other columns are read by `reader`.

    With `others`, labels that are not `known` are read too.
    """

    def __init__(
        self,
        table: ColumnFinder,
        spec: Spec | None,
        known: Sequence[str] | None,
        separator: str | None,
        others: bool,
        stand_ins: Sequence[tuple[str, str]],
    ) -> None:
        self._table, self._raw, self._others = table, table.raw, others
        self.vocabulary = None if known is None else Vocabulary(known, stand_ins)
        self.names: list[str] | None = None
        self.positions = () if spec or table.has("labels") else _numbered(table)
        if len(self.positions) < 2 or not _hold_names(self._raw, self.positions):
            self._choose(spec or table.first((*_USUAL, known or (), "label_*", *_OF_LABELLING_TOOLS)), known)
        is_anomaly = folded(self._raw.columns[self.positions[0]]) in (folded(asrs.LABELS), "anomaly")
        self.classes = self._raw.class_names(self.positions[0]) if self.names is None else None
        is_asrs = is_anomaly and table.has(asrs.ID)
        self.reader = LabelReader(self.vocabulary, separator, self.classes, others=others, is_asrs=is_asrs)
        self.marks = MarkReader(self._raw, self.positions)
        if self.names is None:
            self.reader.start(self._raw.head.cells(self.positions))
        elif spec is None and known and table.has(known) and table.find(known).positions == self.positions:
            self._warn_of_unread_marks()

    def labels(self, block: Block) -> list[tuple[str, ...] | None]:
        """Each row's label names, or None where any of its labels is unknown."""
        if self.names is not None:
            on, unknown = self.marks.read(block)
            rows = zip(on.tolist(), unknown.tolist(), strict=True)
            return [None if any(gaps) else tuple(compress(self.names, row)) for row, gaps in rows]
        cells, width = self._cells(block), len(self.positions)
        if width == 1:
            return cells
        # In numbered columns, null and NA also fill the places that a row does not need.
        if self.vocabulary is None and self._is_filled_up:
            cells = [None if cell and is_unknown(cell[0]) else cell for cell in cells]
        spread = (cells[start : start + width] for start in range(0, len(cells), width))
        return [
            tuple(dict.fromkeys(chain(*filter(None, row)))) if any(row) or None not in row else None for row in spread
        ]

    def truth(self, block: Block) -> Truth:
        """The rows' labels as indicators of the known ones."""
        if self.names is None:
            labels = self.labels(block)
            unknown = np.array([row is None for row in labels])
            names = list(chain.from_iterable(filter(None, labels)))
            rows = np.repeat(np.arange(len(labels)), [len(row or ()) for row in labels])
            entries = np.arange(len(names))
        else:
            on, unknown_cells = self.marks.read(block)
            names, unknown = self.names, np.asarray(unknown_cells.any(axis=1))
            rows, entries = on.nonzero()
        known = self.vocabulary or Vocabulary([])
        places = np.array([known.index.get(name, -1) for name in names], dtype=np.int64)[entries]
        truth = Truth(np.zeros((len(unknown), len(known.names)), dtype=bool), unknown, {})
        truth.indicators[rows[places >= 0], places[places >= 0]] = True
        for row, entry in zip(rows[places < 0].tolist(), entries[places < 0].tolist(), strict=True):
            truth.others.setdefault(row, []).append(names[entry])
        return truth

    def unknown_error(self, block: Block, row: int) -> TableError:
        """The refusal of a row whose labels are unknown."""
        position = self.positions[0 if self.names is None else self.marks.read(block)[1][row].argmax()]
        value = block.cells([position])[row]
        if value is ABSENT or isinstance(value, Unreadable):
            cause = str(unexpected(value, "a label"))
        else:
            cause = "has no value" if is_blank(value) else f"holds {shown(value)}"
        return self._raw.cell_error(block.numbers[row], position, f"{cause}, so the row's labels are unknown")

    @cached_property
    def _is_filled_up(self) -> bool:
        """Whether NA only ever ends a row of numbered columns. One that stands before a label is a label too."""
        cells, width = self._raw.head.cells(self.positions), len(self.positions)
        pairs = (pair for start in range(0, len(cells), width) for pair in pairwise(cells[start : start + width]))
        return not any(isinstance(left, str) and is_unknown(left) and is_name(right) for left, right in pairs)

    def _cells(self, block: Block) -> list[tuple[str, ...] | None]:
        values = block.cells(self.positions)
        if not self._raw.has_nulls:
            values = ["" if value is None else value for value in values]
        elif self._raw.columns[self.positions[0]] == "annotations":  # Label Studio has none for a task that nobody did.
            values = [None if value == [] else value for value in values]
        self.reader.learn(values)
        cells: list[tuple[str, ...] | None] = []
        try:
            for value in values:
                cells.append(self.reader.one(value))
        except CellError as error:
            row, column = divmod(len(cells), len(self.positions))
            raise self._raw.cell_error(block.numbers[row], self.positions[column], str(error)) from None
        return cells

    def _choose(self, spec: Spec | None, known: Sequence[str] | None) -> None:
        table = self._table
        if spec is None:
            if present := [name for name in known or () if table.has([name])]:
                table.find(known or (), f"It has 0/1 columns for other labels: {listed(present, 3)}")
            raise table.missing("labels", "Name the labels' column, or their 0/1 columns, with --label-column")
        self.positions, suffixes, by_pattern = table.find(spec)
        if spec != known and ((len(self.positions) == 1 and not by_pattern) or _hold_names(self._raw, self.positions)):
            return
        self.names = suffixes
        if self.vocabulary:
            self.names = [
                self._known_name(self.vocabulary, *column) for column in zip(self.positions, suffixes, strict=True)
            ]

    def _known_name(self, vocabulary: Vocabulary, position: int, suffix: str) -> str:
        column = self._raw.columns[position]
        name = vocabulary.find(suffix) or vocabulary.find(column) or vocabulary.find(column.partition("_")[2])
        if name is None and self._others and not suffix.isdigit() and are_marks(self._raw.head.cells([position])):
            return suffix
        if name is None:
            advice = suggestion(suffix, vocabulary.names)
            raise TableError(
                f"{self._raw.name}: column {shown(column)} is for the unknown label {shown(suffix)}{advice}"
            )
        return name

    def _warn_of_unread_marks(self) -> None:
        """Beside columns that are simply called after the labels, nothing tells another label from any other flag."""
        raw = self._raw
        others = sorted(set(range(len(raw.columns))) - set(self.positions))
        marked = [raw.columns[position] for position in others if are_marks(raw.head.cells([position]))]
        if unread := [name for name in marked if not usual_names([name])]:
            warn(
                f"{raw.name} also has zeros and ones in {listed(unread, 5)}, but the model has no output for that. "
                "If it is a label, the sets and their coverage leave it out; if not, give --label-column"
            )
