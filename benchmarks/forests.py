"""The random forests of Messoudi, Destercke and Rousseau's protocol, and a cache of their outputs.

`python -m benchmarks.forests` fills the cache, which the volume benchmarks otherwise do on first use.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import KFold, train_test_split
from sklearn.preprocessing import StandardScaler

from benchmarks.data import data_folder
from conformal_torch.core.atomic import replacing
from train.regression.synthetic import synthetic_rows

CACHE = Path(__file__).parents[1] / ".cache" / "forests"
SEED = 1337
_PARTS = ("fit", "calibration", "test")


@dataclass(frozen=True)
class Plan:
    """How much of the ten-fold protocol is run on one data set."""

    folds: int = 10
    rows: int | None = None
    """A random subsample's size; None for all rows."""


PLANS = {
    "residential_building": Plan(),
    "enb": Plan(),
    "music_origin": Plan(folds=3),
    "bias_correction": Plan(folds=1),
    "jura": Plan(),
    "scpf": Plan(folds=5),
    "indoor_localization": Plan(folds=1, rows=6000),
    "sgemm": Plan(folds=1, rows=30_000),
    "atp1d": Plan(folds=2),
    "rf1": Plan(folds=1),
    "osales": Plan(folds=1),
    "scm20d": Plan(folds=1),
    "oes10": Plan(folds=1),
    "community_crime": Plan(folds=1),
}


@dataclass(frozen=True)
class Rows:
    """Inputs `[n, d]`, the forests' outputs `[n, m]` and the truth `[n, m]`."""

    features: np.ndarray
    preds: np.ndarray
    target: np.ndarray


@dataclass(frozen=True)
class Fold:
    """One split. The forests were trained on `fit`, whose `preds` are out-of-bag."""

    fit: Rows
    calibration: Rows
    test: Rows


Split = dict[str, tuple[np.ndarray, np.ndarray]]
"""Features and targets of each part of a fold."""


def real_fold(name: str, number: int) -> Fold:
    """One of the `PLANS[name].folds` folds of a real data set, standardised on its fitting rows."""
    ready_made = data_folder() / "residuals" / f"{name}.npz"
    if number == 0 and ready_made.exists():
        return _read(ready_made)
    return _cached(f"{name}-{PLANS[name].rows or 'all'}-{number}", partial(_real_split, name, number))


def synthetic_fold(number: int) -> Fold:
    """One draw of the synthetic set: 32,000 fitting, 8,000 calibration and 10,000 test rows."""
    generator = np.random.default_rng([SEED, number])
    sizes = zip(_PARTS, (32_000, 8_000, 10_000), strict=True)
    return _cached(f"synthetic-{number}", lambda: {part: synthetic_rows(rows, generator) for part, rows in sizes})


def real_table(name: str, choose: Callable[[pd.DataFrame], pd.DataFrame]) -> tuple[np.ndarray, np.ndarray]:
    """The features and targets of the rows that `choose` takes of those with all targets. Gaps take the median."""
    table = pd.read_csv(data_folder() / "regression" / f"{name}.csv.gz")
    targets = [column for column in table if column.startswith("target_")]
    table = choose(table.dropna(subset=targets))
    inputs = table.drop(columns=targets).dropna(axis="columns", how="all")
    target = table[targets].to_numpy(float)
    return inputs.fillna(inputs.median()).to_numpy(float), np.log(target) if name == "sgemm" else target


def _real_split(name: str, number: int) -> Split:
    rows = PLANS[name].rows
    features, target = real_table(name, lambda table: table.sample(rows, random_state=SEED) if rows else table)
    train, test = list(KFold(10, shuffle=True, random_state=SEED).split(features))[number]
    fit, calibration = train_test_split(train, test_size=0.1, random_state=SEED)
    features = StandardScaler().fit(features[fit]).transform(features)
    target = StandardScaler().fit(target[fit]).transform(target)
    return {part: (features[rows], target[rows]) for part, rows in zip(_PARTS, (fit, calibration, test), strict=True)}


def _cached(key: str, split: Callable[[], Split]) -> Fold:
    path = CACHE / f"{key}.npz"
    if not path.exists():
        arrays = _run_forests(split())
        CACHE.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary, temporary.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)
    return _read(path)


def _run_forests(split: Split) -> Mapping[str, np.ndarray]:
    """One default forest of 100 trees for each target."""
    preds: dict[str, list[np.ndarray]] = {part: [] for part in _PARTS}
    features, target = split["fit"]
    for column in target.T:
        forest = RandomForestRegressor(oob_score=True, random_state=SEED).fit(features, column)
        preds["fit"].append(forest.oob_prediction_)
        for part in _PARTS[1:]:
            preds[part].append(forest.predict(split[part][0]))
    arrays = {}
    for part in _PARTS:
        arrays[f"{part}_features"], arrays[f"{part}_target"] = split[part]
        arrays[f"{part}_preds"] = np.stack(preds[part], axis=1)
    return arrays


def _read(path: Path) -> Fold:
    with np.load(path) as arrays:
        kinds = ("features", "preds", "target")
        return Fold(*(Rows(*(arrays[f"{part}_{kind}"].astype(float) for kind in kinds)) for part in _PARTS))


def main() -> None:
    # Every set's first fold comes first, so that an interrupted run leaves something of each.
    for number in range(10):
        for name, plan in PLANS.items():
            if number < plan.folds:
                start = time.process_time()
                real_fold(name, number)
                print(f"{name}, fold {number}: {time.process_time() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
