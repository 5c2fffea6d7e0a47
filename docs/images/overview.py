"""Draws the README's picture from real data: `python -m docs.images.overview`."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

import conformal_torch as ct
from benchmarks.data import data_folder
from benchmarks.forests import real_fold
from conformal_torch import plots

PICTURE = Path(__file__).with_suffix(".png")
_BUILDINGS = 10


def draw_papers(sets_ax: Axes, coverage_ax: Axes) -> None:
    data = np.load(data_folder() / "logits" / "arxiv.npz")
    score = ct.LearnedInteractionScore(label_names=data["label_names"])
    score.fit(preds=data["tune_logits"], target=data["tune_labels"], train_target=data["train_labels"])
    predictor = ct.ConformalPredictor(score).calibrate(data["calibration_logits"], data["calibration_labels"])
    logits, labels = data["test_logits"], data["test_labels"]
    sets = predictor.predict(logits)
    # The first paper that shows the point: its best guess is wrong, and a set that fits the page holds the truth.
    sizes = sets.count().value.numpy()
    wrong = predictor.scores(logits, labels) > score.lowest(logits)
    row = int(np.argmax((wrong & sets.contains(labels)).numpy() & (sizes >= 7) & (sizes <= 9)))
    plots.label_sets(sets, row, target=labels, ax=sets_ax)
    sets_ax.set_title("Label sets for one arXiv paper")
    p_values = predictor.p_value(logits, labels)
    plots.coverage_by_level(p_values, n_calibration=predictor.n_calibration, alpha=0.1, ax=coverage_ax)
    coverage_ax.set_title("Coverage on held-out papers")


def draw_buildings(ax: Axes) -> None:
    fold = real_fold("enb", 0)
    by_load = fold.test.preds[:, 0].argsort()
    rows = [part[len(part) // 2] for part in np.array_split(by_load, _BUILDINGS)]
    names = ["Heating load, standardised", "Cooling load, standardised"]
    for label, score in (("Boxes", ct.CopulaScore()), ("Ellipsoids", ct.EllipsoidScore(ct.LocalCovariance()))):
        predictor = ct.ConformalPredictor(score.fit(**vars(fold.fit))).calibrate(**vars(fold.calibration))
        regions = predictor.predict(fold.test.preds[rows], features=fold.test.features[rows])
        plots.regions(regions, fold.test.target[rows], target_names=names, label=label, ax=ax)
    ax.set_title(f"Regions for {_BUILDINGS} buildings")


def main() -> None:
    figure = Figure(figsize=(12, 3.7), dpi=130, layout="constrained")
    sets_ax, regions_ax, coverage_ax = figure.subplots(1, 3, gridspec_kw={"wspace": 0.07})
    draw_papers(sets_ax, coverage_ax)
    draw_buildings(regions_ax)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    # A palette makes the file a third of the size.
    Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").quantize(255).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
