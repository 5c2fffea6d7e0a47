"""The smallest possible method, for testing the core apart from any real one."""

import torch

from conformal_torch.core.inputs import as_tensor, row_thresholds
from conformal_torch.core.region import Region
from conformal_torch.core.score import Score


class Intervals(Region):
    def __init__(self, centre, scale, threshold):
        self.centre, self.scale, self.threshold = centre, scale, threshold

    def contains(self, target):
        return (as_tensor(target, "target") - self.centre).abs() / self.scale <= self.threshold

    def log_size(self):
        return (2 * self.scale * self.threshold).clamp(min=0).log()

    def bounds(self):
        return self.centre - self.scale * self.threshold, self.centre + self.scale * self.threshold


class AbsoluteError(Score, kind="tests_absolute_error"):
    """|target − preds| / scale, for `[B]` outputs. Fitting sets the scale."""

    is_fitted = True

    def __init__(self, scale=1.0):
        self.scale = torch.as_tensor(scale, dtype=torch.float64)

    def _fit(self, *, target, preds, features):
        self.scale = (as_tensor(target, "target") - as_tensor(preds, "preds")).abs().double().mean()

    def score(self, preds, target, *, features=None):
        return (as_tensor(target, "target") - as_tensor(preds, "preds").double()).abs() / self.scale

    def region(self, preds, threshold, *, features=None):
        centre = as_tensor(preds, "preds").double()
        return Intervals(centre, self.scale, row_thresholds(threshold, len(centre), centre.device))

    def state(self):
        return {"scale": self.scale}

    @classmethod
    def from_state(cls, state):
        return cls(state["scale"])
