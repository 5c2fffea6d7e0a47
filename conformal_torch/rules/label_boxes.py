"""Regions in which each label is decided on its own."""

import copy
import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from conformal_torch.core.inputs import Array
from conformal_torch.core.region import Region
from conformal_torch.core.score import Score
from conformal_torch.labelsets.checks import Labels, checked_labels


def true_labels(owner: Score | Region, target: Array, like: Tensor) -> Labels:
    """Reads a 0/1 `target`, dense or sparse, for a score or a region. `on` has the shape and device of `like`."""
    labels = checked_labels(owner.answer_target(target, like.shape[1]), *like.shape, drop_missing=owner.drop_missing)
    return labels._replace(on=labels.on.to(like.device))


def row_index(rows: int | slice | Array, length: int) -> Tensor:
    """Gives the numbers of the rows that `region[rows]` selects, as int64 on the CPU."""
    return torch.arange(length, device="cpu")[rows.cpu() if isinstance(rows, Tensor) else rows].reshape(-1)


class LabelBoxes(Region):
    """For each row, every label set that has all the `certain` labels and only `possible` ones.

    A row's box is empty if some label is certain and yet not possible: neither of its two values was plausible.
    """

    _score: Score | None = None

    def __init__(
        self,
        certain: Tensor,
        possible: Tensor,
        threshold: Tensor,
        label_names: Sequence[str] | None = None,
        drop_missing: bool = False,
        probabilities: Tensor | None = None,
    ) -> None:
        self.certain = certain
        """bool `[B, c]`: labels that may not be left out. Recall control has none."""
        self.possible = possible
        """bool `[B, c]`: labels that may be present. For recall control, this is each row's list."""
        self.threshold = threshold
        self.label_names = None if label_names is None else list(label_names)
        self.drop_missing = drop_missing
        self.probabilities = probabilities
        """float64 `[B, c]`: the score's own estimates, which are no promise. It is None for a rule without a score."""

    @classmethod
    def of(
        cls, score: Score, certain: Tensor, possible: Tensor, threshold: Tensor, probabilities: Tensor | None = None
    ) -> Self:
        """Makes boxes that name their labels, and read targets, as `score` does."""
        names = score.answer_names(score.label_names or []) or None
        boxes = cls(certain, possible, threshold, names, score.drop_missing, probabilities)
        boxes._score = score
        return boxes

    def answer_target(self, target: Array, n_outputs: int) -> Array:
        return target if self._score is None else self._score.answer_target(target, n_outputs)

    @property
    def undecided(self) -> Tensor:
        """bool `[B, c]`: the labels that are possible but not certain."""
        return self.possible & ~self.certain

    def __getitem__(self, rows: int | slice | Array) -> Self:
        index, part = row_index(rows, len(self)), copy.copy(self)
        vars(part).update({name: each[index] for name, each in vars(self).items() if isinstance(each, Tensor)})
        return self._as_part(part, index)

    def __repr__(self) -> str:
        return f"LabelBoxes(rows={len(self)}, labels={self.possible.shape[1]})"

    def names(self, row: int) -> list[str]:
        """The possible labels of one row, by name."""
        if self.label_names is None:
            raise ValueError("the labels have no names: pass label_names= to the predictor")
        return [self.label_names[label] for label in self.possible[row].nonzero().flatten().tolist()]

    def contains(self, target: Array) -> Tensor:
        """bool `[B]`: whether the whole target is in the box. Recall control promises `recall`, not this."""
        labels = true_labels(self, target, self.possible)
        return labels.mask(torch.where(labels.on, self.possible, ~self.certain).all(dim=1), False)

    def known(self, target: Array) -> Tensor:
        return true_labels(self, target, self.possible).mask(self.possible.new_ones(len(self)), False)

    def recall(self, target: Array) -> Tensor:
        """float64 `[B]`: the share of each row's true labels that are possible; 1 for a row without labels."""
        labels = true_labels(self, target, self.possible)
        missed = (labels.on & ~self.possible).sum(dim=1)
        return labels.mask(1 - missed.double() / labels.on.sum(dim=1).clamp(min=1))

    def log_size(self) -> Tensor:
        """float64 `[B]`: natural log of the number of label sets, which doubles with each undecided label."""
        log_size = self.undecided.sum(dim=1).double() * math.log(2)
        return log_size.masked_fill((self.certain & ~self.possible).any(dim=1), -math.inf)

    def bounds(self) -> tuple[Tensor, Tensor]:
        """`(certain, possible)`."""
        return self.certain, self.possible
