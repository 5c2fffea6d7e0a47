"""Recall control against one sort of its scores: `python -m benchmarks.recall_speed`."""

import time
import timeit
from collections.abc import Callable

import numpy as np
import torch

import conformal_torch as ct

LABELS = 130


def milliseconds(job: Callable[[], object]) -> float:
    return 1000 * min(timeit.repeat(job, timer=time.process_time, number=1, repeat=7))


def measure(rows: int, mean_logit: float) -> str:
    generator = torch.Generator().manual_seed(0)
    logits = mean_logit + 2 * torch.randn(rows, LABELS, generator=generator)
    target = torch.bernoulli(logits.sigmoid(), generator=generator)
    calibrating = milliseconds(lambda: ct.RecallPredictor().calibrate(logits, target).cutoff(0.1))
    both = milliseconds(lambda: ct.RecallPredictor().calibrate(logits, target).predict(logits, alpha=0.1))
    sorts = [milliseconds(lambda: logits.flatten().sort()), milliseconds(lambda: np.sort(logits.numpy(), axis=None))]
    ratios = " | ".join(f"{sort:.1f} ({both / sort:.1f}×)" for sort in sorts)
    return f"| {rows:,} × {LABELS} | {target.sum() / rows:.1f} | {calibrating:.1f} | {both:.1f} | {ratios} |"


def main() -> None:
    torch.set_num_threads(1)
    print("| Shape | True labels a row | Calibrate, ms | With predict, ms | `torch.sort`, ms | `numpy.sort`, ms |")
    print("| --- | --- | --- | --- | --- | --- |")
    for rows, mean_logit in ((10_000, -5.5), (10_000, 0.0), (50_000, -5.5)):
        print(measure(rows, mean_logit), flush=True)


if __name__ == "__main__":
    main()
