"""The report's plots, as SVG images that need no other file."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib.style
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from conformal_torch import plots
from conformal_torch.cli.evaluation import Evaluation, Example
from conformal_torch.cli.intervals import effective_calibration_rows
from conformal_torch.labelsets.interaction import InteractionScore

_STYLE = {
    # Text stays text, so that the browser finds a font for names in any script.
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "text.parse_math": False,
}
_SIZE = (5.0, 3.6)
_GROUPS = 12
_PENALISED_LABELS = 24
_LABEL_SETS = 8
_MOST_LABEL_LINES = 40


@dataclass(frozen=True)
class Image:
    source: str
    """A data URL. Inside an `img` element, nothing in the picture can act on the page."""
    row: str | None = None
    """The id of the row that it shows."""


@dataclass(frozen=True)
class _Plot:
    name: str
    draw: Callable[..., Axes]
    inches: tuple[float, float] = _SIZE
    row: str | None = None


def draw_figures(evaluation: Evaluation) -> dict[str, Image]:
    """Those that apply to this evaluation, by the names that the template knows."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():  # type: ignore[list-item]
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        return {plot.name: _image(plot) for plot in _plots(evaluation)}


def _image(plot: _Plot) -> Image:
    figure = Figure(figsize=plot.inches, layout="constrained")
    plot.draw(ax=figure.add_subplot())
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Image("data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode(), plot.row)


def _plots(evaluation: Evaluation) -> Iterator[_Plot]:
    predictor, alpha = evaluation.predictor, evaluation.alpha
    if evaluation.p_values is not None:
        values, counts = evaluation.p_values
        rows = evaluation.calibration_rows
        if predictor.group_sizes:
            tested = {group.name: group.rows for group in evaluation.by_group}
            rows = max(1, round(effective_calibration_rows(tested, predictor.group_sizes)))
        yield _Plot("levels", partial(plots.coverage_by_level, values, counts=counts, n_calibration=rows, alpha=alpha))

    # Beyond some thousands of rows the sizes are quantiles, and each stands for several rows.
    rows_each = torch.full(evaluation.log_sizes.shape, evaluation.rows / len(evaluation.log_sizes), dtype=torch.float64)
    yield _Plot(
        "sizes", partial(plots.size_distribution, evaluation.log_sizes, unit=evaluation.size.unit, counts=rows_each)
    )

    # The plot's band is for rows that are covered or not, which recall is not.
    if evaluation.by_group and evaluation.rule != "recall":
        groups = evaluation.by_group[:_GROUPS]
        draw = partial(
            plots.coverage_by_group,
            [group.coverage for group in groups],
            [group.name for group in groups],
            counts=[group.rows for group in groups],
            n_calibration=predictor.group_sizes or evaluation.calibration_rows,
            alpha=alpha,
        )
        yield _Plot("groups", draw, (_width_for([group.name for group in groups], 4.4), 1.3 + 0.28 * len(groups)))

    if evaluation.rule == "regression" and len(evaluation.names) > 1:
        yield _Plot("regions", partial(_draw_regions, evaluation), (6.0, 4.6))
    if evaluation.rule == "sets":
        yield from _combinations(evaluation.examples + evaluation.misses)
    if isinstance(predictor.score, InteractionScore):
        draw = partial(plots.penalty_matrix, predictor.score, label_names=evaluation.names, limit=_PENALISED_LABELS)
        width = _width_for(evaluation.names, 5.2)
        yield _Plot("penalties", draw, (width, width - 0.8))


def _width_for(names: list[str], inches: float) -> float:
    """A plot's width with room for these names beside it."""
    return max(_SIZE[0], inches + 0.07 * min(max(map(len, names), default=0), 40))


def _draw_regions(evaluation: Evaluation, ax: Axes) -> Axes:
    for example in evaluation.examples + evaluation.misses:
        plots.regions(example.region, example.target, target_names=evaluation.names, ax=ax)
    return ax


def _combinations(examples: list[Example]) -> Iterator[_Plot]:
    """One row's label sets, for a row that has enough of them to be worth a picture."""

    def interest(example: Example) -> tuple[int, bool]:
        listed = [sorted(member["labels"]) for member in example.answer["sets"]]
        return len(listed), sorted(example.truth) in listed

    example = max(examples, key=interest)
    sets: Any = example.region
    names = list({*example.truth, *(name for member in sets.members(_LABEL_SETS).names(0) for name in member)})
    if example.answer["sets"] and 0 < len(names) <= _MOST_LABEL_LINES:
        draw = partial(plots.label_sets, sets, target=example.target, limit=_LABEL_SETS)
        yield _Plot("combinations", draw, (_width_for(names, 4.0), 1.4 + 0.28 * len(names)), example.id)
