"""A fitted joint model of the label combination, as the searches take it and as files store it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.state import State, Storable
from conformal_torch.labelsets import _search
from conformal_torch.labelsets.learned import _catalogue
from conformal_torch.labelsets.pairwise import Interactions
from conformal_torch.labelsets.penalty import Penalty

_UNITS_PER_STEP = round(1 / (_search.UNIT * _catalogue.STEPS_PER_NAT))


class RowModel(_catalogue.Scorer):
    """The part of the model that turns a row of outputs into costs. native/model.h gives the shapes of `arrays`.

    Features are made from `scale` · logit + `shift`, so that their knots suit models of any temperature. A label's log
    odds are `weights` · its features, plus its own `label_weights`; inside a catalogue entry they also get the
    `class_weights` of the entry's size. Costs are negative log odds, in whole steps.
    """

    def __init__(self, probabilities: bool, scale: float, shift: float, arrays: dict[str, np.ndarray]) -> None:
        super().__init__(probabilities, scale, shift, arrays)
        self.probabilities, self.scale, self.shift, self.arrays = probabilities, scale, shift, arrays

    def __reduce__(self) -> tuple:
        # Trainers copy scores and send them to other processes, and the C++ object cannot travel.
        return type(self), (self.probabilities, self.scale, self.shift, self.arrays)


@dataclass(frozen=True)
class JointModel(Storable, kind="joint_model"):
    """A fitted model, which scores a combination by the lower of its base score and its catalogue score, if any.

    The catalogue holds the combinations seen in training. The base score is the row's normaliser and label costs, plus
    `penalty` for pairs, `size_costs`, and `empty_cost` for the empty combination. All are whole numbers of steps.
    """

    rows: RowModel
    penalty: Penalty
    size_costs: Tensor
    """Entry `k` (in nats) is added for the label that joins `k` others, and includes the empty cost from `k` = 1."""
    empty_cost: int
    """Unlike the others, this cost is stored in steps."""

    @property
    def n_entries(self) -> int:
        return len(self.rows.arrays["entry_costs"])

    @cached_property
    def interactions(self) -> Interactions:
        """The base score's costs of pairs and of size, as the pairwise search takes them."""
        return Interactions(self.penalty, size_costs=self.size_costs)

    def catalogue(self, outputs: np.ndarray, workers: int) -> _catalogue.Pass:
        """Prepares the search among the combinations seen in training."""
        return _catalogue.Pass(self.rows, outputs, self.empty_cost, _UNITS_PER_STEP, workers)

    def state(self) -> State:
        return {
            "probabilities": self.rows.probabilities,
            "scale": self.rows.scale,
            "shift": self.rows.shift,
            "arrays": {name: torch.from_numpy(array) for name, array in self.rows.arrays.items()},
            "penalty": self.penalty,
            "size_costs": self.size_costs,
            "empty_cost": self.empty_cost,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        arrays = {name: tensor.cpu().numpy() for name, tensor in state["arrays"].items()}
        rows = RowModel(state["probabilities"], state["scale"], state["shift"], arrays)
        return cls(rows, state["penalty"], state["size_costs"].cpu(), state["empty_cost"])
