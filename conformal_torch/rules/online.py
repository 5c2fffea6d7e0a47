"""Online conformal prediction: the threshold moves as labels arrive, and the promise holds for any sequence."""

import copy
import hashlib
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.groups import Group, group_name, rows_by_group
from conformal_torch.core.inputs import Array, as_device, as_tensor, count_rows
from conformal_torch.core.keys import row_keys
from conformal_torch.core.level import DEFAULT_ALPHA, conformal_rank, exact_alpha, rows_needed
from conformal_torch.core.p_values import rank_among
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.region import PValues, Region
from conformal_torch.core.score import BEYOND_REACH, Score
from conformal_torch.core.settings import whole_number
from conformal_torch.core.state import State
from conformal_torch.rules.ledger import Ledger
from conformal_torch.rules.progress import Progress
from conformal_torch.rules.split_conformal import _ScoreOf
from conformal_torch.rules.tickets import TICKET, Issued, new_keys, read_tickets
from conformal_torch.rules.tracking import Tracker

_RegionT = TypeVar("_RegionT", bound=Region, covariant=True)

MOST_GROUPS = 10_000
_MOST_BLOCKS, _SMALLEST_BLOCK, _LARGEST_PROMPT_BATCH = 200, 25, 100


class OnlinePredictor(Predictor[_RegionT], kind="online_predictor"):
    """Starts at the split threshold, and moves it as labels arrive, so that coverage lasts when the data drift.

    Among the rows that get labels, the share of misses tends to α for any sequence of bounded scores, in each group
    apart. Labels may come late, in any order, and for only some rows. Nothing is promised for one row or for a short
    stretch; the guarantee page has the exact bound. The threshold is always finite, and a new or small group starts
    from the calibration rows of all groups.

    Args:
        score: Any fitted score. It is never changed: with `RunningCovariance`, the predictor moves a copy.
        alpha: The share of misses. It is the only level that the predictor answers at.
        memory: How many of the latest labels are remembered, at 16 bytes each, so that none counts twice. A label is
            refused if more than this many others have arrived since its row was predicted.

    >>> import conformal_torch as ct
    >>> errors = torch.randn(4, 1000, generator=torch.Generator().manual_seed(0))
    >>> score = ct.EllipsoidScore().fit(preds=torch.zeros(1000), target=errors[0])
    >>> online = ct.OnlinePredictor(score, alpha=0.1).calibrate(torch.zeros(1000), errors[1])
    >>> for target in (5 * errors[2:]).reshape(-1, 10):  # The errors have grown fivefold.
    ...     _ = online.update(online.predict(torch.zeros(10)), target)
    >>> round(online.progress().coverage, 2)
    0.9
    """

    answers_every_level = False

    def __init__(self, score: _ScoreOf[_RegionT], alpha: float = DEFAULT_ALPHA, *, memory: int = 50_000) -> None:
        super().__init__(cast(Score, score))
        self.alpha = alpha
        self.memory = whole_number(memory, "memory", 1, 10**8)
        self._moved: Score | None = None  # The score as the labels have moved it, if it follows them.
        self._run = 0
        self._trackers: dict[Group, Tracker] = {}  # None is all rows, and with groups the start of a new one.
        self._ledger = self._ids = Ledger(1)  # The rows that were counted, by their tickets and by their ids.

    @classmethod
    def continuing(cls, predictor: Predictor) -> "OnlinePredictor":
        """Gives a new online predictor that goes on from a `ConformalPredictor`, or from an online one."""
        if isinstance(predictor, cls):
            online = copy.copy(predictor)
            online._ledger, online._ids = copy.deepcopy((predictor._ledger, predictor._ids))
            return online
        if not predictor.covers_by_p_value or predictor.needs_several_models:
            raise ValueError(
                f"a {type(predictor).__name__} cannot be updated, because it has no single threshold of coverage to "
                "move: calibrate it again on recent rows"
            )
        online = cls(cast(Any, predictor.score))
        vars(online).update(vars(predictor), metadata=copy.deepcopy(predictor.metadata))
        return online._start()

    def as_calibrated(self) -> Self:
        """Gives a copy that has counted no label, with the score as it was fitted."""
        first = copy.copy(self)
        first._moved = None
        return first._start()

    def scores(self, preds: Array, target: Array, *, features: Array | None = None) -> Tensor:
        return self._current.score(preds, target, features=features)

    def calibrate(
        self, preds: Array, target: Array, *, features: Array | None = None, groups: Array | None = None
    ) -> Self:
        """Starts anew from rows in time order that neither the model nor the score has learned from."""
        fresh = copy.copy(self)
        fresh._moved = None
        super(OnlinePredictor, fresh).calibrate(preds, target, features=features, groups=groups)
        if self.score.follows_errors:
            scores, fresh._moved = _scores_in_turn(self.score, preds, target, features)
            members = rows_by_group(groups, len(scores)).items()
            fresh._calibration = {group: self._arrange(scores[at][~scores[at].isnan()]) for group, at in members}
            fresh._start()
        vars(self).update(vars(fresh))
        return self

    def calibrate_scores(self, scores: Array, *, groups: Array | None = None) -> Self:
        fresh = copy.copy(self)
        super(OnlinePredictor, fresh).calibrate_scores(scores, groups=groups)
        vars(self).update(vars(fresh._start()))
        return self

    def predict(
        self,
        preds: Array,
        *,
        alpha: float | None = None,
        features: Array | None = None,
        groups: Array | None = None,
        non_empty: bool = False,
    ) -> _RegionT:
        """Gives each row's region at the present threshold. Keep it for `update`. The predictor does not change.

        `non_empty` only adds coverage: a miss is judged against the threshold before it was raised.
        """
        self._refuse_other_level(alpha)
        trackers, score, rows = self._tracking(), self._current, count_rows(preds)
        members, tickets = self._members(groups, rows), np.empty(rows, TICKET)
        followed = {group: trackers.get(group) or trackers[None] for group in members}
        for group, index in members.items():
            tickets[index] = (self._run, 0, self._ledger.count, followed[group].labelled, followed[group].threshold)
        tickets["key"] = new_keys(rows)
        thresholds = torch.from_numpy(tickets["threshold"].copy())
        if non_empty:
            thresholds = thresholds.maximum(score.lowest(preds, features=features).cpu())
        region = score.region(preds, thresholds, features=features)
        region.promise, region._p_values = self.promise, partial(_among_latest, followed, members, rows)
        region._issued = Issued.of(tickets, score, preds, features, groups)
        return cast(_RegionT, region)

    def update(self, region: Region, target: Array, *, ids: Array | None = None) -> Progress:
        """Counts the labels of the rows that `region` answered, and moves the thresholds. After an error, nothing has.

        For some of the rows, pass `region[rows]`. A row counts once, however often its label arrives. With `ids` (a
        string, an integer or a time for each row), so does a row that was predicted twice.
        """
        issued = Issued.held_by(region)
        scores = issued.score.score(issued.preds, target, features=issued.features)
        return self._count(issued, scores, target, ids)

    def tickets(self, region: Region) -> list[str]:
        """Gives a short text for each row of `region`, to keep in its place until `update_from_tickets`."""
        return Issued.held_by(region).texts()

    def update_from_tickets(
        self,
        tickets: Sequence[str],
        preds: Array,
        target: Array,
        *,
        features: Array | None = None,
        groups: Array | None = None,
        ids: Array | None = None,
    ) -> Progress:
        """Does what `update` does, for rows of any number of batches, from their `tickets` and what `predict` got."""
        if len(tickets) != count_rows(preds):
            raise ValueError(f"tickets has {len(tickets)} entries, but preds has {count_rows(preds)} rows")
        found, states = read_tickets(tickets, len(self._current.running_state()), preds)
        self._refuse_foreign(found)
        issued = Issued.of(found, self._current, preds, features, groups)
        scores = self.scores(preds, target, features=features)
        if self._current.follows_errors:
            distinct, which = np.unique(states, axis=0, return_inverse=True)
            for number, state in enumerate(distinct):
                rows = torch.from_numpy(np.flatnonzero(which == number))
                then, part = self._current.with_running_state(torch.from_numpy(state)), issued[rows]
                scores[rows] = then.score(part.preds, as_tensor(target, "target")[rows], features=part.features)
        return self._count(issued, scores, target, ids)

    def progress(self, group: str | int | None = None) -> Progress:
        """Counts the labels and the misses since calibration, of one group or of all rows."""
        trackers = self._tracking().values() if group is None else [self._tracker(group_name(group))]
        return Progress(sum(each.labelled for each in trackers), sum(each.missed for each in trackers))

    def threshold(self, alpha: float | None = None, *, group: str | int | None = None) -> float:
        """The present threshold. After calibrating with groups, name one; without a name it is a new group's."""
        return super().threshold(alpha, group=group)

    def to(self, device: torch.device | str) -> Self:
        self._moved = self._moved and self._moved.to(as_device(device))
        return super().to(device)

    def state(self) -> State:
        trackers = self._tracking()
        return super().state() | {
            "running": None if self._current is self.score else self._current.running_state(),
            "run": self._run,
            "tracked_groups": list(trackers),
            "trackers": list(trackers.values()),
            "ledgers": [self._ledger, self._ids],
        }

    @classmethod
    def _uncalibrated(cls, state: State) -> Self:
        predictor = cls(state["score"], memory=state["ledgers"][0].memory)
        predictor._moved = None if state["running"] is None else state["score"].with_running_state(state["running"])
        predictor._trackers = dict(zip(state["tracked_groups"], state["trackers"], strict=True))
        predictor._run, (predictor._ledger, predictor._ids) = state["run"], state["ledgers"]
        return predictor

    @property
    def _current(self) -> Score:
        return self._moved if self._moved and self._moved._fit_count == self.score._fit_count else self.score

    def _start(self) -> Self:
        """Puts each group's threshold where split conformal prediction would, and forgets all labels."""
        calibration, alpha = self._calibrated(), exact_alpha(self.alpha)
        _refuse_too_many(len(calibration))
        pooled = self._arrange(self.join_scores(list(calibration.values())))
        if not (pooled.abs() < BEYOND_REACH).any():
            raise ValueError(
                "an OnlinePredictor needs calibration rows with a finite score to start from, but got none"
            )
        self._trackers = {
            group: Tracker.start(each.numpy(), float(self._threshold_of(each, alpha)), self.alpha)
            for group, each in (calibration | {None: pooled}).items()
            if group is None or (each.abs() < BEYOND_REACH).sum() >= rows_needed(alpha)
        }
        digest = hashlib.blake2b(pooled.numpy().tobytes() + str(alpha).encode(), digest_size=7)
        self._run, self._ledger, self._ids = int.from_bytes(digest.digest()), Ledger(self.memory), Ledger(self.memory)
        return self

    def _tracking(self) -> dict[Group, Tracker]:
        self._calibrated()
        if (tracked := self._trackers[None].alpha) != self.alpha:
            if self._ledger.count:
                raise ValueError(f"the labels so far were counted at alpha={tracked}: set that again, or calibrate")
            self._start()  # Front ends set the level after they have calibrated.
        return self._trackers

    def _tracker(self, group: Group) -> Tracker:
        trackers = self._tracking()
        return trackers.get(group) or trackers[None]

    def _members(self, groups: Array | None, rows: int) -> dict[Group, Any]:
        """Gives a NumPy index of each group's rows."""
        if groups is None and not self.has_groups:
            return {None: slice(None)}
        return {group: index.numpy() for group, index in self._rows_by_group(groups, rows).items()}

    def _count(self, issued: Issued, scores: Tensor, target: Array, ids: Array | None) -> Progress:
        tickets, values, score = issued.tickets, scores.cpu().numpy(), self._current
        self._refuse_foreign(tickets)
        if score.drop_missing:  # Only then is a score NaN. That row's label may still come.
            new = np.flatnonzero(~np.isnan(values))
            known, new = len(new), new[self._ledger.new_among(tickets["key"][new])]
        else:
            known, new = len(values), self._ledger.new_among(tickets["key"])
        if ids is not None:
            keys = row_keys(ids, len(values), "ids").numpy()
            new = new[self._ids.new_among(keys[new])]
        if not len(new):
            return Progress(0, 0, known)
        if len(new) < len(values):
            issued, values = issued[torch.from_numpy(new)], values[new]
            tickets, target = issued.tickets, as_tensor(target, "target")[new] if score.follows_errors else None
        if self._ledger.count - min(tickets["seen"].tolist()) > self.memory:
            raise ValueError(
                f"more than {self.memory:,} labels have arrived since these rows were predicted, so theirs may have "
                "been counted already: leave them out, or calibrate a predictor with a larger memory="
            )
        missed, trackers = values > tickets["threshold"], dict(self._trackers)
        if score.follows_errors and len(new) <= _LARGEST_PROMPT_BATCH:
            score = score.followed(issued.preds, target)
        elif score.follows_errors:  # So many rows move the score far, and the threshold must suit where they leave it.
            in_turn, score = _scores_in_turn(score, issued.preds, target, issued.features)
            values = in_turn.numpy()
        for group, rows in self._members(issued.groups, len(new)).items():
            tracker, seen = trackers.get(group) or trackers[None], tickets["seen_in_group"][rows]
            trackers[group] = tracker.after(values[rows], int(np.count_nonzero(missed[rows])), seen)
        _refuse_too_many(len(trackers) - 1)
        self._trackers, self._moved = trackers, None if score is self.score else score
        self._ledger.add(tickets["key"])
        if ids is not None:
            self._ids.add(keys[new])
        return Progress(len(new), int(np.count_nonzero(missed)), known - len(new))

    def _has_counted(self, tickets: Sequence[str], preds: Array) -> np.ndarray:
        """Marks the tickets whose labels are among the latest that were counted."""
        found, _ = read_tickets(tickets, len(self._current.running_state()), preds)
        self._refuse_foreign(found)
        return self._ledger.holds(found["key"])

    def _refuse_foreign(self, tickets: np.ndarray) -> None:
        self._tracking()
        if set(tickets["run"].tolist()) - {self._run}:
            raise ValueError("these rows were answered by another calibration, so their labels cannot move this one")

    def _threshold_of(self, arranged: Tensor, alpha: Fraction) -> Tensor:
        return arranged[min(conformal_rank(len(arranged), alpha), len(arranged)) - 1]

    def _refuse_other_level(self, alpha: float | None) -> None:
        if alpha is not None and (level := float(exact_alpha(alpha))) != self.alpha:
            raise ValueError(
                f"this online calibration follows alpha={self.alpha}, and promises nothing at {level}: "
                "calibrate one for each level"
            )

    def _group_thresholds(
        self, calibration: dict[Group, Tensor], groups: list[Group], alpha: float | None
    ) -> list[Tensor]:
        self._refuse_other_level(alpha)
        return [torch.tensor(self._tracker(group).threshold, dtype=torch.float64, device="cpu") for group in groups]

    def lowest_thresholds(self, preds: Array, features: Array | None = None) -> Tensor:
        return self._current.lowest(preds, features=features)

    def _ranking(self, groups: Array | None, rows: int) -> PValues:
        members = self._members(groups, rows)
        return partial(_among_latest, {group: self._tracker(group) for group in members}, members, rows)


