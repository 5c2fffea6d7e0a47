"""What a rule promises, in the terms that an evaluation needs to check it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from conformal_torch.core.chance import Chance, range_of_chance
from conformal_torch.core.inputs import Array, marked_cells

if TYPE_CHECKING:
    from conformal_torch.core.region import Region, Size


class Outcomes(NamedTuple):
    """How each row fared, as float64 `[B]`. A promise says that the weighted mean of `value` is at least 1 − α."""

    value: Tensor
    """The share of the row that was right, from 0 to 1."""
    weight: Tensor
    """How much the row counts. It is 0 for a row that the promise does not speak of."""

    @classmethod
    def of(cls, value: Tensor, weight: Tensor | float = 1.0) -> "Outcomes":
        """Makes outcomes in which a row whose `value` is NaN, as for a missing target, does not count."""
        return cls(value.double().nan_to_num(), (~value.isnan()).double() * weight)


class SideShare(NamedTuple):
    """A share that matters beside a rule's main promise, such as the coverage of the rows that it defers."""

    title: str
    """What a person reads, such as `Deferred rows covered`."""
    outcomes: Outcomes
    alpha: float | None = None
    """The share is promised to be at least 1 − `alpha` on average. With None, nothing is promised of it."""


@dataclass(frozen=True)
class Promise:
    """A promise that some share is at least 1 − α. By default it is the share of rows whose region holds the truth."""

    name: str = "coverage"
    """What the share is called."""
    statement: str | None = None
    """The promise as a clause for the report, with `{level}` for the percentage. None words it as coverage."""
    unit: str | None = None
    """What `size` counts. None stands for label combinations, or for volume in regression."""
    answer: str | None = None
    """What one row's answer is called. None stands for a set, or for a region in regression."""
    without_rows: str | None = None
    """What too few calibration rows lead to, as a clause. None stands for regions that are the whole space."""

    def outcomes(self, region: "Region", target: Array) -> Outcomes:
        """Says how each row of `region` fared against its `target`."""
        covered = region.contains(target)
        if covered.ndim != 1:
            raise ValueError(f"target must have one output a row, but has {covered.shape[1]} candidates a row")
        known = region.known(target) if region.drop_missing else torch.ones_like(covered)
        return Outcomes(covered.double(), known.double().to(covered.device))

    def label_outcomes(self, region: "Region", target: Tensor, outcomes: Outcomes) -> tuple[Tensor, Outcomes]:
        """Gives label numbers, and an outcome for each. By default every true label shares the outcome of its row."""
        row, label = marked_cells(target)
        return label, Outcomes(outcomes.value[row], outcomes.weight[row])

    def size(self, region: "Region") -> "Size":
        """Measures each row's answer in `unit`."""
        return region.quick_size()

    def size_unit(self, task: str) -> str:
        """Names what `size` counts for a score of this task."""
        return self.unit or ("label combinations" if task == "labels" else "volume")

    def chance(self, rows: int, calibration_rows: float, alpha: float) -> Chance:
        """Gives the range in which the share measured on `rows` rows lies by chance when the promise holds."""
        return range_of_chance(rows, calibration_rows, alpha)
