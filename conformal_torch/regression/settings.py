"""Checks the numbers that set up a regression score. They come back as Python's own types, which JSON can hold."""

import math
from numbers import Integral, Real


def positive_number(value: object, name: str, *, zero: bool = False, infinite: bool = False) -> float:
    """`zero` and `infinite` let those values pass too."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not (0 < number < math.inf or (zero and number == 0) or (infinite and number == math.inf)):
        kind = "a positive number or inf" if infinite else "a positive, finite number"
        raise ValueError(f"{name} must be {kind}{' or 0' if zero else ''}, got {value!r}")
    return number


def whole_number(value: object, name: str, least: int, most: int = 2**63 - 1) -> int:
    """From `least` to `most`, both included."""
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, got {value!r}")
    return int(value)
