"""Measures rows into a tally, and completes the tally's result with warnings and example rows."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core import reuse
from conformal_torch.core.columns import AnswerOptions
from conformal_torch.core.errors import ConformalWarning
from conformal_torch.core.groups import group_names
from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.level import exact_alpha
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.request import Request
from conformal_torch.core.rows import Rows, strings
from conformal_torch.evaluation.result import Evaluation, Example
from conformal_torch.evaluation.tally import Tally, drawn_examples
from conformal_torch.evaluation.verdict import warnings_of
from conformal_torch.labelsets.checks import dense_or_coo

SETS_IN_AN_EXAMPLE = 5
_OTHER_LEVELS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)


def evaluate(
    predictor: Predictor,
    preds: Array,
    target: Array,
    *,
    alpha: float | None = None,
    features: Array | None = None,
    groups: Array | None = None,
    non_empty: bool = False,
) -> Evaluation:
    """Measures a calibrated predictor on rows that it has not seen, as `conformal-torch evaluate` does.

    `groups` are reported apart, whether or not the predictor was calibrated with them.

    >>> import conformal_torch as ct
    >>> errors = torch.randn(3, 500, 2, generator=torch.Generator().manual_seed(0))
    >>> preds = torch.zeros(500, 2)
    >>> score = ct.EllipsoidScore().fit(preds=preds, target=errors[0])
    >>> result = ct.evaluate(ct.ConformalPredictor(score).calibrate(preds, errors[1]), preds, errors[2])
    >>> round(result.coverage, 1), result.below_level
    (0.9, False)
    """
    if not isinstance(predictor, Predictor):
        raise ValueError(f"predictor must be a calibrated predictor, got a {type(predictor).__name__}")
    if predictor.needs_several_models and isinstance(preds, list | tuple):
        preds = torch.stack([as_tensor(each, "preds") for each in preds], dim=1)
    preds = as_tensor(preds, "preds")
    if not preds.ndim or not len(preds):
        raise ValueError(f"preds has shape {tuple(preds.shape)}, but there must be at least one row to evaluate")
    if predictor.score.task == "labels":
        target = dense_or_coo(target, "target").to_dense()
    rows = Rows(
        keys=torch.arange(len(preds)),
        ids=strings(map(str, range(len(preds)))),
        preds=preds,
        target=as_tensor(target, "target").to(preds.device),
        features=None if features is None else as_tensor(features, "features"),
        groups=None if groups is None else strings(group_names(groups, len(preds))),
    )
    width = preds.shape[-1] if predictor.score.task == "labels" else rows.target.shape[1:].numel()
    names = predictor.output_names or list(map(str, range(width)))
    level = predictor.alpha if alpha is None else float(exact_alpha(alpha))
    request = Request(predictor, level, non_empty, AnswerOptions(names, SETS_IN_AN_EXAMPLE))
    return conclude(measure(request, rows, with_examples=True), request)


def measure(request: Request, rows: Rows, *, with_examples: bool) -> Tally:
    """Tallies one batch of rows that have their targets."""
    tally, predictor, groups = Tally(), request.predictor, request.groups(rows)
    if not len(rows):
        return tally
    if table := predictor.usage.table:
        tally.repeats = reuse.repeats(rows, table["sample"])
    target = predictor.score.answer_target(rows.target, request.n_outputs)
    rows = replace(rows, target=as_tensor(target, "target").to(rows.target.device))
    region = request.region(rows)
    outcomes = region.promise.outcomes(region, rows.target)
    scores = predictor.scores(rows.preds, rows.target, features=rows.features)
    p_values = predictor.p_value_of_scores(scores, groups=groups) if predictor.covers_by_p_value else None
    tally.update(outcomes, rows.groups, p_values)
    lowest = predictor.lowest_thresholds(rows.preds, rows.features) if request.non_empty else None
    tally.update_side_shares(predictor.side_shares(scores, alpha=request.alpha, groups=groups, lowest=lowest))
    size = region.promise.size(region)
    tally.update_sizes(size.log_size, size.exact, region.threshold, outcomes)
    if predictor.score.task == "labels":
        tally.count("label", *region.promise.label_outcomes(region, rows.target, outcomes))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConformalWarning)  # Nobody asked for these levels.
        for level in sorted({request.alpha, *_OTHER_LEVELS}):
            if p_values is None:
                tally.count("level", str(level), predictor.outcomes(scores, alpha=level, groups=groups))
            else:
                tally.count("level", str(level), outcomes._replace(value=(p_values > level).double()))
    if with_examples:
        counted, covered = outcomes.weight > 0, outcomes.value == 1
        tally.examples, tally.misses = _drawn(rows, counted & covered), _drawn(rows, counted & ~covered)
    return tally


def conclude(tally: Tally, request: Request, known_warnings: Sequence[str] = ()) -> Evaluation:
    """Gives the whole result of a tally with at least one row."""
    result = tally.result(request.predictor, request.alpha, request.options.names)
    return replace(
        result,
        warnings=[*known_warnings, *warnings_of(result, tally.repeats)],
        examples=[_example(row, request) for row in tally.examples],
        misses=[_example(row, request) for row in tally.misses],
    )


def _drawn(rows: Rows, among: Tensor) -> list[dict[str, Any]]:
    """Draws a few of the marked rows, each as the JSON values of a batch of one."""
    assert rows.ids is not None
    chosen = drawn_examples(among.nonzero().flatten().tolist(), rows.ids.__getitem__)
    fields = {name: values for name, values in vars(rows).items() if values is not None}
    return [{name: values[row : row + 1].tolist() for name, values in fields.items()} for row in chosen]


def _example(stored: dict[str, Any], request: Request) -> Example:
    fields: dict[str, Any] = {
        name: strings(values) if isinstance(values[0], str) else torch.from_numpy(np.array(values))
        for name, values in stored.items()
    }
    row, predictor = Rows(**fields), request.predictor
    region, p_value = request.region(row), None
    if predictor.covers_by_p_value:
        p_value = float(predictor.p_value(row.preds, row.target, features=row.features, groups=request.groups(row)))
    truth = dict(zip(request.options.names, row.target.flatten().tolist(), strict=True))
    return Example(
        id=stored["ids"][0],
        text=stored.get("texts", [None])[0],
        group=stored.get("groups", [None])[0],
        truth=[name for name, on in truth.items() if on] if predictor.score.task == "labels" else truth,
        answer=request.records(row, region)[0],
        p_value=p_value,
        region=region,
        target=row.target,
    )
