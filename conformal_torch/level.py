"""The level α and the rank that it asks for, in exact arithmetic."""

import math
from fractions import Fraction

from torch import Tensor


def exact_alpha(alpha: float) -> Fraction:
    """α as the decimal that the caller wrote: in floats, ⌈(n+1)(1−α)⌉ is sometimes off by one."""
    try:
        # NumPy prints the shortest decimal for the tensor's own precision, so a float32 0.1 is one tenth.
        exact = Fraction(str(alpha.detach().cpu().numpy().squeeze() if isinstance(alpha, Tensor) else alpha))
    except (TypeError, ValueError, ZeroDivisionError):
        exact = None
    if exact is None or not 0 < exact < 1:
        raise ValueError(f"alpha must be a number strictly between 0 and 1 (0.1 asks for 90% coverage), got {alpha!r}")
    return exact


def conformal_rank(n: int, alpha: Fraction) -> int:
    """Which of `n` sorted calibration scores is the threshold, counting from 1. Above `n`, none is."""
    return math.ceil((n + 1) * (1 - alpha))


def rows_needed(alpha: Fraction) -> int:
    """The fewest calibration rows whose rank is one of them."""
    return math.ceil(1 / alpha) - 1
