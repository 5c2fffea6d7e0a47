"""The memory traffic of the neighbour search in plain torch, with no GPU: `python -m benchmarks.moved_bytes`."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.printing import print_header
from conformal_torch.regression.kernels import plain
from conformal_torch.regression.kernels.estimates import Estimates

ROWS = 500
SHAPES = ((8_000, 64, 50), (8_000, 64, 400), (50_000, 64, 100), (20_000, 768, 100))
"""Fitting rows, features and neighbours."""


class MovedBytes(TorchDispatchMode):
    """Adds up the sizes of what goes into and comes out of each operation, other than views."""

    total = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.total += sum(each.nbytes for each in tree_leaves((args, kwargs, result)) if torch.is_tensor(each))
        return result


def bytes_per_pair(n: int, d: int, k: int, rows: int = ROWS) -> float:
    """Counts for one search of standard normal features, with the making of its index."""
    generator = torch.Generator().manual_seed(0)
    points, queries = torch.randn(n + rows, d, generator=generator).double().split([n, rows])
    with MovedBytes() as moved:
        plain.nearest(Estimates(points), queries, k)
    return moved.total / (n * rows)


def main() -> None:
    print_header("Fitting rows, features, k", "Bytes for each pair of rows")
    for n, d, k in SHAPES:
        print(f"| {n:,}, {d}, {k} | {bytes_per_pair(n, d, k):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
