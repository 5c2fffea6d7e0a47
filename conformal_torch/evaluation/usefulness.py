"""Whether the model is useful: how often its best guess is right, and what one achieves with no model."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import marked_cells
from conformal_torch.core.keys import shuffled
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.promise import Outcomes
from conformal_torch.core.region import Region
from conformal_torch.core.rows import Rows
from conformal_torch.labelsets.sets import LabelSets
from conformal_torch.rules.label_boxes import true_labels
from conformal_torch.rules.watching import outputs_of

if TYPE_CHECKING:
    from conformal_torch.evaluation.tally import Tally

LISTED_ROWS = 100_000
"""The fixed list is made from at most this many of a table's first rows."""
_ERROR_LIMITS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)
_Z_90 = 1.2815515655446004
_FEWEST_ROWS = 20
_LEAST_GAIN = 0.05  # As a share of what one achieves with no model.


@dataclass(frozen=True)
class Automation:
    """The share of rows whose best guess could go unchecked, surest first, at one limit on their error."""

    error_limit: float
    share: float


@dataclass(frozen=True)
class FixedList:
    """The most frequent combinations of labels, as one answer for all rows. Each row is left out of its own list."""

    best_guess_right: float
    """How often the most frequent combination is right."""
    size: int
    coverage: float
    """It is below the level if no list reaches that."""


@dataclass(frozen=True)
class TargetError:
    """The root mean squared error of one target's best guess, and that of always guessing the target's mean."""

    name: str
    error: float
    error_without_model: float


@dataclass(frozen=True)
class Usefulness:
    """What the model achieves, apart from any guarantee. `errors` is for regression, and the rest for labels."""

    text: str
    """The finding, in a sentence or two."""
    weakness: str | None
    """A clause that says why the model is of little use, or None if nothing shows that it is."""
    best_guess_right: float | None
    automation: list[Automation]
    fixed_list: FixedList | None
    errors: list[TargetError]


def count_guesses(tally: "Tally", predictor: Predictor, rows: Rows, region: Region) -> None:
    """Adds what `usefulness_of` needs of a batch."""
    if predictor.needs_several_models:
        return
    if predictor.score.task == "labels":
        _count_labels(tally, predictor.score, rows, region)
        return
    center = region.center if hasattr(region, "center") else sum(region.bounds()) / 2
    truth = rows.target.cpu().double().numpy().reshape(len(rows), -1)
    errors = truth - torch.as_tensor(center, device="cpu").numpy().reshape(truth.shape)
    if (known := np.isfinite(errors).all(axis=1)).any():
        truth, errors = truth[known], errors[known]
        moments = [np.full(truth.shape[1], len(truth)), truth.mean(axis=0), truth.var(axis=0), (errors**2).mean(axis=0)]
        tally.target_moments = merged_moments(tally.target_moments, np.stack(moments).tolist())


def merged_moments(one: list[list[float]], other: list[list[float]]) -> list[list[float]]:
    """Joins two sets of rows, each given by every target's count, mean, variance and mean squared error."""
    if not one or not other:
        return one or other
    (rows, *first), (more, *second) = np.array(one), np.array(other)
    share, step = more / (rows + more), np.subtract(second, first)
    mean, variance, error = first + share * step
    return np.stack([rows + more, mean, variance + share * (1 - share) * step[0] ** 2, error]).tolist()


def usefulness_of(tally: "Tally", alpha: float, names: list[str]) -> Usefulness | None:
    """Gives the finding, or None if the tally holds no guesses."""
    if tally.target_moments:
        return _of_targets(np.array(tally.target_moments), names)
    guesses = np.array([sums[2:] for _, sums in sorted(tally.sums.get("guess", {}).items(), reverse=True)])
    if not guesses.any():
        return None
    rows, right = guesses[guesses[:, 0] > 0].cumsum(axis=0).T
    share, worst_error = float(right[-1] / rows[-1]), _upper_bound(1 - right / rows, rows)
    automation = [
        Automation(each, float(rows[worst_error <= each].max(initial=0) / rows[-1])) for each in _ERROR_LIMITS
    ]
    fixed = _fixed_list(np.array([sums[2] for sums in tally.sums.get("combination", {}).values()]), alpha)
    text, weakness = f"The best guess is exactly right in {share:.1%} of rows.", None
    if fixed is not None:
        text += f" With no model, the most frequent combination is right in {fixed.best_guess_right:.1%}."
    plain = -1.0 if fixed is None else fixed.best_guess_right
    if rows[-1] >= _FEWEST_ROWS and share <= plain + 2 * _LEAST_GAIN * min(plain, 1 - plain):
        weakness = "the model hardly beats one fixed answer for all rows"
    elif rows[-1] >= _FEWEST_ROWS and share < 0.5:
        weakness = f"the model's best guess is wrong on {1 - share:.0%} of rows"
    return Usefulness(text, weakness, share, automation, fixed, [])


