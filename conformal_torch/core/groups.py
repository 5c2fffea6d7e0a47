"""Group names, as callers give them, and the rows of each."""

import math
from collections import defaultdict
from collections.abc import Mapping, Set, Sized
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array

Group = str | None
"""A group's name. `None` stands for all rows of a calibration without groups."""


def group_name(group: object) -> str:
    """Integers become text, so that `7` from a tensor and `"7"` from a spreadsheet are one group."""
    if hasattr(group, "item") and math.prod(getattr(group, "shape", ())) == 1:
        group = group.item()
    if isinstance(group, str):
        return group
    if isinstance(group, Integral) or (isinstance(group, float) and group.is_integer()):
        return str(int(group))
    raise ValueError(f"groups must be strings or integers, but hold {group!r}")


def group_names(groups: Array, rows: int) -> list[str]:
    """The group of each of `rows` rows."""
    flat = isinstance(groups, Sized) and not isinstance(groups, str | bytes | Set | Mapping)
    if not flat or getattr(groups, "ndim", 1) != 1:
        raise ValueError(f"groups must be a flat sequence with one name for each of the {rows} rows")
    if len(groups) != rows:
        raise ValueError(f"groups has {len(groups)} entries, but there are {rows} rows")
    entries = groups.tolist() if hasattr(groups, "tolist") else list(groups)
    names: dict[object, str] = {}
    for row, group in enumerate(entries):
        try:
            if group not in names:
                names[group] = group_name(group)
        except (TypeError, ValueError) as error:
            raise ValueError(f"groups must be strings or integers, but row {row} has {group!r}") from error
    return [names[group] for group in entries]


def rows_by_group(groups: Array | None, rows: int) -> dict[Group, Tensor]:
    """The row numbers in each group, as int64 tensors on the CPU."""
    if groups is None:
        return {None: torch.from_numpy(np.arange(rows))}
    members: dict[Group, list[int]] = defaultdict(list)
    for row, name in enumerate(group_names(groups, rows)):
        members[name].append(row)
    return {name: torch.tensor(found, device="cpu") for name, found in members.items()}
