"""Remembers the rows of tables that trained a model, fitted a score or calibrated, and refuses to use them again."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from conformal_torch.core import near_copies, reuse
from conformal_torch.core.copies import SMALLEST_SHARE, SeenRows
from conformal_torch.core.fitted_rows import ReusedRowsError, TrainingRowsError
from conformal_torch.core.near_copies import Outlines
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.rows import Rows

_ORIGINS = {"trained": "the model's training rows", "fitted": "the rows that fitted the score"}
_OF_THE_MODEL = ("trained", "train_targets")
_ROUNDED_TRAINED, _ROUNDED_USED = "rounded_trained", "rounded_used"


@dataclass
class LearnedRows:
    """The rows that must not calibrate."""

    exact: dict[str, SeenRows] = field(default_factory=dict)
    """The `reuse.row_digests` of the rows that `trained` the model, and of those that `fitted` the score.

    `train_targets` has the digests of the training labels alone.
    """
    rounded: dict[str, Any] | None = None
    """A `near_copies.sample_of` a regressor's training rows."""

    @classmethod
    def of(cls, predictor: Predictor) -> Self:
        """Gives what a calibration remembers of such rows."""
        stored = predictor.table_rows or {}
        exact = {kind: SeenRows.from_state(stored[kind]) for kind in ("fitted", *_OF_THE_MODEL) if kind in stored}
        return cls(exact, stored.get(_ROUNDED_TRAINED))

    def add_training_rows(self, calibration: Predictor) -> None:
        """Takes over what another calibration of the same model knows of the model's training rows."""
        other = self.of(calibration)
        self.exact |= {kind: seen for kind, seen in other.exact.items() if kind in _OF_THE_MODEL}
        self.rounded = other.rounded or self.rounded

    def remember(self, predictor: Predictor) -> None:
        """Stores a sample of the rows with a calibration."""
        states = {kind: seen.state() for kind, seen in self.exact.items()}
        rounded = {_ROUNDED_TRAINED: self.rounded} if self.rounded else {}
        predictor.table_rows = (predictor.table_rows or {}) | states | rounded

    def refuse(self, digests: np.ndarray, outlines: Outlines, table: str) -> None:
        """Raises if the calibration rows with these `digests` and `outlines` include copies of the rows."""
        if self.rounded and near_copies.holds_sample(outlines, self.rounded, any_rounding=True):
            raise _copies_error("trained", table)
        for kind in _ORIGINS:
            if kind in self.exact and self.exact[kind].copied_share(digests) >= SMALLEST_SHARE:
                raise _copies_error(kind, table)


def remember_training_texts(predictor: Predictor, texts: Iterable[str]) -> None:
    """Lets a later `calibrate` of the same weights refuse the texts that the model was trained on."""
    LearnedRows({"trained": SeenRows.of(reuse.text_digests(texts))}).remember(predictor)


def remember_used_rows(predictor: Predictor, outlines: Outlines) -> None:
    """Lets `update` recognise the rows that fitted or calibrated, also after they were rounded."""
    predictor.table_rows = (predictor.table_rows or {}) | {_ROUNDED_USED: near_copies.sample_of(outlines)}


def refuse_used_rows(predictor: Predictor, rows: Rows, outlines: Outlines, table: str, *, rounded: bool) -> None:
    """Raises if the rows of an update include copies, perhaps `rounded`, of any that the calibration has used."""
    used, stored, learned = predictor.usage.table, predictor.table_rows or {}, LearnedRows.of(predictor)
    message = f"{table} holds rows that trained, fitted or calibrated: give update only the rows that came later"
    digests = reuse.row_digests(rows)
    if used and reuse.used_share(reuse.repeats(digests, used["sample"]), len(rows), used["sample"]):
        raise ValueError(message)
    # Later rows may have drifted, which the test in `LearnedRows.refuse` does not allow for.
    for seen in (learned.exact[kind] for kind in _ORIGINS if kind in learned.exact):
        if near_copies.holds_copies(seen.digests, digests[digests <= seen.cutoff]):
            raise ValueError(message)
    for kind in stored.keys() & {_ROUNDED_TRAINED, _ROUNDED_USED} if rounded else ():
        if near_copies.holds_sample(outlines, stored[kind], any_rounding=kind == _ROUNDED_TRAINED):
            raise ValueError(f"{message}. If they only have nearly the same values, give --new-rows")


def _copies_error(kind: str, table: str) -> ReusedRowsError:
    return (TrainingRowsError if kind == "trained" else ReusedRowsError)(
        f"{table} holds copies of {_ORIGINS[kind]}. Such rows look less strange than new ones, so the answers "
        "would cover too little: calibrate on rows that nothing has learned from"
    )
