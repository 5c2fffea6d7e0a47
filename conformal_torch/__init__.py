"""Conformal prediction for PyTorch: label sets and regression regions that hold the truth with a chosen probability."""

from conformal_torch.errors import ConformalWarning, StaleCalibrationError
from conformal_torch.predictor import ConformalPredictor
from conformal_torch.protocols import Region, Score
from conformal_torch.storage import load

__all__ = [
    "ConformalPredictor",
    "ConformalWarning",
    "Region",
    "Score",
    "StaleCalibrationError",
    "load",
]
