"""What the plots share: their axes, their colours, and the way in for users' numbers and text."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from conformal_torch.core.inputs import Array, as_tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
GREY, PALE = "#666666", "#DDDDDD"

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties under which a name such as `$5 to $10` is drawn as written."""

_LONGEST_NAME, _KEPT_START = 40, 12


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (5.5, 4.0)) -> Axes:
    """Returns `ax`, or the axes of a new pyplot figure of `size` inches."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # Only here, so that a caller with axes of its own stays off pyplot.

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def shortened(name: object) -> str:
    """Puts `name` on one line. A long one loses its middle, because related names often differ only at one end."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(name))
    return text if len(text) <= _LONGEST_NAME else f"{text[:_KEPT_START]}…{text[_KEPT_START + 1 - _LONGEST_NAME :]}"


def numbers(values: Array, name: str, ndim: int = 1) -> np.ndarray:
    """Returns `values` as a float64 array of `ndim` dimensions, without NaN."""
    array = as_tensor(values, name).cpu().to_dense().double().numpy()
    if array.ndim != ndim:
        raise ValueError(f"{name} has shape {array.shape}, but must have {ndim} dimension{'s' * (ndim > 1)}")
    if np.isnan(array).any():
        raise ValueError(f"{name} holds NaN: leave out rows whose target is missing")
    return array


def row_counts(counts: Array | None, entries: int) -> np.ndarray:
    """How many rows each entry stands for."""
    weights = np.ones(entries) if counts is None else numbers(counts, "counts")
    if len(weights) != entries or (weights < 0).any():
        raise ValueError(f"counts must be {entries} numbers, none negative")
    if weights.sum() == 0:
        raise ValueError("there are no rows to plot")
    return weights


def open_frame(ax: Axes) -> None:
    """Removes the top and right sides of the frame."""
    ax.spines[["top", "right"]].set_visible(False)
