"""The kernels in plain torch, for devices that have no fused ones. All is float64, which autocast leaves alone."""

import torch
from torch import Tensor


def nearest(columns: Tensor, queries: Tensor, k: int) -> Tensor:
    """`columns` is the points transposed, `[d, n]`."""
    n = columns.shape[1]
    # Not a matrix product: it loses the neighbours of features far from zero, and rounds differently in each batch.
    distances = queries.new_zeros(len(queries), n)
    for query, column in zip(queries.T, columns, strict=True):
        distances += (query[:, None] - column).square_()
    kth = distances.topk(k, largest=False, sorted=False).values.amax(dim=1, keepdim=True)
    # `topk` may take any of the points that tie with the k-th, so those are ranked again, by index.
    rank = torch.where(distances == kth, torch.arange(n, dtype=torch.int32, device=queries.device), n)
    rank.masked_fill_(distances < kth, -1)
    return rank.topk(k, largest=False, sorted=False).indices.int().sort().values


def sample_covariance(rows: Tensor) -> Tensor:
    """Of `rows` `[..., n, m]`."""
    centered = rows - rows.mean(dim=-2, keepdim=True)
    return centered.mT @ centered / max(rows.shape[-2] - 1, 1)


def local_factors(residuals: Tensor, neighbors: Tensor, weight: float, base: Tensor, ridge: float) -> Tensor:
    covariance = weight * sample_covariance(residuals[neighbors]) + base
    covariance.diagonal(dim1=1, dim2=2).mul_(1 + ridge)
    return torch.linalg.cholesky_ex(covariance).L  # `cholesky` would wait for the device, to look for errors.


def squared_distances(factor: Tensor, center: Tensor, targets: Tensor) -> Tensor:
    # Column by column, because a triangular solver rounds differently with the number of rows and candidates.
    rest = targets - center[:, None]
    squared = center.new_zeros(targets.shape[:2])
    for column in range(center.shape[1]):
        solved = rest[..., column] * factor[:, None, column, column].reciprocal()
        squared += solved * solved
        rest[..., column + 1 :] -= solved[..., None] * factor[:, None, column + 1 :, column]
    return squared
