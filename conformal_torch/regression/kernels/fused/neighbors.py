"""Selects each query's exact neighbours in one pass over its estimates, as `native/scan.h` does.

A program has one query, and a shortlist of the points that may be among its nearest, by ascending index. Its threads
share that list through memory, so a barrier stands between each write and the reads on either side.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from conformal_torch.regression.kernels.estimates import Estimates

_BLOCK = 1024
_CLOSE_BLOCK = tl.constexpr(128)  # Close calls are few, and idle lanes would cost float64 arithmetic too.
_INFINITY = tl.constexpr(float("inf"))


def nearest(estimates: Estimates, queries: Tensor, k: int, block: int = _BLOCK) -> Tensor:
    (n, d), rows = estimates.points.shape, len(queries)
    found = queries.new_empty(rows, k, dtype=torch.int32)
    if rows:
        room = _room(n, k, block)
        lists = (queries.new_empty(rows, room, dtype=each) for each in (torch.float32, torch.int32))
        close = (queries.new_empty(rows, room, dtype=each) for each in (torch.float64, torch.int32))
        _select[(rows,)](
            *estimates.values(queries),
            estimates.bounds,
            estimates.points,
            queries.contiguous(),
            *lists,
            *close,
            found,
            n,
            d,
            k,
            room,
            BLOCK=block,
            enable_fp_fusion=False,
        )
    return found


def search_bytes(n: int, k: int) -> int:
    """The working memory of `nearest` for each query, beyond a few copies of its features."""
    return 4 * n + 20 * _room(n, k, _BLOCK) + 4 * k


def _room(n: int, k: int, block: int) -> int:
    return min(n, max(2 * k, block) + block)


@triton.jit(do_not_specialize=["n", "d", "k", "room"])
def _select(
    estimates,
    lengths,
    bounds,
    points,
    queries,
    values,
    indices,
    distances,
    places,
    out,
    n,
    d,
    k,
    room,
    BLOCK: tl.constexpr,
):
    """`values` and `indices` are the shortlists. `distances` and `places` are those of their close calls."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values, indices = values + row * room, indices + row * room
    distances, places = distances + row * room, places + row * room
    limit, size, start = tl.full((), _INFINITY, tl.float32), 0, 0
    while start < n:
        index = start + lanes
        value = tl.load(estimates + row * n + index, mask=index < n, other=0.0)
        size = _append(values, indices, size, value, index, (index < n) & (value <= limit))
        start += BLOCK
        if (start >= n) | (size >= tl.maximum(2 * k, BLOCK)):
            tl.debug_barrier()
            kth = _kth_smallest(values, size, k, BLOCK)
            slack = _slack(kth, tl.load(lengths + row), bounds)
            limit = tl.minimum(limit, (kth.to(tl.float64) + slack).to(tl.float32))
            size = _keep(values, indices, size, limit, BLOCK)
            if size > k:
                close = _find_close(values, size, (kth.to(tl.float64) - slack).to(tl.float32), places, BLOCK)
                _measure(points, queries + row * d, d, indices, places, close, distances)
                _strike_out(values, places, distances, close, k - (size - close))
                size = _keep(values, indices, size, limit, BLOCK)
    start = 0
    while start < k:
        at = start + lanes
        tl.store(out + row * k + at, tl.load(indices + at, mask=at < size, other=0), mask=at < k)
        start += BLOCK


@triton.jit
def _slack(kth, length, bounds):
    """The same as `Estimates.slack`."""
    gamma, floor, longest = tl.load(bounds), tl.load(bounds + 1), tl.load(bounds + 2)
    distance = tl.sqrt(tl.maximum(length * length + 2.0 * (kth.to(tl.float64) + floor), 0.0))
    reach = tl.minimum(1.25 * (length + distance), longest)
    return 2.0 * (gamma * (reach * (reach * 0.5 + length) + length * length * 2.0**-28) + floor)


@triton.jit
def _append(values, indices, size, value, index, wanted):
    """Appends the wanted lanes to a shortlist, and returns its new size."""
    place = size + tl.cumsum(wanted.to(tl.int32), 0) - 1
    tl.store(values + place, value, mask=wanted)
    tl.store(indices + place, index, mask=wanted)
    return size + tl.sum(wanted.to(tl.int32), 0)


