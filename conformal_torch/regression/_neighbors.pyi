"""The CPU's inner loops for ellipsoids. Arrays are C-contiguous, and float64 unless said otherwise."""

from numpy.typing import NDArray

class Scan:
    """Searches `points` `[n, d]` by going through all of them. It refers to the array, which must not change.

    With `pairs` it shortlists in 16-bit integers, if the processor is faster at those. The results are the same.
    """

    def __init__(self, points: NDArray, pairs: bool, /) -> None: ...
    def nearest(self, queries: NDArray, out: NDArray, threads: int, /) -> None:
        """Fills int32 `out` `[B, k]` with the `k` nearest points of each query, by ascending index."""

class Tree:
    """Gives the same results as `Scan` from a k-d tree."""

    def __init__(self, points: NDArray, /) -> None: ...
    def nearest(self, queries: NDArray, out: NDArray, threads: int, /) -> None: ...

def covariance(rows: NDArray, out: NDArray, /) -> None:
    """Fills the lower triangle of `out` `[m, m]` with the sample covariance of `rows` `[n, m]`."""

def local_factors(
    residuals: NDArray, neighbors: NDArray, weight: float, base: NDArray, ridge: float, out: NDArray, threads: int, /
) -> None:
    """Fills `out` `[B, m, m]`; see `kernels.local_factors`. `neighbors` is int32, and its values are trusted."""

def squared_distances(factors: NDArray, centers: NDArray, targets: NDArray, out: NDArray, threads: int, /) -> None:
    """Fills `out` `[B, K]`; see `kernels.squared_distances`. `targets` may be float32."""
