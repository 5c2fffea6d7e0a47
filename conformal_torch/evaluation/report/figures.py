"""The report's plots, as SVG images that need no other file."""

import base64
import io
import math
import re
import warnings
from collections.abc import Iterator

import matplotlib.style
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from conformal_torch import plots
from conformal_torch.cli.intervals import effective_calibration_rows
from conformal_torch.evaluation.result import Evaluation
from conformal_torch.labelsets.interaction import InteractionScore

EXAMPLES_SHOWN = 4
"""Of the covered rows and of the misses, before the reader asks for more."""

_STYLE = {
    # Text stays text, so that the browser finds a font for names in any script.
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "text.parse_math": False,
}
_WIDTH, _HEIGHT = 5.0, 3.6
_GROUPS = 12
_PENALISED_LABELS = 24


def draw_figures(evaluation: Evaluation) -> dict[str, str]:
    """Those that apply, by the names that the template knows. Inside an `img`, nothing in them can act on the page."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        return {name: _data_url(ax) for name, ax in _plots(evaluation)}


def calibration_rows(evaluation: Evaluation) -> int:
    """With a threshold for each group, the rows of one calibration that would be as noisy."""
    if not evaluation.predictor.group_sizes:
        return evaluation.calibration_rows
    tested = {group.name: group.rows for group in evaluation.by_group}
    return max(1, round(effective_calibration_rows(tested, evaluation.predictor.group_sizes)))


def size_word(evaluation: Evaluation) -> str:
    if evaluation.rule != "regression":
        return "size"
    return {1: "width", 2: "area"}.get(len(evaluation.names), "volume")


def _axes(width: float = _WIDTH, height: float = _HEIGHT) -> Axes:
    return Figure(figsize=(width, height), layout="constrained").add_subplot()


def _data_url(ax: Axes) -> str:
    svg = io.BytesIO()
    ax.figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})  # type: ignore[union-attr]
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _plots(evaluation: Evaluation) -> Iterator[tuple[str, Axes]]:
    if evaluation.p_values is not None:
        yield "levels", _levels(evaluation, *evaluation.p_values)
    if evaluation.log_sizes.min() < evaluation.log_sizes.max():
        yield "sizes", _sizes(evaluation)
    # The plot's band is for rows that are covered or not, which recall is not.
    if evaluation.by_group and evaluation.rule != "recall":
        yield "groups", _groups(evaluation)
    if evaluation.rule == "regression" and len(evaluation.names) > 1 and evaluation.size.whole_space < 1:
        yield "regions", _regions(evaluation)
    if isinstance(score := evaluation.predictor.score, InteractionScore) and score.weight:
        ax = _penalties(evaluation)
        if ax.images[0].get_array().any():  # type: ignore[union-attr]
            yield "penalties", ax


def _levels(evaluation: Evaluation, p_values: torch.Tensor, counts: torch.Tensor) -> Axes:
    rows = calibration_rows(evaluation)
    return plots.coverage_by_level(p_values, counts=counts, n_calibration=rows, alpha=evaluation.alpha, ax=_axes())


def _sizes(evaluation: Evaluation) -> Axes:
    log_sizes = evaluation.log_sizes
    if evaluation.size.whole_space and evaluation.rule in ("sets", "binary-relevance"):
        # Counted in the legend, because 2^c on the axis would squeeze all other rows into one bar.
        log_sizes = log_sizes.masked_fill(log_sizes > len(evaluation.names) * math.log(2) - 1e-3, math.inf)
    # Beyond some thousands of rows the sizes are quantiles, and each stands for several rows.
    rows_each = torch.full(log_sizes.shape, evaluation.rows / len(log_sizes), dtype=torch.float64)
    unit = size_word(evaluation) if evaluation.rule == "regression" else evaluation.size.unit
    ax = plots.size_distribution(log_sizes, unit=unit, counts=rows_each, ax=_axes())
    ax.set_xlabel(unit.capitalize())
    # The page gives both numbers, from all rows and not from quantiles.
    for text in ax.findobj(Text):
        text.set_text(re.sub(r"^(Median|Mean) .*", r"\1", text.get_text()))
    return ax


def _groups(evaluation: Evaluation) -> Axes:
    groups = evaluation.by_group[:_GROUPS]
    names = [group.name for group in groups]
    ax = plots.coverage_by_group(
        [group.coverage for group in groups],
        names,
        counts=[group.rows for group in groups],
        n_calibration=evaluation.predictor.group_sizes or evaluation.calibration_rows,
        alpha=evaluation.alpha,
        ax=_axes(_width_beside(names, 4.4), 1.2 + 0.32 * len(groups)),
    )
    ax.locator_params(axis="x", nbins=5)
    return ax


def _regions(evaluation: Evaluation) -> Axes:
    ax = _axes(_WIDTH, 4.2)
    for example in evaluation.examples[:EXAMPLES_SHOWN] + evaluation.misses[:EXAMPLES_SHOWN]:
        plots.regions(example.region, example.target, target_names=evaluation.names, ax=ax)
    return ax


def _penalties(evaluation: Evaluation) -> Axes:
    width = _width_beside(evaluation.names, 3.0 + 0.1 * min(len(evaluation.names), _PENALISED_LABELS))
    ax = _axes(width, width - 0.8)
    return plots.penalty_matrix(
        evaluation.predictor.score, label_names=evaluation.names, limit=_PENALISED_LABELS, ax=ax
    )


def _width_beside(names: list[str], inches: float) -> float:
    """A plot's width with room for these names beside it."""
    return max(_WIDTH, inches + 0.07 * min(max(map(len, names), default=0), 40))
