"""Known limits of the targets, such as zero, to which regions are clipped."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from conformal_torch.core.inputs import as_tensor, refuse_rows

Limit = float | Sequence[float] | None
"""One number for all targets, or one for each, with −inf or inf where a target has none. None is no limit."""


@dataclass
class Limits:
    """The least and the most that the targets can be, as Python's own numbers."""

    lower: Limit = None
    upper: Limit = None

    @classmethod
    def of(cls, lower: Limit, upper: Limit) -> Self:
        """Checks the limits that a caller gave."""
        low, high = _checked(lower, "lower_limit", -math.inf), _checked(upper, "upper_limit", math.inf)
        if low.ndim and high.ndim and len(low) != len(high):
            raise ValueError(f"lower_limit has {len(low)} values, but upper_limit has {len(high)}")
        if (low >= high).any():
            raise ValueError(f"lower_limit must be below upper_limit, got {low.tolist()} and {high.tolist()}")
        return cls(None if lower is None else low.tolist(), None if upper is None else high.tolist())

    def __bool__(self) -> bool:
        return self.lower is not None or self.upper is not None

    def ends(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Gives both limits as float64 `[m]`, for the targets in the last dimension of `like` and on its device."""
        m, ends = like.shape[-1], []
        for name, limit, default in (("lower_limit", self.lower, -math.inf), ("upper_limit", self.upper, math.inf)):
            if isinstance(limit, Sequence) and len(limit) != m:
                raise ValueError(f"{name} has {len(limit)} values, but must be one number or {m}, one for each target")
            ends.append(like.new_tensor(default if limit is None else limit, dtype=torch.float64).expand(m))
        return ends[0], ends[1]

    def outside(self, values: Tensor) -> Tensor:
        """Marks each of the `[..., m]` values that passes a limit."""
        low, high = self.ends(values)
        # A true 0.1 that went through float32 is a little more than 0.1, and still means the limit itself.
        return (values < low.minimum(low.float())) | (values > high.maximum(high.float()))

    def refuse(self, target: Tensor) -> None:
        """Raises if a true value passes a limit, because clipped regions would then cover less than they promise."""
        if self:
            problem = f"target is outside its limits (lower_limit={self.lower}, upper_limit={self.upper})"
            refuse_rows(self.outside(target), problem, "correct those rows, or widen the limits")


def _checked(limit: Limit, name: str, default: float) -> Tensor:
    if any(isinstance(key, str) for key in getattr(limit, "keys", tuple)()):
        raise ValueError(
            f"{name} has names, which a score cannot match before it sees any rows: give a list in the order of the "
            "targets, or give these to a region's clip"
        )
    values = as_tensor(default if limit is None else limit, name).to("cpu", torch.float64).flatten()
    if values.numel() == 0 or values.isnan().any():
        raise ValueError(f"{name} must be one number, or a list with one for each target, got {limit!r}")
    return values.squeeze()
