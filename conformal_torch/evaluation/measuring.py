"""Measures rows into a tally, and completes the tally's result with warnings and example rows."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core import reuse
from conformal_torch.core.columns import AnswerOptions
from conformal_torch.core.copies import SMALLEST_SHARE, SeenRows
from conformal_torch.core.errors import ConformalWarning
from conformal_torch.core.groups import group_names
from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.level import exact_alpha
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.promise import Outcomes
from conformal_torch.core.request import Request
from conformal_torch.core.rows import Rows, strings
from conformal_torch.core.settings import whole_number
from conformal_torch.evaluation import kept_rows
from conformal_torch.evaluation.issued import IssuedRows, as_issued, region_of
from conformal_torch.evaluation.other_labels import counting_other_labels, has_other_labels
from conformal_torch.evaluation.replay import LONGEST_DELAY, replay, starting_point
from conformal_torch.evaluation.result import Evaluation, Example
from conformal_torch.evaluation.sizes import SizeDistribution, SizeSummary
from conformal_torch.evaluation.tally import Tally
from conformal_torch.evaluation.usefulness import count_guesses
from conformal_torch.evaluation.verdict import reuse_warnings, warnings_of
from conformal_torch.labelsets.checks import dense_or_coo
from conformal_torch.rules.counted_rows import CountedRows, Marks
from conformal_torch.rules.online import OnlinePredictor
from conformal_torch.rules.stored_alarm import StoredAlarm

SETS_IN_AN_EXAMPLE = 5
_SHARE_THAT_FLATTERS = 0.05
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
    replay_delay: int | None = None,
) -> Evaluation:
    """Measures a calibrated predictor on rows that it has not seen, as `conformal-torch evaluate` does.

    `groups` are reported apart, whether or not the predictor was calibrated with them. Give the rows in the order
    of their arrival, if they have one. With `replay_delay`, they are also replayed through an `OnlinePredictor` that
    gets each label so many rows late.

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
    given = {"preds": preds, "target": target, "features": features, "groups": groups}
    predictor._match(given, predictor._known_names())
    preds, target, features, groups = given.values()
    if predictor.needs_several_models and isinstance(preds, list | tuple):
        preds = torch.stack([as_tensor(each, "preds") for each in preds], dim=1)
    preds = as_tensor(preds, "preds")
    if not preds.ndim or not len(preds):
        raise ValueError(f"preds has shape {tuple(preds.shape)}, but there must be at least one row to evaluate")
    if predictor.score.task == "labels":
        target = dense_or_coo(target, "target").to_dense()
    rows = Rows(
        keys=torch.arange(len(preds), device="cpu"),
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
    total = new_tally(request, replay_delay)
    total.merge(measure(request, rows, with_examples=True, to_replay=replay_delay is not None))
    return conclude(total, request, _calibration_rows_among(rows, predictor), replay_delay=replay_delay)


def _calibration_rows_among(rows: Rows, predictor: Predictor) -> list[str]:
    """Warns of calibration rows by their scores, for a calibration that keeps no digests of a table."""
    stored = predictor.join_scores(list(predictor._calibrated().values()))
    if predictor.usage.table or predictor.needs_several_models or stored.ndim != 1:
        return []
    scores = predictor.scores(rows.preds, rows.target, features=rows.features).cpu()
    known, new = (each[~each.isnan()].numpy().view(np.int64) for each in (stored, scores))
    if SeenRows.of(known).copied_share(new) < 2 * SMALLEST_SHARE:
        return []
    return ["These rows include calibration rows. Such rows are covered by construction: evaluate on other rows."]


def new_tally(request: Request, replay_delay: int | None = None) -> Tally:
    """Gives the tally into which those of `measure` are merged in order. It raises if a replay is impossible."""
    if replay_delay is not None:
        whole_number(replay_delay, "the delay of a replay", 0, LONGEST_DELAY)
        starting_point(request)
    return Tally(alarm=StoredAlarm(request.predictor, with_labels=True))


def measure(
    request: Request,
    rows: Rows,
    *,
    with_examples: bool,
    show_text: bool = False,
    to_replay: bool = False,
    has_ids: bool = False,
    tickets: np.ndarray | None = None,
) -> Tally:
    """Tallies one batch of rows that have their targets. The tally holds texts only with `show_text`.

    With `tickets`, the rows of an online calibration are judged against the answers that they got.
    """
    predictor, judged_now = request.predictor, np.ones(len(rows), bool)
    if not len(rows):
        return Tally()
    if tickets is not None and isinstance(predictor, OnlinePredictor):
        (issued, own), tally = as_issued(request, rows, tickets), Tally()
        for run in issued.runs():
            tally.merge(_measure_answers(request, run, with_examples, show_text)[0])
        tally.issued, judged_now = int(own.sum()), ~own
        scores = predictor.scores(rows.preds, rows.target, features=rows.features)
    else:
        tally, scores = _measure_answers(request, rows, with_examples, show_text)
    if table := predictor.usage.table:
        tally.repeats = reuse.repeats(reuse.row_digests(rows), table["sample"])
    if isinstance(predictor, OnlinePredictor) and predictor._ids.count and judged_now.any():
        counted, marks = CountedRows(predictor), Marks.of(rows, predictor.score.task, has_ids=has_ids)
        tally.updated = int(((counted.matches(marks)[0] | counted.rounded(marks)) & judged_now).sum())
    tally.for_alarm = StoredAlarm(predictor, with_labels=True).read(rows, scores)
    if with_examples or to_replay:
        without_texts = replace(_with_answer_target(request, rows), texts=None)
        tally.sample = kept_rows.sample_of(without_texts) if with_examples else []
        tally.replayed = [kept_rows.kept(without_texts)] if to_replay else []
    return tally


def _with_answer_target(request: Request, rows: Rows) -> Rows:
    target = request.predictor.score.answer_target(rows.target, request.n_outputs)
    return replace(rows, target=as_tensor(target, "target").to(rows.target.device))


def _measure_answers(request: Request, rows: Rows, with_examples: bool, show_text: bool) -> tuple[Tally, Tensor]:
    """Tallies all that depends on the rows' regions, and gives their scores too."""
    tally, predictor, groups = Tally(), request.predictor, request.groups(rows)
    rows = _with_answer_target(request, rows)
    region = region_of(request, rows)
    scores = predictor.scores(rows.preds, rows.target, features=rows.features)
    lowest = predictor.lowest_thresholds(rows.preds, rows.features) if request.non_empty else None
    if predictor.covers_by_p_value and scores.ndim == 1:  # The region would only score the truth again.
        outcomes = predictor.outcomes(scores, alpha=request.alpha, groups=groups, lowest=lowest)
    else:
        outcomes = region.promise.outcomes(region, rows.target)
    outcomes = counting_other_labels(outcomes, rows, region.promise.name)
    p_values = None
    if predictor.covers_by_p_value:
        p_values = predictor.p_value_of_scores(scores, groups=groups)
        p_values[torch.from_numpy(has_other_labels(rows))] = 0
    tally.update(outcomes, rows.groups, p_values)
    shares = predictor.side_shares(scores, alpha=request.alpha, groups=groups, lowest=lowest).items()
    tally.update_side_shares(
        {name: each._replace(outcomes=counting_other_labels(each.outcomes, rows, name)) for name, each in shares}
    )
    size = region.promise.size(region)
    tally.update_sizes(size.log_size, size.exact, region.threshold, outcomes)
    if predictor.score.task == "labels":
        tally.count("label", *region.promise.label_outcomes(region, rows.target, outcomes))
    if others := [name for names in rows.other_labels for name in names] if rows.other_labels is not None else []:
        tally.count("other_label", strings(others), Outcomes.of(torch.zeros(len(others), device="cpu")))
    curve = np.zeros(len(rows))
    with _unasked_levels():
        for level in _levels(request):
            if isinstance(rows, IssuedRows):  # They were answered at one level.
                at_level = outcomes
            elif p_values is None:
                at_level = counting_other_labels(
                    predictor.outcomes(scores, alpha=level, groups=groups), rows, region.promise.name
                )
            else:
                at_level = outcomes._replace(value=(p_values > level).double())
            tally.count("level", str(level), at_level)
            curve += at_level.value.cpu().numpy() / (level * (1 - level)) ** 0.5
    tally.timeline.unit = "row" if rows.times is None else "time"
    tally.timeline.update(_places(rows), outcomes, curve)
    count_guesses(tally, predictor, rows, region)
    if with_examples:
        shown = rows if show_text else replace(rows, texts=None)
        counted, covered = outcomes.weight > 0, outcomes.value == 1
        tally.examples = kept_rows.examples_of(shown, counted & covered)
        tally.misses = kept_rows.examples_of(shown, counted & ~covered)
    return tally, scores


def conclude(
    tally: Tally,
    request: Request,
    voiding: Sequence[str] = (),
    *,
    replay_delay: int | None = None,
    has_dates: bool = False,
) -> Evaluation:
    """Gives the whole result of a tally with at least one row. `voiding` says what is known to void the promise."""
    if has_dates:
        tally.timeline.unit = "date"
    result, replayed = tally.result(request.predictor, request.alpha, request.options.names), None
    if replay_delay is not None and result.rows:
        rows = kept_rows.restored(tally.replayed)
        replayed = replay(request, rows, _places(rows), replay_delay)
    voiding = [*voiding, *reuse_warnings(result, tally.repeats)]
    if tally.updated >= max(_SHARE_THAT_FLATTERS * result.all_rows, 3):
        voiding.append(
            f"{tally.updated:,} of these rows have already updated the calibration, so their coverage now is not what "
            "they got. Evaluate before updating, or give each row its answer's ticket in a column of that name."
        )
    return replace(
        result,
        broken=result.below_level or bool(result.bad_period or result.broken_parts or voiding),
        warnings=[*voiding, *warnings_of(result)],
        replay=replayed,
        size_by_level=cache(partial(_size_by_level, request, tally.sample)),
        examples=[_example(row, request) for row in tally.examples],
        misses=[_example(row, request) for row in tally.misses],
    )


def _levels(request: Request) -> list[float]:
    return sorted({request.alpha, *(_OTHER_LEVELS if request.predictor.answers_every_level else ())})


@contextmanager
def _unasked_levels() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConformalWarning)
        yield


