"""Finds the columns that hold a table's labels, and which form they have."""

from collections.abc import Sequence

from conformal_torch.core.errors import warn
from conformal_torch.io.tables import asrs
from conformal_torch.io.tables.cells import filled, folded
from conformal_torch.io.tables.columns import ColumnFinder, Spec
from conformal_torch.io.tables.errors import TableError, listed, shown, suggestion
from conformal_torch.io.tables.header import usual_names
from conformal_torch.io.tables.labels import LabelReader, Vocabulary, are_marks, is_name

_USUAL = ("labels", asrs.LABELS, "label", "categories")


def _stem(column: str) -> str:
    return folded(column).rstrip("0123456789").rstrip("_.")


def _numbered(table: ColumnFinder) -> tuple[int, ...]:
    """The positions of columns such as `Label`, `Label 2` and `Label 3`."""
    return tuple(position for position, name in enumerate(table.raw.columns) if _stem(name) == "label")


def has_labels(table: ColumnFinder, known: Sequence[str]) -> bool:
    return table.first((*_USUAL, "label_*", known)) is not None or len(_numbered(table)) > 1


class LabelColumns:
    """The labels' `positions`. `names` has the label of each 0/1 column; other columns are read by `reader`."""

    def __init__(
        self, table: ColumnFinder, spec: Spec | None, known: Sequence[str] | None, separator: str | None
    ) -> None:
        self._table, self._raw = table, table.raw
        self.vocabulary = None if known is None else Vocabulary(known)
        self.names: list[str] | None = None
        self.positions = () if spec or table.has("labels") else _numbered(table)
        if len(self.positions) < 2 or not self._hold_names():
            self._choose(spec or table.first((*_USUAL, known or (), "label_*")), known)
        is_anomaly = folded(self._raw.columns[self.positions[0]]) in (folded(asrs.LABELS), "anomaly")
        self.reader = LabelReader(self.vocabulary, separator, is_asrs=is_anomaly and table.has(asrs.ID))
        if self.names is None:
            self.reader.learn(self._raw.head.cells(self.positions))

    def _choose(self, spec: Spec | None, known: Sequence[str] | None) -> None:
        table = self._table
        if spec is None:
            if present := [name for name in known or () if table.has([name])]:
                table.find(known or (), f"It has 0/1 columns for other labels: {listed(present, 3)}")
            raise table.missing("labels", "Name the labels' column, or their 0/1 columns, with --label-column")
        self.positions, suffixes, by_pattern = table.find(spec)
        if spec is not known and ((len(self.positions) == 1 and not by_pattern) or self._hold_names()):
            return
        self.names = suffixes
        if self.vocabulary:
            self.names = [
                self._known_name(self.vocabulary, *column) for column in zip(self.positions, suffixes, strict=True)
            ]
            self._warn_of_unmatched(set(self.vocabulary.names) - set(self.names), found_by_name=spec is known)

    def _hold_names(self) -> bool:
        """Whether a row's labels are spread over the columns, which differ only by a number."""
        alike = len({_stem(self._raw.columns[position]) for position in self.positions}) == 1
        cells = self._raw.head.cells(self.positions) if alike else []
        return 2 * sum(map(is_name, cells)) > filled(cells)

    def _known_name(self, vocabulary: Vocabulary, position: int, suffix: str) -> str:
        column = self._raw.columns[position]
        name = vocabulary.find(suffix) or vocabulary.find(column) or vocabulary.find(column.partition("_")[2])
        if name is None:
            advice = suggestion(suffix, vocabulary.names)
            raise TableError(
                f"{self._raw.name}: column {shown(column)} is for the unknown label {shown(suffix)}{advice}"
            )
        return name

    def _warn_of_unmatched(self, lacking: set[str], *, found_by_name: bool) -> None:
        """A label that lacks its 0/1 column or its output drops out of the truth, and coverage would not show it."""
        raw = self._raw
        if lacking:
            warn(
                f"{raw.name} has no 0/1 column for {listed(sorted(lacking), 5)}, so no row counts as having that label"
            )
        others = sorted(set(range(len(raw.columns))) - set(self.positions)) if found_by_name else []
        marked = [raw.columns[position] for position in others if are_marks(raw.head.cells([position]))]
        if unread := [name for name in marked if not usual_names([name])]:
            warn(
                f"{raw.name} also has zeros and ones in {listed(unread, 5)}, but the model has no output for that. "
                "If it is a label, the sets and their coverage leave it out; if not, give --label-column"
            )
