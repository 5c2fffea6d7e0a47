"""Fills the report's template. Jinja escapes every value, so users' text stays text."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from conformal_torch.cli.findings import size_text
from conformal_torch.cli.intervals import CoverageByChance
from conformal_torch.core.atomic import replacing
from conformal_torch.evaluation.report import wording
from conformal_torch.evaluation.report.figures import EXAMPLES_SHOWN, calibration_rows, draw_figures, size_word
from conformal_torch.evaluation.result import Evaluation, Slice

_WIDEST_CONVINCING = 0.1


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


def write_report(path: str | os.PathLike[str], evaluation: Evaluation) -> None:
    """Replaces `path` only once the page is whole."""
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
        measure="Recall" if evaluation.rule == "recall" else "Coverage",
        size_word=size_word(evaluation),
        examples_shown=EXAMPLES_SHOWN,
        scale_around=Scale.around,
        falls_short=partial(_falls_short, evaluation),
    )
    template = environment.get_template("report.html")
    page = template.render(verdict=_verdict(evaluation), figures=draw_figures(evaluation))
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")


def _verdict(evaluation: Evaluation) -> str:
    least = evaluation.expected[0]
    if evaluation.below_level:
        return "below"
    if evaluation.warnings:
        return "warned"
    if evaluation.coverage < least:
        return "low"
    # A test that hardly any coverage would fail is no evidence.
    return "few" if 1 - evaluation.alpha - least > _WIDEST_CONVINCING else "holds"


def _falls_short(evaluation: Evaluation, rows: Slice, is_group: bool) -> bool:
    """Whether chance gives these rows so low a coverage less than once in 40 times."""
    own = evaluation.predictor.group_sizes if is_group else None
    calibrated_on = own.get(rows.name, 0) if own else calibration_rows(evaluation)
    return rows.coverage < CoverageByChance(rows.rows, calibrated_on, evaluation.alpha).range()[0]
