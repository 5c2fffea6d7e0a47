"""Moves and stores what a fit has learned."""

import copy
import operator
from typing import Any, Self

import torch
from torch import Tensor

from conformal_torch.core.state import State, Storable


class LearnedState(Storable):
    """An object whose attributes hold what a fit has learned. By default they are stored, and are its arguments."""

    def to(self, device: torch.device | str) -> Self:
        """Gives self if its tensors are on `device`, also those in lists and in other such objects, or else a copy."""
        changed = {name: new for name, value in vars(self).items() if (new := _moved(value, device)) is not value}
        if not changed:
            return self
        moved = copy.copy(self)
        vars(moved).update(changed)
        return moved

    def state(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**state)


def _moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, list):
        items = [_moved(item, device) for item in value]
        return value if all(map(operator.is_, items, value)) else items
    return value.to(device) if isinstance(value, _MOVABLE) else value


_MOVABLE = (Tensor, LearnedState)
