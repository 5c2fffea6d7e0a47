"""Remembers the rows of tables that trained a model or fitted a score, and refuses to calibrate on them."""

from collections.abc import Iterable

import numpy as np

from conformal_torch.core import reuse
from conformal_torch.core.copies import SMALLEST_SHARE, SeenRows
from conformal_torch.core.fitted_rows import ReusedRowsError, TrainingRowsError
from conformal_torch.core.predictor import Predictor

LearnedRows = dict[str, SeenRows]
"""The `reuse.row_digests` of the rows that `trained` the model, and of those that `fitted` the score.

`train_targets` has the digests of the training labels alone.
"""

_ORIGINS = {"trained": "the model's training rows", "fitted": "the rows that fitted the score"}


def learned_rows(predictor: Predictor) -> LearnedRows:
    """Gives what a calibration remembers of such rows."""
    stored = predictor.table_rows or {}
    return {kind: SeenRows.from_state(stored[kind]) for kind in (*_ORIGINS, "train_targets") if kind in stored}


def remember_learned_rows(predictor: Predictor, learned: LearnedRows) -> None:
    """Stores a sample of such rows with a calibration."""
    predictor.table_rows = (predictor.table_rows or {}) | {kind: seen.state() for kind, seen in learned.items()}


def remember_training_texts(predictor: Predictor, texts: Iterable[str]) -> None:
    """Lets a later `calibrate` of the same weights refuse the texts that the model was trained on."""
    remember_learned_rows(predictor, {"trained": SeenRows.of(reuse.text_digests(texts))})


def refuse_learned_rows(learned: LearnedRows, digests: np.ndarray, table: str) -> None:
    """Raises if the calibration rows with these `digests` include copies of such rows."""
    for kind, seen in learned.items():
        if kind in _ORIGINS and seen.copied_share(digests) >= SMALLEST_SHARE:
            raise (TrainingRowsError if kind == "trained" else ReusedRowsError)(
                f"{table} holds copies of {_ORIGINS[kind]}. Such rows look less strange than new ones, so the answers "
                "would cover too little: calibrate on rows that nothing has learned from"
            )
