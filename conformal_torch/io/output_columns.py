"""Finds the columns with a model's saved outputs, and the label or target of each.

A prefix alone makes no output: `pred_std` and `prob_max` are outputs only if the truth has a `std` or a `max` too.
"""

import os
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from conformal_torch.core.console import say, some
from conformal_torch.core.names import refuse_other_names
from conformal_torch.core.unlabelled import never_occurring
from conformal_torch.io.column_names import (
    OUTPUTS,
    TRUTH,
    are_numbered,
    columns_by_name,
    in_number_order,
    is_spread,
    is_summary,
    respelled,
    two_candidates,
)
from conformal_torch.io.options import TableOptions
from conformal_torch.io.tables import Batch, Table, TableError
from conformal_torch.io.tables.cells import folded
from conformal_torch.io.truth_columns import lone_truth, partners

FLAGS = {"logits": "logits", "probabilities": "probabilities", "predictions": "predictions", "quantiles": "lower"}
"""The flag that names the columns of each kind of output."""
REGRESSION_KINDS = ("predictions", "quantiles")


class Calibrated(NamedTuple):
    """What a calibration knows of its outputs. All is empty while it is being made."""

    kind: str
    names: list[str]
    spec: str | None


class SavedOutputs(NamedTuple):
    """A table's saved outputs."""

    kind: str
    spec: str
    names: list[str]
    columns: list[str]
    """One for each of `names`, or one of lists."""
    stems: list[str]
    """What the table calls each of `names`. They differ where a calibration has whole names such as `pred_price`."""


