"""Tuned and learned covariances against the slides' NLE on real data, at α = 0.1 and with the guarantee throughout."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

import conformal_torch as ct
from benchmarks import volumes
from benchmarks.forests import PLANS, SEED, Rows, real_fold
from benchmarks.printing import print_table, rounded

SCORES: dict[str, Callable[[], ct.Score]] = {
    "NLE": lambda: volumes.published_score("NLE"),
    "NEC": lambda: ct.CopulaScore(normalized=True),
    "Tuned NLE": lambda: ct.EllipsoidScore(ct.LocalCovariance(neighbors="auto")),
    "Learned": lambda: ct.EllipsoidScore(ct.LearnedCovariance()),
    "Density, shift": lambda: ct.EllipsoidScore(ct.LearnedCovariance(shift=True), density=True),
}
METHODS = ["NLE", "NEC", "Tuned NLE", "Learned", "Density", "Density, shift"]


@dataclass
class Results:
    """One method on one data set."""

    outcomes: list[volumes.Outcome] = field(default_factory=list)
    hardest: list[volumes.Outcome] = field(default_factory=list)
    fit_seconds: list[float] = field(default_factory=list)


def hardest_fifth(fit: Rows) -> Callable[[Rows], np.ndarray]:
    """Picks the rows with the largest expected error. It sees no test target, and none of the methods relies on it."""
    distances = volumes.fitted(ct.EllipsoidScore(), fit).score(fit.preds, fit.target).numpy()
    trees = ExtraTreesRegressor(50, min_samples_leaf=5, max_features="sqrt", random_state=SEED)
    trees.fit(np.hstack([fit.features, fit.preds]), np.log(distances + 1e-3))
    return lambda rows: trees.predict(np.hstack([rows.features, rows.preds])).argsort()[-len(rows.preds) // 5 :]


def measure(name: str) -> dict[str, Results]:
    results = {method: Results() for method in METHODS}
    for number in range(PLANS[name].folds):
        fold = real_fold(name, number)
        pick = hardest_fifth(fold.fit)
        splits = [(calibration, test, pick(test)) for calibration, test in volumes.deals(name, fold)]
        scores = {}
        for method, unfitted in SCORES.items():
            start = time.process_time()
            scores[method] = volumes.fitted(unfitted(), fold.fit)
            results[method].fit_seconds.append(time.process_time() - start)
        # The network is the same for both scores, so it is trained once.
        scores["Density"] = ct.EllipsoidScore(cast(ct.EllipsoidScore, scores["Learned"]).covariance, density=True)
        for method, score in scores.items():
            found = results[method]
            for calibration, test, hardest in splits:
                outcome = volumes.outcome(volumes.calibrated(score, calibration), test)
                found.outcomes.append(outcome)
                found.hardest.append(volumes.Outcome(outcome.covered[hardest], outcome.volume[hardest]))
    return results


def relative_volumes(found: Results, nle: Results) -> list[float]:
    return [of(found.outcomes) / of(nle.outcomes) for of in (volumes.median_volume, volumes.mean_volume)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=list(PLANS), default=list(PLANS))
    results = {name: measure(name) for name in parser.parse_args().sets}

    def table(title: str, methods: list[str], cell: Callable[[Results, Results], str]) -> None:
        rows = ([name, *(cell(found[method], found["NLE"]) for method in methods)] for name, found in results.items())
        print_table(title, ["Set", *methods], rows)

    table(
        "Median volume / mean volume, relative to NLE's",
        METHODS[1:],
        lambda found, nle: " / ".join(rounded(ratio, 2) for ratio in relative_volumes(found, nle)),
    )
    table(
        "Coverage in %: all rows / the hardest fifth",
        METHODS,
        lambda found, _: f"{volumes.coverage(found.outcomes)} / {volumes.coverage(found.hardest)}",
    )
    table("CPU seconds to fit", list(SCORES), lambda found, _: f"{np.mean(found.fit_seconds):.1f}")


if __name__ == "__main__":
    main()