def _places(rows: Rows) -> np.ndarray:
    return rows.keys.numpy() + 1.0 if rows.times is None else rows.times


def _size_by_level(request: Request, sample: list[kept_rows.Kept]) -> dict[float, SizeSummary]:
    found = {}
    with _unasked_levels():
        for level in _levels(request) if sample else ():
            region = replace(request, alpha=level).region(kept_rows.restored(sample))
            size, unit = region.promise.size(region), region.promise.size_unit(request.predictor.score.task)
            whole_space = int(region.threshold.isposinf().sum())
            found[level] = SizeDistribution.of_rows(size.log_size, size.exact).summary(unit, whole_space)
    return found


def _example(stored: kept_rows.Kept, request: Request) -> Example:
    row, predictor = kept_rows.restored([stored]), request.predictor
    region, p_value, others = region_of(request, row), None, list(stored.get("other_labels", [()])[0])
    if predictor.covers_by_p_value:
        p_value = float(predictor.p_value(row.preds, row.target, features=row.features, groups=request.groups(row)))
    truth = dict(zip(request.options.names, row.target.flatten().tolist(), strict=True))
    answer = request.records(row, region)[0]
    return Example(
        id=stored["ids"][0],
        text=stored.get("texts", [None])[0],
        group=stored.get("groups", [None])[0],
        truth=[name for name, on in truth.items() if on] + others if predictor.score.task == "labels" else truth,
        answer={field: value for field, value in answer.items() if field != "ticket"},
        p_value=0.0 if others and p_value else p_value,
        region=region,
        target=row.target,
    )
