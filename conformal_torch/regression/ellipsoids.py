"""One ellipsoid for each row: membership, volume, axes and bounding box."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from conformal_torch.core.columns import AnswerOptions, Column
from conformal_torch.core.inputs import Array
from conformal_torch.core.projection import Ends, project
from conformal_torch.core.region import Size
from conformal_torch.regression import kernels
from conformal_torch.regression.checks import refuse_bad_targets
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
        if not self._radial.density:
            return self.threshold.clamp(min=0)
        return self._radial.radius(self.threshold, self._lowest())

    def log_size(self) -> Tensor:
        """float64 `[B]`: the log volume; −inf where empty or a single point, +inf for the whole space.

        Where a limit cuts an ellipsoid, this is the volume of all of it, which `size` marks as a bound.
        """
        m = self._radial.m
        log_size = m * self.radius.log() + self._of_factors(log_determinant) + log_unit_ball(m)
        return log_size.masked_fill(self.empty, -math.inf) if self._limits else log_size

    def size(self) -> Size:
        if not self._limits:
            return super().size()
        log_size = self.log_size()
        exact = ~self._is_cut() | log_size.isneginf()
        return Size(log_size, exact, torch.zeros_like(log_size).masked_fill(~exact, math.inf))

    def project(self, weights: Array) -> Ends:
        return project(self._box(), self._flat_weights(weights), self._projected)

    def axes(self) -> tuple[Tensor, Tensor]:
        """`(lengths, directions)`: half-axes `[B, m]`, longest first, and their unit vectors as `[B, m, m]` columns.

        Torch's singular value decomposition does this, and on a GPU it waits for the device.
        """
        both = self._of_factors(_lengths_above_directions)
        return self.radius[:, None] * both[:, 0], both[:, 1:].expand(len(self), -1, -1)

    def columns(self, options: AnswerOptions) -> dict[str, Column]:
        """Gives the fields that the command writes: those of every region, with `radius` and `covariance`."""
        shared = len(self._shape) == 1  # Then one list serves all rows.
        covariances = self.covariance[:1].tolist() * len(self) if shared else self.covariance.tolist()
        shape = {"radius": Column.of(self.radius), "covariance": Column([[float]], covariances)}
        return super().columns(options) | shape

    def _admits_nothing(self) -> Tensor:
        return self._lowest() > self.threshold if self._radial.density else self.threshold < 0

    def _projected(self, weights: Tensor) -> Ends:
        """Gives wᵀ`center` ∓ `radius` · |Lᵀw| for weights `[B or 1, K, m]`."""
        middle, deviation = self.center.new_empty(2, len(self), weights.shape[1])
        for rows in row_chunks(len(self), 32 * weights[:1].numel() + 8 * self._radial.m**2, self._memory_budget):
            some, factor = weights if len(weights) == 1 else weights[rows], self._shape_of(rows)
            # This is Lᵀw, summed in one order, because a matrix product rounds differently from batch to batch.
            along_axes = some[:, :, :1] * factor[:, None, 0]
            for target in range(1, self._radial.m):
                along_axes += some[:, :, target, None] * factor[:, None, target]
            middle[rows] = sum_columns(some * self.center[rows, None])
            deviation[rows] = sum_columns(along_axes.square()).sqrt()
        reach = (self.radius[:, None] * (1 + _BOUNDS_MARGIN) * deviation).masked_fill(deviation == 0, 0.0)
        return middle - reach, middle + reach

    def _reach(self) -> Tensor:
        deviations = self._of_factors(lambda factor: sum_columns(factor * factor).sqrt())
        radius = (self.radius * (1 + _BOUNDS_MARGIN)).masked_fill_(self._admits_nothing(), -math.inf)
        return radius.unsqueeze(1) * deviations

    def _holds_unchecked(self, candidates: Tensor) -> Tensor:
        # A fused kernel checks each candidate as it tests it. A pass of its own would double the bytes that are read.
        fused = kernels.contains(self._shape, self.center, candidates, self.threshold, self._radial, self._lowest)
        if fused is None:
            return super()._holds_unchecked(candidates)
        inside, unusable = fused
        if unusable:
            refuse_bad_targets(candidates, drop_missing=self.drop_missing)
        return inside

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
        return torch.cat([function(self._shape[rows]) for rows in chunks]) if chunks[1:] else function(self._shape)


def _lengths_above_directions(factor: Tensor) -> Tensor:
    # From the factor, with the widest target first: otherwise the short axes drown when scales differ by 1e16.
    order = factor.square().sum(dim=2).argsort(dim=1, descending=True, stable=True)[:, :, None].expand_as(factor)
    _, lengths, directions = torch.linalg.svd(factor.gather(1, order).mT)
    return torch.cat([lengths[:, None], torch.empty_like(directions).scatter_(1, order, directions.mT)], dim=1)
