"""Label sets whose sizes are known, and how close `log_size` comes. Run: python -m benchmarks.known_sizes"""

import math
from typing import NamedTuple

import numpy as np
import torch

import conformal_torch as ct
from benchmarks.label_data import load_task
from benchmarks.printing import print_header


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
        by_blocks("only the best: 65 pairs of likely rivals", np.full(130, -4), 2, 100, 65 * 4),
        by_blocks("only the best: 13 blocks of likely rivals", np.full(130, -4), 10, 16, 13 * 36),
    ]


def by_counting(name: str, score: ct.InteractionScore, logits: torch.Tensor, slack: float) -> Known:
    """The sets within `slack` of each row's best score."""
    sets = score.region(logits, score.lowest(logits) + slack)
    count = sets.count(10**10)
    assert count.complete.all()
    return Known(f"{name}: {len(logits)} counted sets", sets, count.value.double().log())


def counted(name: str, rows: int, labels: int, logits: tuple[float, float], slack: float, clusters: int = 1) -> Known:
    """Sets with a random never-together μ, counted exactly. `logits` are the outputs' mean and spread."""
    rng = np.random.default_rng(1)
    own_cluster = rng.integers(clusters, size=(150, 1)) == np.arange(labels) % clusters
    score = ct.InteractionScore().fit(target=rng.random((150, labels)) < np.where(own_cluster, 0.06 * clusters, 0.02))
    return by_counting(name, score, torch.from_numpy(rng.normal(*logits, (rows, labels))), slack)


def countable(rows: int) -> list[Known]:
    return [
        counted("trained, 130 labels", rows, 130, (-5.0, 2.0), 16.0),
        counted("untrained, 40 labels", rows, 40, (0.0, 0.2), 5.0),
        counted("likely and in conflict, 24 labels", rows, 24, (2.0, 1.0), 12.0),
    ]


def real(name: str, rows: int) -> list[Known]:
    """With the μ of real training labels: a trained model's outputs at a high threshold, and an untrained one's."""
    task = load_task(name)
    score = ct.InteractionScore().fit(target=task.train_labels)
    trained = task.test.logits[:rows]
    untrained = torch.from_numpy(np.random.default_rng(2).normal(0, 0.03, trained.shape))
    return [
        by_counting(f"{name}, trained", score, trained, 22.0),
        by_counting(f"{name}, untrained", score, untrained, 1.5),
    ]


def main() -> None:
    print_header("Set", "Members, up to", "Median error", "Worst error", "Mean stated standard error")
    rivals = counted("untrained, 130 labels in 6 rival clusters", 50, 130, (0.0, 0.03), 1.5, clusters=6)
    for known in [*closed_forms(), *countable(50), *real("arxiv", 50), *real("asrs", 50), rivals]:
        size = known.sets.size(max_steps=1)  # Leaves no steps for counting.
        errors = (size.log_size - known.log_size).expm1().abs()
        members = known.log_size.max() / math.log(10)
        cells = " | ".join(f"{share:.1%}" for share in (errors.median(), errors.max(), size.standard_error.mean()))
        print(f"| {known.name} | 10^{members:.1f} | {cells} |")


if __name__ == "__main__":
    main()
