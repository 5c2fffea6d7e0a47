"""One ellipsoid for each row: membership, volume, axes and bounding box."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from conformal_torch.core.columns import AnswerOptions, Column
from conformal_torch.regression import kernels
from conformal_torch.regression.chunks import row_chunks
from conformal_torch.regression.radial import Radial, log_determinant, log_unit_ball, sum_columns
from conformal_torch.regression.region import RegressionRegion

_BOUNDS_MARGIN = 1e-13  # Rounding must not leave a point that `contains` accepts outside the box.


def squared_distances(factor: Tensor, center: Tensor, targets: Tensor) -> Tensor:
    """Computes squared Mahalanobis distances, with inf where a target is missing or the sums overflow."""
    return kernels.squared_distances(factor, center, targets).nan_to_num_(nan=math.inf, posinf=math.inf)


@dataclass(eq=False, repr=False)
class Ellipsoids(RegressionRegion):
    """For each of `B` rows, the points `center + radius * factor @ u` with |u| ≤ 1. `EllipsoidScore` makes them.

    With one target they are intervals. An infinite threshold gives the whole space. Under the density score a row's
    region may be `empty`.

    >>> import conformal_torch as ct
    >>> errors = torch.tensor([[2.0, 0.0], [-2.0, 0.0], [0.0, 1.0], [0.0, -1.0], [0.0, 0.0]])
    >>> score = ct.EllipsoidScore().fit(preds=torch.zeros(5, 2), target=errors)
    >>> region = score.region(torch.tensor([[10.0, 20.0]]), threshold=2**0.5)
    >>> region.contains(torch.tensor([[[11.9, 20.0], [10.0, 21.9]]]))
    tensor([[ True, False]])
    >>> region.axes()[0].round(decimals=6).tolist()
    [[2.0, 1.0]]
    """

    _radial: Radial

    @property
    def factor(self) -> Tensor:
        """float64 `[B, m, m]`: the lower Cholesky factor of `covariance`."""
        return self._shape.expand(len(self), -1, -1)

    @property
    def covariance(self) -> Tensor:
        """float64 `[B, m, m]`: each row's covariance Σ, before scaling. The boundary is at rᵀΣ⁻¹r = `radius`²."""
        return (self._shape @ self._shape.mT).expand(len(self), -1, -1)

    @property
    def radius(self) -> Tensor:
        """float64 `[B]`: the Mahalanobis distance of the boundary; inf for the whole space, and 0 where `empty`."""
        return self._radial.radius(self.threshold, self._lowest())

    @property
    def empty(self) -> Tensor:
        """bool `[B]`: whether even the centre scores above the threshold."""
        return self._lowest() > self.threshold

    def log_size(self) -> Tensor:
        """float64 `[B]`: the log volume; −inf where empty or a single point, +inf for the whole space."""
        m = self._radial.m
        return m * self.radius.log() + self._of_factors(log_determinant) + log_unit_ball(m)

    def axes(self) -> tuple[Tensor, Tensor]:
        """`(lengths, directions)`: half-axes `[B, m]`, longest first, and their unit vectors as `[B, m, m]` columns.

        Torch's singular value decomposition does this, and on a GPU it waits for the device.
        """
        both = self._of_factors(_lengths_above_directions)
        return self.radius[:, None] * both[:, 0], both[:, 1:].expand(len(self), -1, -1)

    def columns(self, options: AnswerOptions) -> dict[str, Column]:
        """Gives the fields that the command writes: those of every region, with `radius` and `covariance`."""
        shape = {"radius": Column.of(self.radius), "covariance": Column([[float]], self.covariance.tolist())}
        return super().columns(options) | shape

    def _reach(self) -> Tensor:
        deviations = self._of_factors(lambda factor: sum_columns(factor * factor).sqrt())
        return (self.radius * (1 + _BOUNDS_MARGIN)).masked_fill(self.empty, -math.inf)[:, None] * deviations

    def _holds(self, candidates: Tensor) -> Tensor:
        rows, n_candidates, m = candidates.shape
        inside = self.center.new_empty(rows, n_candidates, dtype=torch.bool)
        lowest, per_candidate = self._lowest().expand(rows), 8 * (3 * m + 6)
        for some in row_chunks(rows, n_candidates * per_candidate + 8 * m * m, self._memory_budget):
            factor = self._shape_of(some)
            for part in row_chunks(n_candidates, per_candidate, self._memory_budget):
                chunk = candidates[some, part]
                scores = self._radial.score(squared_distances(factor, self.center[some], chunk), lowest[some, None])
                inside[some, part] = scores <= self.threshold[some, None]
                if self.drop_missing:
                    inside[some, part] &= ~chunk.isnan().any(dim=2)
        return inside

    def _lowest(self) -> Tensor:
        return self._of_factors(self._radial.lowest)

    def _of_factors(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies `function` to the distinct factors, a chunk at a time."""
        chunks = row_chunks(len(self._shape), 64 * self._radial.m**2, self._memory_budget)
        return torch.cat([function(self._shape[rows]) for rows in chunks or [slice(0)]])


def _lengths_above_directions(factor: Tensor) -> Tensor:
    # From the factor, with the widest target first: otherwise the short axes drown when scales differ by 1e16.
    order = factor.square().sum(dim=2).argsort(dim=1, descending=True, stable=True)[:, :, None].expand_as(factor)
    _, lengths, directions = torch.linalg.svd(factor.gather(1, order).mT)
    return torch.cat([lengths[:, None], torch.empty_like(directions).scatter_(1, order, directions.mT)], dim=1)
