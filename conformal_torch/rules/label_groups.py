"""Named groups of labels that each get a promise of their own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fractions import Fraction
from typing import Any, Self

import torch
from torch import Tensor

from conformal_torch.core.level import exact_alpha


@dataclass(frozen=True)
class LabelGroups:
    """Each group's labels, and the levels of those groups that have their own."""

    members: dict[str, list[str]]
    alphas: dict[str, float]

    @classmethod
    def checked(cls, groups: Any, alphas: Any) -> Self:
        """Reads `{name: labels}`, or a list of labels that are each a group, and `{name: alpha}`."""
        if groups is not None and not isinstance(groups, Mapping):
            if isinstance(groups, str) or not isinstance(groups, Iterable):
                raise ValueError(f'label_groups must be like {{"rare": ["zinc", "lead"]}} or ["zinc"], got {groups!r}')
            groups = {label: [label] for label in _listed(groups)}
        members = {str(name): _listed(labels) for name, labels in (groups or {}).items()}
        for name, labels in members.items():
            if not labels:
                raise ValueError(f"label group {name!r} is empty: name its labels, or leave it out")
        if alphas is not None and not isinstance(alphas, Mapping):
            raise ValueError(f'label_alphas must be like {{"rare": 0.05}}, got {alphas!r}')
        for name in alphas or ():
            if str(name) not in members:
                raise ValueError(f"label_alphas names {name!r}, which is not one of label_groups: {list(members)}")
        return cls(members, {str(name): float(exact_alpha(alpha)) for name, alpha in (alphas or {}).items()})

    def __len__(self) -> int:
        return len(self.members)

    def level(self, name: str, alpha: Fraction) -> Fraction:
        """Gives a group's own level, or else `alpha`."""
        return exact_alpha(self.alphas[name]) if name in self.alphas else alpha

    def columns(self, names: Sequence[str] | None) -> list[Tensor]:
        """Gives each group's label numbers, as int64 on the CPU."""
        if not self:
            return []
        if names is None:
            raise ValueError("label_groups needs the labels' names: pass label_names= too")
        number = {name: column for column, name in enumerate(names)}
        for group, labels in self.members.items():
            for label in labels:
                if label not in number:
                    hint = "".join(f" (did you mean {close!r}?)" for close in get_close_matches(label, names[:5000], 1))
                    raise ValueError(f"label group {group!r} has the unknown label {label!r}{hint}")
        return [torch.tensor([number[label] for label in labels], device="cpu") for labels in self.members.values()]


def _listed(labels: Any) -> list[str]:
    listed = [labels] if isinstance(labels, str) or not isinstance(labels, Iterable) else labels
    return list(dict.fromkeys(map(str, listed)))
