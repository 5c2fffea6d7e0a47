"""The interaction matrix μ, kept sparse: one value for most pairs, and a list of the pairs that differ."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array
from conformal_torch.core.state import State, Storable
from conformal_torch.labelsets import _search
from conformal_torch.labelsets.checks import LabelLists, dense_or_coo

MAX_PAIRS = 500_000_000
"""The most pairs of labels that may occur together, counting each in both orders. They take 2 GB."""
_MAX_DENSE_LABELS = 16_384
_SAMPLED_LINES = 256


@dataclass(frozen=True)
class Penalty(Storable, kind="penalty"):
    """A symmetric non-negative `[c, c]` matrix.

    Label `i` lists the ascending int32 `others[starts[i] : starts[i + 1]]`. Those pairs have `values`, or 0 if `values`
    is empty. Every other pair off the diagonal has `rest`.
    """

    diagonal: Tensor
    rest: float
    starts: Tensor
    others: Tensor
    values: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.float64, device="cpu"))

    def __len__(self) -> int:
        return self.diagonal.shape[0]

    @classmethod
    def never_together(cls, train: LabelLists) -> Self:
        """The paper's μ: 1 for two labels that no training row has together, and for a label that none has."""
        labels = train.labels.numpy()
        starts, others = _search.pairs_seen(train.starts.numpy(), labels, train.n_labels, MAX_PAIRS)
        unseen = train.labels.bincount(minlength=train.n_labels) == 0
        return cls(unseen.double(), 1.0, torch.from_numpy(starts), torch.from_numpy(others))

    @classmethod
    def from_matrix(cls, mu: Array) -> Self:
        """Takes μ from any symmetric non-negative matrix, dense or sparse (torch or SciPy)."""
        mu = dense_or_coo(mu, "mu")
        if mu.ndim != 2 or mu.shape[0] != mu.shape[1] or len(mu) == 0:
            raise ValueError(f"mu has shape {tuple(mu.shape)}, but must be square, with a row for each label")
        c, (rest, rows, columns, values) = len(mu), _entries(mu)
        for bad, rule in ((~np.isfinite(values), "be finite"), (values < 0, "not be negative")):
            if bad.any():
                k = bad.argmax()
                raise ValueError(f"mu must {rule}, but mu[{rows[k]}, {columns[k]}] is {values[k]:g}")
        diagonal = np.full(c, rest)
        diagonal[rows[rows == columns]] = values[rows == columns]
        upper = rows < columns
        keys = np.concatenate([rows[upper] * c + columns[upper], columns[upper] * c + rows[upper]])
        order = keys.argsort()
        keys, mirrored = keys[order], np.tile(values[upper], 2)[order]
        _refuse_asymmetry(c, rest, (rows * c + columns)[rows != columns], values[rows != columns], keys, mirrored)
        starts, others = np.searchsorted(keys, np.arange(c + 1) * c), (keys % c).astype(np.int32)
        listed = map(torch.from_numpy, (starts, others, mirrored if mirrored.any() else np.empty(0)))
        return cls(torch.from_numpy(diagonal), rest, *listed)

    def dense(self, labels: Tensor | None = None) -> Tensor:
        """The whole matrix as float64, or its rows and columns for the distinct `labels`."""
        labels = torch.arange(len(self), device="cpu") if labels is None else labels.cpu()
        if len(labels) > _MAX_DENSE_LABELS:
            raise ValueError(f"mu has {len(labels):,} labels, and is made dense only up to {_MAX_DENSE_LABELS:,}")
        place = torch.full((len(self),), -1, device="cpu")
        place[labels] = torch.arange(len(labels), device="cpu")
        rows, columns = place.repeat_interleave(self.starts.diff()), place[self.others.long()]
        kept = (rows >= 0) & (columns >= 0)
        matrix = torch.full((len(labels), len(labels)), self.rest, dtype=torch.float64, device="cpu")
        matrix[rows[kept], columns[kept]] = self.values[kept] if len(self.values) else 0.0
        matrix.diagonal().copy_(self.diagonal[labels])
        return matrix

    def state(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**state)


def _entries(mu: Tensor) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """Finds a common value, and the rows, columns and float64 values of the entries that may differ from it."""
    if mu.is_sparse:
        rows, columns = mu.indices().numpy()
        return 0.0, rows, columns, mu.values().double().numpy()
    matrix = mu.double().numpy()
    values, times = np.unique(matrix[:: len(mu) // _SAMPLED_LINES + 1], return_counts=True)
    commonest = float(values[times.argmax()])
    rest = commonest if 0 < commonest < math.inf else 0.0
    rows, columns = (matrix != rest).nonzero()
    return rest, rows, columns, matrix[rows, columns]


def _refuse_asymmetry(
    c: int, rest: float, keys: np.ndarray, values: np.ndarray, mirrored_keys: np.ndarray, mirrored_values: np.ndarray
) -> None:
    """Compares a matrix with the mirror of its upper triangle. Keys are ascending flat positions off the diagonal."""
    every = keys if np.array_equal(keys, mirrored_keys) else np.union1d(keys, mirrored_keys)
    given, mirrored = np.full((2, len(every)), rest)
    given[np.searchsorted(every, keys)], mirrored[np.searchsorted(every, mirrored_keys)] = values, mirrored_values
    # Matrix products leave differences in the last bits, which are no reason to refuse.
    uneven = np.abs(given - mirrored) > 2e-6 * np.maximum(given, mirrored)
    if uneven.any():
        k = uneven.argmax()
        j, i = divmod(every[k], c)
        raise ValueError(f"mu must be symmetric, but mu[{i}, {j}] is {mirrored[k]:g} and mu[{j}, {i}] is {given[k]:g}")
