"""Recall control against one sort of its scores: `python -m benchmarks.recall_speed`."""

from collections.abc import Callable

import numpy as np
import torch

import conformal_torch as ct
from benchmarks.printing import print_header
from benchmarks.timing import cpu_seconds

LABELS = 130


def milliseconds(job: Callable[[], object]) -> float:
    return 1000 * cpu_seconds(job)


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
    print_header(
        "Shape", "True labels a row", "Calibrate, ms", "With predict, ms", "`torch.sort`, ms", "`numpy.sort`, ms"
    )
    for rows, mean_logit in ((10_000, -5.5), (10_000, 0.0), (50_000, -5.5)):
        print(measure(rows, mean_logit), flush=True)


if __name__ == "__main__":
    main()
