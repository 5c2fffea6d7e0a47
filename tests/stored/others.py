"""What can be stored but is not among `tests.methods.METHODS`: how to make each, load it, and get results from it."""

import torch

import conformal_torch as ct
from tests.methods import regression_rows


def quantiles(rows):
    return torch.stack([rows.preds - 1, rows.preds + 2], dim=2)


def running():
    fit = regression_rows(80, 0)
    return ct.EllipsoidScore(ct.RunningCovariance()).fit(preds=fit.preds, target=fit.target)


def started(rows):
    # The default memory would fill the file with 800 kB of zeros.
    return ct.OnlinePredictor(running(), memory=64).calibrate(rows.preds, rows.target)


def updated(online, rows):
    region = online.predict(rows.preds)
    online.update(region, rows.target)
    return online


OTHERS = {
    "quantile_score": (
        lambda rows: ct.ConformalPredictor(ct.QuantileScore()).calibrate(quantiles(rows), rows.target),
        ct.load,
        lambda predictor, rows: predictor.predict(quantiles(rows)).bounds()[1],
    ),
    "online_predictor": (
        lambda rows: updated(started(rows), regression_rows(9, 4)),
        ct.load,
        lambda online, rows: updated(online, rows).predict(rows.preds).bounds()[1],
    ),
    "drift_monitor": (
        lambda rows: ct.DriftMonitor(running()).calibrate(rows.preds, rows.target),
        ct.DriftMonitor.load,
        lambda monitor, rows: torch.tensor([monitor.update(rows.preds, rows.target + 9).evidence], dtype=torch.float64),
    ),
}
