"""Fills the report's template. Jinja escapes every value, so users' text stays text."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from conformal_torch.atomic import replacing
from conformal_torch.cli.evaluation import Evaluation
from conformal_torch.cli.findings import size_text
from conformal_torch.cli.report.figures import draw_figures


@dataclass(frozen=True)
class Scale:
    """Places values along a bar, in percent of its width."""

    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float]) -> "Scale":
        low, high = min(values := list(values)), max(values)
        margin = 0.05 * (high - low) or 1.0
        return cls(low - margin, high + margin)

    def __call__(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 1)


def percent(share: float) -> str:
    """Never 100% or 0% by rounding alone."""
    return ">99.9%" if 0.9995 <= share < 1 else "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def write_report(path: str | os.PathLike[str], evaluation: Evaluation) -> None:
    """Replaces `path` only once the page is whole."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent=percent,
        level=lambda alpha: f"{100 * (1 - alpha):.6g}%",
        size=size_text,
        thousands="{:,}".format,
        number=lambda value: f"{value:,.0f}" if 1e5 <= abs(value) < 1e12 else f"{value:.5g}",
    )
    environment.globals["scale_around"] = Scale.around
    page = environment.get_template("report.html").render(e=evaluation, figures=draw_figures(evaluation))
    with replacing(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")
