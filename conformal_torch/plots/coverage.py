"""Measured coverage, beside the range that chance allows."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from conformal_torch.core.chance import range_of_chance
from conformal_torch.core.groups import group_name, group_names
from conformal_torch.core.inputs import Array
from conformal_torch.core.level import exact_alpha
from conformal_torch.core.settings import whole_number
from conformal_torch.plots import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEVEL_STEPS = 200
_BAND = "95% sampling band"


def coverage_by_level(
    p_values: Array,
    *,
    n_calibration: float | None = None,
    alpha: float | None = None,
    counts: Array | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Coverage against the level asked for, from the `[B]` p-values of held-out rows' true targets.

    At each level, a correct predictor is in the band 95% of the time. Give `n_calibration`, or the band leaves out the
    chance in the calibration rows. `alpha` marks one level. `counts` says how many rows each entry stands for.

    >>> coverage_by_level(np.linspace(0.01, 1, 100), n_calibration=99, alpha=0.1).get_xlabel()
    'Coverage asked for (1 − α)'
    """
    values = _shares(p_values, "p_values")
    weights = canvas.row_counts(counts, len(values))
    rows = round(weights.sum())
    marked = [] if alpha is None else [exact_alpha(alpha)]
    steps = _LEVEL_STEPS // 2 + 1 if max(marked, default=0) <= 0.5 else _LEVEL_STEPS
    alphas = sorted({*(Fraction(step, _LEVEL_STEPS) for step in range(1, steps)), *marked})
    asked = np.array([float(1 - level) for level in alphas])
    order = values.argsort()
    missed = np.concatenate([[0], weights[order].cumsum()])
    measured = 1 - missed[values[order].searchsorted(np.array(alphas, dtype=float), side="right")] / missed[-1]
    low, high = np.array([range_of_chance(rows, n_calibration, float(level))[1:] for level in alphas]).T

    ax = canvas.axes_or_new(ax)
    ax.fill_between(asked, low, high, color=canvas.PALE, linewidth=0, label=_BAND)
    ax.plot([asked.min(), 1], [asked.min(), 1], color=canvas.GREY, linewidth=0.8, linestyle="--", label="Promised")
    ax.plot(asked, measured, color=canvas.BLUE, label=f"Measured on {rows:,} rows")
    for level in marked:
        at = alphas.index(level)
        colour = canvas.RED if measured[at] < low[at] else canvas.BLUE
        ax.plot(asked[at], measured[at], "o", color=colour, label=f"{measured[at]:.1%} at α = {float(level):g}")
    ax.set(xlabel="Coverage asked for (1 − α)", ylabel="Coverage measured")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(_percent)
    ax.legend(loc="best", frameon=False, fontsize="small")
    canvas.open_frame(ax)
    return ax


def coverage_by_group(
    covered: Array,
    groups: Array,
    *,
    alpha: float = 0.1,
    n_calibration: int | Mapping[str, int] | None = None,
    counts: Array | None = None,
    limit: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """The `limit` worst groups, from each held-out row's `covered` flag and group.

    `n_calibration` is one number, or `predictor.group_sizes` when each group has its own threshold. Groups below
    their band come first and are marked; by chance, one in forty is. With `counts`, an entry is a mean over rows.

    >>> ax = coverage_by_group([1, 1, 0, 1], ["day", "day", "night", "night"])
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['night (2)', 'day (2)']
    """
    values, level = _shares(covered, "covered"), exact_alpha(alpha)
    weights = canvas.row_counts(counts, len(values))
    whole_number(limit, "limit", 1)
    numbered: dict[str, int] = {}
    group_of_entry = np.array([numbered.setdefault(name, len(numbered)) for name in group_names(groups, len(values))])
    names, rows = list(numbered), np.bincount(group_of_entry, weights)
    present = np.flatnonzero(rows)
    coverage = np.bincount(group_of_entry, weights * values)[present] / rows[present]
    sizes = _calibration_sizes(n_calibration, [names[group] for group in present])
    band = cache(lambda tested, calibrated: range_of_chance(tested, calibrated, alpha)[1:])
    low, high = np.array([band(max(1, round(n)), size) for n, size in zip(rows[present], sizes, strict=True)]).T
    below = coverage < low - 1e-12
    # Not by coverage alone: tiny groups that were unlucky would push out a large one that really fails.
    worst = np.lexsort((coverage, ~below))[:limit]
    shown, coverage, low, high, below = present[worst], coverage[worst], low[worst], high[worst], below[worst]

    ax = canvas.axes_or_new(ax, (6.5, 1.5 + 0.26 * len(shown)))
    ax.use_sticky_edges = False
    places = np.arange(len(shown))
    ax.barh(places, high - low, left=low, height=0.6, color=canvas.PALE, label=_BAND)
    ax.axvline(float(1 - level), color=canvas.GREY, linewidth=0.8, linestyle="--")
    ax.plot(coverage[~below], places[~below], "o", color=canvas.BLUE)
    if below.any():
        ax.plot(coverage[below], places[below], "X", color=canvas.RED, markersize=8, label="Below the band")
    labels = [f"{canvas.shortened(names[group])} ({rows[group]:,.0f})" for group in shown]
    ax.set_yticks(places, labels, **canvas.LITERAL)
    ax.set_ylim(len(shown) - 0.5, -0.5)
    ax.xaxis.set_major_formatter(_percent)
    cut = f", worst {len(shown)} of {len(present):,} groups" if len(shown) < len(present) else ""
    ax.set(xlabel=f"Coverage{cut}", ylabel="Group (rows)")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, fontsize="small", borderaxespad=0)
    canvas.open_frame(ax)
    return ax


