"""The real-data table of Messoudi, Destercke and Rousseau (COPA 2022) at α = 0.1, beside their values."""

import argparse
from collections.abc import Iterator

import conformal_torch as ct
from benchmarks import volumes
from benchmarks.forests import PLANS, Plan, Rows, real_fold
from benchmarks.printing import print_table, rounded

ALPHA = 0.1
# Coverage in per cent and median volume, of SEC, NEC, SGE and NLE.
SLIDES = {
    "residential_building": ((83.59, 0.30), (85.48, 0.22), (85.75, 0.31), (89.54, 0.17)),
    "enb": ((83.98, 0.13), (84.89, 0.08), (87.23, 0.11), (89.57, 0.04)),
    "music_origin": ((88.76, 10.98), (88.66, 16.54), (89.70, 10.60), (89.05, 9.55)),
    "bias_correction": ((89.98, 1.47), (90.42, 1.32), (90.24, 1.37), (90.29, 1.19)),
    "jura": ((86.93, 24.29), (85.81, 12.79), (86.64, 12.89), (88.30, 10.17)),
    "scpf": ((84.52, 3.77e10), (84.26, 1.26e10), (87.86, 4.87e7), (87.87, 69.59)),
    "indoor_localization": ((90.32, 0.06), (90.32, 0.05), (90.37, 0.07), (90.11, 0.29)),
    "sgemm": ((90.04, 8.45e-5), (90.05, 7.34e-5), (89.98, 1.84e-5), (90.03, 1.15e-5)),
    "atp1d": ((72.09, 6.25), (66.74, 1.02), (85.18, 8.17), (85.78, 0.47)),
    "rf1": ((89.10, 5.75e-7), (89.13, 3.60e-7), (90.04, 6.20e-7), (90.20, 4.14e-8)),
    "osales": ((81.39, 5.60e6), (78.86, 1.20e15), (86.71, 1.47e5), (88.12, 8.08e4)),
    "scm20d": ((88.23, 7.98e5), (88.72, 7.02e4), (89.26, 3.21e3), (89.45, 5.52e2)),
    "oes10": ((74.15, 7.62e5), (66.13, 1.05e5), (87.57, 1.83e6), (88.58, 8.25e3)),
    "community_crime": ((86.18, 5.19e9), (84.61, 7.05e4), (90.21, 1.17e5), (89.03, 2.80)),
}


def as_published(score: ct.Score, calibration: Rows, test: Rows) -> volumes.Outcome:
    """The slides' own calibration, which has no guarantee."""
    region: ct.Region
    if isinstance(score, ct.CopulaScore):
        copula = ct.UnguaranteedCopula(score).calibrate(
            calibration.preds, calibration.target, features=calibration.features
        )
        region = copula.predict(test.preds, alpha=ALPHA, features=test.features)
    else:
        scores = score.score(calibration.preds, calibration.target, features=calibration.features)
        region = score.region(test.preds, scores.quantile(1 - ALPHA), features=test.features)
    return volumes.Outcome.of(region, test)


def table_rows(name: str) -> Iterator[list[str]]:
    folds = [real_fold(name, number) for number in range(PLANS[name].folds)]
    for method, (slides_coverage, slides_volume) in zip(volumes.PUBLISHED_METHODS, SLIDES[name], strict=True):
        published, guaranteed = [], []
        for fold in folds:
            score = volumes.fitted(volumes.published_score(method), fold.fit)
            for calibration, test in volumes.deals(name, fold):
                published.append(as_published(score, calibration, test))
                guaranteed.append(volumes.outcome(volumes.calibrated(score, calibration), test, ALPHA))
        n, m = folds[0].calibration.target.shape
        yield [
            f"{name} ({m}, {n})" if method == "SEC" else "",
            method,
            f"{slides_coverage:.1f} / {rounded(slides_volume)}",
            f"{volumes.coverage(published)} / {rounded(volumes.median_volume(published))}",
            f"{volumes.coverage(guaranteed)} / {rounded(volumes.median_volume(guaranteed))}",
            rounded(volumes.mean_volume(guaranteed)),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=list(PLANS), default=list(PLANS))
    parser.add_argument("--full", action="store_true", help="all ten folds and all rows, which takes hours")
    arguments = parser.parse_args()
    if arguments.full:
        PLANS.update(dict.fromkeys(PLANS, Plan()))
    header = ["Set (targets, calibration rows)", "Method", "Slides", "As published", "Guaranteed", "Guaranteed, mean"]
    rows = (row for name in arguments.sets for row in table_rows(name))
    print_table("Coverage in % / median volume. Only the last two columns have the guarantee.", header, rows)


if __name__ == "__main__":
    main()
