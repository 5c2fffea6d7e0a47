"""Simulations of each group's coverage, the recall bound and the cross-conformal bound.

`python -m benchmarks.guarantees`. Every figure is a mean over fresh draws of all the rows, with its standard error.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch

import conformal_torch as ct
from benchmarks.printing import print_header

ALPHA = 0.1


def mean(values: Iterable[float]) -> str:
    array = np.array(list(values))
    return f"{array.mean():.4f} ± {array.std(ddof=1) / np.sqrt(len(array)):.4f}"


def groups(random: np.random.Generator, draws: int = 1000) -> None:
    """Two targets, whose noise depends on the group."""
    sizes, noise = {"quiet": 400, "usual": 100, "noisy": 25}, {"quiet": 0.5, "usual": 1.0, "noisy": 2.0}

    def draw(names: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        target = random.normal(size=(len(names), 2)) * np.array([noise[name] for name in names])[:, None]
        return np.zeros_like(target), target

    names, test_names = np.repeat(list(sizes), list(sizes.values())), np.repeat(list(sizes), 100)
    preds, target = draw(names)
    score = ct.EllipsoidScore().fit(preds=preds, target=target)
    coverage = defaultdict(list)
    for _ in range(draws):
        calibration, (preds, target) = draw(names), draw(test_names)
        for grouped in (False, True):
            predictor = ct.ConformalPredictor(score).calibrate(*calibration, groups=names if grouped else None)
            covered = predictor.predict(preds, alpha=ALPHA, groups=test_names if grouped else None).contains(target)
            for name in sizes:
                coverage[name, grouped].append(covered.numpy()[test_names == name].mean())
    print_header("Group", "Calibration rows", "One threshold", "With `groups=`", "Theory")
    for name, n in sizes.items():
        theory = -(-9 * (n + 1) // 10) / (n + 1)
        print(f"| {name} | {n} | {mean(coverage[name, False])} | {mean(coverage[name, True])} | {theory:.4f} |")


def labels(random: np.random.Generator, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """20 labels, about 3 a row, from a model whose logits are too confident."""
    logits = random.normal(-2.8, 2, (rows, 20))
    return 1.5 * logits, random.logistic(logits) > 0


def recall(random: np.random.Generator, draws: int = 1000) -> None:
    print_header("Calibration rows", "α", "Share of labels missed", "Labels listed")
    for n, alpha in ((20, 0.1), (100, 0.1), (1000, 0.05), (1000, 0.1), (1000, 0.2)):
        missed, listed = [], []
        for _ in range(draws):
            logits, target = labels(random, 100)
            lists = ct.RecallPredictor().calibrate(*labels(random, n)).predict(logits, alpha=alpha)
            missed.append(1 - float(lists.recall(target).mean()))
            listed.append(int(lists.possible.sum()) / len(logits))
        print(f"| {n:,} | {alpha} | {mean(missed)} | {np.mean(listed):.1f} |")


def binary_relevance(random: np.random.Generator, draws: int = 200) -> None:
    print_header("Calibration rows", "Whole label set covered", "Median label sets in a box")
    for n in (199, 300, 1999):
        covered, sizes = [], []
        for _ in range(draws):
            logits, target = labels(random, 200)
            boxes = ct.BinaryRelevancePredictor().calibrate(*labels(random, n)).predict(logits, alpha=ALPHA)
            covered.append(float(boxes.contains(target).double().mean()))
            sizes.append(float(boxes.log_size().exp().median()))
        print(f"| {n:,} | {mean(covered)} | {np.median(sizes):,.0f} |")


def cross_conformal(random: np.random.Generator, draws: int = 300) -> None:
    """Least squares on 60 rows with two targets. With about as many features as rows, its fits are unstable."""
    n, identity = 60, np.vstack([np.eye(2), -np.eye(2)])
    score = ct.EllipsoidScore().fit(preds=0 * identity, target=identity)  # Plain distance, learned from no rows.
    print_header("Features", "Method", "Coverage", "Guarantee", "Median area of the bounding box")
    for features in (20, 48):
        coverage, areas, bounds = defaultdict(list), defaultdict(list), {}
        for _ in range(draws):
            x = random.normal(size=(n + 20, features))
            y = x @ random.normal(size=(features, 2)) + random.normal(size=(n + 20, 2))
            (x, new_x), (y, new_y) = np.split(x, [n]), np.split(y, [n])
            weights = np.linalg.lstsq(x[:40], y[:40], rcond=None)[0]
            split = ct.ConformalPredictor(score).calibrate(x[40:] @ weights, y[40:])
            region: ct.Region = split.predict(new_x @ weights, alpha=ALPHA)
            regions = {"split, 40 train and 20 calibrate": (region, 1 - ALPHA)}
            for k in (5, 20):
                folds = np.arange(n) % k
                models = np.stack(
                    [np.linalg.lstsq(x[folds != fold], y[folds != fold], rcond=None)[0] for fold in range(k)]
                )
                out_of_fold = np.einsum("nf,nfm->nm", x, models[folds])
                cross = ct.CrossConformalPredictor(score).calibrate(out_of_fold, y, folds=folds)
                region = cross.predict(list(new_x @ models), alpha=ALPHA)
                regions[f"cross-conformal, {k} folds"] = region, cross.guaranteed_coverage(ALPHA)
            for name, (region, bounds[name]) in regions.items():
                lower, upper = region.bounds()
                coverage[name].append(float(region.contains(new_y).double().mean()))
                areas[name].append(float((upper - lower).prod(dim=1).median()))
        for name, bound in bounds.items():
            print(f"| {features} | {name} | {mean(coverage[name])} | {bound:.3f} | {np.median(areas[name]):,.0f} |")


def main() -> None:
    torch.set_num_threads(1)
    for simulation in (groups, recall, binary_relevance, cross_conformal):
        simulation(np.random.default_rng(0))


if __name__ == "__main__":
    main()
