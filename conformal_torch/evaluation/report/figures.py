"""The report's plots, as SVG images that need no other file."""

import base64
import io
import math
import re
import warnings
from collections.abc import Iterator

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from conformal_torch import plots
from conformal_torch.core.inputs import Array
from conformal_torch.evaluation.result import Evaluation
from conformal_torch.plots import canvas

EXAMPLES_SHOWN = 4
"""How many covered rows and misses are shown before the reader asks for more."""

_STYLE = {
    # Text stays text, so that the browser finds a font for names in any script.
    "svg.fonttype": "none",
    "date.converter": "concise",
    "svg.hashsalt": "report",
    "text.parse_math": False,
}
_WIDTH, _HEIGHT = 5.0, 3.6
_GROUPS = 12
_PENALISED_LABELS = 24


def draw_figures(evaluation: Evaluation) -> dict[str, str]:
    """Draws the plots that apply, by name. Inside an `img`, nothing in them can act on the page."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        return {name: _data_url(ax) for name, ax in _plots(evaluation)}


def size_word(evaluation: Evaluation) -> str:
    """Names the size of one region."""
    if evaluation.size.unit != "volume":
        return "size"
    return {1: "width", 2: "area"}.get(len(evaluation.names), "volume")


def _axes(width: float = _WIDTH, height: float = _HEIGHT) -> Axes:
    return Figure(figsize=(width, height), layout="constrained").add_subplot()


def _data_url(ax: Axes) -> str:
    svg = io.BytesIO()
    ax.figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})  # type: ignore[union-attr]
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def summary_plots(evaluation: Evaluation) -> Iterator[tuple[str, Axes]]:
    """Draws the plots of coverage and size that apply, each on a figure of its own."""
    if evaluation.p_values is not None:
        yield "coverage_by_level", _levels(evaluation, *evaluation.p_values)
    if len(evaluation.sizes.rows):
        yield "size_distribution", _sizes(evaluation)
    if evaluation.by_group:
        yield "coverage_by_group", _groups(evaluation)


def _plots(evaluation: Evaluation) -> Iterator[tuple[str, Axes]]:
    yield from summary_plots(evaluation)
    if len(evaluation.by_period) > 1:
        yield "coverage_over_time", _over_time(evaluation)
    score = evaluation.predictor.score
    if score.task == "regression" and len(evaluation.names) > 1 and evaluation.size.whole_space < 1:
        yield "regions", _regions(evaluation)
    if score.penalises_pairs:
        ax = _penalties(evaluation)
        if ax.images[0].get_array().any():  # type: ignore[union-attr]
            yield "penalties", ax


def _levels(evaluation: Evaluation, p_values: Array, counts: Array) -> Axes:
    # Rows that depend on their neighbours count less, which widens the band.
    rows, counts = evaluation.effective_calibration_rows, counts / evaluation.dependence
    rows = rows if evaluation.dependence == 1 else rows / evaluation.dependence
    ax = plots.coverage_by_level(p_values, counts=counts, n_calibration=rows, alpha=evaluation.alpha, ax=_axes())
    for text in ax.findobj(Text):
        text.set_text(re.sub(r"^Measured on .*", f"Measured on {evaluation.rows:,} rows", text.get_text()))
    return ax


def _over_time(evaluation: Evaluation) -> Axes:
    ax, unit, replay = _axes(2 * _WIDTH, 3.0), evaluation.timeline.unit, evaluation.replay

    def on_axis(places: np.ndarray) -> np.ndarray:
        return places.astype("datetime64[s]") if unit == "date" else places

    lines = {"As calibrated": evaluation.timeline} | ({"If updated": replay.timeline} if replay else {})
    if period := evaluation.bad_period:
        ends = on_axis(np.array([period.first, period.last]))
        ax.axvspan(*ends, color=canvas.RED, alpha=0.1, linewidth=0, label="Bad period")
    for label, timeline in lines.items():
        places, shares, rows = timeline.curve()
        window = max(evaluation.rows // 15, 50)
        plots.coverage_over_time(
            shares.clip(0, 1),
            times=on_axis(places),
            alpha=evaluation.alpha,
            window=window,
            counts=rows,
            label=label,
            ax=ax,
        )
    ax.set(xlabel=unit.capitalize(), ylabel=f"{evaluation.measure} of {window:,} rows")
    return ax


def _sizes(evaluation: Evaluation) -> Axes:
    (log_size, exact, rows), unit = evaluation.sizes, evaluation.size.unit
    if evaluation.size.whole_space and evaluation.names and unit == "label combinations":
        # Counted in the legend, because 2^c on the axis would squeeze all other rows into one bar.
        log_size = log_size.masked_fill(log_size > len(evaluation.names) * math.log(2) - 1e-3, math.inf)
    unit = size_word(evaluation) if unit == "volume" else unit
    ax = plots.size_distribution(log_size, unit=unit, exact=exact, counts=rows, ax=_axes())
    ax.set_xlabel(unit.capitalize())
    # The evaluation gives both numbers, and counts the rows that the plot leaves out.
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
