"""Ranks points by distance with one float32 matrix product, and bounds how wrong that can be."""

import math

import torch
from torch import Tensor


class Estimates:
    """Gives each pair of a query q and a point x the value |x|²/2 − q·x, which ranks points as their distance does.

    Features are centred and scaled first: far from zero, float32 would keep only the offset. Each is then split into
    two numbers that bfloat16 holds exactly. So a product that rounds its operands to TF32 or bfloat16 loses nothing,
    and one bound holds whatever torch's settings are.
    """

    def __init__(self, points: Tensor) -> None:
        n, d = points.shape
        self.points = points.contiguous()
        # A median, because one wild row would drag a mean away from all the others.
        sample = points[:: max(1, n // 64)].sort(dim=0).values
        self._center = sample[len(sample) // 2].clone()
        placed = points - self._center
        self._scale = 2.0**30 / placed.abs().amax().clamp(min=1e-150)
        squares = placed.mul_(self._scale).square().sum(dim=1, keepdim=True)
        high, low = _parts(placed, 2)
        self._operand = _side_by_side(*_parts(squares / 2, 3), high, high, low)

        # A value is off by at most gamma · (|x|²/2 + |q||x|). The split drops 3 · 2⁻¹⁶ of each product, and each
        # addition loses 2⁻²³ where it truncates, as tensor cores do. Both are rounded up here.
        gamma = 2.0**-14 + self._operand.shape[1] * 2.0**-22
        # The floor covers underflow, in float32 and in the float64 distance. The proof in `slack` needs a small gamma.
        floor = d * (self._scale * 2.0**-537).square() + (2.0**-100 if gamma < 0.01 else math.inf)
        self.bounds = torch.stack([floor.new_full((), gamma), floor, squares.amax().sqrt().clamp(min=1)])
        """float64 `[3]`: the relative error, the absolute error, and a length that no point exceeds."""

    def values(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """The float32 values `[B, n]`, and the queries' lengths `[B]`: inf for one too far out for float32."""
        placed = (self._center - queries).mul_(self._scale).clamp_(-(2.0**60), 2.0**60)
        lengths = torch.linalg.vector_norm(placed, dim=1)
        high, low = _parts(placed, 2)
        operand = _side_by_side(high.new_ones(len(high), 3), high, low, high)
        # Autocast leaves a call with `out` alone.
        values = torch.mm(operand, self._operand.T, out=operand.new_empty(len(queries), len(self.points)))
        return values, lengths.masked_fill_(lengths > 2.0**55, math.inf)

    def slack(self, kth: Tensor, lengths: Tensor) -> Tensor:
        """`[B]`: a point whose value is further than this from the k-th smallest is surely in, or surely out.

        A point longer than `reach` has an exact value more than |x|²/50 above `kth`, which is more than its error. So
        only the error of shorter points matters, and far-off points loosen nothing.
        """
        gamma, floor, longest = self.bounds
        distance = (lengths * lengths + 2 * (kth.double() + floor)).clamp(min=0).sqrt()
        reach = torch.minimum(1.25 * (lengths + distance), longest)
        # The last term is the rounding of the float64 distance itself, which shows for a query far from all points.
        return 2 * (gamma * (reach * (reach / 2 + lengths) + lengths * lengths * 2.0**-28) + floor)


def _parts(values: Tensor, count: int) -> list[Tensor]:
    """bfloat16 tensors that add up to `values`, with 8 more bits for each. It overwrites `values`."""
    parts = [values.bfloat16()]
    while len(parts) < count:
        parts.append(values.sub_(parts[-1]).bfloat16())
    return parts


def _side_by_side(*parts: Tensor) -> Tensor:
    """float32, padded with zeros to a width that matrix units load quickly."""
    padding = -sum(part.shape[1] for part in parts) % 8
    return torch.cat([*parts, parts[0].new_zeros(len(parts[0]), padding)], dim=1).float()
