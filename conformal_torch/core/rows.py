"""A batch of rows: the model's outputs, with what is known about each row."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.keys import first_rows


@dataclass(frozen=True, kw_only=True)
class RowFields:
    """Tensors and arrays of equal length, or None. Selecting and joining treat all of a subclass's fields alike."""

    keys: Tensor
    """int64 on the CPU: which row of the data set each is. The keys are the same for any number of ranks."""
    digests: Tensor | None = None
    """int64: a digest of each row's target, where the keys come from the user's `index` and so need checking."""
    groups: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, rows: Tensor) -> Self:
        """Copies to the CPU the rows that a mask or an index on the CPU selects."""
        taken: dict[str, Any] = {
            name: column[rows.to(column.device)].cpu() if isinstance(column, Tensor) else column[rows.numpy()]
            for name, column in vars(self).items()
            if column is not None
        }
        return replace(self, **taken)

    def distinct(self) -> Self:
        """Keeps one row for each key, in the order of the keys. Values play no part, because ties are real."""
        rows = self.take(first_rows(self.keys))
        if self.digests is not None and rows.digests is not None:
            differs = self.digests != rows.digests[torch.searchsorted(rows.keys, self.keys)]
            if differs.any():
                raise ValueError(
                    f"{int(differs.sum())} rows share their index with a row that has another target: index must "
                    "name each row of the whole data set, not its place in a batch or on a rank"
                )
        return rows

    @classmethod
    def join(cls, parts: Sequence[Self], **joiners: Callable[[list[Tensor]], Tensor]) -> Self:
        """Puts one or more parts end to end. `joiners` stand in for `torch.cat` for the fields that they name."""
        joined: dict[str, Any] = {}
        for name in vars(parts[0]):
            columns = [getattr(part, name) for part in parts]
            given = [column is not None for column in columns]
            if any(given) and not all(given):
                raise ValueError(f"some batches have {'index' if name == 'digests' else name}, but others do not")
            if all(given):
                if name not in joiners:
                    _refuse_other_shapes(name, columns)
                are_tensors = isinstance(columns[0], Tensor)
                joined[name] = joiners.get(name, torch.cat)(columns) if are_tensors else np.concatenate(columns)
        return cls(**joined)


@dataclass(frozen=True, kw_only=True)
class Rows(RowFields):
    """The model's outputs for `B` rows."""

    preds: Tensor
    target: Any = None
    """A tensor, or None for rows whose truth is not known."""
    features: Tensor | None = None
    ids: np.ndarray | None = None
    texts: np.ndarray | None = None
    other_labels: np.ndarray | None = None
    """For each row, a tuple of its true labels that the model has no output for. No set can hold such a row's truth."""
    times: np.ndarray | None = None
    """float64: the time column's numbers, or its dates as seconds since 1970."""
    split_keys: np.ndarray | None = None
    """Strings. Rows with the same key are related, and belong in the same split."""

    def to(self, device: torch.device) -> Self:
        """Moves the model's tensors to `device`."""
        tensors = {name: getattr(self, name) for name in ("preds", "target", "features")}
        return replace(self, **{name: tensor.to(device) for name, tensor in tensors.items() if tensor is not None})


def _refuse_other_shapes(name: str, columns: list[Any]) -> None:
    first = tuple(columns[0].shape)
    if (other := next((tuple(each.shape) for each in columns if each.shape[1:] != first[1:]), None)) is not None:
        raise ValueError(
            f"{name} has shape {first} in one batch and {other} in another, but batches may differ only in their "
            "number of rows: cut or pad every row to one shape"
        )


def strings(values: Iterable[str]) -> np.ndarray:
    """Makes a field of `Rows` from strings. NumPy's own string type would pad each to the longest."""
    return np.fromiter(values, dtype=object)