def coverage_over_time(
    covered: Array,
    *,
    times: Array | None = None,
    alpha: float = 0.1,
    window: int = 300,
    counts: Array | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The coverage of the `window` rows around each row, from the `[B]` flags of rows in time order.

    `times` are the rows' numbers or dates. With `counts`, an entry is a mean over rows. To compare two predictors, draw
    both on one `ax`, each with a `label`.

    >>> coverage_over_time([1, 1, 1, 0, 0, 1], window=2).lines[-1].get_ydata().tolist()
    [1.0, 1.0, 0.5, 0.0, 0.5]
    """
    values, level = _shares(covered, "covered"), float(1 - exact_alpha(alpha))
    weights = canvas.row_counts(counts, len(values))
    places = np.arange(1, len(values) + 1) if times is None else np.asarray(times)
    if places.shape != values.shape:
        raise ValueError(f"times has shape {places.shape}, but covered has {len(values)} entries")
    rows, hits = (np.concatenate([[0], each.cumsum()]) for each in (weights, weights * values))
    window = min(whole_number(window, "window", 1), int(rows[-1]))
    starts = np.flatnonzero(rows + window <= rows[-1])
    stops = rows.searchsorted(rows[starts] + window)

    ax = canvas.axes_or_new(ax, (8.0, 3.2))
    if not (drawn := len(ax.lines)):
        ax.axhline(level, color=canvas.GREY, linewidth=0.8, linestyle="--")
    colour = (canvas.BLUE, canvas.GREEN, canvas.ORANGE, canvas.RED)[max(drawn - 1, 0) % 4]
    shares = (hits[stops] - hits[starts]) / (rows[stops] - rows[starts])
    name = label and canvas.shortened(label)
    ax.plot(places[(starts + stops - 1) // 2], shares, color=colour, marker="o" * (len(starts) < 20), label=name)
    ax.set(xlabel="Row" if times is None else "Time", ylabel=f"Coverage of {window:,} rows")
    ax.yaxis.set_major_formatter(_percent)
    if label:
        legend = ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)
        for text in legend.get_texts():
            text.set(fontsize="small", **canvas.LITERAL)
    canvas.open_frame(ax)
    return ax


def _calibration_sizes(n_calibration: int | Mapping[str, int] | None, names: list[str]) -> list[int | None]:
    if not isinstance(n_calibration, Mapping):
        return [n_calibration] * len(names)
    sizes = {group_name(group): size for group, size in n_calibration.items()}
    return [sizes.get(name, 0) if sizes else None for name in names]


def _shares(values: Array, name: str) -> np.ndarray:
    shares = canvas.numbers(values, name)
    if ((shares < 0) | (shares > 1)).any():
        raise ValueError(f"{name} must lie between 0 and 1")
    return shares


def _percent(share: float, _position: float) -> str:
    return f"{100 * share:.4g}%" if share < 1 + 1e-9 else ""
