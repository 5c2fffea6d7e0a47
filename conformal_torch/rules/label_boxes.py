"""Regions in which each label is decided on its own."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from conformal_torch.core.inputs import Array
from conformal_torch.core.region import Region
from conformal_torch.labelsets.checks import checked_target


def true_labels(target: Array, like: Tensor) -> Tensor:
    """A 0/1 `target`, dense or sparse, as bools, with the shape and device of `like`."""
    return checked_target(target, *like.shape).to(like.device)


class LabelBoxes(Region):
    """For each row, every label set that has all the `certain` labels and only `possible` ones.

    A row's box is empty if some label is certain and yet not possible: neither of its two values was plausible.
    """

    def __init__(
        self, certain: Tensor, possible: Tensor, threshold: Tensor, label_names: Sequence[str] | None = None
    ) -> None:
        self.certain = certain
        """bool `[B, c]`: labels that may not be left out. Recall control has none."""
        self.possible = possible
        """bool `[B, c]`: labels that may be present. For recall control, this is each row's list."""
        self.threshold = threshold
        self.label_names = None if label_names is None else list(label_names)

    def __getitem__(self, rows: int | slice | Array) -> Self:
        index = torch.arange(len(self))[rows.cpu() if isinstance(rows, Tensor) else rows].reshape(-1)
        return type(self)(self.certain[index], self.possible[index], self.threshold[index], self.label_names)

    def __repr__(self) -> str:
        return f"LabelBoxes(rows={len(self)}, labels={self.possible.shape[1]})"

    def names(self, row: int) -> list[str]:
        """The possible labels of one row, by name."""
        if self.label_names is None:
            raise ValueError("the labels have no names: pass label_names= to the predictor")
        return [self.label_names[label] for label in self.possible[row].nonzero().flatten().tolist()]

    def contains(self, target: Array) -> Tensor:
        """bool `[B]`: whether the whole target is in the box. Recall control promises `recall`, not this."""
        return torch.where(true_labels(target, self.possible), self.possible, ~self.certain).all(dim=1)

    def recall(self, target: Array) -> Tensor:
        """float64 `[B]`: the share of each row's true labels that are possible; 1 for a row without labels."""
        on = true_labels(target, self.possible)
        return 1 - (on & ~self.possible).sum(dim=1).double() / on.sum(dim=1).clamp(min=1)

    def log_size(self) -> Tensor:
        """float64 `[B]`: natural log of the number of label sets, which doubles with each undecided label."""
        log_size = (self.possible & ~self.certain).sum(dim=1).double() * math.log(2)
        return log_size.masked_fill((self.certain & ~self.possible).any(dim=1), -math.inf)

    def bounds(self) -> tuple[Tensor, Tensor]:
        """`(certain, possible)`."""
        return self.certain, self.possible
