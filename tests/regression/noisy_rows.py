"""Regression rows whose noise follows their first feature, and the ways of calling a score that must not matter."""

import torch


def noisy_rows(n, m=3, seed=0):
    """Keyword arguments for `fit`, `score` and `calibrate`. The noise's size is 0.1 + features[:, 0]."""
    generator = torch.Generator().manual_seed(seed)
    features = torch.rand(n, 4, generator=generator, dtype=torch.float64)
    preds, own = torch.randn(2, n, m, generator=generator, dtype=torch.float64)
    shared = torch.randn(n, 1, generator=generator, dtype=torch.float64)
    return {
        "preds": preds,
        "target": preds + (0.1 + features[:, :1]) * (0.8 * own + 0.6 * shared),
        "features": features,
    }


def part(rows, index):
    return {name: values[index] for name, values in rows.items()}


def on(rows, device):
    return {name: values.to(device) for name, values in rows.items()}


def region_of(score, rows, threshold):
    return score.region(rows["preds"], threshold, features=rows["features"])


def predicted(predictor, rows, alpha=0.1):
    return predictor.predict(rows["preds"], alpha=alpha, features=rows["features"])


def assert_rows_are_independent(score, rows):
    """Scores and volumes are the same to the bit, whatever the batch, the memory layout and the thread count."""

    def results(some):
        return torch.stack([score.score(**some), region_of(score, some, 3.0).log_size()], dim=1)

    whole, n = results(rows), len(rows["preds"])
    for size in (1, 7, 33):
        starts = range(0, min(n, 12 * size), size)
        found = torch.cat([results(part(rows, slice(start, start + size))) for start in starts])
        assert torch.equal(found, whole[: len(found)])
    assert torch.equal(results({name: values.mT.contiguous().mT for name, values in rows.items()}), whole)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert torch.equal(results(rows), whole)
    finally:
        torch.set_num_threads(threads)


def degenerate_rows(kind, n, seed):
    """Rows of the kinds that break a naive covariance or quantile."""
    rows = noisy_rows(n, m=3, seed=seed)
    for values in (rows["preds"], rows["target"]):
        if kind == "constant target":
            values[:, 1] = 5.0
        elif kind == "identical targets":
            values[:, 1] = values[:, 0]
        elif kind == "scales":
            values *= torch.tensor([1e-8, 1.0, 1e8], dtype=torch.float64)
        elif kind == "whole numbers":
            values.round_()
    if kind == "duplicate features":
        rows["features"] = torch.ones_like(rows["features"])
    return rows


DEGENERATE = ("constant target", "identical targets", "scales", "whole numbers", "duplicate features")
