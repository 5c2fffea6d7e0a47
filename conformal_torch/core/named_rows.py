"""Reads the names of a single row's values, whichever library made the row."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_REPLACED_NAME = re.compile(r"_\d+")


def named_row(row: Any) -> Mapping[Any, Any] | None:
    """Gives the values of a dict, a named tuple, a record or a database's row by name, and None for anything else.

    A pandas Series gives None, because only its caller can tell whether it is a row or a column.
    """
    row = row.as_py() if hasattr(row, "as_py") else row
    if isinstance(row, Mapping):
        return row
    if hasattr(row, "keys") and hasattr(row, "__getitem__") and not hasattr(row, "shape"):
        keys = list(row.keys())
        return _by_name(keys, [row[key] for key in keys])
    if isinstance(row, np.void):
        names = row.dtype.names
    else:
        names = getattr(row, "_fields", None) or getattr(row, "__fields__", None)
    if not names or not hasattr(row, "__getitem__"):
        return None
    if replaced := [name for name in names if _REPLACED_NAME.fullmatch(str(name))]:
        raise ValueError(
            f"a row has the field {replaced[0]!r}, which itertuples puts in place of a name that is no identifier, so "
            'its column is not known: pass the data frame itself, or its to_dict("records")'
        )
    return _by_name(list(names), [row[at] for at in range(len(names))])


def series_row(series: Any) -> dict[Any, Any]:
    """Gives the values of a pandas Series that is one row by name."""
    return _by_name(series.index.tolist(), series.tolist())


def is_series(values: Any) -> bool:
    """Says whether `values` is a pandas Series."""
    return hasattr(values, "iloc") and values.ndim == 1


def has_text_labels(values: Any) -> bool:
    """Says whether `values` is a pandas Series whose index holds strings."""
    return is_series(values) and values.index.inferred_type == "string"


def holds_cells(row: Mapping[Any, Any]) -> bool:
    """Says whether each value is a single one, which tells a row from a dict of columns or a model's output."""
    return bool(row) and all(
        isinstance(value, str | bytes) or not getattr(value, "ndim", hasattr(value, "__len__"))
        for value in row.values()
    )


def indexed_rows(items: Sequence[Any]) -> tuple[list[Mapping[Any, Any] | None], Any]:
    """Gives each item as a named row or as None, and the pandas index of the frame that they came from, if any."""
    rows = [series_row(item) if is_series(item) else named_row(item) for item in items]
    if all(is_series(item) and item.name is not None for item in items):
        labels = [item.name for item in items]
    elif all(getattr(item, "_fields", ())[:1] == ("Index",) for item in items):  # From itertuples.
        labels = [item[0] for item in items]
        rows = [row and {key: value for key, value in row.items() if key != "Index"} for row in rows]
    else:
        labels = []
    return rows, sys.modules["pandas"].Index(labels) if labels and "pandas" in sys.modules else None


def _by_name(names: list[Any], values: list[Any]) -> dict[Any, Any]:
    if len(row := dict(zip(names, values, strict=True))) < len(names):
        raise ValueError("a row has several columns of the same name")
    return row
