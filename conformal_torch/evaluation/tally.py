"""Counts what `evaluate` needs of each shard, in a form that adds up and that does not grow with the rows."""

import math
import warnings
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from conformal_torch.cli import overlap
from conformal_torch.cli.answerers import Answerer, LabelAnswerer
from conformal_torch.core.errors import ConformalWarning
from conformal_torch.io.row_reader import Rows
from conformal_torch.rules.split_conformal import ConformalPredictor

EXAMPLES = 10
_OTHER_LEVELS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)

Counts = dict[str, list[float]]
"""For each key, the number of rows and how many of them are covered."""


@dataclass
class Tally:
    """Holds JSON values only, so that a rank can store it and send it."""

    counts: dict[str, Counts] = field(default_factory=dict)
    """Split by `all`, `group`, `label`, `level`, `p_value`, `log_size`, `exact` and `whole_space`."""
    log_total_size: float = -math.inf
    without_target: int = 0
    first_without_target: str | None = None
    repeats: int = 0
    """The rows that are in the calibration's sample of its own."""
    examples: list[dict[str, Any]] = field(default_factory=list)
    misses: list[dict[str, Any]] = field(default_factory=list)

    def add(self, other: "Tally") -> None:
        """Takes in the next shard's."""
        for split, counts in other.counts.items():
            for key, (rows, covered) in counts.items():
                self.count(split, key, rows, covered)
        self.log_total_size = float(
            torch.tensor([self.log_total_size, other.log_total_size], dtype=torch.float64).logsumexp(0)
        )
        self.without_target += other.without_target
        self.repeats += other.repeats
        self.first_without_target = self.first_without_target or other.first_without_target
        self.examples = sorted(self.examples + other.examples, key=lambda row: _lot(row["id"]))[:EXAMPLES]
        self.misses = sorted(self.misses + other.misses, key=lambda row: _lot(row["id"]))[:EXAMPLES]

    def count(self, split: str, key: str, rows: float, covered: float) -> None:
        total = self.counts.setdefault(split, {}).setdefault(key, [0, 0.0])
        total[0] += rows
        total[1] += covered

    def count_by(self, split: str, keys: Iterable[object], covered: Tensor) -> None:
        for key, share in zip(keys, covered.tolist(), strict=True):
            self.count(split, str(key), 1, share)


def tally_of(rows: Rows, answerer: Answerer, *, with_examples: bool) -> Tally:
    """Of one shard."""
    tally = Tally(without_target=len(rows.without_target), first_without_target=next(iter(rows.without_target), None))
    if not rows or rows.target is None:
        return tally
    region = answerer.region(rows)
    covered, log_size, exact = answerer.measure(region, rows.target)

    tally.log_total_size = float(log_size.logsumexp(0))
    tally.count("all", "", len(rows), float(covered.sum()))
    tally.count_by("log_size", (f"{log:.3f}" for log in log_size.tolist()), covered)
    tally.count_by("exact", exact.tolist(), covered)
    tally.count_by("whole_space", region.threshold.isposinf().tolist(), covered)
    if rows.groups is not None:
        tally.count_by("group", rows.groups, covered)
    if isinstance(answerer, LabelAnswerer):
        row, label = rows.target.nonzero(as_tuple=True)
        found = answerer.found(region, covered, row, label)
        tally.count_by("label", map(answerer.names.__getitem__, label.tolist()), found)
    _count_levels(tally, rows, answerer, sorted({answerer.alpha, *_OTHER_LEVELS}), covered)
    if table := answerer.predictor.metadata.get("table"):
        tally.repeats = overlap.repeats(rows, table["sample"])
    if with_examples:
        tally.examples, tally.misses = _drawn(rows, covered == 1), _drawn(rows, covered < 1)
    return tally


def _count_levels(tally: Tally, rows: Rows, answerer: Answerer, levels: list[float], covered: Tensor) -> None:
    predictor, context = answerer.predictor, answerer.context(rows)
    if isinstance(predictor, ConformalPredictor):
        p_values = predictor.p_value(rows.preds, rows.target, **context)
        # Rounding up leaves "p > α" as it is for every α in thousandths.
        tally.count_by("p_value", ((p_values * 1000 - 1e-9).ceil() / 1000).tolist(), covered)
        at_level = [p_values > level for level in levels]
    else:
        scores = predictor.scores(rows.preds, rows.target)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConformalWarning)  # Nobody asked for these levels.
            at_level = [predictor.covered(scores, alpha=level, groups=context["groups"]) for level in levels]
    for level, hits in zip(levels, at_level, strict=True):
        tally.count("level", str(level), len(rows), float(hits.sum()))


def _drawn(rows: Rows, among: Tensor) -> list[dict[str, Any]]:
    def entry(values: Any, row: int) -> Any:
        return None if values is None else values[row].tolist() if isinstance(values, Tensor) else values[row]

    chosen = sorted(among.nonzero().flatten().tolist(), key=lambda row: _lot(rows.ids[row]))[:EXAMPLES]
    parts = {"id": rows.ids, "text": rows.texts, "group": rows.groups}
    tensors = {"preds": rows.preds, "target": rows.target, "features": rows.features}
    return [{name: entry(values, row) for name, values in (parts | tensors).items()} for row in chosen]


def _lot(row_id: str) -> int:
    """Keeping the rows with the lowest lots draws the same ones however the table is sharded."""
    return zlib.crc32(row_id.encode(errors="replace"))
