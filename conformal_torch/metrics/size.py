"""How large regions are: counts for label sets, log volumes for ellipsoids and boxes."""

from typing import Any, ClassVar

from torch import Tensor

from conformal_torch.core.inputs import Array
from conformal_torch.core.region import Region
from conformal_torch.evaluation.sizes import SizeDistribution
from conformal_torch.metrics.base import RowMetric, checked_region


class _SizeMetric(RowMetric):
    higher_is_better = False
    _state, _columns = "sizes", 2
    _statistics: ClassVar[dict[str, str]]
    """The field of `SizeSummary` that each statistic is."""

    def __init__(self, statistic: str | None, known: tuple[str | None, ...], **kwargs: Any) -> None:
        if statistic not in known:
            raise ValueError(f"statistic must be one of {', '.join(map(repr, known))}, got {statistic!r}")
        super().__init__(**kwargs)
        self.statistic = statistic

    def update(self, region: Region, target: Array | None = None, index: Array | None = None) -> None:
        """Adds `B` rows; `target` is not used. Rows with the same `index` (an integer or a string each) count once."""
        size = checked_region(region).promise.size(region)
        self._append(size.log_size, size.exact, index=index)

    def _summary(self, unit: str) -> dict[str, Tensor]:
        log_size, exact = self._distinct_columns()
        summary = SizeDistribution.of_rows(log_size, exact.bool()).summary(unit)
        values = self._on_device(log_size.new_tensor([getattr(summary, field) for field in self._statistics.values()]))
        return dict(zip(self._statistics, values, strict=True))


class SetSize(_SizeMetric):
    """The number of label combinations in each set, or of labels in a recall list, as a dict of float64 scalars.

    `mean` and `median` are over all rows. `empty` is the share of empty sets, and `cut_short` the share whose count
    was too long to finish and is an estimate. Name one as `statistic` to get a scalar, which `self.log` needs.

    >>> import torch
    >>> import conformal_torch as ct
    >>> sets = ct.InteractionScore(mu=torch.zeros(2, 2)).region([[3.0, -3.0], [0.0, 0.0]], threshold=1.5)
    >>> {name: float(value) for name, value in SetSize()(sets).items()}
    {'mean': 2.5, 'median': 2.5, 'empty': 0.0, 'cut_short': 0.0}
    """

    _statistics: ClassVar = {"mean": "mean", "median": "median", "empty": "empty", "cut_short": "estimated"}

    def __init__(self, statistic: str | None = None, **kwargs: Any) -> None:
        super().__init__(statistic, (None, *self._statistics), **kwargs)

    def compute(self) -> Tensor | dict[str, Tensor]:
        statistics = self._summary("label combinations")
        return statistics if self.statistic is None else statistics[self.statistic]


class LogVolume(_SizeMetric):
    """The natural log of each region's volume (or count), as a float64 scalar.

    `statistic` is `"mean"` (over the regions that are not empty), `"median"` (over all) or `"empty"` (their share).

    >>> import torch
    >>> import conformal_torch as ct
    >>> sets = ct.InteractionScore(mu=torch.zeros(2, 2)).region([[0.0, 0.0]], threshold=1.5)
    >>> round(float(LogVolume()(sets).exp()))
    4
    """

    _statistics: ClassVar = {"mean": "mean_log", "median": "log_median", "empty": "empty"}

    def __init__(self, statistic: str = "mean", **kwargs: Any) -> None:
        super().__init__(statistic, tuple(self._statistics), **kwargs)

    def compute(self) -> Tensor:
        return self._summary("volume")[str(self.statistic)]
