"""Tells copies of rows from rows that merely have equal values, without keeping the rows."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.keys import shuffled

_FALSE_FINDINGS = 2e-5  # A calibration makes up to three comparisons, and states 1 in 10,000.
_FEWEST_EQUAL_ROWS = 8
_STORED_DIGESTS = 1024
_VALUES_AT_ONCE = 1 << 20
_LARGEST = np.iinfo(np.int64).max

SMALLEST_SHARE = 0.02
"""Fewer copies than this move the coverage by less than its noise, and some rows simply recur."""


class SeenRows(NamedTuple):
    """The digests of some rows, as far as they are at most `cutoff`."""

    digests: np.ndarray
    rows: int
    cutoff: int = _LARGEST

    @classmethod
    def of(cls, digests: np.ndarray) -> "SeenRows":
        """Keeps all of `digests`."""
        return cls(digests, len(digests))

    def state(self) -> dict[str, Any]:
        """Gives a sample of constant size for a file. Any other rows can be sampled by the same cutoff."""
        values, counts = np.unique(self.digests, return_counts=True)
        cutoff = int(values[_STORED_DIGESTS - 1]) if len(values) > _STORED_DIGESTS else self.cutoff
        kept = values[:_STORED_DIGESTS].repeat(counts[:_STORED_DIGESTS].clip(max=3))
        return {"digests": torch.from_numpy(kept), "rows": self.rows, "cutoff": cutoff}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "SeenRows":
        """Rebuilds the sample that gave `state`."""
        return cls(
            as_tensor(state["digests"], "digests").long().flatten().numpy(), int(state["rows"]), int(state["cutoff"])
        )

    def copied_share(self, digests: np.ndarray) -> float:
        """Gives the share of the smaller set that is also in the other, or 0 where chance explains it.

        If both sets are drawn alike, a value that occurs twice has one occurrence in each with a known chance, of at
        most about a half. Copies always have. So the other pairs measure how often rows are equal by chance.
        """
        both = np.concatenate([self.digests, digests[digests <= self.cutoff]])
        _, place, counts = np.unique(both, return_inverse=True, return_counts=True)
        earlier = np.bincount(place[: len(self.digests)], minlength=len(counts))
        pairs, shared = int((counts == 2).sum()), int(((counts == 2) & (earlier == 1)).sum())
        # The very same rows, even if too few or too alike for the test below. Balanced classes have equal counts too.
        same = len(counts) >= _FEWEST_EQUAL_ROWS and (counts == 2 * earlier).all()
        if same and (pairs == len(counts) or len(np.unique(counts)) >= _FEWEST_EQUAL_ROWS):
            return 1.0
        if not shared:
            return 0.0
        total = self.rows + len(digests)
        chance, found = 2 * self.rows * len(digests) / (total * (total - 1)), shared / pairs
        if found <= chance or pairs * _divergence(found, chance) < -math.log(_FALSE_FINDINGS):
            return 0.0
        return shared / min(int((earlier == 1).sum()), int((counts - earlier == 1).sum()))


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
    factors = shuffled(torch.arange(width, device="cpu"), salt + 1) | 1
    sums = torch.zeros(len(rows), dtype=torch.int64, device="cpu")
    if rows.layout != torch.strided:
        entries = rows.cpu().to_sparse_coo().coalesce()
        row, column = entries.indices()
        sums.index_add_(0, row, _bits(entries.values(), precision) * factors[column])
    elif not rows.is_meta:
        step = max(1, _VALUES_AT_ONCE // max(width, 1))
        for part, out in zip(rows.reshape(len(rows), width).split(step), sums.split(step), strict=True):
            out += (_bits(part.cpu(), precision) * factors).sum(dim=1)
    return shuffled(sums, salt).numpy()


def _bits(values: Tensor, precision: torch.dtype) -> Tensor:
    return (values.float().to(precision).float() + 0.0).nan_to_num(math.pi).view(torch.int32).long()  # −0.0 is 0.0.
