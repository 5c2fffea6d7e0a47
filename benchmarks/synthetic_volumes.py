"""The synthetic table of Messoudi, Destercke and Rousseau (COPA 2022), beside their values. It needs no data."""

import argparse
from collections import defaultdict

from benchmarks import volumes
from benchmarks.forests import synthetic_fold
from benchmarks.printing import print_table

LEVELS = (0.01, 0.05, 0.1, 0.15, 0.2)
SLIDES_COVERAGE = {
    "SEC": (99.21, 95.11, 90.25, 85.07, 80.07),
    "NEC": (99.24, 95.08, 90.26, 84.99, 80.12),
    "SGE": (98.97, 95.02, 90.00, 84.95, 79.94),
    "NLE": (99.01, 94.89, 90.02, 84.91, 80.00),
}
SLIDES_VOLUME = {
    "SEC": (3.95, 2.32, 1.75, 1.39, 1.16),
    "NEC": (3.99, 2.32, 1.76, 1.38, 1.16),
    "SGE": (4.19, 2.51, 1.84, 1.46, 1.20),
    "NLE": (2.85, 1.81, 1.39, 1.14, 0.97),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=3, help="data sets to average over; the slides use 10")
    outcomes = defaultdict(list)
    for draw in range(max(1, parser.parse_args().draws)):
        fold = synthetic_fold(draw)
        for method in volumes.PUBLISHED_METHODS:
            predictor = volumes.calibrated(volumes.fitted(volumes.published_score(method), fold.fit), fold.calibration)
            for alpha in LEVELS:
                outcomes[method, alpha].append(volumes.outcome(predictor, fold.test, alpha))

    coverages, medians, means = [], [], []
    for method in volumes.PUBLISHED_METHODS:
        found = [outcomes[method, alpha] for alpha in LEVELS]
        cells = list(zip(found, SLIDES_COVERAGE[method], SLIDES_VOLUME[method], strict=True))
        coverages.append(["Coverage, %", method, *(f"{volumes.coverage(o)} ({c:.1f})" for o, c, _ in cells)])
        medians.append(["Median volume", method, *(f"{volumes.median_volume(o):.3f} ({v:.2f})" for o, _, v in cells)])
        means.append(["Mean volume", method, *(f"{volumes.mean_volume(o):.3f}" for o in found)])
    header = ["", "Method", *(f"α = {alpha}" for alpha in LEVELS)]
    print_table("Synthetic data (the slides' values in brackets)", header, coverages + medians + means)


if __name__ == "__main__":
    main()
