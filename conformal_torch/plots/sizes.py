"""How large the regions are."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from conformal_torch.core.inputs import Array
from conformal_torch.plots import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BINS = 31  # Odd, so that regions of one size get a bar centred on it.
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def size_distribution(
    log_sizes: Array,
    *,
    unit: str = "label sets",
    exact: Array | None = None,
    counts: Array | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A histogram of `region.log_size()`, on a logarithmic axis, with the median and the mean of the finite sizes.

    Use `unit="volume"` for regression. Rows that are not `exact` (see `Region.size`) have their own colour. Empty and
    unbounded regions are counted in the legend. `counts` says how many rows each entry stands for.

    >>> size_distribution(np.log([1, 2, 2, 40])).get_legend().get_texts()[0].get_text()
    'Median 2'
    """
    # In decades rather than on matplotlib's log axis, because a set's size can be beyond the range of floats.
    decades = canvas.numbers(log_sizes, "log_sizes") / math.log(10)
    weights = canvas.row_counts(counts, len(decades))
    known = np.ones(len(decades), dtype=bool) if exact is None else canvas.numbers(exact, "exact") != 0
    if len(known) != len(decades):
        raise ValueError(f"exact has {len(known)} entries, but log_sizes has {len(decades)}")
    ax = canvas.axes_or_new(ax)
    drawn = np.isfinite(decades) & (weights > 0)
    if drawn.any():
        _histogram(ax, decades[drawn], weights[drawn], known[drawn])
    else:
        ax.set(xticks=[], yticks=[])
    for name, value in (("Empty", -math.inf), ("Unbounded", math.inf)):
        if rows := weights[decades == value].sum():
            ax.plot([], [], " ", label=f"{name}: {rows:,.0f} of {weights.sum():,.0f} rows")
    ax.set_xlabel(f"Size of a row's region ({unit})", **canvas.LITERAL)
    ax.set_ylabel("Rows")
    ax.legend(loc="best", frameon=False)
    canvas.open_frame(ax)
    return ax


def _histogram(ax: Axes, decades: np.ndarray, weights: np.ndarray, known: np.ndarray) -> None:
    from matplotlib.ticker import MaxNLocator  # Importing the package must not load matplotlib.

    least, most = decades.min(), decades.max()
    edges = _edges(decades)
    heights = [np.histogram(decades[rows], edges, weights=weights[rows])[0] for rows in (known, ~known)]
    ax.stairs(heights[0], edges, fill=True, color=canvas.BLUE)
    if not known.all():
        ax.stairs(sum(heights), edges, baseline=heights[0], fill=True, color=canvas.ORANGE, label="Estimated")
    order = decades.argsort()
    median = decades[order][weights[order].cumsum().searchsorted(weights.sum() / 2)]
    mean = most + math.log10(np.average(10 ** (decades - most), weights=weights))
    for name, value, style in (("Median", median, "-"), ("Mean", mean, "--")):
        ax.axvline(value, color="black", linewidth=1, linestyle=style, label=f"{name} {_written(value)}")
    if most - least > 2:
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    elif len(edges) <= 10 or edges[-1] - edges[0] < 0.49:  # Only counts have so few or such narrow bins.
        ax.set_xticks(np.log10(np.rint(10 ** edges[: -1 : len(edges) // 7 + 1] + 0.5)))
    else:
        steps = [1, 2, 5] if most - least > 0.8 else [1, 1.5, 2, 3, 5, 7]
        ticks = np.add.outer(np.arange(math.floor(edges[0]), math.ceil(edges[-1]) + 1), np.log10(steps)).ravel()
        ax.set_xticks(ticks[(edges[0] - 0.02 <= ticks) & (ticks <= edges[-1] + 0.02)])
    ax.xaxis.set_major_formatter(lambda value, _: _written(value))
    ax.yaxis.set_major_locator(MaxNLocator(6, integer=True))


def _edges(decades: np.ndarray) -> np.ndarray:
    least, most = decades.min(), decades.max()
    if least >= 0 and most < 4 and np.allclose(10**decades, np.rint(10**decades), rtol=1e-6):
        # Small counts: a bin holds whole numbers, or it would be empty between 1 and 2.
        firsts = np.unique(np.rint(np.logspace(least, most, _BINS, endpoint=False)))
        return np.log10(np.append(firsts, np.rint(10**most) + 1) - 0.5)
    padding = max(0.0, 0.5 - (most - least)) / 2
    return np.linspace(least - padding, most + padding, _BINS + 1)


def _written(decades: float) -> str:
    if -3 <= decades < 6:
        return f"{10**decades:,.0f}" if decades >= 2 else f"{10**decades:.3g}"
    exponent = math.floor(decades + 0.003)  # What would round to 10 × 10ⁿ is written 10ⁿ⁺¹.
    factor = f"{max(1.0, 10 ** (decades - exponent)):.2g}"
    return f"{'' if factor == '1' else factor + ' × '}10{str(exponent).translate(_SUPERSCRIPTS)}"
