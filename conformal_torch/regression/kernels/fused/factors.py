"""Each row's local covariance and its Cholesky factor, which stay in registers until the factor is whole."""

import triton
import triton.language as tl
from torch import Tensor

_UNROLL = tl.constexpr(4)  # The sums are sequential, so only loads that are issued together hide each other's wait.


def local_factors(residuals: Tensor, neighbors: Tensor, weight: float, base: Tensor, ridge: float) -> Tensor:
    (rows, k), m = neighbors.shape, len(base)
    factors, side = base.new_empty(rows, m, m), triton.next_power_of_2(m)
    together = max(1, 64 // side**2)
    if rows:
        _local_factors[(triton.cdiv(rows, together),)](
            residuals.contiguous(),
            neighbors.contiguous(),
            base.new_full((), weight),  # Triton would round a Python float to float32.
            base.contiguous(),
            base.new_full((), ridge),
            factors,
            rows,
            k,
            M=m,
            SIDE=side,
            ROWS=together,
            num_warps=max(1, side // 8),
            enable_fp_fusion=False,
        )
    return factors


@triton.jit(do_not_specialize=["rows", "k"])
def _local_factors(
    residuals, neighbors, weight, base, ridge, out, rows, k, M: tl.constexpr, SIDE: tl.constexpr, ROWS: tl.constexpr
):
    """Tiles are `[ROWS, SIDE, SIDE]`. Their padding repeats the last row or target, so that no load needs a mask."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    i, j = tl.arange(0, SIDE)[None, :, None], tl.arange(0, SIDE)[None, None, :]
    down, across = tl.minimum(i, M - 1), tl.minimum(j, M - 1)
    chosen = neighbors + tl.minimum(row, rows - 1) * k

    total = tl.zeros((ROWS, 1, SIDE), tl.float64)
    start = 0
    while start < k:
        for step in tl.static_range(_UNROLL):
            neighbor = residuals + tl.load(chosen + tl.minimum(start + step, k - 1)).to(tl.int64) * M
            total += tl.where(start + step < k, tl.load(neighbor + across), 0.0)
        start += _UNROLL
    mean_across = total / k.to(tl.float64)
    mean_down = tl.permute(mean_across, (0, 2, 1))

    matrix = tl.zeros((ROWS, SIDE, SIDE), tl.float64)
    start = 0
    while start < k:
        for step in tl.static_range(_UNROLL):
            neighbor = residuals + tl.load(chosen + tl.minimum(start + step, k - 1)).to(tl.int64) * M
            product = (tl.load(neighbor + down) - mean_down) * (tl.load(neighbor + across) - mean_across)
            matrix += tl.where(start + step < k, product, 0.0)
        start += _UNROLL
    matrix = tl.load(weight) * (matrix / tl.maximum(k - 1, 1).to(tl.float64)) + tl.load(base + down * M + across)
    matrix = tl.where(i == j, matrix * (1.0 + tl.load(ridge)), matrix)

    # The ridge keeps each true pivot above its floor, so only rounding can reach that.
    floors = tl.sum(tl.where(i == j, matrix, 0.0), 2, keep_dims=True) * (tl.load(ridge) * 0.5)
    for column in range(M):
        # A sum of one number and zeros picks that number out of the tile.
        entries = tl.sum(tl.where(j == column, matrix, 0.0), 2, keep_dims=True)
        root = tl.sqrt(tl.sum(tl.where(i == column, tl.maximum(entries, floors), 0.0), 1, keep_dims=True))
        entries = tl.where(i > column, entries / root, tl.where(i == column, root, 0.0))
        rest = matrix - entries * tl.permute(entries, (0, 2, 1))
        matrix = tl.where(j == column, entries, tl.where(j > column, rest, matrix))
    tl.store(out + (row * M + i) * M + j, matrix, mask=(row < rows) & (i < M) & (j < M))
