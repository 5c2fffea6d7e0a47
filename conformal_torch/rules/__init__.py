"""The calibration rules, one for each promise."""
