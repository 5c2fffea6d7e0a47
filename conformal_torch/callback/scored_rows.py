"""Keeps one loader's scores, and the outputs of just enough rows to measure sizes once the threshold is known."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformal_torch.callback.ranks import Ranks
from conformal_torch.core.fitted_rows import row_digests
from conformal_torch.core.keys import shuffled
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.rows import RowFields, Rows
from conformal_torch.splitting import drawn

_SAMPLE_SEED = 2
_SAMPLED_VALUES = 1 << 25
_BATCHES_PER_CHUNK = 32


@dataclass(frozen=True, kw_only=True)
class Scored(RowFields):
    """All that calibration and coverage need of a row."""

    scores: Tensor
    marks: Tensor | None = None
    """Where the score has learned from other rows: each row's `row_digests`, to tell it from those."""
    lowest: Tensor | None = None
    """With `non_empty`: the row's lowest thresholds at which its region is not empty."""


class ScoreCollector:
    """Scores a loader's batches. At most about twice `size_rows` rows keep their outputs."""

    def __init__(self, predictor: Predictor, *, size_rows: int, non_empty: bool, marks: bool = False) -> None:
        self.predictor, self._capacity, self._non_empty = predictor, size_rows, non_empty
        self._marks = marks
        self._chunks: list[Scored] = []
        self._recent: list[Scored] = []
        self._sample: list[Rows] = []
        self._sampled = 0
        self._last_draw = torch.iinfo(torch.int64).max

    def add(self, rows: Rows) -> None:
        """Scores a batch on its own device."""
        if not len(rows):
            return
        scores = self.predictor.scores(rows.preds, rows.target, features=rows.features)
        lowest = self.predictor.lowest_thresholds(rows.preds, rows.features).cpu() if self._non_empty else None
        score, marks = self.predictor.score, None
        if self._marks:
            marks = torch.from_numpy(row_digests(rows.preds, rows.target, score.task, score._fitted_rows))
        known: dict[str, Any] = {"keys": rows.keys, "digests": rows.digests, "groups": rows.groups}
        self._recent.append(Scored(**known, scores=scores.cpu(), marks=marks, lowest=lowest))
        # Small tensors that outlive large ones fragment the heap, until it is as large as all the outputs.
        if len(self._recent) == _BATCHES_PER_CHUNK:
            self._chunks.append(self._joined(self._recent))
            self._recent = []
        if self._capacity:
            self._add_to_sample(rows)

    def gather(self, ranks: Ranks) -> Scored | None:
        """The distinct rows of all ranks, in the order of their keys; None if there are none."""
        parts = ranks.gather(self._release)
        return self._joined(parts).distinct() if parts else None

    def sample(self, population: Tensor) -> Rows | None:
        """This rank's part of a random sample of all ranks' keys, which does not depend on how they were sharded."""
        if not self._sample:
            return None
        rows = Rows.join(self._sample).distinct()
        rows = rows.take(drawn(rows.keys, population, self._capacity, _SAMPLE_SEED))
        return rows if len(rows) else None

    def _release(self) -> Scored | None:
        own, self._chunks, self._recent = [*self._chunks, *self._recent], [], []
        return self._joined(own) if own else None

    def _add_to_sample(self, rows: Rows) -> None:
        values = rows.preds[0].numel() + (0 if rows.features is None else rows.features[0].numel())
        self._capacity = min(self._capacity, max(1, _SAMPLED_VALUES // max(values, 1)))
        chosen = shuffled(rows.keys, _SAMPLE_SEED) <= self._last_draw
        if chosen.any():
            self._sample.append(rows.take(chosen))
            self._sampled += len(self._sample[-1])
        if self._sampled > 2 * self._capacity:
            kept = Rows.join(self._sample).distinct()
            kept = kept.take(drawn(kept.keys, kept.keys, self._capacity, _SAMPLE_SEED))
            self._sample, self._sampled = [kept], len(kept)
            if len(kept) == self._capacity:
                self._last_draw = int(shuffled(kept.keys, _SAMPLE_SEED).max())

    def _joined(self, parts: list[Scored]) -> Scored:
        return parts[0] if len(parts) == 1 else Scored.join(parts, scores=self.predictor.join_scores)
