"""The kernels in plain torch, for any device. What decides a result is float64, which autocast and TF32 leave alone.

Sums and factorisations are spelled out in elementwise steps, because torch's own round differently with the number of
rows and candidates.
"""

import torch
from torch import Tensor

from conformal_torch.regression.kernels.estimates import Estimates

_WIDENING = 8


def nearest(estimates: Estimates, queries: Tensor, k: int) -> Tensor:
    """Ranks the points by their estimates, and lets float64 decide among those ranked near the k-th.

    It waits for the device, to learn whether any row has more close calls than that. Such rows are searched again with
    ever wider margins, and so few at a time that they need no more memory.
    """
    n, margin = len(estimates.points), _first_margin(k)
    budget = len(queries) * _search_bytes(n, k, margin)
    found, settled = _confirm(margin, estimates, queries, k)
    while not (settled.is_meta or settled.all()):
        margin *= _WIDENING
        for rows in (~settled).nonzero()[:, 0].split(max(1, budget // _search_bytes(n, k, margin))):
            found[rows], settled[rows] = _confirm(margin, estimates, queries[rows], k)
    return found


def neighbor_bytes(n: int, k: int, m: int, device: torch.device) -> int:
    return _search_bytes(n, k, _first_margin(k)) + factor_bytes(k, m)


def factor_bytes(k: int, m: int) -> int:
    """The working memory of `local_factors` for each row."""
    return 32 * k * m + 4096


def _first_margin(k: int) -> int:
    return 16 + k // 32


def _search_bytes(n: int, k: int, margin: int) -> int:
    close = min(n, k + margin) - max(0, k - margin)
    return 5 * n + 48 * k + close * (16 * _features_at_once(close) + 96)


def _features_at_once(close: int) -> int:
    return min(32, 1 + 2**16 // close)


def _confirm(margin: int, estimates: Estimates, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Gives the neighbours, and the rows where they are sure: no close call is over `margin` ranks from the k-th."""
    n, d = estimates.points.shape
    values, lengths = estimates.values(queries)
    values, ranked = values.topk(min(n, k + margin + 1), largest=False)
    first, kth = max(0, k - margin), values[:, k - 1]
    slack = estimates.slack(kth, lengths)
    settled = torch.ones_like(kth, dtype=torch.bool)
    if first > 0:
        settled &= values[:, first - 1] < kth - slack
    if k + margin < n:
        settled &= values[:, k + margin] > kth + slack

    close = ranked[:, first : k + margin].sort().values  # By index, so that the stable sort below breaks ties by it.
    distances, step = queries.new_zeros(close.shape), _features_at_once(close.shape[1])
    for start in range(0, d, step):
        some = slice(start, start + step)
        for squares in estimates.points.T[some, close].sub_(queries.T[some, :, None]).square_():
            distances += squares
    winners = close.gather(1, distances.argsort(dim=1, stable=True)[:, : k - first])
    return torch.cat([ranked[:, :first], winners], dim=1).int().sort().values, settled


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
