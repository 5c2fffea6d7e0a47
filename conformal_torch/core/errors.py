"""The errors and the warning that callers may want to catch by type."""

import inspect
import warnings


class StaleCalibrationError(ValueError):
    """The calibration was made with other weights, or with another fit of the score."""


class ConformalWarning(UserWarning):
    """A result is not what the caller probably hoped for: a region is everything, or a guarantee is void."""


def warn(message: str) -> None:
    """Issues a `ConformalWarning` at the caller's own line.

    Python shows a warning once per line, so one that pointed into this package would hide later ones.
    """
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("conformal_torch."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ConformalWarning, stacklevel=level)