class OutputFinder:
    """Finds the outputs of one table. `label_columns` gives the columns of the truth for some names of labels."""

    def __init__(
        self,
        table: Table,
        first: Batch,
        options: TableOptions,
        known: Calibrated,
        label_columns: Callable[[list[str]], Any],
    ) -> None:
        self._table, self._first, self._options, self._known = table, first, options, known
        self._label_columns = label_columns
        self._given = known.names or _given_names(options.label_names, options.encoding)
        self._kind = self._find_kind()
        self._usual, self._flag = OUTPUTS[self._kind], f"--{FLAGS[self._kind]}"
        self._is_regression = self._kind in REGRESSION_KINDS

    def find(self) -> SavedOutputs:
        """Flags come first, then the columns that the calibration was made from, then the usual names."""
        table, flagged = self._table, getattr(self._options, FLAGS[self._kind])
        stored = self._known.spec if self._known.spec and table.has(self._known.spec) else None
        spec = flagged or stored or self._usual_spec()
        column_of = columns_by_name(table, spec, self._usual.patterns)
        if spec in self._usual.exact and spec != "y_pred":
            column_of = {"y" if self._kind == "quantiles" else each: each for each in table.select(spec)}
        if "*" in spec and (self._given or not flagged):
            column_of = self._without_extras(column_of)
        return self._named(spec, column_of, is_listed=bool(flagged) and "*" not in spec)

    def _find_kind(self) -> str:
        table, options, kind = self._table, self._options, self._known.kind
        flagged = [each for each, flag in FLAGS.items() if getattr(options, flag)]
        if len(flagged) > 1:
            raise ValueError(f"give only one of --{FLAGS[flagged[0]]} and --{FLAGS[flagged[1]]}")
        if "quantiles" in (kind, options.inputs) and flagged in ([], ["quantiles"]):
            return "quantiles"
        if not kind and (options.lower or options.upper or options.inputs == "quantiles"):
            raise ValueError("--lower and --upper name the outputs of --score quantile, and of no other score")
        if not flagged and self._known.spec and table.has(self._known.spec):
            return kind
        found = flagged or [each for each in OUTPUTS if each != "quantiles" and self._has_usual(each)]
        if not found:
            advice = ". For quantiles, give --score quantile" if not kind and self._has_usual("quantiles") else ""
            raise ValueError(
                f"{table.name} has no saved outputs among its columns {some(table.columns)}. Give --model to read its "
                f"texts, or name the columns with --logits, --probabilities or --predictions{advice}"
                + (table.header_advice and f". {table.header_advice}")
            )
        if not kind:
            # A table may hold both probabilities and the 0/1 decisions that were made from them.
            wants_regression = options.task == "regression"
            return next((each for each in found if (each == "predictions") == wants_regression), found[0])
        if kind not in found:
            raise ValueError(
                f"the calibration is for {kind}, but {table.name} holds {found[0]}. "
                f"Name its {kind} with --{FLAGS[kind]}, or calibrate on {found[0]}"
            )
        return kind

    def _has_usual(self, kind: str) -> bool:
        table, usual = self._table, OUTPUTS[kind]
        names = [name for pattern in usual.patterns if table.has(pattern) for name in table.suffixes(pattern)]
        is_extra = is_summary if kind not in REGRESSION_KINDS else lambda _: False
        return any(map(table.has, usual.exact)) or any(
            not is_extra(name) or name in (self._given or ()) for name in names
        )

    def _usual_spec(self) -> str:
        table = self._table
        exact = list(filter(table.has, self._usual.exact))
        forms = {pattern: columns_by_name(table, pattern) for pattern in self._usual.patterns if table.has(pattern)}
        if not exact and not forms:
            raise table.missing("lower_*", "Name the quantiles' columns with --lower and --upper")
        exact = [name for name in exact if self._numeric(name)] or ([] if forms else exact)
        backed = {pattern: names for pattern, form in forms.items() if (names := self._backed(form))}
        # An exact name wins, unless only the other columns have a truth or the calibration's names.
        beside_y = backed.get("*_pred", {"y": ""}).keys() != {"y"}
        exact = [name for name in exact if not (name == "y_pred" and beside_y)]
        has_truth = not self._given and (not self._is_regression or self._options.targets or lone_truth(table))
        if exact and (has_truth or not backed or (exact == ["y_pred"] and "*_pred" in backed)):
            if len(exact) > 1:
                raise two_candidates(table, [table.select(name)[0] for name in exact], "the outputs", self._flag)
            return exact[0]
        is_extra = is_spread if self._is_regression else is_summary
        likely = backed or {
            pattern: names
            for pattern, form in forms.items()
            if (
                names := {name: column for name, column in form.items() if not is_extra(name) and self._numeric(column)}
            )
        }
        spec, *others = likely or forms
        # Without a truth that names its targets, any second family of predictions is a rival.
        rivals = [
            [likely[spec].get(name, next(iter(likely[spec].values()))), column]
            for pattern in others * bool(likely)
            for name, column in likely[pattern].items()
            if column not in likely[spec].values() and (name in likely[spec] or (self._is_regression and not backed))
        ]
        if rivals:
            raise two_candidates(table, rivals[0], "the outputs", self._flag)
        return spec

    def _backed(self, column_of: dict[str, str]) -> dict[str, str]:
        """Those of the columns whose names the calibration knows or, without one, the true values have."""
        if self._given:
            known = set(map(folded, self._given))
            return {name: each for name, each in column_of.items() if {folded(name), folded(each)} & known}
        if not self._is_regression:
            return {}
        if flag := self._options.targets:
            truths = respelled(columns_by_name(self._table, flag, TRUTH.patterns), list(column_of))
            return {name: column_of[name] for name in truths} if truths.keys() <= column_of.keys() else {}
        found = partners(self._table, list(column_of), list(column_of.values()))
        return {name: column for name, column in column_of.items() if found[name]}

    def _numeric(self, column: str) -> bool:
        return self._table.head.has_numbers(column)

    def _without_extras(self, column_of: dict[str, str]) -> dict[str, str]:
        """Leaves out what only describes the outputs. Any other surplus column stays, and is refused later."""
        backed = self._backed(column_of)
        extras = {name for name, column in column_of.items() if name not in backed and not self._numeric(column)}
        if self._is_regression:
            stems = tuple(f"{folded(name)}_" for name in backed)
            extras |= {name for name in column_of.keys() - backed if is_spread(name) or folded(name).startswith(stems)}
        else:
            summaries = {name for name in column_of.keys() - backed - extras if is_summary(name)}
            kept = {name: column for name, column in column_of.items() if name not in extras}
            extras |= summaries if self._known.kind or self._given else self._unused_labels(kept, summaries)
        if len(extras) == len(column_of):
            if all(map(self._numeric, column_of.values())) and not self._given:
                raise ValueError(
                    f"{self._table.name} has {some(list(column_of.values()))}, but not the outputs that this "
                    f"describes. Name the outputs' columns with {self._flag}"
                )
            return column_of  # Reading them says what is wrong.
        if extras and not self._known.kind:
            columns = [column for name, column in column_of.items() if name in extras]
            say(f"{some(columns)} is not taken for an output, since it has no truth. {self._flag} can name it as one")
        return in_number_order({name: column for name, column in column_of.items() if name not in extras})

    def _unused_labels(self, column_of: dict[str, str], summaries: set[str]) -> set[str]:
        """Gives those `summaries` that no row has as a label, and refuses another column that cannot be a label's."""
        table, separator = self._table, self._options.label_separator
        summaries = {name for name in summaries if not table.has([name])}
        names = [name for name in column_of if name not in summaries]
        try:
            spec = self._label_columns(names)
            missed = self._likely_but_absent([column_of[name] for name in names], names, spec) if names else set()
            missed -= set(self._first.labels_without_column(names, spec))  # They are refused for that.
            unseen = {folded(name): name for name in summaries | missed}
            for batch in table.preview() if unseen else ():
                truth = batch.truth(names, spec, separator, others=True)
                present = [names[place] for place in np.flatnonzero(truth.indicators.any(axis=0))]
                others = {folded(name) for row in truth.others.values() for name in row}
                if others - set(map(folded, summaries)):
                    return set()  # An output may be for that label under another name, and reading will name it.
                for name in (*map(folded, present), *others):
                    unseen.pop(name, None)
                if not unseen:
                    break
        except TableError:
            return set()  # Either a summary is a label after all, or reading the rows says what is wrong.
        if strays := [column_of[name] for name in unseen.values() if name in missed]:
            raise ValueError(
                f"{some(strays)} in {table.name} is often high, but no row has that label. If it is no label's output, "
                f"rename or delete it; if it is, name all outputs with {self._flag}"
            )
        return set(unseen.values())

    def _likely_but_absent(self, columns: list[str], names: list[str], spec: Any) -> set[str]:
        """The labels that the first rows lack, although their outputs make that all but impossible."""
        truth = self._first.truth(names, spec, self._options.label_separator, others=True)
        outputs = torch.from_numpy(self._first.numbers(columns, len(names))[~truth.unknown])
        expected = (outputs.sigmoid() if self._kind == "logits" else outputs).sum(dim=0).numpy()
        counts = truth.indicators[~truth.unknown].sum(axis=0)
        return set() if are_numbered(names) else set(compress(names, never_occurring(expected, counts)))

    def _named(self, spec: str, column_of: dict[str, str], *, is_listed: bool) -> SavedOutputs:
        table, given = self._table, self._given
        names, columns = list(column_of), list(column_of.values())
        width = self._first.numbers(columns).shape[1] if len(columns) == 1 else len(columns)
        if len(columns) == 1 and (width > 1 or (given and (names == columns or spec in self._usual.exact))):
            if given and len(given) != width:
                raise ValueError(
                    f"{self._first.place(0)}: {columns[0]!r} holds {width} numbers, but needs {len(given)}, "
                    f"for {some(given)}"
                )
            if not given:
                say(
                    f"nothing names the numbers in {columns[0]!r}, so they are called 0 to {width - 1}: "
                    "see --label-names"
                )
            names = given or [str(position) for position in range(width)]
            return SavedOutputs(self._kind, spec, names, columns, names)
        if not given:
            if self._known.kind and len(names) > 1 and not is_listed and not are_numbered(names):
                raise ValueError(
                    f"the calibration has no names for its outputs, so nothing says whether {some(columns)} of "
                    f"{table.name} are in its order. List them in that order, as in {self._flag} a,b, or calibrate "
                    "with names: from a table, from a data frame, or with label_names="
                )
            return SavedOutputs(self._kind, spec, names, columns, names)
        if names == [str(position) for position in range(len(given))] and set(names) != set(given):
            return SavedOutputs(self._kind, spec, given, columns, given)  # Numbered, as in logit_0, logit_1.
        stem_of = {column: name for name, column in column_of.items()}
        whole = respelled({column: column for column in columns}, given)
        column_of = whole if whole.keys() == set(given) else respelled(column_of, given)
        refuse_other_names(given, list(column_of), f"{table.name} (columns {spec})", in_order=False)
        columns = [column_of[name] for name in given]
        return SavedOutputs(self._kind, spec, given, columns, [stem_of[column] for column in columns])