@triton.jit
def _keep(values, indices, size, limit, BLOCK: tl.constexpr):
    """Cuts a shortlist down to the values up to `limit`, and returns its new size."""
    kept, start = 0, 0
    while start < size:
        at = start + tl.arange(0, BLOCK)
        value, index = tl.load(values + at, mask=at < size, other=0.0), tl.load(indices + at, mask=at < size, other=0)
        tl.debug_barrier()
        kept = _append(values, indices, kept, value, index, (at < size) & (value <= limit))
        start += BLOCK
    tl.debug_barrier()
    return kept


@triton.jit
def _kth_smallest(keys, size, k, BLOCK: tl.constexpr):
    """Bisects between two keys. Each step moves one of them to the nearest key on its side, so ties cost nothing."""
    high = tl.full((), _INFINITY, keys.dtype.element_ty)
    low = _split(keys, size, -high, BLOCK)[2]
    high = _split(keys, size, high, BLOCK)[1]
    while low < high:
        middle = low + (high - low) * 0.5
        count, below, above = _split(keys, size, tl.where(middle < high, middle, low), BLOCK)
        high = tl.where(count >= k, below, high)
        low = tl.where(count == k, below, tl.where(count < k, above, low))
    return high


@triton.jit
def _split(keys, size, middle, BLOCK: tl.constexpr):
    """The number of keys up to `middle`, the largest of those, and the smallest of the others."""
    count, start = tl.zeros((BLOCK,), tl.int32), 0
    above = tl.full((BLOCK,), _INFINITY, keys.dtype.element_ty)
    below = -above
    while start < size:
        at = start + tl.arange(0, BLOCK)
        key = tl.load(keys + at, mask=at < size, other=float("nan"))  # Fails every comparison.
        count += (key <= middle).to(tl.int32)
        below = tl.where((key <= middle) & (key > below), key, below)
        above = tl.where((key > middle) & (key < above), key, above)
        start += BLOCK
    return tl.sum(count, 0), tl.max(below, 0), tl.min(above, 0)


@triton.jit
def _find_close(values, size, sure, places, BLOCK: tl.constexpr):
    """Lists the places in the shortlist whose values are not below `sure`, and returns their number."""
    close, start = 0, 0
    while start < size:
        at = start + tl.arange(0, BLOCK)
        wanted = (at < size) & (tl.load(values + at, mask=at < size, other=0.0) >= sure)
        tl.store(places + close + tl.cumsum(wanted.to(tl.int32), 0) - 1, at, mask=wanted)
        close += tl.sum(wanted.to(tl.int32), 0)
        start += BLOCK
    tl.debug_barrier()
    return close


@triton.jit
def _measure(points, query, d, indices, places, close, distances):
    """Writes the float64 squared distance of each close call."""
    start = 0
    while start < close:
        at = start + tl.arange(0, _CLOSE_BLOCK)
        point = points + tl.load(indices + tl.load(places + tl.minimum(at, close - 1))).to(tl.int64) * d
        total, feature = tl.zeros((_CLOSE_BLOCK,), tl.float64), 0
        while feature < d:
            gap = tl.load(query + feature) - tl.load(point + feature)
            total += gap * gap
            feature += 1
        tl.store(distances + at, total, mask=at < close)
        start += _CLOSE_BLOCK
    tl.debug_barrier()


@triton.jit
def _strike_out(values, places, distances, close, wanted):
    """Makes NaN the values of all close calls but the `wanted` nearest. Ties go to the lower index."""
    kth = _kth_smallest(distances, close, wanted, _CLOSE_BLOCK)
    ties, start = wanted, 0
    while start < close:
        at = start + tl.arange(0, _CLOSE_BLOCK)
        ties -= tl.sum((tl.load(distances + at, mask=at < close, other=_INFINITY) < kth).to(tl.int32), 0)
        start += _CLOSE_BLOCK
    start = 0
    while start < close:
        at = start + tl.arange(0, _CLOSE_BLOCK)
        distance = tl.load(distances + at, mask=at < close, other=_INFINITY)
        tied = (distance == kth).to(tl.int32)
        loses = (at < close) & ((distance > kth) | ((distance == kth) & (tl.cumsum(tied, 0) > ties)))
        tl.store(values + tl.load(places + at, mask=loses, other=0), float("nan"), mask=loses)
        ties -= tl.sum(tied, 0)
        start += _CLOSE_BLOCK
    tl.debug_barrier()
