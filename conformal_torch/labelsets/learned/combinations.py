"""Many label combinations in two flat arrays, and what fitting does with them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch

_PAIRS_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Combinations:
    """A list of combinations, of which number `k` has the ascending int32 `labels[starts[k] : starts[k + 1]]`."""

    starts: np.ndarray
    labels: np.ndarray

    @classmethod
    def of_sizes(cls, sizes: np.ndarray, labels: np.ndarray) -> Self:
        return cls(np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64), labels.astype(np.int32, copy=False))

    @classmethod
    def of_cells(cls, cells: np.ndarray, rows: int, n_labels: int) -> Self:
        """Builds `rows` combinations from ascending flat positions in a `[rows, n_labels]` matrix."""
        return cls.of_sizes(np.bincount(cells // n_labels, minlength=rows), cells % n_labels)

    @classmethod
    def join(cls, parts: Sequence["Combinations"]) -> Self:
        return cls.of_sizes(np.concatenate([part.sizes for part in parts]), np.concatenate([p.labels for p in parts]))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, chosen: np.ndarray) -> Self:
        sizes = self.sizes[chosen]
        shifts = self.starts[:-1][chosen] - (np.cumsum(sizes) - sizes)
        return self.of_sizes(sizes, self.labels[np.repeat(shifts, sizes) + np.arange(sizes.sum())])

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    @cached_property
    def owners(self) -> np.ndarray:
        """Each of `labels` belongs to the combination with this number."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def cells(self, n_labels: int) -> np.ndarray:
        """Returns the flat positions that `of_cells` takes."""
        return self.owners * n_labels + self.labels

    def sums(self, values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """Sums the lines of `values` that each combination's labels name, each times its weight: `[len(self), d]`."""
        return torch.nn.functional.embedding_bag(
            torch.from_numpy(self.labels),
            torch.from_numpy(np.ascontiguousarray(values)),
            torch.from_numpy(self.starts[:-1].astype(np.int32)),
            mode="sum",
            per_sample_weights=None if weights is None else torch.from_numpy(weights),
        ).numpy()

    def pairs(self, n_labels: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields some combinations at a time, with a line of keys `i * n_labels + j` for each one's pairs i < j."""
        for chosen, matrix in self._by_size():
            first, second = np.triu_indices(matrix.shape[1], 1)
            step = max(_PAIRS_AT_ONCE // max(len(first), 1), 1)
            for start in range(0, len(chosen), step):
                part = matrix[start : start + step].astype(np.int64)
                yield chosen[start : start + step], part[:, first] * n_labels + part[:, second]

    def distinct(self) -> tuple[Self, np.ndarray]:
        """Returns each combination once, ordered by size and then by labels, and how often it occurs."""
        firsts, counts = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for chosen, matrix in self._by_size():
            order = np.lexsort(matrix.T[::-1]) if matrix.size else np.arange(len(chosen))
            changes = np.flatnonzero(np.concatenate([[True], (np.diff(matrix[order], axis=0) != 0).any(axis=1)]))
            firsts.append(chosen[order[changes]])
            counts.append(np.diff(changes, append=len(chosen)))
        return self[np.concatenate(firsts)], np.concatenate(counts)

    def _by_size(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for size in np.unique(self.sizes):
            chosen = np.flatnonzero(self.sizes == size)
            yield chosen, self.labels[self.starts[chosen, None] + np.arange(size)]
