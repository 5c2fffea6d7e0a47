"""Fits and calibrates a predictor on tables, a shard at a time."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core import reuse
from conformal_torch.core.console import progress, say
from conformal_torch.core.errors import warn
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.rows import Rows
from conformal_torch.core.usage import Usage, UsedTable
from conformal_torch.fitting import fit_score
from conformal_torch.io.missing_targets import MissingTargets
from conformal_torch.io.paths import name_of
from conformal_torch.io.row_reader import RowReader, open_rows
from conformal_torch.io.tables import TableError
from conformal_torch.splitting import Split

VOIDS = "voids the coverage guarantee: calibration needs rows that nothing has learned from"
_FIT_SHARE = 0.5


@dataclass(frozen=True)
class OtherRows:
    """Which rows train, fit or are held out. Each field is the command's flag of the same name."""

    train: str | None = None
    fit: str | None = None
    fit_share: float | None = None
    hold_out: float | None = None
    seed: int = 0


@dataclass
class _Seen:
    """What reading a table leaves behind."""

    rows: int = 0
    held_out: int = 0
    digests: list[np.ndarray] = field(default_factory=list)
    """The digests of the rows that were used, which the held-out ones are not."""


def calibrate_on(predictor: Predictor, reader: RowReader, others: OtherRows) -> None:
    """Fits the score unless it is fitted, calibrates on the remaining rows of `reader`, and remembers their use."""
    layout, score = reader.layout, predictor.score
    learns = score.learns_from_preds and not score.is_fitted
    # A regression score has no use for training labels, so there --train can only mean the rows to fit on.
    fit_path = others.fit or (others.train if layout.is_regression else None)
    splits = learns and fit_path is None
    split = Split(others.hold_out or 0.0, (others.fit_share or _FIT_SHARE) if splits else 0.0, others.seed)
    if not learns and (others.fit or others.fit_share):
        warn(f"{predictor.description} learns nothing from outputs, so --fit and --fit-share are not used")

    first_rows, seen, learned, trained = reader.first_rows_digest(), _Seen(), _Seen(), _Seen()
    train_labels, fitting = None, None
    if not layout.is_regression and not score.is_fitted and others.train is not None:
        train_labels = _train_labels(others.train, reader, trained)
    parts: Iterable[Rows] = _read(reader, split, "calibrating", seen)
    if splits:
        parts = list(parts)  # The fit must end before the first row is scored, and standard input is read only once.
        fitting = Rows.join([rows.take(split.fits(rows.keys)) for rows in parts])
        parts = [rows.take(~split.fits(rows.keys)).to(reader.device) for rows in parts]
    elif learns and fit_path is not None:
        fitting = _fitting_rows(fit_path, reader, learned)
    elif train_labels is None:
        train_labels = torch.zeros(1, len(layout.names))
    if fitting:
        say(f"fitting on {len(fitting):,} rows")
    if not score.is_fitted:
        fit_score(score, fitting and fitting.to(reader.device), train_labels)

    _calibrate(predictor, parts, reader)
    if split.hold_out and not seen.held_out:
        raise ValueError(f"--hold-out {split.hold_out:g} holds out none of the {seen.rows:,} rows of {reader.name}")
    if split.hold_out:
        say(f"held out {seen.held_out:,} of {seen.rows:,} rows: evaluate uses those alone when given the same table")
    used, fitted = reuse.distinctive(seen.digests), reuse.distinctive(learned.digests)
    for path, digests in ((others.train, reuse.distinctive(trained.digests)), (fit_path, fitted)):
        if reuse.used_share(repeated := len(np.intersect1d(used, digests)), seen.rows):
            warn(f"{repeated:,} rows of {reader.name} are also in {path}. If they are copies, that {VOIDS}")
    sample = reuse.sample_of(np.union1d(used, fitted))
    table = UsedTable(opening=first_rows, rows=seen.rows, hold_out=split.hold_out, seed=split.seed, sample=sample)
    predictor.remember(layout.usage())
    predictor.remember(Usage(table=table))


def _calibrate(predictor: Predictor, parts: Iterable[Rows], reader: RowReader) -> None:
    scores, groups, any_label = [], [], False
    for rows in filter(None, parts):
        scores.append(predictor.scores(rows.preds, rows.target, features=rows.features).cpu())
        groups += [] if rows.groups is None else rows.groups.tolist()
        any_label = any_label or bool(rows.target.any())
    if not scores:
        raise ValueError(f"{reader.name} has too few rows: none is left to calibrate on")
    if not any_label and not reader.layout.is_regression:
        warn(f"no row of {reader.name} has a label: if their column is another, name it with --label-column")
    predictor.calibrate_scores(predictor.join_scores(scores), groups=groups or None)


def _read(reader: RowReader, split: Split, task: str, seen: _Seen) -> Iterator[Rows]:
    """Yields the rows that are not held out."""
    missing = MissingTargets()
    with progress(task) as bar:
        for shard in reader.shards():
            held_out = split.held_out(shard.positions)
            rows = reader.read(shard, ~held_out, missing)
            seen.held_out += int(held_out.sum())
            seen.rows += len(shard.ids)
            seen.digests.append(reuse.row_digests(rows))
            bar.update(len(shard.ids))
            yield rows
    missing.settle(reader.options, reader.training_labels)


def _fitting_rows(path: str, like: RowReader, seen: _Seen) -> Rows:
    known = replace(like.layout, needs_features=like.layout.feature_columns is not None)
    with open_rows(path, like.options, known, like.model, with_truth=True) as reader:
        if reader is None:
            raise ValueError(f"{name_of(path)} has no rows to fit on")
        reader.layout = replace(reader.layout, group_column=None)
        return Rows.join(list(_read(reader, Split(), "fitting", seen)))


def _train_labels(path: str, like: RowReader, seen: _Seen) -> Tensor:
    """Reads the labels as sparse `[n, c]`. The model does not run on these rows."""
    layout, places, rows = like.layout, [torch.empty(2, 0, dtype=torch.int64)], 0
    for batch, labels in like.training_rows(path):
        places.append(torch.from_numpy(np.stack(labels.nonzero()) + np.array([[rows], [0]])))
        rows += len(labels)
        if layout.output_columns is None:
            with suppress(TableError):  # Training rows may come without their texts.
                seen.digests.append(reuse.text_digests(batch.texts(layout.text_columns)))
    if not rows:
        raise ValueError(f"{name_of(path)} has no training rows")
    indices = torch.cat(places, dim=1)
    if not indices.numel():
        raise ValueError(
            f"no row of {name_of(path)} has a label: if their column is another, name it with --label-column"
        )
    ones = torch.ones(indices.shape[1], dtype=torch.uint8)
    return torch.sparse_coo_tensor(indices, ones, (rows, len(layout.names)), check_invariants=True).coalesce()
