"""Group names, as callers give them, and the rows of each."""

from collections import defaultdict
from numbers import Integral

import torch
from torch import Tensor

from conformal_torch.inputs import Array

Group = str | None
"""A group's name. `None` stands for all rows of a calibration without groups."""


def group_name(group: object) -> str:
    """Integers become text, so that `7` from a tensor and `"7"` from a spreadsheet are one group."""
    if hasattr(group, "item"):
        group = group.item()
    if isinstance(group, str):
        return group
    if isinstance(group, Integral) or (isinstance(group, float) and group.is_integer()):
        return str(int(group))
    raise ValueError(f"groups must be strings or integers, but hold {group!r}")


def group_names(groups: Array, rows: int) -> list[str]:
    """The group of each of `rows` rows."""
    if isinstance(groups, str) or not hasattr(groups, "__len__") or getattr(groups, "ndim", 1) != 1:
        raise ValueError(f"groups must be a flat sequence with one name for each of the {rows} rows")
    if len(groups) != rows:
        raise ValueError(f"groups has {len(groups)} entries, but there are {rows} rows")
    return [group_name(group) for group in (groups.tolist() if hasattr(groups, "tolist") else groups)]


def rows_by_group(groups: Array | None, rows: int) -> dict[Group, Tensor]:
    """The row numbers in each group, as int64 tensors on the CPU."""
    if groups is None:
        return {None: torch.arange(rows)}
    members: dict[Group, list[int]] = defaultdict(list)
    for row, name in enumerate(group_names(groups, rows)):
        members[name].append(row)
    return {name: torch.tensor(found) for name, found in members.items()}
