"""Fills the report's template. Jinja escapes every value, so users' text stays text."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from conformal_torch.core.errors import ConformalWarning
from conformal_torch.evaluation.report import wording
from conformal_torch.evaluation.report.figures import EXAMPLES_SHOWN, draw_figures, size_word
from conformal_torch.evaluation.result import Evaluation, Slice
from conformal_torch.evaluation.sizes import size_text
from conformal_torch.evaluation.verdict import issued_text, verdict_of


@dataclass(frozen=True)
class Scale:
    """Places values along a bar, in percent of its width."""

    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float]) -> "Scale":
        low, high = min(values := list(values)), max(values)
        margin = 0.05 * (high - low) or max(abs(low), 1.0)
        return cls(low - margin, high + margin)

    def __call__(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 1)


def render(evaluation: Evaluation) -> str:
    """Gives the whole page."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = wording.percent, wording.level, wording.number, wording.p_value
    environment.filters.update({each.__name__: each for each in filters}, thousands="{:,}".format)
    environment.filters.update(powers=wording.powers, size=lambda log: wording.powers(size_text(log)))
    environment.globals.update(
        e=evaluation,
        measure=evaluation.measure,
        promise=evaluation.predictor.promise,
        regression=evaluation.predictor.score.task == "regression",
        shortfalls=[] if evaluation.rows else _shortfalls(evaluation),
        issued=issued_text(evaluation),
        size_word=size_word(evaluation),
        examples_shown=EXAMPLES_SHOWN,
        scale_around=Scale.around,
        falls_short=partial(_falls_short, evaluation),
    )
    return environment.get_template("report.html").render(
        verdict=verdict_of(evaluation), sizes=evaluation.size_by_level(), figures=draw_figures(evaluation)
    )


def _shortfalls(evaluation: Evaluation) -> list[str]:
    """Gives the rule's own words on why it decides nothing at this level."""
    with warnings.catch_warnings(record=True, action="always", category=ConformalWarning) as caught:
        evaluation.predictor.threshold(evaluation.alpha)
    return [str(each.message) for each in caught or () if each.category is ConformalWarning]


def _falls_short(evaluation: Evaluation, rows: Slice, is_group: bool) -> bool:
    """Whether chance gives these rows so low a coverage less than once in 40 times."""
    own = evaluation.predictor.group_sizes if is_group else None
    calibrated_on = own.get(rows.name, 0) if own else evaluation.effective_calibration_rows
    tested, factor = rows.rows, evaluation.dependence
    if factor > 1:
        tested, calibrated_on = max(round(tested / factor), 1), calibrated_on / factor
    return rows.coverage < evaluation.predictor.promise.chance(tested, calibrated_on, evaluation.alpha).low