def _among_latest(
    trackers: dict[Group, Tracker], members: dict[Group, Any], batch: int, scores: Tensor, rows: Tensor
) -> Tensor:
    """Ranks among the latest scores. That orders a set's members, but it does not decide what is covered."""
    latest = {group: torch.from_numpy(np.sort(each.window)) for group, each in trackers.items()}
    every = torch.arange(batch, device="cpu")
    return rank_among(latest, {group: every[index] for group, index in members.items()})(scores, rows)


def _scores_in_turn(score: Score, preds: Array, target: Array, features: Array | None) -> tuple[Tensor, Score]:
    """Scores each block of rows before it moves the score, as later rows will be, and gives the moved score too."""
    preds, target, parts = as_tensor(preds, "preds"), as_tensor(target, "target"), []
    features = None if features is None else as_tensor(features, "features")
    block = max(_SMALLEST_BLOCK, len(preds) // _MOST_BLOCKS)
    for rows in (slice(first, first + block) for first in range(0, len(preds), block)):
        parts.append(score.score(preds[rows], target[rows], features=None if features is None else features[rows]))
        score = score.followed(preds[rows], target[rows])
    return torch.cat(parts).cpu(), score


def _refuse_too_many(groups: int) -> None:
    if groups > MOST_GROUPS:
        raise ValueError(f"an OnlinePredictor follows at most {MOST_GROUPS:,} groups, but there would be {groups:,}")
