"""Distances under each row's factor, and membership, in one pass over the candidates."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from conformal_torch.regression.checks import LARGEST_VALUE

_LARGEST = tl.constexpr(LARGEST_VALUE)
_MOST_UNROLLED = tl.constexpr(16)  # With twice as many targets, unrolled code compiles for minutes.


def squared_distances(factor: Tensor, center: Tensor, targets: Tensor) -> Tensor:
    squared = center.new_empty(targets.shape[:2])
    _launch(factor, center, targets, squared, None, None, None)
    return squared


def contains(
    factor: Tensor, center: Tensor, targets: Tensor, threshold: Tensor, lowest: Tensor | None
) -> tuple[Tensor, Tensor]:
    inside, unusable = center.new_empty(targets.shape[:2], dtype=torch.bool), center.new_zeros((), dtype=torch.bool)
    lowest = None if lowest is None else lowest.contiguous()
    _launch(factor, center, targets, inside, threshold.contiguous(), lowest, unusable)
    return inside, unusable


def _launch(factor: Tensor, center: Tensor, targets: Tensor, out: Tensor, *comparison: Tensor | None) -> None:
    rows, candidates, m = targets.shape
    side, padded = triton.next_power_of_2(m), triton.next_power_of_2(max(1, candidates))
    # With enough candidates a program keeps to one row, so that a thread loads the factor once for several of them.
    one_row = m <= _MOST_UNROLLED.value and padded >= 64 and padded * m >= 512
    if one_row:
        per_thread = 4 if m <= 4 else 2
        block = min(128 * per_thread, padded)
        warps = block // (32 * per_thread)
    else:
        block, warps = 128 if m <= _MOST_UNROLLED.value else 1024 // side, 4
    programs = rows * triton.cdiv(candidates, block) if one_row else triton.cdiv(rows * candidates, block)
    if programs:
        _membership[(programs,)](
            factor.contiguous(),
            factor.diagonal(dim1=1, dim2=2).reciprocal().contiguous() if one_row else None,
            center.contiguous(),
            targets.contiguous(),
            out,
            *comparison,
            rows,
            candidates,
            int(len(factor) > 1),
            M=m,
            SIDE=side,
            WIDTH=math.gcd(m, 16 // targets.itemsize),
            ONE_ROW=one_row,
            BLOCK=block,
            num_warps=warps,
            enable_fp_fusion=False,
        )


@triton.jit
def _columns(starts, M: tl.constexpr, WIDTH: tl.constexpr):
    """The `M` numbers that follow each pointer, as a tuple of vectors. A thread loads `WIDTH` of them at once."""
    columns = ()
    for first in tl.static_range(0, M, WIDTH):
        if WIDTH == 1:
            columns += (tl.load(starts + first),)
        else:
            tile = tl.load(starts[:, None] + first + tl.arange(0, WIDTH)[None, :])
            if WIDTH == 2:
                a, b = tl.split(tile)
                columns += (a, b)
            else:
                even, odd = tl.split(tl.reshape(tile, (starts.shape[0], 2, 2)))
                a, c = tl.split(even)
                b, d = tl.split(odd)
                columns += (a, b, c, d)
    return columns


@triton.jit(do_not_specialize=["rows", "candidates", "factor_step"])
def _membership(
    factors,
    reciprocals,
    centers,
    targets,
    out,
    thresholds,
    lowest,
    unusable,
    rows,
    candidates,
    factor_step,
    M: tl.constexpr,
    SIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ONE_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each lane has one candidate. Without `thresholds` it writes the squared distance."""
    # Lanes beyond the end repeat the last candidate, so that no load needs a mask.
    if ONE_ROW:
        blocks = (candidates + BLOCK - 1) // BLOCK
        row = (tl.program_id(0) // blocks).to(tl.int64)
        lane = row * candidates + tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
        at = tl.minimum(lane, (row + 1) * candidates - 1)
    else:
        lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        at = tl.minimum(lane, rows.to(tl.int64) * candidates - 1)
        row = at // candidates
    factor = factors + row * factor_step * (M * M)

    candidate, center = targets + at * M, centers + row * M
    if M > _MOST_UNROLLED:
        squared, present, usable = _solve_in_a_loop(candidate, center, factor, M, SIDE)
    elif ONE_ROW:  # Every thread would make the same divisions, which cost as much as all the rest.
        squared, present, usable = _solve(candidate, center, factor, reciprocals + row * factor_step * M, M, WIDTH)
    else:
        squared, present, usable = _solve(candidate, center, factor, None, M, WIDTH)

    if thresholds is None:
        tl.store(out + lane, squared, mask=lane == at)
    else:
        squared = tl.where(squared == squared, squared, float("inf"))  # The sums overflowed.
        score = tl.sqrt(squared) if lowest is None else tl.load(lowest + row * factor_step) + squared * 0.5
        tl.store(out + lane, present & (score <= tl.load(thresholds + row)), mask=lane == at)
        tl.store(unusable + tl.zeros((BLOCK,), tl.int32), ~usable, mask=~usable)


@triton.jit
def _solve(candidate, center, factor, reciprocals, M: tl.constexpr, WIDTH: tl.constexpr):
    """Gives each lane's squared distance, whether its candidate is free of NaN, and whether it is in range."""
    columns, solved = _columns(candidate, M, WIDTH), ()
    squared = tl.zeros(candidate.shape, tl.float64)
    present = tl.full(candidate.shape, True, tl.int1)
    usable = present
    for i in tl.static_range(M):
        present &= columns[i] == columns[i]
        usable &= _in_range(columns[i])
        rest = columns[i].to(tl.float64) - tl.load(center + i)
        for j in tl.static_range(i):
            rest -= tl.load(factor + (i * M + j)) * solved[j]
        if reciprocals is None:
            solved += (rest * (1.0 / tl.load(factor + (i * M + i))),)
        else:
            solved += (rest * tl.load(reciprocals + i),)
        squared += solved[i] * solved[i]
    return squared, present, usable


@triton.jit
def _solve_in_a_loop(candidate, center, factor, M: tl.constexpr, SIDE: tl.constexpr):
    """Does the same on a `[BLOCK, SIDE]` tile, whose padding repeats the last target."""
    j = tl.arange(0, SIDE)[None, :]
    target = tl.minimum(j, M - 1)
    values = tl.load(candidate[:, None] + target)
    rest = values.to(tl.float64) - tl.load(center[:, None] + target)
    squared = tl.zeros(candidate.shape, tl.float64)
    for column in range(M):
        # A sum of one number and zeros picks that number out of the tile.
        solved = tl.sum(tl.where(j == column, rest, 0.0), 1) * (1.0 / tl.load(factor + column * (M + 1)))
        squared += solved * solved
        rest -= tl.load(factor[:, None] + target * M + column) * solved[:, None]
    return squared, tl.min((values == values).to(tl.int32), 1) > 0, tl.min(_in_range(values).to(tl.int32), 1) > 0


@triton.jit
def _in_range(values):
    if values.dtype == tl.float64:
        usable = tl.abs(values) <= tl.full((), _LARGEST, tl.float64)
    else:
        usable = tl.abs(values) < float("inf")
    return usable
