"""The kernels in plain torch, for any device. All is float64, which autocast and TF32 leave alone.

Sums and factorisations are spelled out in elementwise steps, because torch's own round differently with the number of
rows and candidates.
"""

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
    centered = rows - rows.mean(dim=0)
    return centered.T @ centered / (len(rows) - 1)


def local_factors(residuals: Tensor, neighbors: Tensor, weight: float, base: Tensor, ridge: float) -> Tensor:
    k, centered = neighbors.shape[1], residuals[neighbors.T]
    centered -= _sum_in_place(centered.clone()) / k
    factor = base.new_zeros(len(neighbors), *base.shape)
    for column in range(len(base)):
        products = _sum_in_place(centered[..., column:] * centered[..., column, None])
        factor[:, column:, column] = products * (weight / max(k - 1, 1)) + base[column:, column]
    # The ridge keeps each true pivot above its floor, so only rounding can reach that.
    floors = factor.diagonal(dim1=1, dim2=2).mul_(1 + ridge) * (ridge / 2)
    for column in range(len(base)):
        root = torch.maximum(factor[:, column, column], floors[:, column]).sqrt()
        factor[:, column, column] = root
        below = factor[:, column + 1 :, column].div_(root[:, None])
        factor[:, column + 1 :, column + 1 :] -= below[:, :, None] * below[:, None, :]
    return factor.tril_()


def squared_distances(factor: Tensor, center: Tensor, targets: Tensor) -> Tensor:
    rest = targets - center[:, None]
    squared = center.new_zeros(targets.shape[:2])
    for column in range(center.shape[1]):
        solved = rest[..., column] * factor[:, None, column, column].reciprocal()
        squared += solved * solved
        rest[..., column + 1 :] -= solved[..., None] * factor[:, None, column + 1 :, column]
    return squared


def _sum_in_place(values: Tensor) -> Tensor:
    """The sum over the first dimension, by halves. It overwrites `values`."""
    while len(values) > 1:
        half = len(values) // 2
        values[:half] += values[-half:]
        values = values[:-half]
    return values[0]
