"""Coverage with few calibration rows and many targets, with the guarantee and without. It needs no data."""

import numpy as np

import conformal_torch as ct
from benchmarks import volumes
from benchmarks.forests import SEED, Rows
from benchmarks.printing import print_table
from benchmarks.real_volumes import ALPHA, as_published

TARGETS, FITTING_ROWS, TEST_ROWS = 16, 1000, 300
REPEATS = {30: 300, 100: 150, 800: 50}
"""For each number of calibration rows. Coverage varies less between large calibrations."""


def draw(rows: int, generator: np.random.Generator) -> Rows:
    """Gaussian errors with a correlation of 0.3, whose size follows the first feature."""
    features = generator.uniform(size=(rows, 3))
    errors = 0.7**0.5 * generator.normal(size=(rows, TARGETS)) + 0.3**0.5 * generator.normal(size=(rows, 1))
    return Rows(features, np.zeros_like(errors), (0.5 + features[:, :1]) * errors)


def outcomes(method: str, score: ct.Score, calibration: Rows, test: Rows) -> dict[str, volumes.Outcome]:
    found = {
        method: volumes.outcome(volumes.calibrated(score, calibration), test, ALPHA),
        f"{method} as published (no guarantee)": as_published(score, calibration, test),
    }
    if isinstance(score, ct.CopulaScore) and not score.normalized:
        for name in ("independent", "gumbel"):
            copula = ct.UnguaranteedCopula(score, name).calibrate(calibration.preds, calibration.target)
            boxes = copula.predict(test.preds, alpha=ALPHA)
            found[f"{name.capitalize()} copula (no guarantee)"] = volumes.Outcome.of(boxes, test)
    return found


def mean_coverage(repeats: list[volumes.Outcome]) -> str:
    shares = 100 * np.array([each.covered.mean() for each in repeats])
    return f"{shares.mean():.1f} ± {shares.std(ddof=1) / len(shares) ** 0.5:.1f}"


def main() -> None:
    generator = np.random.default_rng(SEED)
    fitting = draw(FITTING_ROWS, generator)
    scores = {method: volumes.fitted(volumes.published_score(method), fitting) for method in volumes.PUBLISHED_METHODS}
    table: dict[str, dict[int, list[volumes.Outcome]]] = {}
    for n, repeats in REPEATS.items():
        for _ in range(repeats):
            calibration, test = draw(n, generator), draw(TEST_ROWS, generator)
            for method, score in scores.items():
                for name, outcome in outcomes(method, score, calibration, test).items():
                    table.setdefault(name, {}).setdefault(n, []).append(outcome)
    print_table(
        f"Coverage in % ± its standard error, for {TARGETS} targets at α = {ALPHA}",
        ["Method", *(f"{n} calibration rows" for n in REPEATS)],
        ([name, *map(mean_coverage, table[name].values())] for name in sorted(table, key=lambda name: "(" in name)),
    )
    largest = max(each.volume.max() for row in table.values() for found in row.values() for each in found)
    print(f"\nAll regions are finite: {np.isfinite(largest)}")


if __name__ == "__main__":
    main()
