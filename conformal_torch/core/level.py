"""The level α and the rank that it asks for, in exact arithmetic."""

import math
from fractions import Fraction
from functools import lru_cache

from torch import Tensor

DEFAULT_ALPHA = 0.1
_GROUPS_NAMED_IN_A_WARNING = 5


def exact_alpha(alpha: float) -> Fraction:
    """α as the decimal that the caller wrote: in floats, ⌈(n+1)(1−α)⌉ is sometimes off by one."""
    if type(alpha) is float and 0 < alpha < 1:
        return _level_of_float(alpha)
    try:
        # NumPy prints the shortest decimal for the tensor's own precision, so a float32 0.1 is one tenth.
        exact = Fraction(str(alpha.detach().cpu().numpy().squeeze() if isinstance(alpha, Tensor) else alpha))
    except (TypeError, ValueError, ZeroDivisionError):
        exact = None
    if exact is None or not 0 < exact < 1:
        raise ValueError(f"alpha must be a number strictly between 0 and 1 (0.1 asks for 90% coverage), got {alpha!r}")
    return exact


@lru_cache
def _level_of_float(alpha: float) -> Fraction:
    return Fraction(str(alpha))


def conformal_rank(n: int, alpha: Fraction) -> int:
    """Which of `n` sorted calibration scores is the threshold, counting from 1. Above `n`, none is."""
    return math.ceil((n + 1) * (1 - alpha))


def rows_needed(alpha: Fraction) -> int:
    """The fewest calibration rows whose rank is one of them."""
    return (alpha.denominator - 1) // alpha.numerator  # ⌈1/α⌉ − 1


def too_few_rows(sizes: dict[str | None, int], needed: int, alpha: Fraction, effect: str | None = None) -> str:
    """Words the warning for groups of these `sizes`, whose regions are everything."""
    need = f"alpha={float(alpha)} needs at least {needed} calibration rows"
    if None in sizes:
        return f"{need}, but there are {sizes[None]}: {effect or 'every region is the whole space'}"
    named = [f"{group!r} has {size}" for group, size in list(sizes.items())[:_GROUPS_NAMED_IN_A_WARNING]]
    more = f" and {len(sizes) - len(named)} more have too few" if len(sizes) > len(named) else ""
    return f"{need} in each group, but group {', '.join(named)}{more}: {effect or 'their regions are the whole space'}"
