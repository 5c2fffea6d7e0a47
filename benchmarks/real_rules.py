"""Recall control, binary relevance and cross-conformal prediction on real data: `python -m benchmarks.real_rules`."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import RidgeCV

import conformal_torch as ct
from benchmarks.data import data_folder
from benchmarks.label_data import load_task
from benchmarks.printing import print_table, rounded

ALPHA = 0.1
LABEL_SETS = ("arxiv", "asrs")
SMALL_SETS = ("enb", "jura", "residential_building")
ROWS, TEST_ROWS, CALIBRATION_ROWS, FOLDS, DRAWS = 100, 100, 30, 10, 60


def recall_rows() -> Iterator[list[str]]:
    for name in (*LABEL_SETS, "delicious"):
        task = load_task(name)
        predictor = ct.RecallPredictor().calibrate(*task.calibration)
        for alpha in (0.05, 0.1, 0.2):
            lists = predictor.predict(task.test.logits, alpha=alpha)
            recall, listed = lists.recall(task.test.labels), lists.possible.sum(dim=1).double()
            whole = lists.contains(task.test.labels).double()
            yield [name, f"{alpha}", f"{recall.mean():.3f}", f"{whole.mean():.3f}", f"{listed.mean():.1f}"]


def binary_relevance_rows() -> Iterator[list[str]]:
    for name in LABEL_SETS:
        task = load_task(name)
        boxes = ct.BinaryRelevancePredictor().calibrate(*task.calibration).predict(task.test.logits, alpha=ALPHA)
        covered, undecided = boxes.contains(task.test.labels), (boxes.possible & ~boxes.certain).sum(dim=1)
        size = float(boxes.log_size().median().exp())
        yield [name, f"{covered.double().mean():.3f}", f"{undecided.median()}", rounded(size, 2)]


def trained(features: np.ndarray, target: np.ndarray) -> tuple[RidgeCV, ct.Score]:
    """Ridge regression, and a box score fitted on its leave-one-out errors."""
    model = RidgeCV(np.logspace(-2, 2, 5), store_cv_results=True).fit(features, target)
    errors = np.sqrt(model.cv_results_[:, :, list(model.alphas).index(model.alpha_)])
    return model, ct.CopulaScore().fit(preds=0 * errors, target=errors)


def small_data_regions(features: np.ndarray, target: np.ndarray, new: np.ndarray) -> dict[str, ct.Region]:
    held_out, folds = np.arange(ROWS) < CALIBRATION_ROWS, np.arange(ROWS) % FOLDS
    model, score = trained(features[~held_out], target[~held_out])
    split = ct.ConformalPredictor(score).calibrate(model.predict(features[held_out]), target[held_out])
    models, scores = zip(*(trained(features[folds != k], target[folds != k]) for k in range(FOLDS)), strict=True)
    out_of_fold = np.stack([each.predict(features) for each in models])[folds, np.arange(ROWS)]
    cross = ct.CrossConformalPredictor(scores).calibrate(out_of_fold, target, folds=folds)
    return {
        "split": split.predict(model.predict(new), alpha=ALPHA),
        "cross-conformal": cross.predict([each.predict(new) for each in models], alpha=ALPHA),
    }


def small_data_rows() -> Iterator[list[str]]:
    for name in SMALL_SETS:
        table = pd.read_csv(data_folder() / "regression" / f"{name}.csv.gz")
        table = (table - table.mean()) / table.std()  # One fixed unit, so that the draws' volumes can be compared.
        is_target = table.columns.str.startswith("target_")
        features, target = table.loc[:, ~is_target].to_numpy(), table.loc[:, is_target].to_numpy()
        random, coverage, volumes = np.random.default_rng(0), defaultdict(list), defaultdict(list)
        for _ in range(DRAWS):
            known, new = np.split(random.permutation(len(table))[: ROWS + TEST_ROWS], [ROWS])
            for method, region in small_data_regions(features[known], target[known], features[new]).items():
                coverage[method].append(float(region.contains(target[new]).double().mean()))
                volumes[method].append(float(region.log_size().exp().median()))
        for method, shares in coverage.items():
            low, median, high = map(rounded, np.quantile(volumes[method], [0.1, 0.5, 0.9]))
            yield [name, method, f"{np.mean(shares):.3f}", f"{np.std(shares):.3f}", median, f"{low} to {high}"]


def main() -> None:
    torch.set_num_threads(1)
    print_table("Recall control", ["Set", "α", "Recall", "All labels listed", "Labels a list"], recall_rows())
    print_table(
        "Binary relevance",
        ["Set", "Coverage", "Undecided labels, median", "Label sets, median"],
        binary_relevance_rows(),
    )
    print_table(
        "Small data",
        ["Set", "Method", "Coverage", "Its deviation between draws", "Box volume, median", "Middle 80% of draws"],
        small_data_rows(),
    )


if __name__ == "__main__":
    main()
