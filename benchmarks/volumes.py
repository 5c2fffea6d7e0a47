"""What the volume benchmarks share: the splits, the four published methods, and the measurements."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

import conformal_torch as ct
from benchmarks.forests import PLANS, SEED, Fold, Rows

PUBLISHED_METHODS = ("SEC", "NEC", "SGE", "NLE")
_SPLITS, _ENOUGH_TEST_ROWS = 50, 4000


@dataclass(frozen=True)
class Outcome:
    """For each test row of one split: whether its region held the truth, and the region's volume."""

    covered: np.ndarray
    volume: np.ndarray

    @classmethod
    def of(cls, region: ct.Region, test: Rows) -> "Outcome":
        return cls(region.contains(test.target).numpy(), region.log_size().exp().numpy())


def published_score(method: str) -> ct.Score:
    """An unfitted score with the slides' settings."""
    if method in ("SEC", "NEC"):
        return ct.CopulaScore(normalized=method == "NEC", offset=0.1)
    return ct.EllipsoidScore(ct.LocalCovariance(neighbors=0.05, local_weight=0.95) if method == "NLE" else None)


def fitted(score: ct.Score, rows: Rows) -> ct.Score:
    return score.fit(preds=rows.preds, target=rows.target, features=rows.features)


def calibrated(score: ct.Score, rows: Rows) -> ct.ConformalPredictor:
    return ct.ConformalPredictor(score).calibrate(rows.preds, rows.target, features=rows.features)


def outcome(predictor: ct.ConformalPredictor, test: Rows, alpha: float = 0.1) -> Outcome:
    return Outcome.of(predictor.predict(test.preds, alpha=alpha, features=test.features), test)


def deals(name: str, fold: Fold) -> Iterator[tuple[Rows, Rows]]:
    """A fold's calibration and test rows, then the same rows dealt afresh, which averages out the luck of one split.

    A set gets about 50 splits in all, or fewer once they hold 4,000 test rows.
    """
    yield fold.calibration, fold.test
    n, n_test = len(fold.calibration.target), len(fold.test.target)
    splits = min(_SPLITS, _ENOUGH_TEST_ROWS / n_test)
    pooled = [
        np.concatenate(pair) for pair in zip(vars(fold.calibration).values(), vars(fold.test).values(), strict=True)
    ]
    generator = np.random.default_rng(SEED)
    for _ in range(math.ceil(splits / PLANS[name].folds) - 1):
        order = generator.permutation(n + n_test)
        yield Rows(*(array[order[:n]] for array in pooled)), Rows(*(array[order[n:]] for array in pooled))


def coverage(outcomes: Sequence[Outcome]) -> str:
    """In per cent, over all splits' test rows."""
    return f"{100 * np.concatenate([each.covered for each in outcomes]).mean():.1f}"


def median_volume(outcomes: Sequence[Outcome]) -> float:
    """The slides' efficiency: each split's median, averaged."""
    return float(np.mean([np.median(each.volume) for each in outcomes]))


def mean_volume(outcomes: Sequence[Outcome]) -> float:
    return float(np.mean([each.volume.mean() for each in outcomes]))
