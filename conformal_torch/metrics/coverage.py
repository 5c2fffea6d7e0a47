"""How often regions hold the truth: over all rows, by group, and by the size of the region."""

import json
from typing import Any

import torch
from torch import Tensor

from conformal_torch.core.groups import group_names
from conformal_torch.core.inputs import Array
from conformal_torch.core.keys import text_key
from conformal_torch.core.region import Region
from conformal_torch.metrics.base import RowMetric, coverage_of, flat_state
from conformal_torch.metrics.statistics import mean_by_bin, size_bins


class Coverage(RowMetric):
    """The share of rows whose region holds their target, as a float64 scalar. It needs no search.

    On rows that are exchangeable with the calibration rows, its expectation is at least 1 − α.

    >>> import conformal_torch as ct
    >>> sets = ct.InteractionScore(mu=torch.zeros(2, 2)).region([[3.0, -3.0], [3.0, 3.0]], threshold=1.0)
    >>> float(Coverage()(sets, [[1, 0], [0, 1]]))
    0.5
    """

    higher_is_better = True
    _state, _columns = "covered_by_index", 1
    counts: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("counts", torch.zeros(2, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, region: Region, target: Array, index: Array | None = None) -> None:
        """Adds `B` rows. Rows with the same `index` (an integer or a string each) count once."""
        covered, kept = coverage_of(region, target)
        if index is not None:
            self._append(covered, index=index, kept=kept)
        else:
            # Out of place, because a tensor made in inference mode cannot be updated outside it.
            self.counts = self.counts + torch.stack([covered[kept].sum(), kept.sum()]).to(self.counts.device)

    def compute(self) -> Tensor:
        (covered,) = self._distinct_columns()
        hits, rows = self.counts.cpu().double()
        return (hits + covered.sum()) / (rows + len(covered))


class CoverageByGroup(RowMetric):
    """Coverage within each group, as a dict from the group's name to a float64 scalar.

    Each group's is guaranteed only if the predictor was calibrated with these groups.

    >>> import conformal_torch as ct
    >>> sets = ct.InteractionScore(mu=torch.zeros(2, 2)).region([[3.0, -3.0], [3.0, 3.0]], threshold=1.0)
    >>> {group: float(share) for group, share in CoverageByGroup()(sets, [[1, 0], [0, 1]], ["new", "old"]).items()}
    {'new': 1.0, 'old': 0.0}
    """

    higher_is_better = True
    _state, _columns = "covered_by_group", 2
    name_lines: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("name_lines", [], dist_reduce_fx="cat")  # JSON lines, byte by byte: only tensors are synced.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Adds a batch, and returns the metric of that batch alone."""
        self.name_lines = [_as_lines(self._names())]
        return super().forward(*args, **kwargs)

    def update(self, region: Region, target: Array, groups: Array, index: Array | None = None) -> None:
        """Adds `B` rows with their `groups` (a string or an integer each). Rows with the same `index` count once."""
        covered, kept = coverage_of(region, target)
        names = group_names(groups, len(covered))
        key_of = {name: text_key(name) for name in set(names)}
        self._append(covered, torch.tensor([key_of[name] for name in names], dtype=torch.int64), index=index, kept=kept)
        self.name_lines.append(_as_lines(set(key_of)))

    def compute(self) -> dict[str, Tensor]:
        covered, group_keys = self._distinct_columns()
        keys, group_of_row = group_keys.unique(return_inverse=True)
        share_of = dict(zip(keys.tolist(), mean_by_bin(covered, group_of_row, len(keys)), strict=True))
        return {name: share_of[text_key(name)] for name in sorted(self._names()) if text_key(name) in share_of}

    def _names(self) -> set[str]:
        return {json.loads(line) for line in set(bytes(flat_state(self.name_lines).tolist()).splitlines())}


class CoverageBySize(RowMetric):
    """Coverage within `bins` quantile bins of region size, as float64 `[bins]`, smallest regions first.

    No method here guarantees it: it shows whether small regions pay for the large ones. Rows of equal size share a
    bin, so ties can leave a bin without rows, which reads NaN.

    >>> import conformal_torch as ct
    >>> sets = ct.InteractionScore(mu=torch.zeros(2, 2)).region([[3.0, -3.0], [0.0, 0.0]], threshold=1.5)
    >>> CoverageBySize(bins=2)(sets, [[0, 1], [0, 1]]).tolist()
    [0.0, 1.0]
    """

    higher_is_better = True
    _state, _columns = "covered_by_size", 2

    def __init__(self, bins: int = 5, **kwargs: Any) -> None:
        if not isinstance(bins, int) or bins < 1:
            raise ValueError(f"bins must be a positive integer, got {bins!r}")
        super().__init__(**kwargs)
        self.bins = bins

    def update(self, region: Region, target: Array, index: Array | None = None) -> None:
        """Adds `B` rows. Rows with the same `index` (an integer or a string each) count once."""
        covered, kept = coverage_of(region, target)
        self._append(covered, region.quick_size().log_size, index=index, kept=kept)

    def compute(self) -> Tensor:
        covered, log_size = self._distinct_columns()
        return mean_by_bin(covered, size_bins(log_size.view(torch.float64), self.bins), self.bins)


def _as_lines(names: set[str]) -> Tensor:
    return torch.tensor(list("".join(f"{json.dumps(name)}\n" for name in sorted(names)).encode()), dtype=torch.int64)
