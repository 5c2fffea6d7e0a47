"""How often regions hold the truth: over all rows, by group, and by the size of the region."""

import json
from typing import Any

import torch
from torch import Tensor

from conformal_torch.core.groups import group_names
from conformal_torch.core.inputs import Array
from conformal_torch.core.keys import text_key
from conformal_torch.core.region import Region
from conformal_torch.core.settings import whole_number
from conformal_torch.evaluation.sizes import SizeDistribution
from conformal_torch.metrics.base import RowMetric, flat_state, outcomes_of

_UNITS = 2**30
"""Without an index, `Coverage` sums integers, in which a whole row is worth this much."""


class Coverage(RowMetric):
    """The share of rows whose region holds their target, as a float64 scalar. It needs no search.

    On rows that are exchangeable with the calibration rows, its expectation is at least 1 − α. Under a rule that
    promises another share, such as recall, it is that share.

    >>> import conformal_torch as ct
    >>> sets = ct.InteractionScore(mu=torch.zeros(2, 2)).region([[3.0, -3.0], [3.0, 3.0]], threshold=1.0)
    >>> float(Coverage()(sets, [[1, 0], [0, 1]]))
    0.5
    """

    higher_is_better = True
    _state, _columns = "covered_by_index", 2
    counts: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("counts", torch.zeros(2, dtype=torch.int64, device="cpu"), dist_reduce_fx="sum")

    def update(self, region: Region, target: Array, index: Array | None = None) -> None:
        """Adds `B` rows. Rows with the same `index` (an integer or a string each) count once."""
        value, weight = outcomes_of(region, target)
        if index is not None:
            self._append(value, weight, index=index)
        else:
            # Out of place, because a tensor made in inference mode cannot be updated outside it.
            sums = (torch.stack([value * weight, weight]) * _UNITS).round().long().sum(dim=1)
            self.counts = self.counts + sums.to(self.counts.device)

    def compute(self) -> Tensor:
        value, weight = self._distinct_columns()
        covered, total = self.counts.cpu().double() / _UNITS
        return self._on_device((covered + (value * weight).sum()) / (total + weight.sum()))


class CoverageByGroup(RowMetric):
    """Coverage within each group, as a dict from the group's name to a float64 scalar.

    Each group's is guaranteed only if the predictor was calibrated with these groups.

    >>> import conformal_torch as ct
    >>> sets = ct.InteractionScore(mu=torch.zeros(2, 2)).region([[3.0, -3.0], [3.0, 3.0]], threshold=1.0)
    >>> {group: float(share) for group, share in CoverageByGroup()(sets, [[1, 0], [0, 1]], ["new", "old"]).items()}
    {'new': 1.0, 'old': 0.0}
    """

    higher_is_better = True
    _state, _columns = "covered_by_group", 3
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
        outcomes = outcomes_of(region, target)
        names = group_names(groups, len(region))
        key_of = {name: _group_key(name) for name in set(names)}
        self._append(
            *outcomes, torch.tensor([key_of[name] for name in names], dtype=torch.float64, device="cpu"), index=index
        )
        self.name_lines.append(_as_lines(set(key_of)))

    def compute(self) -> dict[str, Tensor]:
        value, weight, group_keys = self._distinct_columns()
        keys, group_of_row = group_keys.unique(return_inverse=True)
        shares = zip(keys.tolist(), _mean_by_bin(value, weight, group_of_row, len(keys)), strict=True)
        share_of = {key: self._on_device(share) for key, share in shares if not share.isnan()}
        return {name: share_of[_group_key(name)] for name in sorted(self._names()) if _group_key(name) in share_of}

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
    _state, _columns = "covered_by_size", 3

    def __init__(self, bins: int = 5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bins = whole_number(bins, "bins", 1)

    def update(self, region: Region, target: Array, index: Array | None = None) -> None:
        """Adds `B` rows. Rows with the same `index` (an integer or a string each) count once."""
        self._append(*outcomes_of(region, target), region.promise.size(region).log_size, index=index)

    def compute(self) -> Tensor:
        value, weight, log_size = self._distinct_columns()
        order = log_size.argsort()
        bands = SizeDistribution.of_rows(log_size, weight > 0).bands(self.bins)
        return self._on_device(_mean_by_bin(value[order], weight[order], bands, self.bins))


def _mean_by_bin(value: Tensor, weight: Tensor, bin_of_row: Tensor, bins: int) -> Tensor:
    return bin_of_row.bincount(value * weight, bins).double() / bin_of_row.bincount(weight, bins)


def _group_key(name: str) -> int:
    return text_key(name) >> 11  # A float64 holds the other 53 bits exactly.


def _as_lines(names: set[str]) -> Tensor:
    return torch.tensor(
        list("".join(f"{json.dumps(name)}\n" for name in sorted(names)).encode()), dtype=torch.int64, device="cpu"
    )
