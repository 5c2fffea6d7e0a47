"""Takes arrays out of what other libraries hand over: data frames, model outputs and lists of batches."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.named_rows import has_text_labels, holds_cells, indexed_rows, is_series, named_row

PREDS_KEYS = ("preds", "logits", "predictions")
TARGET_KEYS = ("target", "labels", "label_ids")
_KEYS = {"preds": PREDS_KEYS, "target": TARGET_KEYS, "train_target": TARGET_KEYS, "features": ("features",)}
_SUM_TOLERANCE = 0.02  # Half precision.


class Unpacked(NamedTuple):
    """An array, with the names of its columns and the pandas index of its rows where it came with them."""

    values: Array
    columns: list[str] | None = None
    row_index: Any = None


class Expected(NamedTuple):
    """What is known of an argument beforehand. It settles whether a list holds rows, batches or labels."""

    are_labels: bool = False
    rows: int | None = None
    width: int | None = None
    row_shape: tuple[int, ...] | None = None
    row_axes: int = 1
    are_classes: bool = False
    """Whether each row has one label, so that two columns which sum to 1 are two classes."""


def unpack(values: Any, name: str, expected: Expected) -> Unpacked:
    """Gives the array in the argument `name`. What is no known container passes as it is."""
    values = _inner(values, name)
    if is_row(values):
        return _by_row([values], name)
    if lists_rows(values):
        found = _by_row(list(values), name)
        return found._replace(row_index=values.index) if is_series(values) else found
    if isinstance(values, list | tuple) and len(values):
        return _unpack_list(values, name, expected)
    if isinstance(values, Mapping):
        return _by_column(values, name)
    if fields := getattr(getattr(values, "dtype", None), "names", None):
        return _by_column({field: values[field] for field in fields}, name)
    if isinstance(values, Tensor | np.ndarray):
        is_stacked = name == "preds" and expected.are_labels and values.ndim == 3
        return Unpacked(_stacked_classes(as_tensor(values, name), expected.width) if is_stacked else values)
    row_index = values.index if hasattr(values, "iloc") else None
    columns = getattr(values, "column_names", getattr(values, "columns", None))
    if columns is None:
        return Unpacked(values, None, row_index)
    return Unpacked(np.asarray(values), None if _only_count(columns) else list(map(str, columns)), row_index)


def is_row(values: Any) -> bool:
    """Says whether `values` is one row with names, such as a dict or a named tuple of numbers."""
    return (row := named_row(values)) is not None and holds_cells(row)


def lists_rows(values: Any) -> bool:
    """Says whether `values` is a sequence of rows with names."""
    holds_objects = getattr(values, "ndim", 0) == 1 and str(getattr(values, "dtype", "")) == "object"
    if not (holds_objects or isinstance(values, Sequence)) or not len(values):
        return False
    if not all(map(is_series, values)):
        # The other kinds of row would be taken by position after a first row without names.
        kinds = {type(item): item for item in values}
        return any(map(is_row, kinds.values())) or (len(kinds) > 1 and any(map(has_text_labels, kinds.values())))
    if all(_only_count(item.index) for item in values):
        return False
    # Rows have labels in common, and the batches of one column do not.
    first, *others = values
    if has_text_labels(first):
        return not others or bool(first.index.isin(others[0].index).any())
    return bool(others) and all(len(other) == len(first) and other.index.isin(first.index).all() for other in others)


def _only_count(labels: Any) -> bool:
    return all(isinstance(label, Integral) and label == place for place, label in enumerate(labels))


def _by_row(items: list[Any], name: str) -> Unpacked:
    found, row_index = indexed_rows(items)
    rows = [row for row in found if row is not None]
    if len(rows) < len(items):
        raise ValueError(f"some rows of {name} have names and others have none: give all of them in one form")
    if any(row.keys() != rows[0].keys() for row in rows):
        raise ValueError(f"the rows of {name} have different keys: give every row a value for each")
    # Objects, because columns that are not needed may hold texts.
    cells = np.empty((len(rows), len(rows[0])), dtype=object)
    for at, key in enumerate(rows[0]):
        cells[:, at] = np.fromiter(
            (row[key].tolist() if hasattr(row[key], "tolist") else row[key] for row in rows), object
        )
    are_numbers = all(isinstance(cell, int | float) for cell in cells.flat)
    return Unpacked(cells.astype(np.float64) if are_numbers else cells, list(map(str, rows[0])), row_index)


def _inner(values: Any, name: str) -> Any:
    """Gives the entry for `name` of a model's output, a step's dict or a `transformers.Trainer` result."""
    if isinstance(values, Mapping) or hasattr(values, "label_ids"):
        entries = values if isinstance(values, Mapping) else {key: getattr(values, key, None) for key in _KEYS[name]}
        return next((entries[key] for key in _KEYS[name] if entries.get(key) is not None), values)
    return values


def _unpack_list(items: Any, name: str, expected: Expected) -> Unpacked:
    first = items[0]
    if isinstance(first, list) and first and isinstance(first[0], Mapping) and set(first[0]) == {"label", "score"}:
        # A transformers pipeline.
        return _by_row([{each["label"]: each["score"] for each in row} for row in items], name)
    if isinstance(items, tuple) and name == "preds" and (logits := _logits_among(items)) is not None:
        return unpack(logits, name, expected)
    if lists_rows(first):
        pass  # Batches of named rows.
    elif isinstance(first, list | tuple):
        nested = len(first) > 0 and (isinstance(first[0], list) or getattr(first[0], "ndim", 0) > 0)
        if not nested or (not expected.are_labels and len({len(item) for item in items}) == 1):
            return Unpacked(items)
    elif not isinstance(first, Mapping) and not getattr(first, "shape", ()):
        return Unpacked(items)
    parts = [unpack(item, name, expected._replace(rows=None)) for item in items]
    if any(part.columns != parts[0].columns for part in parts):
        raise ValueError(f"the batches of {name} have different columns, or have them in different orders")
    return Unpacked(_joined([as_tensor(part.values, name) for part in parts], name, expected), parts[0].columns)


def _logits_among(items: tuple[Any, ...]) -> Any:
    """Gives the logits of a tuple such as `(loss, logits, hidden states)`, or None for a tuple of rows or batches."""
    shapes = [getattr(item, "shape", None) for item in items]
    arrays = [item for item, shape in zip(items, shapes, strict=True) if shape is not None and len(shape)]
    row_shapes = {None if shape is None else (len(shape), *shape[1:]) for shape in shapes}
    if not arrays or len(row_shapes) == 1 or len({len(array) for array in arrays}) > 1:
        return None
    return arrays[0] if arrays[0].ndim > 1 else None


def _joined(parts: list[Tensor], name: str, expected: Expected) -> Tensor:
    shapes = list(dict.fromkeys(tuple(part.shape) for part in parts))
    alike, (axes, *other_axes) = len(shapes) == 1, {len(shape) for shape in shapes}
    if name == "preds" and expected.are_labels and axes == 2 and len({shape[:1] for shape in shapes}) == 1:
        are_batches = expected.are_classes or expected.width == 2 != len(parts)
        if not are_batches and all(map(_are_class_probabilities, parts)):
            return _by_label(parts)
    if other_axes or not axes:
        are_batches = False
    elif expected.rows is not None:
        are_batches = sum(map(len, parts)) == expected.rows and not (alike and len(parts) == expected.rows)
    elif axes == 1:
        are_batches = not expected.are_labels and (not alike or expected.width == 1)
    else:
        are_batches = not alike or (axes > expected.row_axes and shapes[0] != expected.row_shape)
    if are_batches and len({shape[1:] for shape in shapes}) == 1:
        return torch.cat(parts)
    if alike:
        return torch.stack(parts)
    raise ValueError(
        f"{name} is a list of arrays with different shapes, such as {shapes[0]} and {shapes[1]}: give one array with "
        "a row for each example, or batches that differ only in their number of rows"
    )


def _are_class_probabilities(values: Tensor) -> bool:
    return values.shape[-1] <= 2 and bool(((values.sum(dim=-1) - 1).abs() < _SUM_TOLERANCE).all() & (values >= 0).all())


def _by_label(parts: list[Tensor]) -> Tensor:
    """Joins scikit-learn's `predict_proba`, which gives each label an array of the probabilities of 0 and of 1."""
    for label, part in enumerate(parts):
        if part.shape[1] == 1:
            raise ValueError(
                f"preds has one column for label {label}, so the model saw only one of its two values, and the array "
                "does not say which. Give one [rows, labels] array, with 0 or 1 for that label"
            )
    return torch.stack([part[:, 1] for part in parts], dim=1)


def _stacked_classes(values: Tensor, width: int | None) -> Tensor:
    if values.shape[2] != 2 or not _are_class_probabilities(values):
        return values
    return values[..., 1].T if len(values) == width != values.shape[1] else values[..., 1]


def _by_column(columns: Mapping[Any, Any], name: str) -> Unpacked:
    parts = [as_tensor(values, f"{name}[{key!r}]") for key, values in columns.items()]
    if not parts or any(part.ndim != 1 or len(part) != len(parts[0]) for part in parts):
        raise ValueError(
            f"{name} has the keys {list(columns)}, but needs {' or '.join(map(repr, _KEYS[name]))}, or else one "
            "column of numbers for each key"
        )
    return Unpacked(torch.stack([part.double() for part in parts], dim=1), list(map(str, columns)))
