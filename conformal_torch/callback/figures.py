"""Sends an evaluation's plots to TensorBoard."""

from collections.abc import Callable
from typing import Any

from pytorch_lightning import Trainer

from conformal_torch.core.errors import warn
from conformal_torch.evaluation.report.figures import summary_plots
from conformal_torch.evaluation.result import Evaluation


def log_figures(trainer: Trainer, evaluation: Evaluation, key: Callable[[str], str]) -> None:
    """Adds each plot that applies, under `key(name)`, to every logger whose experiment has `add_figure`."""
    experiments: list[Any] = [getattr(logger, "experiment", None) for logger in trainer.loggers]
    writers = [experiment for experiment in experiments if hasattr(experiment, "add_figure")]
    if not writers:
        warn("ConformalCallback(plots=True) needs a TensorBoardLogger, and the Trainer has none")
        return
    for name, ax in summary_plots(evaluation):
        for writer in writers:
            writer.add_figure(key(name), ax.figure, global_step=trainer.global_step, close=False)
