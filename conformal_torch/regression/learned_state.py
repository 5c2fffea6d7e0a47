"""Moves and stores what a fit has learned."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from conformal_torch.core.state import State, Storable


class LearnedState(Storable):
    """An object whose attributes hold what a fit has learned. By default they are stored, and are its arguments."""

    def to(self, device: torch.device | str) -> Self:
        """Makes a shallow copy whose tensors are on `device`, also those in lists and in other such objects."""
        moved = copy.copy(self)
        vars(moved).update({name: _moved(value, device) for name, value in vars(self).items()})
        return moved

    def state(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**state)


def _moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor | LearnedState) else value
