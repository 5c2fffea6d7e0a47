"""A call on one row, as a service makes it, against a row's share of a batch. Run: python -m benchmarks.one_row"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import conformal_torch as ct
from benchmarks.label_data import load_task
from benchmarks.printing import print_header
from benchmarks.timing import cpu_seconds

_ROWS, _ROWS_ALONE = 1000, 200


def names(sets: ct.LabelSets) -> object:
    members = sets.members(100)
    return [members.names(row) for row in range(len(sets))]


_CALLS: dict[str, Callable[[ct.LabelSets], object]] = {
    "`members(100)`": lambda sets: sets.members(100),
    "`members(100)` and their names": names,
    "`size()`": lambda sets: sets.size(),
    "`bounds()`": lambda sets: sets.bounds(),
    "`explain()`": lambda sets: sets.explain(),
}


def answer(predictor: ct.ConformalPredictor, call: Callable[[ct.LabelSets], object], batches: list[Tensor]) -> None:
    for logits in batches:
        call(predictor.predict(logits))


def main() -> None:
    torch.set_num_threads(1)
    task = load_task("arxiv")
    logits, label_names = task.test.logits[:_ROWS], [f"label {label}" for label in range(task.train_labels.shape[1])]
    learned = ct.LearnedInteractionScore(label_names=label_names)
    scores = {
        "default": ct.InteractionScore(label_names=label_names).fit(target=task.train_labels),
        "learned": learned.fit(preds=task.tune.logits, target=task.tune.labels, train_target=task.train_labels),
    }
    print_header("Score", "`predict`, then", "One row alone", "A row of 1,000", "Ratio")
    for score_name, score in scores.items():
        predictor = ct.ConformalPredictor(score).calibrate(*task.calibration)
        for call_name, call in _CALLS.items():
            alone = cpu_seconds(partial(answer, predictor, call, logits[:_ROWS_ALONE].split(1)), 5) / _ROWS_ALONE
            share = cpu_seconds(partial(answer, predictor, call, [logits]), 5) / _ROWS
            print(f"| {score_name} | {call_name} | {alone * 1e6:.0f} µs | {share * 1e6:.1f} µs | {alone / share:.0f} |")


if __name__ == "__main__":
    main()
