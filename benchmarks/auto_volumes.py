"""AutoScore against the scores that a user would otherwise choose among, on real data and at equal coverage."""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler
from sklearn.utils import resample

import conformal_torch as ct
from benchmarks import volumes
from benchmarks.data import data_folder
from benchmarks.forests import PLANS, Rows, real_table
from benchmarks.label_data import load_task
from benchmarks.printing import print_table, rounded

OTHERS: dict[str, Callable[[], ct.Score]] = {
    "Global": ct.EllipsoidScore,
    "Learned": lambda: ct.EllipsoidScore(ct.LearnedCovariance()),
    "Normalised box": lambda: ct.CopulaScore(normalized=True),
}
SETS = {
    "streams": ["bias_correction", "etth1", "rf1"],
    "residuals": ["bias_correction", "rf1", "scm20d"],
    "regression": list(PLANS),
}
_MOST_ROWS, _MOST_FITTING_ROWS = 8000, 2000
_FEW_ROWS = (60, 100)


def stored_rows(folder: str, name: str) -> tuple[Rows, Rows]:
    """Reads the fitting rows, and the test rows or the stream."""
    with np.load(data_folder() / folder / f"{name}.npz") as arrays:
        fit, test = (
            Rows(*(arrays[f"{part}_{kind}"].astype(float) for kind in ("features", "preds", "target")))
            for part in ("fit", "stream" if folder == "streams" else "test")
        )
    return fit, test


def forest_rows(name: str) -> tuple[Rows, Rows]:
    """Shuffles a table. Its first half trains a small forest and fits the scores, and its last quarter tests them."""
    features, target = real_table(name, lambda table: table.sample(frac=1, random_state=0)[:_MOST_ROWS])
    fit, test = slice(min(len(target) // 2, _MOST_FITTING_ROWS)), slice(len(target) * 3 // 4, None)
    target = StandardScaler().fit(target[fit]).transform(target)
    forest = RandomForestRegressor(30, max_features="sqrt", oob_score=True, random_state=0)
    forest.fit(features[fit], target[fit])
    preds = forest.predict(features[test])
    return Rows(features[fit], forest.oob_prediction_, target[fit]), Rows(features[test], preds, target[test])


def width(score: ct.Score, test: Rows) -> float:
    """Gives the m-th root of the typical volume, at the threshold that covers 90% of these very rows."""
    scores = score.score(test.preds, test.target, features=test.features)
    threshold = scores.sort().values[math.ceil(0.9 * len(scores)) - 1]
    log_sizes = score.region(test.preds, threshold, features=test.features).log_size()
    return math.exp(float(log_sizes.mean()) / test.preds.shape[1])


def compare(folder: str, name: str) -> list[str]:
    fit, test = forest_rows(name) if folder == "regression" else stored_rows(folder, name)
    widths = [width(volumes.fitted(make(), fit), test) for make in OTHERS.values()]
    start, auto = time.process_time(), ct.AutoScore("regression")
    volumes.fitted(auto, fit)
    seconds, found = time.process_time() - start, width(auto, test)
    chosen = auto.choice + ("" if auto.bias is None else ", less the bias")
    size = f"{name} ({fit.preds.shape[1]}, {len(fit.preds):,})"
    return [size, *map(rounded, [*widths, found]), f"{found / min(widths):.2f}", chosen, f"{seconds:.0f}"]


def faults() -> Iterator[list[str]]:
    """Measures what a placeholder among the fitting rows costs, and what a singular predicted covariance does."""
    for name in SETS["residuals"]:
        fit, test = stored_rows("residuals", name)
        spoiled = fit.target.copy()
        spoiled[len(spoiled) // 2, 0] = 9999
        clean, found = (
            width(volumes.fitted(ct.EllipsoidScore(), replace(fit, target=y)), test) for y in (fit.target, spoiled)
        )
        yield [
            f"one target of 9999 in {name}",
            "volume, over the clean fit's",
            f"{(found / clean) ** spoiled.shape[1]:.3f}",
        ]
    for name in SETS["residuals"][1:]:
        fit, test = stored_rows("residuals", name)
        models = (Ridge().fit(*resample(fit.features, fit.target, random_state=seed)) for seed in range(5))
        members = np.stack([model.predict(test.features) for model in models], axis=1)
        centred = members - members.mean(axis=1, keepdims=True)
        rows = Rows(centred.swapaxes(1, 2) @ centred / 4, members.mean(axis=1), test.target)
        # Both have the same variances, so their radii compare each target's bounds.
        full, diagonal = (
            volumes.calibrated(ct.EllipsoidScore(ct.PredictedCovariance(shrinkage=each)), rows).threshold()
            for each in (None, 1)
        )
        yield [
            f"the covariance of five ridge regressions on {name}",
            "bounds' width, over its diagonal's",
            f"{full / diagonal:.2f}",
        ]


def few_rows(name: str) -> list[str]:
    """Gives AutoScore's width over the global ellipsoid's, when both have only the first few fitting rows."""
    fit, test = stored_rows("residuals", name)
    ratios = []
    for n in _FEW_ROWS:
        some = Rows(*(array[:n] for array in vars(fit).values()))
        auto, plain = (
            width(volumes.fitted(each, some), test) for each in (ct.AutoScore("regression"), ct.EllipsoidScore())
        )
        ratios.append(f"{auto / plain:.2f}")
    return [name, *ratios]


def label_sizes(name: str) -> Iterator[list[str]]:
    """Gives the median and mean sizes of the default score and of AutoScore, each calibrated at α = 0.1."""
    task = load_task(name)

    def sizes(score: ct.Score) -> str:
        sets = ct.ConformalPredictor(score).calibrate(*task.calibration).predict(task.test.logits)
        counts, covered = sets.quick_size().log_size.exp(), sets.contains(task.test.labels).double().mean()
        return f"{100 * covered:.1f} / {counts.median():,.0f} / {counts.mean():,.1f}"

    default = sizes(ct.InteractionScore().fit(target=task.train_labels))
    for n in (100, len(task.tune.labels)):
        start, auto = time.process_time(), ct.AutoScore("labels")
        auto.fit(preds=task.tune.logits[:n], target=task.tune.labels[:n], train_target=task.train_labels)
        seconds = time.process_time() - start
        yield [name, f"{n:,}", default, sizes(auto), auto.choice, f"{seconds:.0f}"]


def main() -> None:
    parts = [*SETS, "few-rows", "labels", "faults"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    for part in parser.parse_args().parts:
        if part == "faults":
            print_table("Faults", ["Fault", "Measure", "Ratio"], faults())
        elif part == "few-rows":
            header = ["Set", *(f"{n} rows" for n in _FEW_ROWS)]
            print_table("Width over the global ellipsoid's", header, map(few_rows, SETS["residuals"]))
        elif part == "labels":
            header = ["Set", "Fitting rows", "Default", "Auto", "Its choice", "CPU seconds"]
            rows = (row for name in ("arxiv", "asrs", "reuters", "yeast") for row in label_sizes(name))
            print_table("Coverage in % / median size / mean size", header, rows)
        else:
            header = ["Set (targets, fitting rows)", *OTHERS, "Auto", "Auto / best", "Its choice", "CPU seconds"]
            print_table(f"Width on {part}/", header, (compare(part, name) for name in SETS[part]))


if __name__ == "__main__":
    main()
