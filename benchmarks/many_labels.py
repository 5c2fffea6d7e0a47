"""The search from 1,000 to 100,000 labels, and on delicious. Run: python -m benchmarks.many_labels"""

import math
import resource
import sys

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

import conformal_torch as ct
from benchmarks.label_data import load_task
from benchmarks.printing import print_header
from benchmarks.timing import seconds

ROWS, TRAIN_ROWS, PER_ROW, NEARBY = 200, 500_000, 4, 50


def draw_labels(rng: np.random.Generator, rows: int, labels: int) -> np.ndarray:
    """Each row has a few labels out of a window of related ones."""
    return (rng.integers(labels, size=(rows, 1)) + rng.integers(NEARBY, size=(rows, PER_ROW))) % labels


def draw_outputs(seed: int, labels: int) -> tuple[Tensor, Tensor]:
    """A model that is sure of most labels, and in doubt near the true ones: the same doubts for any `labels`."""
    rng, background = np.random.default_rng(seed).spawn(2)
    true = draw_labels(rng, ROWS, labels)
    logits = background.standard_normal((ROWS, labels), dtype=np.float32) * 1.5 - (math.log(labels) + 5)
    near = (true[:, :1] + np.arange(-NEARBY, NEARBY)) % labels
    np.put_along_axis(logits, near, rng.normal(-6, 1.5, near.shape), axis=1)
    np.put_along_axis(logits, true, rng.normal(0, 2, true.shape), axis=1)
    return torch.from_numpy(logits), torch.zeros(ROWS, labels, dtype=torch.bool).scatter(
        1, torch.from_numpy(true), True
    )


def report(name: str, fit: float, predictor: ct.ConformalPredictor, logits: Tensor) -> None:
    size = predictor.predict(logits).size()
    jobs = (ct.LabelSets.members, ct.LabelSets.size, ct.LabelSets.bounds)
    times = [seconds(lambda job=job: job(predictor.predict(logits)), 3) / len(logits) for job in jobs]  # type: ignore[misc]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cells = " | ".join(f"{time * 1e3:.3f} ms" for time in times)
    median, exact = size.log_size.median() / math.log(10), size.exact.double().mean()
    print(f"| {name} | {fit:.2f} s | 10^{median:.1f} | {exact:.0%} | {cells} | {peak / 1e9:.2f} GB |")


def generated(labels: int) -> None:
    rng = np.random.default_rng(0)
    places = (np.arange(TRAIN_ROWS).repeat(PER_ROW), draw_labels(rng, TRAIN_ROWS, labels).ravel())
    train = scipy.sparse.csr_array((np.ones(len(places[0]), dtype=bool), places), shape=(TRAIN_ROWS, labels))
    score = ct.InteractionScore()
    fit = seconds(lambda: score.fit(target=train), 1)
    predictor = ct.ConformalPredictor(score).calibrate(*draw_outputs(1, labels))
    report(f"{labels:,} generated", fit, predictor, draw_outputs(2, labels)[0])


def delicious() -> None:
    task, score = load_task("delicious"), ct.InteractionScore()
    fit = seconds(lambda: score.fit(target=task.train_labels), 1)
    report("983, delicious", fit, ct.ConformalPredictor(score).calibrate(*task.calibration), task.test.logits[:40])


def main() -> None:
    torch.set_num_threads(1)
    print_header(
        "Labels", "Fit", "Median size", "Counted exactly", "1,000 best", "Size", "Bounds", "Process peak so far"
    )
    for labels in (1_000, 10_000, 100_000):
        generated(labels)
    delicious()


if __name__ == "__main__":
    main()
