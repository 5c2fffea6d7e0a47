"""The review queue: for each row, what a person needs to work through it, and nothing that only a program reads."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Decimal
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.columns import Column
from conformal_torch.core.region import Region
from conformal_torch.core.request import Request
from conformal_torch.core.rows import Rows

_DIGITS_OF_THE_WIDTH, _DIGITS_WITHOUT_A_WIDTH = 4, 6
_LEAST_DOUBT = 0.05


@dataclass(frozen=True)
class QueueRequest(Request):
    """A request whose fields are those of the queue. A region that decides says so by its bool `accepted`."""

    def answer_columns(self, rows: Rows, region: Region) -> dict[str, Column]:
        if self.predictor.score.task != "labels":
            return _rounded_ranges(Region.columns(region, self.options))
        names, (certain, possible) = self.options.names, (each.cpu() for each in region.bounds())
        probabilities, best, chance_of_best = self._beliefs(rows, region, certain, possible)
        accepted = getattr(region, "accepted", certain.new_zeros(len(region))).cpu()
        priority = (100 * (1 - chance_of_best)).round().clamp(min=1).long().masked_fill(accepted, 0)
        doubtful = possible ^ certain  # In an empty box, a label is certain and yet not possible.
        if hasattr(region, "label_probabilities"):  # A set that lacks its best guess is empty, and settles nothing.
            doubt = probabilities.minimum(1 - probabilities)
            is_empty = ~region.contains(best).cpu()[:, None]
            doubtful |= is_empty & (doubt >= doubt.amax(dim=1, keepdim=True).clamp(max=_LEAST_DOUBT))
        return {
            "decision": Column(str, ["accept" if each else "review" for each in accepted.tolist()]),
            "priority": Column.of(priority),
            "best_guess": _likeliest_first(best, probabilities, names),
            "check": _likeliest_first(doubtful & ~accepted[:, None], probabilities, names),
        }

    def _beliefs(self, rows: Rows, region: Any, certain: Tensor, possible: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gives each label's probability, the best guess, and the chance that it is right. None is a promise."""
        if hasattr(region, "label_probabilities"):
            found = region.label_probabilities()
            return found.probabilities.cpu(), found.best.cpu(), found.best_probability.cpu()
        if (probabilities := getattr(region, "probabilities", None)) is None:
            outputs = rows.preds.double().reshape(certain.shape)
            probabilities = outputs.sigmoid() if self.predictor.score.inputs == "logits" else outputs
        probabilities = probabilities.cpu()
        best = torch.where(certain == possible, certain, probabilities > 0.5)
        return probabilities, best, torch.where(best, probabilities, 1 - probabilities).prod(dim=1)


def _likeliest_first(on: Tensor, probabilities: Tensor, names: list[str]) -> Column:
    rows, labels = on.numpy().nonzero()
    ordered = labels[np.lexsort((-probabilities.numpy()[rows, labels], rows))]
    by_row = np.split(ordered, rows.searchsorted(np.arange(1, len(on))))[: len(on)]
    return Column([str], [[names[label] for label in each.tolist()] for each in by_row])


def _rounded_ranges(columns: dict[str, Column]) -> dict[str, Column]:
    """Keeps the digits that matter in each range. The ends are rounded outwards, so no coverage is lost."""
    roundings = {"center": ROUND_HALF_EVEN, "lower": ROUND_FLOOR, "upper": ROUND_CEILING}
    ends = list(zip(columns["lower"].values, columns["upper"].values, strict=True))
    rounded = {}
    for field, rounding in roundings.items():
        values = [
            {name: _rounded(value, lower[name], upper[name], rounding) for name, value in row.items()}
            for row, (lower, upper) in zip(columns[field].values, ends, strict=True)
        ]
        rounded[field] = Column(columns[field].type, values)
    return rounded | {"empty": columns["empty"]}


def _rounded(value: float | None, lower: float | None, upper: float | None, rounding: str) -> float | None:
    if not value:
        return value
    if lower is not None and upper is not None and 0 < upper - lower < math.inf:
        last_digit = Decimal(upper - lower).adjusted() + 1 - _DIGITS_OF_THE_WIDTH
    else:
        last_digit = Decimal(value).adjusted() + 1 - _DIGITS_WITHOUT_A_WIDTH
    # From the shortest decimal that gives this float, so that 0.1 does not become 0.1001.
    return float(Decimal(repr(value)).quantize(Decimal(1).scaleb(last_digit), rounding)) + 0.0
