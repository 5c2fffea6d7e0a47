"""The errors and the warning that callers may want to catch by type."""


class StaleCalibrationError(ValueError):
    """The calibration was made with other weights, or with another fit of the score."""


class ConformalWarning(UserWarning):
    """A result is not what the caller probably hoped for: a region is everything, or a guarantee is void."""
