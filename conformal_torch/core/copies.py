"""Tells copies of rows from rows that merely have equal values, without keeping the rows."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.keys import shuffled

_FALSE_FINDINGS = 1e-5  # A calibration makes two tests of up to four kinds of digest, and states 1 in 10,000.
_FEWEST_EQUAL_ROWS = 8
_STORED_DIGESTS = 1024
_VALUES_AT_ONCE = 1 << 17
_GRID_COLUMNS = 3
GRID_OFFSET = 0.318309886  # No round decimal lies on an edge of a grid.
_LARGEST = np.iinfo(np.int64).max

SMALLEST_SHARE = 0.02
"""Fewer copies than this move the coverage by less than its noise, and some rows simply recur."""


class SeenRows(NamedTuple):
    """The digests of some rows, as far as they are at most `cutoff`."""

    digests: np.ndarray
    rows: int
    checksum: int
    """The sum of all the rows' digests, which wraps around."""
    cutoff: int = _LARGEST
    steps: list[float] | None = None
    """The grid that the values were put on first, if any."""

    @classmethod
    def of(cls, digests: np.ndarray, steps: list[float] | None = None) -> "SeenRows":
        """Keeps all of `digests`."""
        return cls(digests, len(digests), int(digests.sum()), steps=steps)

    def state(self) -> dict[str, Any]:
        """Gives a sample of constant size for a file. Any other rows can be sampled by the same cutoff."""
        values, counts = np.unique(self.digests, return_counts=True)
        cutoff = int(values[_STORED_DIGESTS - 1]) if len(values) > _STORED_DIGESTS else self.cutoff
        kept = values[:_STORED_DIGESTS].repeat(counts[:_STORED_DIGESTS].clip(max=3))
        return self._asdict() | {"digests": torch.from_numpy(kept), "cutoff": cutoff}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "SeenRows":
        """Rebuilds the sample that gave `state`."""
        digests, steps = as_tensor(state["digests"], "digests").long().flatten().numpy(), state["steps"]
        numbers = (int(state[name]) for name in ("rows", "checksum", "cutoff"))
        return cls(digests, next(numbers), next(numbers), next(numbers), steps and list(map(float, steps)))

    def copied_share(self, digests: np.ndarray) -> float:
        """Gives the share of the smaller set that is also in the other, or 0 where chance explains it.

        If both sets are drawn alike, a value that occurs twice has one occurrence in each with a known chance, of at
        most about a half. Copies always have. So the other pairs measure how often rows are equal by chance.
        """
        old, new = self.rows, len(digests)
        if old == new and int(digests.sum()) == self.checksum and _cannot_be_dealt_twice(digests):
            return 1.0
        both = np.concatenate([self.digests, digests[digests <= self.cutoff]])
        _, place, counts = np.unique(both, return_inverse=True, return_counts=True)
        earlier = np.bincount(place[: len(self.digests)], minlength=len(counts))
        once, later = earlier == 1, counts - earlier
        if not (shared := once & (later > 0)).any():
            return 0.0
        if _is_surprising(shared[counts == 2], 2 * old * new / ((old + new) * (old + new - 1))):
            return float((shared & (later == 1)).sum() / min(once.sum(), (later == 1).sum()))
        # Copies may themselves be repeated. A value that occurs more often is less likely to be once among the old.
        if _is_surprising(shared[(counts > 1) & (earlier > 0)], 2 * new / (2 * new + old - 1)):
            return float(shared.sum() / min(once.sum(), (later > 0).sum()))
        return 0.0


def _cannot_be_dealt_twice(digests: np.ndarray) -> bool:
    """Says whether the rows are varied enough that no second set equals them. Balanced classes are not."""
    counts = np.unique(digests, return_counts=True)[1]
    return len(counts) >= _FEWEST_EQUAL_ROWS and (counts.max() == 1 or len(np.unique(counts)) >= _FEWEST_EQUAL_ROWS)


def _is_surprising(hits: np.ndarray, chance: float) -> bool:
    share = float(hits.mean()) if len(hits) else 0.0
    return share > chance and len(hits) * _divergence(share, chance) >= -math.log(_FALSE_FINDINGS)


def _divergence(share: float, chance: float) -> float:
    """Gives the exponent, for one trial, of Chernoff's bound on a binomial tail."""
    return sum(own * math.log(own / other) for own, other in ((share, chance), (1 - share, 1 - chance)) if own)


def digests_of(values: Array, *, salt: int = 0, precision: torch.dtype = torch.float32) -> np.ndarray:
    """Gives an int64 for each row, which is the same for any dtype, dense or sparse, and with zeros appended."""
    if hasattr(values, "tocoo"):
        matrix = values.tocoo()
        places = torch.from_numpy(np.stack([matrix.row, matrix.col])).long()
        values = torch.sparse_coo_tensor(places, matrix.data, matrix.shape, device="cpu", check_invariants=False)
    rows = as_tensor(values, "rows")
    width = rows.shape[1:].numel()
    factors, sums = _factors(width, salt), np.zeros(rows.shape[0], np.int64)
    if rows.layout != torch.strided and (rows.ndim != 2 or rows.dense_dim()):
        rows = rows.to_dense()
    if rows.layout != torch.strided:
        entries = rows.cpu().to_sparse_coo().coalesce()
        row, column = entries.indices().numpy()
        np.add.at(sums, row, _bits(entries.values(), precision) * factors[column])
    elif not rows.is_meta:
        step = max(1, _VALUES_AT_ONCE // max(width, 1))
        for start in range(0, len(sums), step):
            bits = _bits(rows if len(sums) <= step else rows[start : start + step], precision)
            sums[start : start + step] = bits.reshape(len(bits), width) @ factors
    return shuffled(torch.from_numpy(sums), salt).numpy()


def grid_steps(numbers: np.ndarray, steps_in_a_spread: float) -> list[float]:
    """Gives the width of a cell for each column of `[n, d]` numbers."""
    spreads = np.subtract(*np.percentile(np.nan_to_num(numbers, posinf=1e30, neginf=-1e30), [84, 16], axis=0)) / 2
    return np.where((spreads > 0) & np.isfinite(spreads), spreads / steps_in_a_spread, 1.0).tolist()


def grid_digests(numbers: np.ndarray, steps: list[float]) -> np.ndarray:
    """Digests the cell that each row lies in, which rounding the row's numbers mostly keeps."""
    cells = np.floor(np.nan_to_num(numbers) / np.resize(steps, numbers.shape[1]) + GRID_OFFSET)
    return digests_of(cells, salt=2)


def telling_numbers(preds: np.ndarray, target: np.ndarray | None) -> np.ndarray:
    """Selects a few columns of a regressor's outputs and errors, or of a classifier's outputs if `target` is None."""
    if target is None:
        return preds[:, : 2 * _GRID_COLUMNS]
    # Errors can be far smaller than the spread of the predictions.
    return np.hstack(
        [preds[:, :_GRID_COLUMNS], (target - preds if preds.shape == target.shape else target)[:, :_GRID_COLUMNS]]
    )


@lru_cache(8)  # The callback digests every batch.
def _factors(width: int, salt: int) -> np.ndarray:
    return shuffled(torch.arange(width, device="cpu"), salt + 1).numpy() | 1


def _bits(values: Tensor, precision: torch.dtype) -> np.ndarray:
    floats = values.float() if precision == torch.float32 else values.float().to(precision).float()
    numbers = floats.cpu().numpy() + np.float32(0)  # −0.0 is 0.0.
    return (numbers if np.isfinite(numbers).all() else np.nan_to_num(numbers, nan=math.pi)).view(np.int32)
