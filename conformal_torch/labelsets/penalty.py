"""The interaction matrix μ, kept sparse: one value for most pairs, and a list of the pairs that differ."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from conformal_torch.inputs import Array, as_tensor
from conformal_torch.labelsets import _search
from conformal_torch.labelsets.checks import LabelLists
from conformal_torch.state import State, Storable

MAX_PAIRS = 500_000_000
"""Of labels that occur together, counting each pair in both orders: 2 GB."""
_MAX_DENSE_LABELS = 16_384


@dataclass(frozen=True)
class Penalty(Storable, kind="penalty"):
    """A symmetric non-negative `[c, c]` matrix.

    Label `i` lists the ascending `others[starts[i] : starts[i + 1]]`. Those pairs have `values`, or 0 if `values` is
    empty. Every other pair off the diagonal has `rest`.
    """

    diagonal: Tensor
    """float64 `[c]`."""
    rest: float
    starts: Tensor
    """int64 `[c + 1]`."""
    others: Tensor
    """int32."""
    values: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.float64))

    def __len__(self) -> int:
        return len(self.diagonal)

    @classmethod
    def never_together(cls, train: LabelLists) -> Self:
        """The paper's μ: 1 for two labels that no training row has together, and for a label that none has."""
        labels = train.labels.numpy()
        starts, others = _search.pairs_seen(train.starts.numpy(), labels, train.n_labels, MAX_PAIRS)
        unseen = train.labels.bincount(minlength=train.n_labels) == 0
        return cls(unseen.double(), 1.0, torch.from_numpy(starts), torch.from_numpy(others))

    @classmethod
    def from_matrix(cls, mu: Array) -> Self:
        """From any symmetric non-negative matrix, dense or a sparse tensor."""
        mu = as_tensor(mu, "mu").cpu()
        if mu.ndim != 2 or mu.shape[0] != mu.shape[1] or len(mu) == 0:
            raise ValueError(f"mu has shape {tuple(mu.shape)}, but must be square, with a row for each label")
        entries = mu.to_sparse_coo().coalesce().double()
        (rows, columns), values = entries.indices(), entries.values()
        _refuse_entry(entries, ~values.isfinite(), "mu must be finite")
        _refuse_entry(entries, values < 0, "mu must not be negative")
        # Matrix products leave differences in the last bits, which are no reason to refuse. The upper triangle counts.
        excess = ((entries - entries.t()).coalesce().abs() - 1e-6 * (entries + entries.t())).coalesce()
        uneven = excess.indices()[:, excess.values() > 0]
        if uneven.numel():
            i, j = uneven[:, 0].tolist()
            there, back = float(entries[i, j]), float(entries[j, i])
            raise ValueError(f"mu must be symmetric, but mu[{i}, {j}] is {there:g} and mu[{j}, {i}] is {back:g}")
        diagonal = torch.zeros(len(mu), dtype=torch.float64)
        diagonal[rows[rows == columns]] = values[rows == columns]
        upper = (rows < columns) & (values > 0)
        rows, columns = torch.cat([rows[upper], columns[upper]]), torch.cat([columns[upper], rows[upper]])
        order = (rows * len(mu) + columns).argsort()
        starts = torch.searchsorted(rows[order], torch.arange(len(mu) + 1))
        return cls(diagonal, 0.0, starts, columns[order].int(), values[upper].repeat(2)[order])

    def dense(self, labels: Tensor | None = None) -> Tensor:
        """float64: the whole matrix, or its rows and columns for the distinct `labels`."""
        labels = torch.arange(len(self)) if labels is None else labels
        if len(labels) > _MAX_DENSE_LABELS:
            raise ValueError(f"mu has {len(labels):,} labels, and is made dense only up to {_MAX_DENSE_LABELS:,}")
        place = torch.full((len(self),), -1)
        place[labels] = torch.arange(len(labels))
        rows, columns = place.repeat_interleave(self.starts.diff()), place[self.others.long()]
        kept = (rows >= 0) & (columns >= 0)
        matrix = torch.full((len(labels), len(labels)), self.rest, dtype=torch.float64)
        matrix[rows[kept], columns[kept]] = self.values[kept] if len(self.values) else 0.0
        matrix.diagonal().copy_(self.diagonal[labels])
        return matrix

    def state(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**state)


def _refuse_entry(entries: Tensor, bad: Tensor, problem: str) -> None:
    if bad.any():
        i, j = entries.indices()[:, bad][:, 0].tolist()
        raise ValueError(f"{problem}, but mu[{i}, {j}] is {float(entries.values()[bad][0]):g}")
