"""How often logits are taken for probabilities, and the reverse. Run: python -m benchmarks.false_refusals"""

import itertools

import numpy as np

from benchmarks.printing import print_header
from conformal_torch.labelsets.probability_check import are_probabilities

SHAPES = [(2, 5), (2, 40), (4, 12), (10, 5), (30, 3), (30, 12), (100, 1)]


def logits(
    rng: np.random.Generator, batches: int, shape: tuple[int, int], bias: float, spread: float, shared: float
) -> np.ndarray:
    """Each batch has a model of its own, whose labels' biases are normal around 0 with the deviation `bias`.

    Rows vary by `spread`, and `shared` is the correlation of a row's labels.
    """
    own, common = rng.standard_normal((batches, *shape), np.float32), rng.standard_normal((batches, shape[0], 1))
    noise = (1 - shared) ** 0.5 * own + shared**0.5 * common.astype(np.float32)
    return spread * noise + bias * rng.standard_normal((batches, 1, shape[1]), np.float32)


def refused(batches: np.ndarray) -> int:
    inside = (batches.min(axis=(1, 2)) >= 0) & (batches.max(axis=(1, 2)) <= 1)
    return sum(map(are_probabilities, batches[inside]))


def main(batches: int = 30_000) -> None:
    rng = np.random.default_rng(0)
    # Untrained models, whose logits are near 0, are the only ones that come close to a refusal.
    models = list(itertools.product((0.1, 0.5), (0.03, 0.2, 0.6), (0, 0.9)))
    print_header("Rows", "Labels", "Logits refused", "For the worst model", "Probabilities refused")
    for shape in SHAPES:
        counts = [refused(logits(rng, batches, shape, *model)) for model in models]
        caught = refused(1 / (1 + np.exp(2 - logits(rng, 500, shape, 1, 2, 0.2)))) / 500
        print(
            f"| {shape[0]} | {shape[1]} | {sum(counts)} of {batches * len(models):,} | {max(counts)} of {batches:,} "
            f"| {caught:.0%} |"
        )


if __name__ == "__main__":
    main()
