"""Ellipses and boxes over the true values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.region import Region
from conformal_torch.core.settings import whole_number
from conformal_torch.plots import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TRUE, _MISSED = "True value", "Missed"
_ANGLES = np.linspace(0, 2 * np.pi, 80, endpoint=False)
_CORNERS = np.array([[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]])


def regions(
    region: Region,
    target: Array | None = None,
    *,
    dims: tuple[int, int] = (0, 1),
    target_names: Sequence[str] | None = None,
    limit: int = 15,
    label: str | None = None,
    color: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The first `limit` rows' regions as shadows on the two targets `dims`, each joined to its row's true value.

    Ellipsoids are drawn as ellipses, and other regions as their bounding boxes; with one target, as intervals. A miss
    is marked by `contains`, on all the targets, so with more than two it can lie inside its shadow. To compare two
    methods, draw both on one `ax`, each with a `label`.

    >>> import conformal_torch as ct
    >>> score = ct.EllipsoidScore().fit(preds=np.zeros((3, 2)), target=[[1, 1], [-1, 0], [0, -1]])
    >>> len(regions(score.region(np.eye(2), 1.0), np.ones((2, 2))).patches)
    2
    """
    if not isinstance(region, Region):
        raise ValueError(f"region must be what a predictor's predict returns, got {type(region).__name__}")
    limit = whole_number(limit, "limit", 1, None)
    given, matcher = {"target": target}, region._matcher and replace(region._matcher)
    if matcher is not None:
        matcher.match(given, len(region))
        target_names = matcher.names.outputs if target_names is None else target_names
    truth = None if target is None else as_tensor(given["target"], "target")
    if truth is not None and (truth.shape[:1] != (len(region),) or truth.ndim > 2):
        raise ValueError(f"target has shape {tuple(truth.shape)}, but there are {len(region)} regions")
    if hasattr(region, "__getitem__"):
        region, truth = region[:limit], None if truth is None else truth[:limit]
    ends = region.bounds()
    if not ends[0].is_floating_point():
        raise ValueError("regions draws regression regions: for label sets, use plots.label_sets")
    if not len(region):
        raise ValueError("there are no rows to plot")
    lower, upper = (end.cpu().reshape(len(end), -1)[:limit].numpy() for end in ends)
    targets = lower.shape[1]
    names = [f"Target {number}" for number in range(targets)] if target_names is None else list(target_names)
    if len(names) != targets:
        raise ValueError(f"target_names has {len(names)} names, but there are {targets} targets")
    if targets > 1 and (len(dims) != 2 or dims[0] == dims[1] or not all(0 <= dim < targets for dim in dims)):
        raise ValueError(f"dims must be two different targets from 0 to {targets - 1}, got {dims}")

    ax = canvas.axes_or_new(ax, (5.5, 4.8))
    shape = getattr(region, "covariance", None) if targets > 1 else None
    if color is None:
        color = canvas.ORANGE if shape is None and targets > 1 else canvas.BLUE
    low, high = least, most = _plane(lower, dims, -0.3), _plane(upper, dims, 0.3)
    if shape is not None and hasattr(region, "clip"):  # Limits cut an ellipse off, and do not squeeze it.
        low, high = (_plane(end.cpu().reshape(len(end), -1).numpy(), dims) for end in region.clip().bounds())
    drawn = np.flatnonzero((np.isfinite(lower) & np.isfinite(upper) & (lower <= upper)).all(axis=1))
    drawn = drawn[np.isfinite(high[drawn]).all(axis=1)]
    centres = np.full_like(low, np.nan)
    centres[drawn] = (low[drawn] + high[drawn]) / 2
    for row in drawn:
        outline = _CORNERS if shape is None else _unit_ellipse(shape[row].cpu().numpy(), dims)
        points = (centres[row] + outline * (high[row] - low[row]) / 2).clip(least[row], most[row])
        name = canvas.shortened(label) if label and row == drawn[0] else None
        fill = (color, min(0.1, 0.4 / len(drawn)))  # Overlaps stay pale.
        ax.fill(*points.T, edgecolor=color, facecolor=fill, linewidth=1, label=name)
    if len(drawn) < len(low):
        ax.plot([], [], " ", label=f"{len(low) - len(drawn)} empty or unbounded, not drawn")
    if truth is not None:
        covered = region.contains(truth).cpu().numpy()[:limit]
        values = truth.reshape(len(truth), -1)[:limit].cpu().double().numpy()
        known = ~np.isnan(values).any(axis=1)  # With `drop_missing`, a gap is no miss.
        _mark_truth(ax, _plane(values, dims)[known], centres[known], covered[known])
    ax.set_xlabel(canvas.shortened(names[dims[0]]) if targets > 1 else "Row", **canvas.LITERAL)
    ax.set_ylabel(canvas.shortened(names[dims[1] if targets > 1 else 0]), **canvas.LITERAL)
    if targets > 2:
        ax.set_title(f"Shadows on 2 of the {targets} targets", fontsize="medium")
    _legend(ax)
    canvas.open_frame(ax)
    return ax


def _plane(values: np.ndarray, dims: tuple[int, int], row_offset: float = 0.0) -> np.ndarray:
    """The points to draw, `[B, 2]`: the two chosen targets, or the row number and the only target."""
    if values.shape[1] > 1:
        return values[:, list(dims)]
    return np.column_stack([np.arange(len(values)) + row_offset, values[:, 0]])


def _unit_ellipse(covariance: np.ndarray, dims: tuple[int, int]) -> np.ndarray:
    """An ellipsoid's shadow, scaled to touch the unit square: only the two targets' correlation is left to shape it."""
    first, second = dims
    correlation = covariance[first, second] / np.sqrt(covariance[first, first]) / np.sqrt(covariance[second, second])
    half_turn = np.arccos(np.clip(correlation, -1, 1)) / 2
    return np.column_stack([np.cos(_ANGLES + half_turn), np.cos(_ANGLES - half_turn)])


def _mark_truth(ax: Axes, points: np.ndarray, centres: np.ndarray, covered: np.ndarray) -> None:
    ax.plot(*np.stack([centres, points]).transpose(2, 0, 1), color=canvas.GREY, linewidth=0.6)
    if covered.any():
        ax.plot(*points[covered].T, "o", color="black", markersize=3.5, label=_TRUE)
    if not covered.all():
        ax.plot(*points[~covered].T, "X", color=canvas.RED, markersize=7, label=_MISSED)


def _legend(ax: Axes) -> None:
    handles, labels = ax.get_legend_handles_labels()
    # A second method on the same axes repeats the markers. They go last, once.
    entries = dict(sorted(zip(labels, handles, strict=True), key=lambda entry: entry[0] in (_TRUE, _MISSED)))
    if entries:
        for text in ax.legend(entries.values(), entries.keys(), loc="best", fontsize="small").get_texts():
            text.set(**canvas.LITERAL)