def _count_labels(tally: "Tally", score: Any, rows: Rows, region: Region) -> None:
    if hasattr(score, "label_probabilities"):
        judge = region if isinstance(region, LabelSets) else score.region(rows.preds, math.inf, features=rows.features)
        # The best score ranks rows almost as well as `label_probabilities`, which takes 10 to 40 times as long.
        best, lowest = (each.cpu() for each in judge._best_guess())
        sureness = -(1e6 * lowest).asinh()
        labels = true_labels(judge, rows.target, best)
        truth, known = labels.on.cpu(), labels.mask(torch.ones_like(sureness), 0.0)
    else:  # The labels are judged one by one.
        outputs, truth = outputs_of(score, rows.preds), rows.target.cpu() == 1
        best, sureness = outputs > 0.5, torch.maximum(outputs, 1 - outputs).prod(dim=1).logit(1e-12)
        known = (truth | (rows.target.cpu() == 0)).all(dim=1).double()
    right, keys = torch.from_numpy((best.numpy() == truth.numpy()).all(axis=1)), _combination_keys(truth)
    for row, others in enumerate(() if rows.other_labels is None else rows.other_labels):
        if others:  # It is on no list of the model's labels, so it gets a key of its own.
            right[row], keys[row] = False, -1 - int(rows.keys[row])
    tally.count("guess", (20 * sureness).round().long(), Outcomes(right.double(), known))
    listed = rows.keys < LISTED_ROWS
    tally.count("combination", keys[listed], Outcomes(known[listed], known[listed]))


def _combination_keys(truth: Tensor) -> Tensor:
    row, label = marked_cells(truth)
    # 52 bits, which JSON readers keep.
    return torch.zeros(len(truth), dtype=torch.int64, device="cpu").index_add(0, row, shuffled(label, 1)) & (2**52 - 1)


def _upper_bound(error: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Wilson's one-sided bound, so that a few lucky rows do not count as automation."""
    half = _Z_90 * np.sqrt((error * (1 - error)).clip(min=0) * rows + _Z_90**2 / 4)
    return (error * rows + _Z_90**2 / 2 + half) / (rows + _Z_90**2)


def _fixed_list(counts: np.ndarray, alpha: float) -> FixedList | None:
    if not counts.sum():
        return None
    counts = np.sort(counts)[::-1]
    shares = counts[counts > 1].cumsum() / counts.sum()
    if not len(shares):
        return FixedList(0.0, len(counts), 0.0)
    # Without one of its rows, the last combination is on the list only if all that are as frequent as it then are.
    least = counts[min(int(np.searchsorted(shares, 1 - alpha - 1e-12)), len(shares) - 1)]
    coverage = float(counts[counts >= least].sum() / counts.sum())
    return FixedList(float(shares[0]), int((counts >= least - 1).sum()), coverage)


def _of_targets(moments: np.ndarray, names: list[str]) -> Usefulness:
    spread, error = np.sqrt(moments[2:])
    errors = [TargetError(*each) for each in zip(names, error.tolist(), spread.tolist(), strict=False)]
    if moments[0, 0] < _FEWEST_ROWS or not (varies := spread > 0).any():
        return Usefulness(
            "The targets vary too little, or the rows are too few, to judge.", None, None, [], None, errors
        )
    ratio = float(np.median(error[varies] / spread[varies]))
    which = "" if len(names) == 1 else "For the median target, "
    text = f"{which}the error of the best guess is {ratio:.2f} times that of always guessing these rows' mean."
    weakness = "the model hardly beats one fixed guess for all rows" if ratio >= 1 - _LEAST_GAIN else None
    return Usefulness(text[0].upper() + text[1:], weakness, None, [], None, errors)
