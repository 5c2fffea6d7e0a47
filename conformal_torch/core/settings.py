"""The arguments that a method is made with, and their checks. Checked values are Python's own, which JSON can hold."""

import inspect
import math
import operator
from contextlib import suppress
from numbers import Real
from typing import Any


class Configured:
    """An object that reports its arguments. Its `repr`, and the flags that would make it again, follow from them."""

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of the constructor, read from the attributes of the same names."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters if hasattr(self, name)}

    @property
    def description(self) -> str:
        """The method in a few words."""
        return type(self).__name__

    def changed_settings(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        parameters = inspect.signature(type(self)).parameters
        return {name: value for name, value in self.settings.items() if repr(value) != repr(parameters[name].default)}

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self.changed_settings().items() if name != "label_names")
        return f"{type(self).__name__}({', '.join(shown)})"


def positive_number(value: object, name: str, *, zero: bool = False, infinite: bool = False) -> float:
    """Returns `value` if it is a positive, finite number. `zero` and `infinite` let those values pass too."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not (0 < number < math.inf or (zero and number == 0) or (infinite and number == math.inf)):
        kind = "a positive number or inf" if infinite else "a positive, finite number"
        raise ValueError(f"{name} must be {kind}{' or 0' if zero else ''}, got {value!r}")
    return number


def whole_number(value: Any, name: str, least: int, most: int | None = 2**63 - 1) -> int:
    """Returns `value` if it is a whole number from `least` to `most`, both included."""
    if type(value) is int and least <= value and (most is None or value <= most):
        return value
    with suppress(TypeError):
        if not isinstance(value, bool) and least <= operator.index(value) <= (math.inf if most is None else most):
            return operator.index(value)
    allowed = f"of at least {least}" if most in (None, 2**63 - 1) else f"from {least} to {most}"
    raise ValueError(f"{name} must be a whole number {allowed}, got {value!r}")


def true_or_false(value: object, name: str) -> bool:
    """Returns `value` if it is True or False. The text "false" would otherwise count as true."""
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)
