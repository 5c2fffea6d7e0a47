"""Features on which a quick neighbour search goes wrong, and a slow one that does not."""

import numpy as np
import torch

KINDS = ("normal", "offset", "lattice", "duplicates", "near ties", "outliers", "scales", "tiny", "sorted", "far apart")


def hard_points(kind, n, d, seed):
    random = np.random.default_rng(seed)
    points = random.normal(size=(n, d))
    match kind:
        case "offset":
            points += 1e7
        case "lattice":
            points = points.round()
        case "duplicates":
            points = np.repeat(random.integers(3, size=(n, 1)), d, axis=1) / 10
        case "near ties":
            points = points.round() + 1e-10 * points
        case "outliers":
            points[::17] *= 1e100 if seed else 1e30
        case "scales":
            points *= np.logspace(-8, 8, d)
        case "tiny":
            points *= 1e-120
        case "sorted":
            points = np.sort(points, axis=0)[::-1].copy()
        case "far apart":
            points[::2] += 1e6
    return torch.from_numpy(points)


def nearest_by_sorting(points, queries, k):
    """int32 `[B, k]` by ascending index. The stable sort gives ties to the lower index."""
    distances = sum((query[:, None] - column).square() for query, column in zip(queries.T, points.T, strict=True))
    return distances.argsort(stable=True)[:, :k].sort().values.int()
