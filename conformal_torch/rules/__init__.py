"""Calibration rules other than the split conformal one of `ConformalPredictor`."""
