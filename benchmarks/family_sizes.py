"""Sets whose labels form families that exclude each other, with sizes in closed form.

`python -m benchmarks.family_sizes` says how often a size lies outside its stated error.
"""

import math
import time
from collections.abc import Iterator

import numpy as np
import scipy.linalg
import torch

import conformal_torch as ct
from benchmarks.known_sizes import Known, by_blocks
from benchmarks.printing import print_header

Family = np.ndarray
"""What each of its labels costs on less what it costs off, in whole eighths."""


def by_families(name: str, groups: list[list[Family]], slack: int, seed: int = 0) -> Known:
    """A combination takes its labels from one family of each group. The set is all within `slack` of the best.

    The number of combinations at each cost is a polynomial: a sum over a group's families, a product over the groups.
    """
    ways, best = np.array([1], dtype=object), 0
    for families in groups:
        lowest = min(family[family < 0].sum() for family in families)
        own = np.zeros(slack + 1, dtype=object)
        for family in families:
            _add_at(own, _subset_sums(family, slack), family[family < 0].sum() - lowest)
        _add_at(own, np.array([1 - len(families)]), -lowest)  # Every family counted the empty choice.
        ways, best = np.convolve(ways, own)[: slack + 1], best + lowest
    gains = np.concatenate([family for families in groups for family in families])
    numbers = [np.repeat(np.arange(len(families)), list(map(len, families))) for families in groups]
    rivals = scipy.linalg.block_diag(*(number[:, None] != number for number in numbers))
    order = np.random.default_rng(seed).permutation(len(gains))
    forbidding = (slack + 1 - gains[gains < 0].sum()) / 8
    score = ct.InteractionScore(weight=forbidding, mu=rivals[order][:, order].astype(float))
    threshold = np.logaddexp(0, -gains / 8).sum() + (best + slack + 0.5) / 8
    log_size = torch.tensor([math.log(ways.sum())], dtype=torch.float64)
    return Known(name, score.region(-gains[None, order] / 8, threshold), log_size)


def _subset_sums(family: Family, slack: int) -> np.ndarray:
    """How many subsets cost 0, 1, ..., `slack` more than the cheapest."""
    ways = np.array([1] + [0] * slack, dtype=object)
    for cost in np.abs(family):
        _add_at(ways, ways.copy(), cost)
    return ways


def _add_at(total: np.ndarray, part: np.ndarray, start: int) -> None:
    room = total[start : start + len(part)]
    room += part[: len(room)]


def random_sets(seed: int) -> Iterator[Known]:
    """One set of each kind."""
    rng = np.random.default_rng(seed)

    def families(count: int, sizes: tuple[int, int], gains: tuple[int, int]) -> list[Family]:
        return [rng.integers(*gains, rng.integers(*sizes)) for _ in range(count)]

    def between(least: int, most: int) -> int:
        return int(rng.integers(least, most + 1))

    few, many = between(2, 8), between(20, 100)
    kinds = {
        "2 to 8 equal families": ([families(few, (60, 61), (0, 1))], 8),
        "20 to 100 equal families": ([families(many, (20, 21), (0, 1))], 8),
        "those, and a label that goes with all": ([families(many, (20, 21), (0, 1)), [np.zeros(1, int)]], 8),
        "unequal families, untrained": ([families(few, (30, 40), (-2, 3))], between(10, 60)),
        "unequal families, unlikely labels": ([families(few, (40, 80), (8, 40))], between(120, 250)),
        "unequal families, likely labels": ([families(few, (30, 34), (-12, -4))], between(60, 120)),
        "a small likely family and large ones": ([[np.full(4, -16), *families(3, (50, 60), (0, 4))]], between(70, 110)),
        "2 to 5 groups of 3 families": ([families(3, (12, 16), (-2, 3)) for _ in range(between(2, 5))], 30),
        "groups in which one label is on": ([families(between(2, 30), (1, 2), (-24, -16)) for _ in range(12)], 30),
    }
    for name, (groups, slack) in kinds.items():
        yield by_families(name, groups, slack, seed)
    pairs = between(30, 100)
    yield by_blocks("only the best: pairs of likely rivals", np.full(2 * pairs, -4), 2, 100, 4 * pairs)
    yield by_blocks("blocks in soft conflict", rng.integers(-24, 0, 100), 5, 16, between(1000, 1300))


def main(seeds: int = 10) -> None:
    torch.set_num_threads(1)
    print_header("Sets", "Method", "Median error", "Worst error", "Worst in standard errors", "No error stated", "Time")
    for kind in zip(*map(random_sets, range(seeds)), strict=True):
        for method in ("size", "quick_size"):
            start = time.process_time()
            sizes = [getattr(known.sets, method)() for known in kind]
            seconds = (time.process_time() - start) / seeds
            errors = torch.cat([size.log_size - known.log_size for size, known in zip(sizes, kind, strict=True)])
            stated = torch.cat([size.standard_error for size in sizes])
            # Rounding is no miss, where a sampler is exact and states an error of 0.
            worst = (errors.abs() / (stated + 1e-3)).max()
            shares = errors.expm1().abs()
            print(
                f"| {kind[0].name} | `{method}` | {shares.median():.1%} | {shares.max():.1%} | {worst:.1f} "
                f"| {stated.isinf().sum()} of {seeds} | {seconds * 1e3:.0f} ms |"
            )


if __name__ == "__main__":
    main()
