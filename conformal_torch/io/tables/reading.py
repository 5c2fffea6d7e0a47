"""What one pass over a table decides once and keeps for all of its batches."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import chain

from conformal_torch.core.errors import warn
from conformal_torch.io.tables import asrs
from conformal_torch.io.tables.cells import filled, folded
from conformal_torch.io.tables.columns import Columns, Selection, Spec
from conformal_torch.io.tables.errors import TableError, listed, shown, suggestion
from conformal_torch.io.tables.header import usual_names
from conformal_torch.io.tables.ids import SeenIds
from conformal_torch.io.tables.labels import LabelReader, Vocabulary, are_marks, is_name
from conformal_torch.io.tables.numeric import NumberReader, as_list
from conformal_torch.io.tables.source import Source

# The columns that are read when none are named: the first entry that the table has.
_IDS = ("id", asrs.ID)
_TEXTS: tuple[Spec, ...] = ("text", asrs.TEXTS, asrs.TEXTS[0], ["title", "abstract"], "abstract")
_LABELS = ("labels", asrs.LABELS, "label", "categories", "label_*")


def _stem(column: str) -> str:
    return folded(column).rstrip("0123456789").rstrip("_.")


class Reading:
    def __init__(self, source: Source, decimal: str | None, stack: ExitStack) -> None:
        self.source = source
        self.columns = Columns(source)
        self.widths: dict[tuple[int, ...], int] = {}
        self._stack = stack
        self._numbers = NumberReader(decimal, source.delimiter, lambda: source.head.cells(range(len(source.columns))))
        self._seen: dict[int, SeenIds] = {}
        self._holding_names: dict[tuple[int, ...], bool] = {}
        self._compared: set[tuple[int, ...]] = set()
        self._vocabulary = Vocabulary([])
        self._label_readers: dict[tuple[int, bool, str | None], LabelReader] = {}

    def _default(self, specs: Sequence[Spec]) -> Spec | None:
        return next((spec for spec in specs if self.columns.has(spec)), None)

    def one_column(self, spec: Spec) -> int:
        positions = self.columns.select(spec).positions
        if len(positions) > 1:
            raise TableError(f"{self.source.name}: {shown(spec)} names {len(positions)} columns, but one is needed")
        return positions[0]

    def id_column(self, column: str | None) -> int | None:
        spec = column or self._default(_IDS)
        return None if spec is None else self.one_column(spec)

    def seen_ids(self, position: int) -> SeenIds:
        if position not in self._seen:
            self._seen[position] = SeenIds()
            self._stack.callback(self._seen[position].close)
        return self._seen[position]

    def has_labels(self, known: Sequence[str]) -> bool:
        return self._default((*_LABELS, known)) is not None or len(self._numbered_labels) > 1

    def text_columns(self, spec: Spec | None) -> tuple[int, ...]:
        advice = "" if spec else "Name the text's column with --text-column"
        return self.columns.select(spec or self._default(_TEXTS) or "text", advice).positions

    def vocabulary(self, known: Sequence[str]) -> Vocabulary:
        if self._vocabulary.names != list(known):
            self._vocabulary = Vocabulary(known)
            self._label_readers.clear()
        return self._vocabulary

    def label_columns(self, spec: Spec | None, known: Sequence[str] | None) -> tuple[tuple[int, ...], list[str] | None]:
        """The columns, and the label of each if they are 0/1 columns."""
        numbered = () if spec or self.columns.has("labels") else self._numbered_labels
        if len(numbered) > 1 and self._hold_names(numbered):
            return numbered, None
        if not spec and known and self._default(_LABELS[:-1]) is None and self.columns.has(known):
            spec = known
        spec = spec or self._default(_LABELS)
        if spec is None:
            present = [name for name in known or () if self.columns.has([name])]
            if known and present:
                self.columns.select(known, f"It has 0/1 columns for other labels: {listed(present, 3)}")
            raise self.columns.missing("labels", "Name the labels' column, or their 0/1 columns, with --label-column")
        selection = self.columns.select(spec)
        if len(selection.positions) == 1 and not selection.by_pattern and spec is not known:
            return selection.positions, None
        if spec is not known and self._hold_names(selection.positions):
            return selection.positions, None
        if known is None:
            return selection.positions, selection.suffixes
        names = self._known_names(selection, known)
        if selection.positions not in self._compared:
            self._compared.add(selection.positions)
            self._warn_of_unmatched(selection.positions, names, known, found_by_name=spec is known)
        return selection.positions, names

    def _warn_of_unmatched(
        self, positions: Sequence[int], names: Sequence[str], known: Sequence[str], *, found_by_name: bool
    ) -> None:
        """A label that lacks its 0/1 column or its output drops out of the truth, and coverage would not show it."""
        source = self.source
        if lacking := sorted(set(known) - set(names)):
            warn(f"{source.name} has no 0/1 column for {listed(lacking, 5)}, so no row counts as having that label")
        others = sorted(set(range(len(source.columns))) - set(positions)) if found_by_name else []
        unread = [
            source.columns[position]
            for position in others
            if not usual_names([source.columns[position]]) and are_marks(source.head.cells([position]))
        ]
        if unread:
            warn(
                f"{source.name} also has zeros and ones in {listed(unread, 5)}, but the model has no output for that. "
                "If it is a label, the sets and their coverage leave it out; if not, give --label-column"
            )

    @cached_property
    def _numbered_labels(self) -> tuple[int, ...]:
        """Such as `Label`, `Label 2` and `Label 3`."""
        return tuple(place for place, name in enumerate(self.source.columns) if _stem(name) == "label")

    def _hold_names(self, positions: tuple[int, ...]) -> bool:
        """Whether a row's labels are spread over these columns, which differ only by a number."""
        if positions not in self._holding_names:
            alike = len({_stem(self.source.columns[position]) for position in positions}) == 1
            cells = self.source.head.cells(positions) if alike else []
            self._holding_names[positions] = 2 * sum(map(is_name, cells)) > filled(cells)
        return self._holding_names[positions]

    def _known_names(self, selection: Selection, known: Sequence[str]) -> list[str]:
        vocabulary = self.vocabulary(known)
        names = []
        for position, suffix in zip(selection.positions, selection.suffixes, strict=True):
            column = self.source.columns[position]
            name = vocabulary.find(suffix) or vocabulary.find(column) or vocabulary.find(column.partition("_")[2])
            if name is None:
                raise TableError(
                    f"{self.source.name}: column {shown(column)} is for the unknown label "
                    f"{shown(suffix)}{suggestion(suffix, vocabulary.names)}"
                )
            names.append(name)
        return names

    def label_reader(self, positions: Sequence[int], known: Sequence[str] | None, separator: str | None) -> LabelReader:
        position = positions[0]
        vocabulary = None if known is None else self.vocabulary(known)
        key = position, known is None, separator
        if key not in self._label_readers:
            is_asrs = folded(self.source.columns[position]) in (folded(asrs.LABELS), "anomaly")
            self._label_readers[key] = LabelReader(vocabulary, separator, is_asrs=is_asrs and self.columns.has(asrs.ID))
            self._label_readers[key].learn(self.source.head.cells(positions))
        return self._label_readers[key]

    def number_reader(self, positions: Sequence[int]) -> NumberReader:
        if not self._numbers.settled and tuple(positions) not in self.widths:
            self._numbers.learn(chain.from_iterable(as_list(cell, None) for cell in self.source.head.cells(positions)))
        return self._numbers
