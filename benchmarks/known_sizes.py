"""Label sets whose sizes are known, and how close `log_size` comes. Run: python -m benchmarks.known_sizes"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

import conformal_torch as ct


class Known(NamedTuple):
    name: str
    sets: ct.LabelSets
    log_size: torch.Tensor


def by_blocks(name: str, gains: np.ndarray, block: int, conflict: int, slack: int) -> Known:
    """Labels conflict only inside blocks of `block`, and every cost is a whole number of eighths.

    The number of combinations at each cost is then a product of polynomials, one a block, in exact integers.
    """
    labels = len(gains)
    same_block = np.arange(labels)[:, None] // block == np.arange(labels) // block
    mu = (same_block & ~np.eye(labels, dtype=bool)) * conflict / 8
    states = np.arange(2**block)[:, None] >> np.arange(block) & 1
    pairs = conflict * states.sum(axis=1) * (states.sum(axis=1) - 1) // 2
    ways = np.array([1], dtype=object)
    for own in gains.reshape(-1, block):
        ways = np.convolve(ways, np.bincount(states @ own - own[own < 0].sum() + pairs).astype(object))[: slack + 1]
    floor = np.logaddexp(0, -np.abs(gains) / 8).sum()
    sets = ct.InteractionScore(weight=1.0, mu=mu).region(-gains[None] / 8, floor + (slack + 0.5) / 8)
    return Known(name, sets, torch.tensor([math.log(ways.sum())], dtype=torch.float64))


def closed_forms() -> list[Known]:
    rng = np.random.default_rng(0)
    return [
        *(by_blocks(f"at most {on} of 130 equal labels", np.full(130, 8), 1, 0, 8 * on) for on in (5, 20, 45, 60)),
        by_blocks("130 unequal labels", rng.integers(-30, 60, 130), 1, 0, 400),
        by_blocks("130 unequal labels, wide", rng.integers(-30, 60, 130), 1, 0, 1400),
        by_blocks("1,000 unlikely labels", rng.integers(30, 90, 1000), 1, 0, 600),
        by_blocks("untrained, 13 blocks in conflict", rng.integers(-2, 3, 130), 10, 16, 100),
        by_blocks("untrained, 26 blocks in conflict", rng.integers(-2, 3, 130), 5, 16, 700),
        by_blocks("likely labels, 26 blocks in conflict", rng.integers(-24, 0, 130), 5, 16, 1500),
    ]


def countable(rows: int) -> Iterator[Known]:
    """Sets of up to a few million members with a random never-together μ, counted exactly."""
    rng = np.random.default_rng(1)
    for name, labels, mean, spread, slack in [
        ("trained, 130 labels", 130, -5.0, 2.0, 12.0),
        ("untrained, 40 labels", 40, 0.0, 0.2, 5.0),
        ("likely and in conflict, 24 labels", 24, 2.0, 1.0, 12.0),
    ]:
        score = ct.InteractionScore().fit(target=rng.random((150, labels)) < 0.07)
        logits = rng.normal(mean, spread, (rows, labels))
        sets = score.region(logits, score.lowest(logits) + slack)
        count = sets.count(10**10)
        assert count.complete.all()
        yield Known(f"{name}: {rows} counted sets", sets, count.value.double().log())


def main() -> None:
    print("| Set | Members, up to | Worst error | Stated standard error |\n| --- | --- | --- | --- |")
    for known in [*closed_forms(), *countable(rows=50)]:
        size = known.sets.size(max_steps=1)  # Leaves no steps for counting.
        error = (size.log_size - known.log_size).expm1().abs().max()
        members = known.log_size.max() / math.log(10)
        print(f"| {known.name} | 10^{members:.1f} | {error:.1%} | {size.standard_error.mean():.1%} |")


if __name__ == "__main__":
    main()
