"""PBECP as its paper states it, in NumPy: the speed baseline, and an oracle where brute force cannot go."""

from collections.abc import Iterator

import numpy as np


def pbecp(probabilities: np.ndarray, mu: np.ndarray, q: float) -> tuple[set[frozenset[int]], int]:
    """All label sets with squared-error score <= q under symmetric mu, and the number of vectors generated."""
    order = np.argsort(-probabilities, kind="stable")
    p, mu = probabilities[order], np.triu(mu[np.ix_(order, order)])
    c, l0 = len(p), int((p > 0.5).sum())
    off, on = p**2, (1 - p) ** 2
    tail = np.r_[np.cumsum(np.minimum(off, on)[::-1])[::-1], 0.0]
    found, generated = [], 0

    def head(y: np.ndarray, end: int) -> float:
        return np.where(y[:end], on[:end], off[:end]).sum()

    def penalty(y: np.ndarray) -> float:
        ones = np.flatnonzero(y)
        return mu[np.ix_(ones, ones)].sum()

    def extensions(y: np.ndarray, start: int) -> Iterator[tuple[np.ndarray, int]]:
        for j in range(start, c):
            child = y.copy()
            child[j] = True
            yield child, j + 1

    l1 = max(k for k in range(l0 + 1) if mu[:k, :k].sum() == 0)
    prefixes, stack = [], [(np.arange(c) < l1, l1)]
    while stack:
        y, first_zero = stack.pop()
        generated += 1
        if head(y, l1) + tail[l1] > q:
            continue
        prefixes.append(y)
        if first_zero > 0:
            right = y.copy()
            right[first_zero - 1] = False
            stack.append((right, first_zero - 1))
            if first_zero < l1:
                left = right.copy()
                left[first_zero] = True
                stack.append((left, first_zero - 1))
    for prefix in prefixes:
        if head(prefix, c) <= q:
            found.append(prefix)
        stack = list(extensions(prefix, l1))
        while stack:
            y, last = stack.pop()
            generated += 1
            pairs = penalty(y)
            if head(y, c) + pairs <= q:
                found.append(y)
            if last < c and head(y, last) + on[last] + tail[last + 1] + pairs <= q:
                stack.extend(extensions(y, last))
    return {frozenset(order[np.flatnonzero(y)].tolist()) for y in found}, generated
