"""Finds the columns with the true labels or the true values. Two candidates that disagree are refused."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from conformal_torch.core.console import some
from conformal_torch.core.errors import warn
from conformal_torch.io.column_names import TRUTH, are_numbered, columns_by_name, respelled, two_candidates
from conformal_torch.io.tables import Batch, Table, TableError
from conformal_torch.io.tables.label_columns import Truth

_OTHER_LABEL_NAMES = ("true_labels", "true_label", "gold_labels", "gold")


def usual_label_columns(table: Table, names: list[str], separator: str | None) -> Any:
    """Gives the columns of the labels, or None where the table reader finds them itself."""
    own = table.label_candidates(names)
    others = [spec for spec in (*TRUTH.exact, *_OTHER_LABEL_NAMES, *TRUTH.patterns) if table.has(spec)]
    specs = [*own, *others]
    if len(specs) < 2 or not len(table.head):
        return None if own else next(iter(others), None)
    # A column such as `target` often holds something else, which then does not read as these labels.
    readings = [(spec, _labels(table, names, spec, separator, others=False)) for spec in specs]
    readable = [(spec, truth) for spec, truth in readings if truth is not None and truth.indicators.any()]
    chosen = specs[0] if own or not readable else readable[0][0]
    if first := _labels(table, names, chosen, separator, others=True):
        for spec, truth in readable:
            differs = (truth.indicators != first.indicators).any(axis=1) & ~truth.unknown & ~first.unknown
            if differs.any():
                columns = [table.select(each)[0] for each in (chosen, spec)]
                raise two_candidates(table, columns, "the true labels, and they differ", "--label-column")
    return None if own else chosen


def has_labels(table: Table, names: list[str], separator: str | None) -> bool:
    """Says whether the first rows hold these labels in a column that is found unasked."""
    return _labels(table, names, usual_label_columns(table, names, separator), separator, others=False) is not None


def _labels(table: Table, names: list[str], spec: Any, separator: str | None, *, others: bool) -> Truth | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # They would be about columns that are not used.
            return (
                None
                if table.head.labels_without_column(names, spec)
                else table.head.truth(names, spec, separator, others)
            )
    except TableError:
        return None


def partners(table: Table, names: Sequence[str], outputs: Sequence[str]) -> dict[str, list[str]]:
    """Gives the columns that are named after each of the targets, such as `target_price` and `price`."""
    found: dict[str, list[str]] = {name: [] for name in names}
    for pattern in filter(table.has, TRUTH.patterns):
        for name, column in respelled(columns_by_name(table, pattern), names).items():
            found.get(name, []).append(column)
    for name in names:
        found[name] += table.select([name]) if table.has([name]) else []
    taken = set(outputs)
    return {name: [column for column in columns if column not in taken] for name, columns in found.items()}


def lone_truth(table: Table) -> list[str]:
    """Gives the columns that hold true values without naming a target. `y` is also a coordinate, so it comes last."""
    return [table.select(name)[0] for name in TRUTH.exact if table.has(name)] or (
        table.select("y") if table.has("y") else []
    )


def usual_targets(table: Table, first: Batch, names: list[str], outputs: Sequence[str]) -> list[str]:
    """Gives a column for each of the targets, or one column of lists."""
    found, lone = partners(table, names, outputs), lone_truth(table)
    if len(names) == 1:
        found[names[0]] += [column for column in lone if column.lower() != "y" or not found[names[0]]]
    if all(found.values()):
        targets = [_only(table, first, columns, 1) for columns in found.values()]
        _warn_of_unpredicted(table, targets)
        return targets
    if lone and (column := _only(table, first, lone, len(names))):
        if first.numbers([column], missing=True).shape[1] == 1 and len(outputs) > 1:
            raise two_candidates(table, outputs, f"the prediction of {column!r}", "--predictions")
        return [column]
    lacking = [f"target_{name}" for name, columns in found.items() if not columns]
    advice = ", or choose among the predictions with --predictions" if len(lacking) < len(names) else ""
    raise ValueError(
        f"{table.name} has no column {some(lacking)}: name the true values' columns with --targets{advice}"
    )


def _only(table: Table, first: Batch, columns: list[str], width: int) -> str:
    """The one of `columns` that holds numbers, or the first of several that hold the same."""
    values = {}
    for column in columns if len(columns) > 1 else ():
        try:
            values[column] = first.numbers([column], width, missing=True)
        except TableError:
            continue
    # Where none holds numbers, reading the first says what is wrong with it.
    chosen, *rivals = list(values) or columns[:1]
    if differing := [each for each in rivals if not np.array_equal(values[each], values[chosen], equal_nan=True)]:
        raise two_candidates(table, [chosen, *differing], "the true values", "--targets")
    return chosen


def _warn_of_unpredicted(table: Table, targets: list[str]) -> None:
    for pattern in filter(table.has, TRUTH.patterns):
        columns = table.select(pattern)
        if set(targets) < set(columns) and targets[0] not in lone_truth(table):
            others = [column for column in columns if column not in targets]
            warn(f"{table.name} has no predictions for {some(others)}, so regions and their coverage leave it out")


def flagged_targets(table: Table, names: list[str], flag: str) -> list[str]:
    """Pairs the columns of `--targets` with the predictions: by name, or else in the order in which they are listed."""
    column_of = respelled(columns_by_name(table, flag, TRUTH.patterns), names)
    if set(column_of) == set(names):
        return [column_of[name] for name in names]
    has_order = "*" not in flag or len(column_of) == 1 or are_numbered(list(column_of))
    if not has_order or any(name in names and name != other for name, other in zip(column_of, names, strict=False)):
        raise ValueError(
            f"cannot pair the predictions for {some(names)} with the columns {some(table.select(flag))} of "
            f"{table.name}: list one for each with --targets, in that order"
        )
    return list(column_of.values())
