"""The listed members of a batch of label sets."""

import operator
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.columns import Column
from conformal_torch.core.packed import Lists, Names, Numbers, Structs, starts_of
from conformal_torch.core.region import PValues
from conformal_torch.labelsets import _search
from conformal_torch.labelsets.search import MEMORY_LIMIT, Listing, Row

LARGEST_WHOLE_SET = 10_000
"""Without a limit from the caller, a set with more members than this is not listed at all."""

MEMBERS_TYPE = [{"labels": [str], "p_value": float}]
"""The type of an output field that lists members."""


class Members:
    """The members of each row's set, best first. They are stored compactly and unpacked one row at a time.

    If no limit was given, a row is listed whole or not at all, and asking for the members of such a row is an error.
    """

    def __init__(
        self,
        listing: Listing,
        n_labels: int,
        names: list[str] | None,
        p_values: PValues | None,
        device: torch.device | None,
        whole_only: bool = False,
    ) -> None:
        self._listing, self._n_labels, self._names = listing, n_labels, names
        self._p_values, self._device = p_values, device
        self._absent = ~listing.complete if whole_only else None
        self._counts = listing.counts * listing.complete if whole_only else listing.counts

    @cached_property
    def counts(self) -> Tensor:
        """int64 `[B]`: how many members are listed."""
        return self._tensor(self._counts)

    @cached_property
    def complete(self) -> Tensor:
        """bool `[B]`: whether those are the whole set."""
        return self._tensor(self._listing.complete)

    @cached_property
    def ranked(self) -> Tensor:
        """bool `[B]`: False where the work budget ran out. Those listed are members, but better ones may be missing."""
        return self._tensor(self._listing.ranked)

    @cached_property
    def generated(self) -> Tensor:
        """int64 `[B]`: how many combinations the search scored (the paper's Card G)."""
        return self._tensor(self._listing.generated)

    def __len__(self) -> int:
        return len(self._counts)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"Members(rows={len(self)}, listed={int(self.counts.sum())}, incomplete={int((~self.complete).sum())})"

    def __getitem__(self, row: int) -> Tensor:
        """This row's members as a bool `[n, c]` matrix, with one line for each."""
        count = int(self._counts[self._index(row)])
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
        return _search.nested_lists(starts, labels, None)

    def names(self, row: int) -> list[list[str]]:
        """Each member's label names, in column order. Without `label_names`, a label's name is its number."""
        if self._names is None:
            return [list(map(str, member)) for member in self.indices(row)]
        starts, labels, _ = self._listing.row(self._index(row))
        return _search.nested_lists(starts, labels, self._names)

    def scores(self, row: int) -> Tensor:
        """The scores of this row's members, as ascending float64 `[n]`."""
        return torch.from_numpy(self._listing.scores(self._index(row))).to(self._device)

    def p_values(self, row: int) -> Tensor:
        """The p-values of this row's members, as descending float64 `[n]`. They need a calibrated predictor."""
        scores = self.scores(row)
        return calibrated(self._p_values)(scores, torch.full(scores.shape, self._index(row), device="cpu"))

    @property
    def has_p_values(self) -> bool:
        """Whether a calibrated predictor made the sets."""
        return self._p_values is not None

    def column(self, names: Sequence[str]) -> Column:
        """Makes the output field of all rows, with no Python object for a member. An unlisted row has None."""
        starts, labels, _ = self._unpacked
        members = Structs(labels=Lists(starts, Names(labels, names)), p_value=Numbers(self._all_p_values()))
        return Column(MEMBERS_TYPE, Lists(starts_of(self._counts), members, self._absent))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.copy()).to(self._device)

    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """bool `[B, c]` twice: the labels in every listed member, and in some."""
        starts, labels, _ = self._unpacked
        return _search.labels_shared(self._counts, starts, labels, self._n_labels)

    def _all_p_values(self) -> np.ndarray:
        rows = torch.from_numpy(np.arange(len(self)).repeat(self._counts))
        return calibrated(self._p_values)(torch.from_numpy(self._unpacked.scores), rows).numpy()

    @cached_property
    def _unpacked(self) -> Row:
        return self._listing.rows(self._counts.nonzero()[0])

    def _index(self, row: int) -> int:
        index, rows = operator.index(row), len(self._counts)
        if not -rows <= index < rows:
            raise IndexError(f"row {row} is out of range for {rows} rows")
        if self._absent is not None and self._absent[index]:
            cause = f"has more than {LARGEST_WHOLE_SET:,} members"
            raise ValueError(
                f"the set of row {row} {cause if self.ranked[index] else 'needs more work than max_steps allows'}, so "
                "it is not listed: members(limit=...) lists the best ones, and bounds() and explain() sum up the whole "
                "set. .complete says which rows are listed"
            )
        return index % rows


def calibrated(p_values: PValues | None) -> PValues:
    """Returns `p_values`, or raises an error that says where to get some."""
    if p_values is None:
        raise ValueError("p-values need a calibration: get these sets from predictor.predict, not from score.region")
    return p_values
