"""Label sets, and the penalties on pairs of labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.score import Score
from conformal_torch.core.settings import whole_number
from conformal_torch.labelsets.checks import checked_names
from conformal_torch.labelsets.members import Members
from conformal_torch.labelsets.penalty import Penalty
from conformal_torch.labelsets.sets import LabelSets
from conformal_torch.plots import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_COLUMNS = 40


def label_sets(
    sets: LabelSets, row: int = 0, *, target: Array | None = None, limit: int = 12, ax: Axes | None = None
) -> Axes:
    """The `limit` best label sets of one `row` of a prediction, as a combination matrix.

    `target` is that row's true labels, `[c]`, or all rows', `[B, c]`. The title gives the size of the whole set.
    """
    if not isinstance(sets, LabelSets):
        raise ValueError(f"label_sets draws the LabelSets that ConformalPredictor predicts, got {type(sets).__name__}")
    limit = whole_number(limit, "limit", 1, None)
    if not -len(sets) <= row < len(sets):
        raise ValueError(f"row is {row}, but there are {len(sets)} rows")
    one = sets[row]
    members, size = one.members(limit=limit), one.size()
    if target is not None:
        target = as_tensor(target, "target").to_dense()
        target = target[row] if target.ndim == 2 and len(target) == len(sets) else target
    ax = _combinations(members, _names(one.label_names, members[0].shape[1]), target, ax)
    listed, total = len(members[0]), float(size.log_size.exp())
    if members.complete[0]:
        title = f"All {listed} label sets" if listed > 1 else ["No label set is plausible", "One label set"][listed]
    else:
        hedge = "" if size.exact[0] else "about " if size.standard_error.isfinite()[0] else "at least "
        count = f"{total:,.0f}" if total < 1e9 else f"1e{float(size.log_size) / np.log(10):.0f}"
        title = f"{listed} best of {hedge}{count} label sets"
    if target is not None and not one.contains(target[None])[0]:
        title += "; the truth is missed"
    elif target is not None and not (members[0].cpu() == target.cpu()).all(dim=1).any():
        title += "; the truth is among the rest"
    ax.set_title(title, fontsize="medium")
    return ax


def _combinations(members: Members, names: list[str], target: Tensor | None, ax: Axes | None) -> Axes:
    """Draws a matrix with a column for each of one row's `members`, and a line for each label that any of them has.

    The true labels, `target` `[c]`, are highlighted, in a column of their own if they are no member.
    """
    columns = members[0].cpu().numpy()
    if len(columns) > _MOST_COLUMNS:
        raise ValueError(f"{len(columns)} label sets are too many to read: plot at most {_MOST_COLUMNS}")
    captions = [str(rank + 1) for rank in range(len(columns))]
    if members.has_p_values:
        captions = [f"{value:.2f}".removeprefix("0") for value in members.p_values(0).tolist()]
    is_truth = np.zeros(len(columns), dtype=bool)
    if target is not None:
        truth = canvas.numbers(target, "target") != 0
        if len(truth) != len(names):
            raise ValueError(f"target has {len(truth)} labels, but the members have {len(names)}")
        is_truth = (columns == truth).all(axis=1)
        if not is_truth.any():
            columns, is_truth = np.vstack([columns, truth]), np.append(is_truth, True)
            captions.append("")
    # Frequent labels first, so the certain ones form the top lines; then in order of first use.
    used = np.flatnonzero(columns.any(axis=0))
    if len(used):
        used = used[np.lexsort((columns[:, used].argmax(axis=0), -columns[:, used].sum(axis=0)))]

    ax = canvas.axes_or_new(ax, (3.2 + 0.36 * len(columns), 1.4 + 0.28 * min(len(used), 80)))
    across, down = np.indices((len(columns), len(used)))
    ax.scatter(across, down, s=22, color=canvas.PALE, linewidths=0)
    for place, column in enumerate(columns):
        lines = np.flatnonzero(column[used])
        colour = canvas.GREEN if is_truth[place] else canvas.BLUE
        ax.plot(np.full(len(lines), place), lines, "o-", color=colour, markersize=7, linewidth=1.5)
        if not len(lines):
            captions[place] += "\nnone"
        if is_truth[place]:
            ax.axvspan(place - 0.45, place + 0.45, color=colour, alpha=0.15, linewidth=0, zorder=0)
            captions[place] += "\ntruth"
    ax.set_xticks(range(len(columns)), captions, fontsize="small")
    ax.set_yticks(range(len(used)), [canvas.shortened(names[label]) for label in used], **canvas.LITERAL)
    ax.set(xlim=(-0.6, max(len(columns), 1) - 0.4), ylim=(max(len(used), 1) - 0.5, -0.5))
    ax.set_xlabel("Label sets, best first" + (", with p-values" if members.has_p_values else ""))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return ax


def penalty_matrix(
    mu: Any, *, label_names: Sequence[str] | None = None, limit: int = 40, ax: Axes | None = None
) -> Axes:
    """A heat map of μ, from a fitted `InteractionScore` or a `[c, c]` matrix. Dark pairs are penalised.

    Of more than `limit` labels it shows those whose penalties vary most from partner to partner.

    >>> penalty_matrix([[0, 1], [1, 0]], label_names=["day", "night"]).images[0].get_array().tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    limit = whole_number(limit, "limit", 1, None)
    if isinstance(mu, Score):
        penalty = getattr(mu, "penalty", None)
        if not isinstance(penalty, Penalty):
            raise ValueError(f"this {type(mu).__name__} has no mu: pass a fitted InteractionScore, or a matrix")
        label_names = mu.label_names if label_names is None else label_names
    else:
        penalty = Penalty.from_matrix(mu)
    names = _names(label_names, len(penalty))
    shown = _variances(penalty).argsort(descending=True, stable=True)[:limit].sort().values
    values = penalty.dense(shown).numpy()

    ax = canvas.axes_or_new(ax, (7.5, 6.5))
    image = ax.imshow(values, cmap="Blues", vmin=0, vmax=values.max() or 1, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="Penalty μ", shrink=0.7)
    ticks = [canvas.shortened(names[label]) for label in shown.tolist()]
    size = "small" if len(shown) <= 20 else "x-small"
    ax.set_xticks(range(len(shown)), ticks, rotation=90, fontsize=size, **canvas.LITERAL)
    ax.set_yticks(range(len(shown)), ticks, fontsize=size, **canvas.LITERAL)
    ax.tick_params(length=0)
    if len(shown) < len(names):
        ax.set_title(f"The {len(shown)} of {len(names):,} labels whose penalties vary most", fontsize="medium")
    return ax


def _variances(penalty: Penalty) -> Tensor:
    """The variance of each line of μ, found without making it dense."""
    listed = penalty.starts.diff()
    values = (
        penalty.values if len(penalty.values) else torch.zeros(len(penalty.others), dtype=torch.float64, device="cpu")
    )
    lines = torch.repeat_interleave(listed)
    first, second = (
        (penalty.diagonal**power + penalty.rest**power * (len(penalty) - 1 - listed)).index_add(0, lines, values**power)
        / len(penalty)
        for power in (1, 2)
    )
    return second - first**2


def _names(label_names: Sequence[str] | None, labels: int) -> list[str]:
    return checked_names(label_names, labels) or [f"label {label}" for label in range(labels)]
