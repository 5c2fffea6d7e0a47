"""Recognises probabilities that are given as logits.

Both kinds of evidence below are minus the log of the chance that logits would lie in [0, 1] as these values do.
`python -m benchmarks.false_refusals` simulates how often real logits are refused: under 1 batch in 10,000.
"""

import math

import numpy as np
import torch

_ENOUGH_EVIDENCE = 12.0
_MOST_ROWS, _MOST_LABELS = 4096, 256  # More would only take longer.


def are_probabilities(outputs: np.ndarray) -> bool:
    """Whether outputs `[B, c]` that all lie in [0, 1] leave no real doubt. One row always leaves doubt."""
    if len(outputs) < 2:
        return False
    values = outputs[:: len(outputs) // _MOST_ROWS + 1, :: outputs.shape[1] // _MOST_LABELS + 1].astype(np.float64)
    return _evidence_of_spread(values) + _evidence_of_place(values) > _ENOUGH_EVIDENCE


def _evidence_of_spread(values: np.ndarray) -> float:
    """Logits that varied this much, this near to 0 or 1, would sometimes cross it."""
    rows, labels = values.shape
    # What a row's labels have in common, or a label's rows, is one draw and not many.
    expected = np.broadcast_to(values.mean(axis=0), values.shape)
    if labels > 1:
        expected = expected + values.mean(axis=1, keepdims=True) - values.mean()
    independent = (rows - 1) * max(labels - 1, 1)
    spread = math.sqrt(np.square(values - expected).sum() / independent)
    if spread < 1e-12:
        return 0.0
    expected = expected.clip(0, 1)
    below, above = torch.special.ndtr(torch.from_numpy(np.stack([-expected, 1 - expected]) / spread)).numpy()
    return -independent * float(np.log(above - below).mean())


def _evidence_of_place(values: np.ndarray) -> float:
    """A label's logits might lie anywhere, and are at least as likely to lie lower as higher."""
    lowest, highest = values.min(axis=0), values.max(axis=0)
    varies = highest > lowest
    room, least_mean = 1 - (highest - lowest)[varies], (values.mean(axis=0) - lowest)[varies]
    chance = np.maximum(room / (2 * (room + least_mean)), 1 / len(values))
    # If all labels move together, each row is a single toss of a coin.
    return min(-float(np.log(chance).sum()), len(values) * math.log(2))
