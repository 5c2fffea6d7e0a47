"""Time and memory of calibrating on up to 10 million rows, on Linux: `python -m benchmarks.callback_scaling`."""

import multiprocessing
import resource
import time
from collections.abc import Iterator

import torch
from torch import Tensor

import conformal_torch as ct
from benchmarks.printing import print_header
from benchmarks.replay import Replay, quiet_trainer
from conformal_torch.callback import ConformalCallback

BATCH_SIZE = 2000


def batches(rows: int, labels: int) -> Iterator[tuple[Tensor, Tensor]]:
    """New tensors each time, so that keeping them would show. Drawing them afresh would cost more than the callback."""
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(BATCH_SIZE, labels, generator=generator) - 7
    target = torch.bernoulli(logits.sigmoid(), generator=generator).bool()
    for shift in torch.rand(rows // BATCH_SIZE, generator=generator):
        yield logits + shift, target.clone()


def calibrate(rows: int, labels: int) -> None:
    conformal = ConformalCallback(ct.InteractionScore(mu=torch.zeros(labels, labels)))
    quiet_trainer(conformal).validate(Replay(), batches(rows, labels), verbose=False)
    assert conformal.predictor.n_calibration == rows


def measure(rows: int, labels: int) -> str:
    calibrate(BATCH_SIZE, labels)  # Loads the code, which is no cost of the rows.
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    calibrate(rows, labels)
    seconds, peak = time.process_time() - start, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    memory = f"{peak / 1e6:.0f} | {peak / rows:.0f} | {4 * rows * labels / 1e6:,.0f}"
    return f"| {rows:,} | {labels} | {seconds:.1f} | {memory} |"


def main() -> None:
    torch.set_num_threads(1)
    print_header("Rows", "Labels", "CPU seconds", "Peak memory added, MB", "Bytes a row", "The logits alone, MB")
    for labels in (13, 130):
        for rows in (1_000_000, 10_000_000):
            with multiprocessing.get_context("fork").Pool(1) as process:  # Each has its own peak.
                print(process.apply(measure, (rows, labels)), flush=True)


if __name__ == "__main__":
    main()
