"""Sends an evaluation's plots to TensorBoard."""

from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure
from pytorch_lightning import Trainer

from conformal_torch import plots
from conformal_torch.callback.evaluation import Evaluation
from conformal_torch.core.errors import warn
from conformal_torch.labelsets.score import LabelScore
from conformal_torch.rules.split_conformal import ConformalPredictor


def log_figures(trainer: Trainer, evaluation: Evaluation, key: Callable[[str], str]) -> None:
    """Adds each plot that applies, under `key(name)`, to every logger whose experiment has `add_figure`."""
    experiments: list[Any] = [getattr(logger, "experiment", None) for logger in trainer.loggers]
    writers = [experiment for experiment in experiments if hasattr(experiment, "add_figure")]
    if not writers:
        warn("ConformalCallback(plots=True) needs a TensorBoardLogger, and the Trainer has none")
        return
    for name, draw in _drawings(evaluation).items():
        figure = Figure(layout="constrained")
        draw(figure.add_subplot())
        for writer in writers:
            writer.add_figure(key(name), figure, global_step=trainer.global_step, close=False)


def _drawings(evaluation: Evaluation) -> dict[str, Callable[[Any], Any]]:
    judge, rows, sizes, alpha = evaluation.judge, evaluation.rows, evaluation.sizes, evaluation.alpha
    drawings: dict[str, Callable[[Any], Any]] = {}
    if isinstance(judge, ConformalPredictor):
        p_values = judge.p_value_of_scores(rows.scores, groups=rows.groups)
        drawings["coverage_by_level"] = lambda ax: plots.coverage_by_level(
            p_values, n_calibration=judge.n_calibration, alpha=alpha, ax=ax
        )
    if sizes is not None:
        counted = isinstance(judge.score, LabelScore) or not isinstance(judge, ConformalPredictor)
        drawings["size_distribution"] = lambda ax: plots.size_distribution(
            sizes.log_size, unit="label sets" if counted else "volume", exact=sizes.exact, ax=ax
        )
    if rows.groups is not None:
        drawings["coverage_by_group"] = lambda ax: plots.coverage_by_group(
            evaluation.covered, rows.groups, alpha=alpha, n_calibration=judge.group_sizes, ax=ax
        )
    return drawings
