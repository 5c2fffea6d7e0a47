"""The learned score's time to fit and to list, on one thread: `python -m benchmarks.learned_speed [NAME ...]`."""

import sys

import torch

import conformal_torch as ct
from benchmarks.label_data import Task, load_task
from benchmarks.printing import print_header
from benchmarks.timing import cpu_seconds
from conformal_torch.labelsets.score import LabelScore

_LIMIT = 1_000_000


def listing_times(score: LabelScore, task: Task) -> tuple[float, float, float]:
    """From the test logits to all their members in order: seconds a row, a member, and a member once unpacked."""
    predictor = ct.ConformalPredictor(score).calibrate(*task.calibration)

    def members() -> ct.Members:
        return predictor.predict(task.test.logits, alpha=0.1).members(_LIMIT)

    total, counts = cpu_seconds(members), members().counts
    unpacked = cpu_seconds(lambda: sum(len(matrix) for matrix in members()), 2)
    return total / len(counts), total / int(counts.sum()), unpacked / int(counts.sum())


def one_row(score: LabelScore, task: Task) -> str:
    """From one row's logits to the names of its 100 best members, alone and as its share of a batch."""
    predictor, logits = ct.ConformalPredictor(score).calibrate(*task.calibration), task.test.logits[:200]

    def names(rows: torch.Tensor) -> None:
        members = predictor.predict(rows, alpha=0.1).members(100)
        for row in range(len(rows)):
            members.names(row)

    alone, together = cpu_seconds(lambda: list(map(names, logits.split(1))), 3), cpu_seconds(lambda: names(logits))
    return f"{1e6 * alone / len(logits):.0f} µs, {alone / together:.0f}×"


def measure(name: str) -> str:
    task, learned = load_task(name), ct.LearnedInteractionScore()
    fit = cpu_seconds(
        lambda: learned.fit(preds=task.tune.logits, target=task.tune.labels, train_target=task.train_labels), 1
    )
    times = [listing_times(score, task) for score in (ct.InteractionScore().fit(target=task.train_labels), learned)]
    shape = "{:,} × {}".format(*task.tune.logits.shape)
    cells = [f"{1e6 * row:.1f} µs, {1e9 * member:.0f} ns" for row, member, _ in times]
    ratios = [f"{times[1][kind] / times[0][kind]:.1f}×" for kind in (1, 2)]
    return f"| {name} | {shape} | {fit:.1f} s | {' | '.join(cells + ratios)} | {one_row(learned, task)} |"


def main() -> None:
    torch.set_num_threads(1)
    columns = "Fitting rows × labels", "Fit", "Default: a row, a member", "Learned", "Ratio a member", "Unpacked"
    print_header("Data", *columns, "One row")
    for name in sys.argv[1:] or ["arxiv", "asrs", "yeast"]:
        print(measure(name), flush=True)


if __name__ == "__main__":
    main()
