"""A fitted joint model of the label combination, as the searches take it and as files store it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.state import State, Storable
from conformal_torch.labelsets import _search
from conformal_torch.labelsets.learned import _catalogue
from conformal_torch.labelsets.learned.combinations import Combinations
from conformal_torch.labelsets.pairwise import Interactions, PairwiseSearch
from conformal_torch.labelsets.penalty import Penalty

_UNITS_PER_STEP = round(1 / (_search.UNIT * _catalogue.STEPS_PER_NAT))


@dataclass(frozen=True)
class RowModel:
    """Turns a row of outputs into costs. native/model.h gives the shapes of `arrays`.

    A label's log odds are `weights` · its features, plus its own `label_weights`; inside a catalogue entry they also
    get the `class_weights` of the entry's size. Costs are negative log odds, in whole steps.
    """

    probabilities: bool
    scale: float
    shift: float
    """Features are made from `scale` · logit + `shift`, so that their knots suit models of any temperature."""
    arrays: dict[str, np.ndarray]
    native: _catalogue.Scorer = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "native", _catalogue.Scorer(self.probabilities, self.scale, self.shift, self.arrays))

    def __reduce__(self) -> tuple:
        # Trainers copy scores and send them to other processes, and `native` cannot travel.
        return type(self), (self.probabilities, self.scale, self.shift, self.arrays)

    def features(self, outputs: np.ndarray, wanted: Combinations) -> np.ndarray:
        """float32 `[len(wanted.labels), FEATURES]`, for some labels in each row."""
        features = np.empty((len(wanted.labels), _catalogue.FEATURES), np.float32)
        self.native.features(outputs, wanted.starts, wanted.labels, features)
        return features

    def log_odds(self, outputs: np.ndarray) -> np.ndarray:
        """float32 `[B, c]`."""
        gains, floors = np.empty(outputs.shape, np.int64), np.empty(len(outputs), np.int64)
        _catalogue.Pass(self.native, outputs, gains, floors, 0, 1, 1).costs()
        return gains.astype(np.float32) / -_catalogue.STEPS_PER_NAT

    def summaries(self, outputs: np.ndarray) -> np.ndarray:
        """float32 `[B, SUMMARIES]`: what the normaliser is made of."""
        summaries = np.empty((len(outputs), _catalogue.SUMMARIES), np.float32)
        self.native.summaries(outputs, summaries)
        return summaries

    def find(self, combinations: Combinations) -> np.ndarray:
        """The catalogue entry of each combination, or −1."""
        return self.native.find(combinations.starts, combinations.labels)


@dataclass(frozen=True)
class JointModel(Storable, kind="joint_model"):
    """A combination's score is the lower of its base score and, if it was seen in training, its catalogue score.

    The base score is the row's normaliser and label costs, plus the terms below. They are whole steps too.
    """

    rows: RowModel
    penalty: Penalty
    size_costs: Tensor
    """float64: entry `k` is added for the label that joins `k` others, and includes the empty cost from `k` = 1."""
    empty_cost: int
    """In steps."""

    @property
    def n_entries(self) -> int:
        return len(self.rows.arrays["entry_costs"])

    @cached_property
    def _interactions(self) -> Interactions:
        return Interactions(self.penalty, size_costs=self.size_costs)

    def start(self, outputs: np.ndarray, workers: int) -> tuple[_catalogue.Pass, PairwiseSearch]:
        """A pass over the catalogue, and the search of the base score, which is ready once that pass has run."""
        gains, floors = np.empty(outputs.shape, np.int64), np.empty(len(outputs), np.int64)
        catalogue = _catalogue.Pass(self.rows.native, outputs, gains, floors, self.empty_cost, _UNITS_PER_STEP, workers)
        return catalogue, PairwiseSearch.of_costs(torch.from_numpy(gains), torch.from_numpy(floors), self._interactions)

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