def upper_columns(table: Table, lower: SavedOutputs, spec: str | None) -> tuple[str, list[str]]:
    """Gives the columns of the upper quantiles, as a flag names them and in the order of the `lower` ones."""
    if spec is None and "lower" not in lower.spec.lower():
        raise ValueError("--lower needs --upper, which names the upper quantiles' columns")
    spec = spec or lower.spec.lower().replace("lower", "upper")
    patterns = [pattern.replace("lower", "upper") for pattern in OUTPUTS["quantiles"].patterns]
    column_of = respelled(columns_by_name(table, spec, patterns), lower.stems)
    columns: Sequence[str] = list(column_of.values())
    if len(lower.columns) > 1 and column_of.keys() >= set(lower.stems):
        columns = [column_of[name] for name in lower.stems]
    elif "*" in spec and lower.stems[0] in column_of:
        columns = [column_of[lower.stems[0]]]
    elif "*" in spec and len(columns) > 1 and not are_numbered(list(column_of)):
        columns = []
    if len(columns) != len(lower.columns) or set(columns) & set(lower.columns):
        raise ValueError(
            f"cannot pair the lower quantiles {some(lower.columns)} with the columns {some(table.select(spec))} of "
            f"{table.name}: list one for each with --upper, in that order"
        )
    return spec, list(columns)


def _given_names(flag: str | None, encoding: str | None) -> list[str] | None:
    if flag is None:
        return None
    if os.path.exists(flag):
        try:
            parts = Path(flag).read_text(encoding=encoding or "utf-8-sig").splitlines()
        except UnicodeError:
            raise ValueError(f"{flag} is not {encoding or 'utf-8'} text: save it so, or give --encoding") from None
    elif len(parts := flag.split(",")) == 1:
        raise FileNotFoundError(f"there is no file {flag}: --label-names takes a file, or names joined by commas")
    names = [part.strip() for part in parts if part.strip()]
    if not names:
        raise ValueError(f"--label-names {flag} holds no names")
    return names
