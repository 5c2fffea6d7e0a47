"""Puts rows that have a pandas index in the order of those that came before them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal_torch.core.inputs import Array, as_tensor

BY_POSITION = "to pair them by position, pass {name}.to_numpy()"
_CLEAR = 5  # In standard errors.


@dataclass(frozen=True)
class RowOrder:
    """The index that a call's rows follow."""

    row_index: Any = None
    preds: Array = None
    settled: tuple[Any, bool] | None = None
    """An index that could be read in two ways, and whether the true values showed that it pairs by position."""

    def __getitem__(self, rows: np.ndarray) -> "RowOrder":
        return self if self.row_index is None else RowOrder(self.row_index[rows])

    def follow(self, values: Array, own: Any, name: str) -> tuple[Array, "RowOrder"]:
        """Gives `values`, whose index is `own` or None, in this order, and the order that later arguments follow."""
        wanted = self.row_index
        if wanted is None:
            return values, self if own is None else RowOrder(own, values if name == "preds" else None)
        if own is None or own.equals(wanted):
            return values, self
        places = own.get_indexer(wanted) if own.is_unique else np.array([-1])
        has_all, counts = bool((places >= 0).all()), _only_counts(own) or _only_counts(wanted)
        if has_all and counts and len(own) == len(wanted):
            by_position = self._pairs_by_position(values, own, places, name)
            order = RowOrder(wanted, self.preds, (own, by_position))
            return values if by_position else np.asarray(values)[places], order
        if has_all and not _only_counts(wanted):
            return np.asarray(values)[places], self
        if counts:  # Such an index says nothing about the rows.
            return values, self if _only_counts(own) else RowOrder(own, self.preds)
        raise ValueError(
            f"the index of {name} does not match that of the other rows: give them the same index, without repeats; "
            + BY_POSITION.format(name=name)
        )

    def _pairs_by_position(self, values: Array, own: Any, places: np.ndarray, name: str) -> bool:
        """Tells a shuffled frame from one whose partner was built without its index, or raises."""
        if self.settled is not None and own.equals(self.settled[0]):
            return self.settled[1]
        if name == "target" and self.preds is not None:
            preds, target = (_standardised(each) for each in (self.preds, values))
            if not preds.any():  # All predictions are the same, so only the index can matter.
                return False
            if preds.shape == target.shape:
                gain = (preds * (target - target[places])).sum(axis=1)
                if abs(gain.mean()) > _CLEAR * gain.std() / np.sqrt(len(gain)):
                    return bool(gain.mean() > 0)
        raise ValueError(
            f"one index counts the rows from 0 and that of {name} has them in another order, so they could pair by "
            f"index or by position. To pair them by index, give them one order with sort_index(); "
            + BY_POSITION.format(name=name)
        )


def _only_counts(index: Any) -> bool:
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def _standardised(values: Array) -> np.ndarray:
    table = np.nan_to_num(as_tensor(values, "target").double().cpu().numpy().reshape(len(values), -1))
    return (table - table.mean(axis=0)) / np.where(np.ptp(table, axis=0) > 0, table.std(axis=0), np.inf)
