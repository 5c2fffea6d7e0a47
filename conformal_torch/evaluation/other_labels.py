"""Counts a true label that the model has no output for as missed."""

import numpy as np
import torch

from conformal_torch.core.promise import Outcomes
from conformal_torch.core.rows import Rows


def has_other_labels(rows: Rows) -> np.ndarray:
    """bool `[B]`: marks the rows whose truth no set can hold."""
    return np.zeros(len(rows), bool) if rows.other_labels is None else np.fromiter(map(bool, rows.other_labels), bool)


def counting_other_labels(outcomes: Outcomes, rows: Rows, share: str = "coverage") -> Outcomes:
    """Corrects outcomes that were judged on the model's labels alone. `share` names what they measure."""
    if rows.other_labels is None or share in ("precision", "accepted") or share.startswith("recall_of_"):
        return outcomes
    if not any(rows.other_labels):
        return outcomes
    value, weight = outcomes
    others = torch.tensor(list(map(len, rows.other_labels)), device=value.device)
    known = (rows.target == 1).sum(dim=1).to(value) if share in ("recall", "asserted") else torch.zeros_like(value)
    value = torch.where(others > 0, value * known / (known + others), value)
    return Outcomes(value, weight + others if share == "asserted" else weight)
