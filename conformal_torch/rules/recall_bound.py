"""Conformal risk control for the share of a row's true labels that a list misses."""

import bisect
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from conformal_torch.labelsets.checks import Labels

PADDING = -math.inf


def true_costs(outputs: Tensor, labels: Labels) -> Tensor:
    """Gives minus the `outputs` `[B, c]` of each row's true labels, `packed`. They are finite, unlike the padding."""
    # In NumPy, whose masked copies are several times faster than torch's on the CPU.
    return packed(np.nan_to_num(-outputs.cpu().numpy()[labels.on.cpu().numpy()].astype(np.float64)), labels)


def packed(values: np.ndarray, labels: Labels) -> Tensor:
    """Gives one value for each true label as float64 `[B, k]`, padded to the longest row. Unknown rows are NaN."""
    lengths = labels.on.cpu().numpy().sum(axis=1, keepdims=True)
    rows = np.full((len(lengths), lengths.max(initial=labels.unknown is not None)), PADDING)
    rows[np.arange(rows.shape[1]) < lengths] = values
    return labels.mask(torch.from_numpy(rows)).to(labels.on.device)


def recall(costs: Tensor, missed: Tensor) -> Tensor:
    """Gives each row's recall from its `packed` costs and its number of misses. It is NaN where a label is unknown."""
    recalled = 1 - missed.double() / (costs != PADDING).sum(dim=1).clamp(min=1)
    return recalled.masked_fill(costs.isnan().any(dim=1), math.nan)


def joined(batches: Sequence[Tensor]) -> Tensor:
    """Joins `packed` batches of different widths."""
    filled = [batch for batch in batches if len(batch)]
    if not filled:
        return torch.empty(0, 0, dtype=torch.float64, device="cpu")
    width = max(batch.shape[1] for batch in filled)
    return torch.cat([torch.nn.functional.pad(batch, (0, width - batch.shape[1]), value=PADDING) for batch in filled])


def threshold(costs: Tensor, alpha: Fraction) -> float:
    """Gives the lowest threshold at which (Σ missed shares + 1) / (n + 1) ≤ `alpha`, from the true labels' costs."""
    padded = costs.numpy()
    counted = padded != PADDING
    lengths = counted.sum(axis=1)
    # By row length, because a float sum of thirds and sevenths can land on either side of what is allowed.
    by_length = {int(k): np.sort(padded[lengths == k][counted[lengths == k]]) for k in np.unique(lengths) if k}
    allowed = alpha * (len(padded) + 1) - 1
    if allowed < 0:
        return math.inf

    def is_safe(candidate: float) -> bool:
        misses = {k: len(each) - int(each.searchsorted(candidate, "right")) for k, each in by_length.items()}
        return sum(Fraction(count, k) for k, count in misses.items()) <= allowed

    candidates = np.sort(np.concatenate([[-math.inf], *by_length.values()]))
    return float(candidates[bisect.bisect_left(candidates, True, key=is_safe)])
