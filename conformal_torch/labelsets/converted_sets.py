"""Label sets whose true labels may come in another form than their members have."""

import copy
from collections.abc import Callable
from typing import Self

from torch import Tensor

from conformal_torch.core.inputs import Array
from conformal_torch.labelsets.sets import LabelSets


class ConvertedSets(LabelSets):
    """`LabelSets` that pass each target through `convert`, such as from class numbers or from children to parents."""

    def __init__(self, sets: LabelSets, convert: Callable[[Array], Array]) -> None:
        super().__init__(sets._search, sets.threshold, sets.label_names, sets.drop_missing)
        self._convert = convert

    def __getitem__(self, rows: int | slice | Array) -> Self:
        sets = copy.copy(self)
        vars(sets).update(vars(super().__getitem__(rows)))
        return sets

    def answer_target(self, target: Array, n_outputs: int) -> Array:
        return self._convert(target)

    def contains(self, target: Array) -> Tensor:
        return super().contains(self._convert(target))

    def known(self, target: Array) -> Tensor:
        return super().known(self._convert(target))
