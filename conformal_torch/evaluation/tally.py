"""Counts what an evaluation needs, in a form that adds up over batches and ranks and does not grow with the rows."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import add
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch import methods
from conformal_torch.core.chance import Chance, coverage_interval, effective_calibration_rows
from conformal_torch.core.level import exact_alpha
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.promise import Outcomes, SideShare
from conformal_torch.evaluation.kept_rows import Kept, merged_examples, merged_sample
from conformal_torch.evaluation.result import Evaluation, Level, MeasuredShare, Slice
from conformal_torch.evaluation.sizes import SizeDistribution, size_text
from conformal_torch.evaluation.timeline import Timeline, log_likelihood
from conformal_torch.evaluation.usefulness import merged_moments, usefulness_of
from conformal_torch.rules.stored_alarm import StoredAlarm

_MOST_REPLAYED_VALUES = 20_000_000
_PERIODS, _FEWEST_IN_A_PERIOD = 20, 50
_OTHER_LABELS_LISTED = 100
_FALSELY_BROKEN = 0.002  # For all groups and side shares together.
_CLEARLY_LOW_CURVE = -2.75  # In standard deviations. Chance gives less in 3 evaluations of 1,000.
_SIZE_BANDS = 5
_MOST_SIZES = 1 << 16

Sums = list[float]
"""The number of rows, of rows that count, their weight, and their weight that was covered."""


@dataclass
class Tally:
    """Sums of the rows' outcomes, kept apart by group, label, level, p-value and size."""

    sums: dict[str, dict[Any, Sums]] = field(default_factory=dict)
    whole_space: int = 0
    rounded_sizes: int = 0
    """How many sizes were left when their logs were last rounded to three decimals, as happens beyond 65,536."""
    repeats: int = 0
    """The rows that are in the calibration's sample of its own."""
    updated: int = 0
    """The rows whose labels have already moved an online calibration."""
    issued: int = 0
    """The rows that were judged against the answers which they got earlier."""
    timeline: Timeline = field(default_factory=Timeline)
    target_moments: list[list[float]] = field(default_factory=list)
    examples: list[Kept] = field(default_factory=list)
    misses: list[Kept] = field(default_factory=list)
    sample: list[Kept] = field(default_factory=list)
    replayed: list[Kept] = field(default_factory=list)
    """All rows, if they are to be replayed. Only this field grows with the rows."""
    for_alarm: list[Any] = field(default_factory=list)
    """What the drift alarm read of one batch."""
    alarm: StoredAlarm | None = None
    """The drift alarm, in the tally into which all batches are merged in their order."""

    def update(self, outcomes: Outcomes, groups: np.ndarray | None = None, p_values: Tensor | None = None) -> None:
        """Adds a batch's outcomes."""
        self.count("all", "", outcomes)
        if groups is not None:
            self.count("group", groups, outcomes)
        if p_values is not None:
            # Rounding up leaves "p > α" as it is for every α in thousandths.
            self.count("p_value", (p_values.nan_to_num() * 1000 - 1e-9).ceil() / 1000, outcomes)

    def update_side_shares(self, shares: Mapping[str, SideShare]) -> None:
        """Adds a batch's `Predictor.side_shares`."""
        for name, share in shares.items():
            self.count("side", json.dumps([name, share.title, share.alpha]), share.outcomes)

    def update_sizes(self, log_size: Tensor, exact: Tensor, threshold: Tensor, outcomes: Outcomes) -> None:
        """Adds the sizes of a batch's regions."""
        self.whole_space += int(threshold.isposinf().sum())
        for split, rows in (("exact_size", exact), ("estimated_size", ~exact)):
            self.count(split, log_size[rows], Outcomes(outcomes.value[rows], outcomes.weight[rows]))
        self._round_sizes()

    def count(self, split: str, keys: Any, outcomes: Outcomes) -> None:
        """Adds outcomes under `split`, by one key for each or by one key for all."""
        value, weight = (each.cpu().numpy() for each in outcomes)
        if isinstance(keys, str):
            sums: list[Any] = [len(value), np.count_nonzero(weight > 0), weight.sum(), (weight * value).sum()]
            self._add(split, [(keys, list(map(float, sums)))] if len(value) else [])
            return
        keys = np.broadcast_to(keys.cpu() if isinstance(keys, Tensor) else keys, value.shape)
        distinct, place = np.unique(keys, return_inverse=True)
        table = np.stack([np.bincount(place, each) for each in (None, weight > 0, weight, weight * value)], axis=1)
        self._add(split, zip(distinct.tolist(), table.tolist(), strict=True))

    def merge(self, other: "Tally") -> None:
        """Takes in the tally of another batch, shard or rank."""
        for split, sums in other.sums.items():
            self._add(split, sums.items())
        self.whole_space += other.whole_space
        self.repeats, self.updated = self.repeats + other.repeats, self.updated + other.updated
        self.issued += other.issued
        self._round_sizes(now=other.rounded_sizes > 0)
        self.timeline.merge(other.timeline)
        self.target_moments = merged_moments(self.target_moments, other.target_moments)
        self.examples, self.misses = (
            merged_examples(self.examples + other.examples),
            merged_examples(self.misses + other.misses),
        )
        self.sample = merged_sample(self.sample + other.sample)
        self.replayed += other.replayed
        if sum(len(part["preds"]) * np.size(part["preds"][0]) for part in self.replayed) > _MOST_REPLAYED_VALUES:
            raise ValueError(f"a replay holds at most {_MOST_REPLAYED_VALUES:,} outputs in memory: replay fewer rows")
        if self.alarm is not None:
            self.alarm.add(other.for_alarm)

    def to_json(self) -> dict[str, Any]:
        """Gives JSON values that a rank can store and send."""
        sums = {split: list(sums.items()) for split, sums in self.sums.items()}
        return vars(self) | {"sums": sums, "timeline": self.timeline.to_json(), "alarm": None}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        """Rebuilds the tally that gave `to_json`."""
        sums = {split: dict(items) for split, items in values["sums"].items()}
        rebuilt: dict[str, Any] = {"sums": sums, "timeline": Timeline.from_json(values["timeline"])}
        return cls(**values | rebuilt)

    def result(self, predictor: Predictor, alpha: float, names: list[str]) -> Evaluation:
        """Computes the numbers for rows that were held against `predictor` at level `alpha`."""
        (dependence, of_curve), promise, task = self.timeline.dependence(), predictor.promise, predictor.score.task
        whole = _slice("", self.sums["all"][""], dependence)
        by_group = _worst_first(self.sums.get("group", {}), dependence)
        noise_rows: float = predictor.n_calibration
        if predictor.has_groups and by_group:
            noise_rows = effective_calibration_rows({each.name: each.rows for each in by_group}, predictor.group_sizes)

        def chance_of(rows: int, level: float, factor: float) -> Chance:
            # The calibration rows are taken to depend on each other as these do.
            return promise.chance(
                max(round(rows / factor), 1), noise_rows if factor == 1 else noise_rows / factor, level
            )

        chance = chance_of(whole.rows, alpha, dependence)
        measured = {float(level): _slice("", sums) for level, sums in self.sums.get("level", {}).items()}
        levels = [
            Level(level, each.coverage, chance_of(each.rows, level, dependence if level == alpha else of_curve)[1:])
            for level, each in measured.items()
        ]
        low_curve = all(each.rows == whole.rows for each in measured.values()) and _is_low(levels)
        sides = [_side_share(key, sums, dependence) for key, sums in self.sums.get("side", {}).items()]
        # A side share is taken to have had as large a part of the calibration rows as it has of these.
        scale, own = predictor.n_calibration / self.sums["all"][""][0], predictor.group_sizes
        parts = [
            (each.title, each.value, each.rows, each.rows * scale, each.promised) for each in sides if each.promised
        ]
        parts += [
            (
                f"{promise.name.capitalize()} of the group {each.name}",
                each.coverage,
                each.rows,
                own[each.name],
                1 - alpha,
            )
            for each in by_group
            if each.name in own
        ]
        others = sorted((-round(sums[0]), name) for name, sums in self.sums.get("other_label", {}).items())
        sizes, by_size = self._sizes(dependence)
        p_values = np.array([(key, sums[1]) for key, sums in self.sums.get("p_value", {}).items()])
        rule = methods.flags_of(predictor).get("rule", type(predictor).__name__)
        return Evaluation(
            rule=task if (task, rule) == ("regression", "sets") else rule,
            method=predictor.description,
            names=names,
            alpha=alpha,
            rows=whole.rows,
            all_rows=int(self.sums["all"][""][0]),
            issued_rows=self.issued,
            calibration_rows=predictor.n_calibration,
            coverage=whole.coverage,
            interval=whole.interval,
            expected=(chance.low, chance.high),
            below_level=whole.coverage < chance.alarm or (low_curve and whole.coverage < 1 - alpha),
            low_at_all_levels=low_curve,
            dependence=dependence,
            bad_period=self.timeline.bad_period(alpha, dependence),
            by_period=self.timeline.periods(min(_PERIODS, max(whole.rows // _FEWEST_IN_A_PERIOD, 1))),
            drift=self.alarm.result(names, of_curve) if self.alarm else None,
            usefulness=usefulness_of(self, alpha, names),
            other_labels={name: -rows for rows, name in others[:_OTHER_LABELS_LISTED]},
            side_shares=sides,
            broken_parts=_broken(parts, dependence),
            size=sizes.summary(promise.size_unit(task), self.whole_space),
            levels=levels,
            by_group=by_group,
            by_label=_worst_first(
                {names[label]: sums for label, sums in self.sums.get("label", {}).items()}, dependence
            ),
            by_size=by_size,
            predictor=predictor,
            effective_calibration_rows=noise_rows,
            timeline=self.timeline,
            sizes=sizes,
            p_values=p_values.T if len(p_values) else None,
        )

    def _add(self, split: str, items: Iterable[tuple[Any, Sums]]) -> None:
        known = self.sums.setdefault(split, {})
        for key, sums in items:
            known[key] = list(map(add, known[key], sums)) if key in known else sums

    def _round_sizes(self, *, now: bool = False) -> None:
        splits = [split for split in ("exact_size", "estimated_size") if split in self.sums]
        sizes = sum(len(self.sums[split]) for split in splits)
        if now or sizes > self.rounded_sizes + _MOST_SIZES:
            for split in splits:
                self._add(split, [(round(log, 3), sums) for log, sums in self.sums.pop(split).items()])
            self.rounded_sizes = sum(len(self.sums[split]) for split in splits)

    def _sizes(self, dependence: float) -> tuple[SizeDistribution, list[Slice]]:
        self._round_sizes(now=self.rounded_sizes > 0)
        lines = [
            [log, exact, *sums]
            for split, exact in (("exact_size", True), ("estimated_size", False))
            for log, sums in self.sums.get(split, {}).items()
        ]
        table = torch.tensor(sorted(lines), dtype=torch.float64, device="cpu").reshape(-1, 6)
        sizes = SizeDistribution(table[:, 0].contiguous(), table[:, 1].bool(), table[:, 2])
        slices = []
        for band in table.split(sizes.bands(_SIZE_BANDS).bincount(minlength=1).tolist()):
            if band[:, 3].any():
                name = " to ".join(dict.fromkeys(size_text(float(log)) for log in band[[0, -1], 0]))
                slices.append(_slice(name, band[:, 2:].sum(dim=0).tolist(), dependence))
        return sizes, slices


def _is_low(levels: list[Level]) -> bool:
    """Says whether the levels together are lower than chance explains, though each alone may not be."""
    usable = [each for each in levels if each.expected[0] < 1 - each.alpha and not math.isnan(each.coverage)]
    if len(usable) < 2:
        return False
    alphas, coverages, lows = np.array([(each.alpha, each.coverage, each.expected[0]) for each in usable]).T
    # Capped, so that one extreme level does not speak for all.
    deviations = (1.96 * (coverages - 1 + alphas) / (1 - alphas - lows)).clip(-4, 4)
    odds = np.log(alphas / (1 - alphas))
    correlations = np.exp(-abs(odds[:, None] - odds) / 2)  # Those of a Brownian bridge.
    return bool(deviations.sum() / math.sqrt(correlations.sum()) < _CLEARLY_LOW_CURVE)


def _broken(parts: list[tuple[str, float, int, float, float]], dependence: float) -> list[str]:
    """Words the parts that miss their promise. Each has a title, a share, its rows, calibration rows and promise."""
    found = []
    for title, share, rows, calibrated_on, promised in parts:
        if rows and share < promised:
            both = (rows * share + calibrated_on * promised) / (rows + calibrated_on)
            ratio = log_likelihood(rows, share) + log_likelihood(calibrated_on, promised)
            ratio = max(ratio - log_likelihood(rows + calibrated_on, both), 0) / dependence
            if math.erfc(math.sqrt(ratio)) / 2 < _FALSELY_BROKEN / len(parts):
                found.append(f"{title}: {share:.1%} in {rows:,} rows, clearly below the promised {100 * promised:g}%.")
    return found


def _slice(name: str, sums: Sums, dependence: float = 1.0) -> Slice:
    _, rows, weight, covered = sums
    if not rows:
        return Slice(name, 0, float("nan"), (0.0, 1.0))
    share, independent = covered / weight, rows / dependence
    return Slice(name, int(rows), share, coverage_interval(share * independent, independent))


def _side_share(key: str, sums: Sums, dependence: float) -> MeasuredShare:
    (name, title, alpha), found = json.loads(key), _slice("", sums, dependence)
    return MeasuredShare(
        name, title, found.rows, found.coverage, found.interval, alpha and float(1 - exact_alpha(alpha))
    )


def _worst_first(sums: dict[str, Sums], dependence: float) -> list[Slice]:
    # By the top of the interval, or one unlucky row would outrank a label that is missed all the time.
    slices = [_slice(name, each, dependence) for name, each in sums.items() if each[1]]
    return sorted(slices, key=lambda each: (each.interval[1], each.coverage, each.name))
