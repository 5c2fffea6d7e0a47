"""Calibration inside a Lightning Trainer."""

from conformal_torch.callback.conformal import ConformalCallback

__all__ = ["ConformalCallback"]
