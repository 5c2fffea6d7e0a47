"""Chooses among the scores of label combinations."""

from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from conformal_torch.auto.comparison import FEWEST_ROWS, Choice, blocks, log_of_typical_size, smallest, thresholds
from conformal_torch.core.blocks import evenly_spaced
from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.score import Score
from conformal_torch.labelsets.checks import LabelLists, dense_or_coo, label_lists
from conformal_torch.labelsets.interaction import InteractionScore
from conformal_torch.labelsets.learned.score import MAX_LABELS, MAX_LABELS_IN_A_ROW, LearnedInteractionScore
from conformal_torch.labelsets.single_label import SingleLabelScore

_ENOUGH_HELD_OUT = 300
_MEASURED_ROWS = 100  # Each costs a count of its set, at every threshold.


def choose_labels(
    preds: Array | None, target: Array, train_target: Array | None, objective: str, seed: int, **settings: Any
) -> Choice:
    """Compares the candidates on consecutive blocks of the rows, and fits the best one, with `settings`, on all."""

    def plain(labels: Array) -> InteractionScore:
        return InteractionScore(**settings).fit(target=labels if train_target is None else train_target)

    def learned(outputs: Array, labels: Array) -> LearnedInteractionScore:
        score = LearnedInteractionScore(seed=seed, **settings)
        return score.fit(preds=outputs, target=labels, train_target=train_target)

    def single_label() -> Choice:
        # A later row may yet have another number of labels. It then counts as a miss, and is not refused.
        score = SingleLabelScore(strict=False, **settings)
        if preds is not None:
            score.score(preds, target)  # It learns nothing, so this alone shows bad rows.
        return Choice("single-label", score)

    shape = dense_or_coo(target, "target").shape
    outputs_a_row = None if preds is None else as_tensor(preds, "preds").shape[1:].numel()
    if len(shape) == 1 and outputs_a_row == 1:  # One logit, with a flat 0/1 target.
        target, train_target = (each if each is None else _column(each) for each in (target, train_target))
    elif len(shape) == 1 or (shape[1:] == (1,) and (outputs_a_row or 1) > 1):  # These are class numbers.
        return single_label()
    given = {"target": target} | ({} if train_target is None else {"train_target": train_target})
    lists = [label_lists(each, name, drop_missing=settings["drop_missing"]) for name, each in given.items()]
    n_labels, labels_a_row = lists[0].n_labels, torch.cat([each.starts.diff() for each in lists])
    if lists[-1].n_labels != n_labels:
        raise ValueError(f"train_target has {lists[-1].n_labels} labels, but target has {n_labels}")
    if len(labels_a_row) >= FEWEST_ROWS and n_labels > 1 and (labels_a_row == 1).all():
        return single_label()
    default = plain(target)
    if preds is None or len(lists[0].starts) - 1 < FEWEST_ROWS:
        return Choice("interaction", default)

    outputs, labels = _known_rows(default, preds, target, lists[0])
    can_learn = n_labels <= MAX_LABELS and labels_a_row.max() <= MAX_LABELS_IN_A_ROW
    logs: dict[str, list[float]] = {}
    for kept, held_out in blocks(len(outputs), _ENOUGH_HELD_OUT):
        trials: dict[str, Score] = {"interaction": plain(labels[kept]) if train_target is None else default}
        if can_learn:
            trials["learned"] = trial = learned(outputs[kept], labels[kept])
            trials["adaptive"] = trial.with_adaptive()
        for name, score in trials.items():
            logs.setdefault(name, []).append(_log_size(score, outputs[held_out], labels[held_out], objective))
    sizes = {name: fmean(each) for name, each in logs.items()}
    name = smallest(sizes)
    best = default if name == "interaction" else learned(outputs, labels).with_adaptive(name == "adaptive")
    return Choice(name, best, sizes)


def _column(labels: Array) -> Tensor:
    return as_tensor(labels, "target").to_dense().reshape(-1, 1)


def _known_rows(score: InteractionScore, preds: Array, target: Array, lists: LabelLists) -> tuple[Tensor, Tensor]:
    """Gives the checked outputs and labels of the rows whose labels are all known."""
    outputs = score.checked_outputs(preds, lists.n_labels)
    labels = score.checked_labels(target, *outputs.shape).on
    return (outputs, labels) if lists.unknown is None else (outputs[~lists.unknown], labels[~lists.unknown])


def _log_size(score: Score, outputs: Tensor, labels: Tensor, objective: str) -> float:
    """Measures some of the rows' sets. An empty one counts as one combination, because it is of no more use."""
    some = evenly_spaced(outputs, _MEASURED_ROWS)
    sizes = (score.region(some, threshold).quick_size() for threshold in thresholds(score.score(outputs, labels)))
    return fmean(log_of_typical_size(size.log_size.clamp(min=0), objective) for size in sizes)
