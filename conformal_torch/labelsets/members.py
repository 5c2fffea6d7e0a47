"""The listed members of a batch of label sets."""

import operator
from collections.abc import Callable, Iterator
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.columns import Column
from conformal_torch.core.region import PValues
from conformal_torch.labelsets.search import MEMORY_LIMIT, Listing


class Members:
    """The best members of each row's set, best first. They are stored compactly and unpacked one row at a time."""

    counts: Tensor
    """int64 `[B]`: how many members are listed."""
    complete: Tensor
    """bool `[B]`: whether those are the whole set."""
    ranked: Tensor
    """bool `[B]`: False where the work budget ran out. Those listed are members, but better ones may be missing."""
    generated: Tensor
    """int64 `[B]`: how many combinations the search scored (the paper's Card G)."""

    def __init__(
        self, listing: Listing, n_labels: int, names: list[str] | None, p_values: PValues | None, device: torch.device
    ) -> None:
        self._listing, self._n_labels, self._names = listing, n_labels, names
        self._p_values, self._device = p_values, device
        self.counts, self.complete = listing.counts.to(device), listing.complete.to(device)
        self.ranked, self.generated = listing.ranked.to(device), listing.generated.to(device)

    def __len__(self) -> int:
        return len(self.counts)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"Members(rows={len(self)}, listed={int(self.counts.sum())}, incomplete={int((~self.complete).sum())})"

    def __getitem__(self, row: int) -> Tensor:
        """This row's members as a bool `[n, c]` matrix, with one line for each."""
        count = int(self._listing.counts[self._index(row)])
        if count * self._n_labels > MEMORY_LIMIT:
            raise ValueError(
                f"{count:,} members of {self._n_labels:,} labels exceed the memory limit of {MEMORY_LIMIT >> 30} GiB "
                "as a matrix: use indices() or names(), or a lower limit"
            )
        starts, labels, _ = self._listing.row(self._index(row))
        matrix = np.zeros((count, self._n_labels), dtype=bool)
        matrix[np.repeat(np.arange(count), np.diff(starts)), labels] = True
        return torch.from_numpy(matrix).to(self._device)

    def indices(self, row: int) -> list[list[int]]:
        """Each member's label numbers, ascending."""
        starts, labels, _ = self._listing.row(self._index(row))
        flat = labels.tolist()
        return [flat[start:end] for start, end in pairwise(starts.tolist())]

    def names(self, row: int) -> list[list[str]]:
        """Each member's label names, in column order. Without `label_names`, a label's name is its number."""
        return [list(map(self._name, member)) for member in self.indices(row)]

    def scores(self, row: int) -> Tensor:
        """The scores of this row's members, as ascending float64 `[n]`."""
        return torch.from_numpy(self._listing.scores(self._index(row))).to(self._device)

    def p_values(self, row: int) -> Tensor:
        """The p-values of this row's members, as descending float64 `[n]`. They need a calibrated predictor."""
        scores = self.scores(row)
        return calibrated(self._p_values)(scores, torch.full(scores.shape, self._index(row)))

    @property
    def has_p_values(self) -> bool:
        """Whether a calibrated predictor made the sets."""
        return self._p_values is not None

    def column(self) -> Column:
        """Makes the output field of all rows at once. Row by row, names and p-values take longer than the search."""
        kind = [{"labels": [str], "p_value": float}]
        rows = [self._listing.row(row) for row in range(len(self))]
        if not rows:
            return Column(kind, [])
        scores = torch.from_numpy(np.concatenate([row.scores for row in rows]))
        names = list(map(self._name, np.concatenate([row.labels for row in rows]).tolist()))
        spans = pairwise([0, *np.concatenate([row.starts[1:] - row.starts[:-1] for row in rows]).cumsum().tolist()])
        p_values = calibrated(self._p_values)(scores, torch.repeat_interleave(self._listing.counts)).tolist()
        listed = ({"labels": names[start:end], "p_value": p} for (start, end), p in zip(spans, p_values, strict=True))
        return Column(kind, [list(islice(listed, count)) for count in self.counts.tolist()])

    @property
    def _name(self) -> Callable[[int], str]:
        return str if self._names is None else self._names.__getitem__

    def _index(self, row: int) -> int:
        if not -len(self) <= operator.index(row) < len(self):
            raise IndexError(f"row {row} is out of range for {len(self)} rows")
        return operator.index(row) % len(self)


def calibrated(p_values: PValues | None) -> PValues:
    """Returns `p_values`, or raises an error that says where to get some."""
    if p_values is None:
        raise ValueError("p-values need a calibration: get these sets from predictor.predict, not from score.region")
    return p_values
