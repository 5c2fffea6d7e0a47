"""Fits and calibrates a predictor on tables, a shard at a time."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core import reuse
from conformal_torch.core.console import progress, say
from conformal_torch.core.copies import SeenRows, digests_of
from conformal_torch.core.errors import warn
from conformal_torch.core.fitted_rows import refuse_fitted_rows, row_digests
from conformal_torch.core.near_copies import Outlines
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.rows import Rows
from conformal_torch.core.usage import DigestSample, SplitSettings, Usage, UsedTable
from conformal_torch.fitting import fit_score
from conformal_torch.io.held_out import RowMarks
from conformal_torch.io.kept_split import kept_settings, split_settings, with_settings
from conformal_torch.io.learned_rows import LearnedRows, remember_used_rows
from conformal_torch.io.missing_targets import MissingTargets
from conformal_torch.io.paths import name_of
from conformal_torch.io.row_reader import RowReader, open_rows
from conformal_torch.io.table_split import FIT_SHARE, OtherRows, TableSplit
from conformal_torch.io.tables import TableError
from conformal_torch.rules.counted_rows import CountedRows
from conformal_torch.rules.online import OnlinePredictor
from conformal_torch.rules.stored_alarm import ReferenceRows


class TableCalibration:
    """One run of `calibrate`: it fits the score unless that is fitted, calibrates, and remembers the rows' use."""

    def __init__(
        self,
        predictor: Predictor,
        reader: RowReader,
        others: OtherRows,
        learned: LearnedRows,
        earlier: Predictor | None,
    ) -> None:
        self._predictor, self._reader, self._learned = predictor, reader, learned
        score = predictor.score
        # A regression score has no use for training labels, so there --train can only mean the rows to fit on.
        self._fit_path = others.fit or (others.train if reader.layout.is_regression else None)
        asked = self._fit_path is not None or others.fit_share is not None
        self._fits_on_outputs = score.learns_from_preds and (asked or not score.is_fitted)
        if not score.learns_from_preds and (others.fit or others.fit_share):
            warn(f"{predictor.description} learns nothing from outputs, so --fit and --fit-share are not used")
        self._splits = self._fits_on_outputs and self._fit_path is None
        self._settings = split_settings(reader, others, earlier)
        self._kept: SplitSettings = {}
        splits = self._splits or bool(others.hold_out)
        if splits or others.gap or isinstance(predictor, OnlinePredictor):  # Otherwise the rows' order plays no part.
            self._kept = kept_settings(self._settings, reader, others, splits=splits)
            reader.options, others = with_settings(reader.options, self._kept), with_settings(others, self._kept)
        self._others, self._opening = others, reader.first_rows_digest()
        table, self._fitted_share = predictor.usage.table, None
        is_same = table and table.get("opening") == self._opening and not self._fits_on_outputs
        if table and is_same and (others.hold_out or 0.0, others.seed) == (table["hold_out"], table["seed"]):
            self._fitted_share = table.get("fit_share")  # The rows that fitted the kept score stay apart.
        self._split = TableSplit(reader, others, fits=self._splits, fitted_share=self._fitted_share)
        self._marks = RowMarks()
        self._fitted: np.ndarray | None = None  # The digests of the rows that this run fitted on.
        self._held_out: list[np.ndarray] = []
        self._used: list[np.ndarray] = []  # The digests of all rows that fit or calibrate.
        self._outlines: list[Outlines] = []

    def run(self) -> None:
        """Leaves the predictor calibrated."""
        reader, score = self._reader, self._predictor.score
        train_labels, fitting = None, None
        if not reader.layout.is_regression and self._others.train is not None:
            train_labels = self._train_labels(self._others.train)
            self._learned.exact["train_targets"] = SeenRows.of(digests_of(train_labels))
        parts: Iterable[Rows] = self._read()
        if self._splits or score.follows_errors or reader.options.time_column:
            # The fit must end before the first row is scored, and standard input is read only once.
            rows = _in_time_order(Rows.join([part.to(torch.device("cpu")) for part in parts]))
            if self._splits:
                fits = self._split.fits(rows.keys)
                fitting, rows = rows.take(fits), rows.take(~fits)
            parts = (
                rows.take(part).to(reader.device)
                for part in torch.arange(len(rows), device="cpu").split(len(reader.first))
            )
        if self._fits_on_outputs and self._fit_path is not None:
            fitting = self._fitting_rows(self._fit_path)
        if fitting is not None or not score.is_fitted:
            self._fit(fitting, train_labels)
        self._calibrate(parts)
        if fitting and not self._splits:
            self._outlines.append(Outlines.of(fitting, reader.layout.task))
        self._remember()

    def repeats(self, sample: DigestSample) -> bool:
        """Says whether the rows that `run` used include some of those in an earlier calibration's `sample`."""
        used = np.concatenate(self._used)
        return reuse.used_share(reuse.repeats(used, sample), len(used), sample) is not None

    def _read(self) -> Iterator[Rows]:
        """Yields the rows that fit or calibrate, and after the last refuses a table that cannot give the guarantee."""
        reader, missing = self._reader, MissingTargets()
        with progress("calibrating") as bar:
            for shard in self._split.shards:
                rows = reader.read(shard, self._split.used(shard.positions), missing)
                self._held_out.append(self._split.held_out(shard.positions))
                if self._others.hold_out:
                    self._marks.add(reader, shard)
                self._used.append(reuse.row_digests(rows))
                self._outlines += [Outlines.of(rows, reader.layout.task)] if len(rows) else []
                self._split.watch(rows, self._predictor.score)
                bar.update(len(shard.ids))
                yield rows
        missing.settle(reader.options, reader.training_labels)
        self._refuse(self._learned)
        self._split.refuse_dependent_rows()

    def _refuse(self, learned: LearnedRows) -> None:
        if self._outlines:
            learned.refuse(np.concatenate(self._used), Outlines.join(self._outlines), self._reader.name)

    def _fit(self, rows: Rows | None, train_labels: Tensor | None) -> None:
        reader, score = self._reader, self._predictor.score
        if rows is not None:
            say(f"fitting on {len(rows):,} rows")
            self._fitted = reuse.row_digests(rows)
        elif train_labels is None:
            train_labels = torch.zeros(1, len(reader.layout.names), device="cpu")
        fit_score(score, rows and rows.to(reader.device), train_labels)
        if summary := score.fit_summary():
            say(summary)

    def _calibrate(self, parts: Iterable[Rows]) -> None:
        predictor, reader, score = self._predictor, self._reader, self._predictor.score
        scores, digests, any_label = [], [], False
        groups: list[str] = []
        kept: list[Rows] = []
        reference = ReferenceRows(predictor)
        for rows in filter(None, parts):
            scores.append(predictor.scores(rows.preds, rows.target, features=rows.features).cpu())
            digests.append(row_digests(rows.preds, rows.target, score.task, score._fitted_rows))
            reference.add(rows, scores[-1])
            groups += [] if rows.groups is None else rows.groups.tolist()
            kept += [rows] if predictor.score.follows_errors else []
            any_label = any_label or bool(rows.target.any())
        if not scores:
            raise ValueError(f"{reader.name} has too few rows: none is left to calibrate on")
        if not any_label and not reader.layout.is_regression:
            warn(f"no row of {reader.name} has a label: if their column is another, name it with --label-column")
        if self._fitted is not None and not self._splits:
            self._refuse(LearnedRows({"fitted": SeenRows.of(self._fitted)}))
        fitted = {} if self._splits else dict(predictor.score._fitted_rows or {})
        fitted |= {kind: seen for kind, seen in self._learned.exact.items() if kind == "train_targets"}
        refuse_fitted_rows(fitted, np.concatenate(digests))
        if kept:  # Such a score moves from row to row, so the rule needs the rows themselves.
            rows = Rows.join(kept)
            predictor.calibrate(rows.preds, rows.target, features=rows.features, groups=groups or None)
        else:
            predictor.calibrate_scores(predictor.join_scores(scores), groups=groups or None)
        predictor.drift_reference = reference.reference()

    def _remember(self) -> None:
        predictor, reader, others = self._predictor, self._reader, self._others
        held_out = np.concatenate(self._held_out)
        if flags := [f"--{name.replace('_', '-')} {value}" for name, value in self._kept.items()]:
            say(f"kept the earlier calibration's {' '.join(flags)}")
        if others.hold_out:
            counts = f"{held_out.sum():,} of the {len(held_out):,} rows of {reader.name}"
            if not held_out.any():
                raise ValueError(f"--hold-out {others.hold_out:g} holds out none of the {len(held_out):,} rows")
            say(f"held out {'the last ' * self._split.by_time}{counts}: evaluate uses those alone in the same table")
            predictor.table_rows = {"marks": self._marks.state(held_out)}
        if self._fitted is not None:
            self._learned.exact["fitted"] = SeenRows.of(self._fitted)
            predictor.remember(Usage(score_fitted_on="half" if self._splits else "given"))
        self._learned.remember(predictor)
        remember_used_rows(predictor, Outlines.join(self._outlines))
        if isinstance(predictor, OnlinePredictor):
            CountedRows(predictor).store()  # The file has its full size from the start.
        used = [*self._used, *([] if self._splits or self._fitted is None else [self._fitted])]
        table = UsedTable(
            rows=len(held_out), hold_out=others.hold_out or 0.0, seed=others.seed, sample=reuse.sample_of(used)
        )
        if self._split.is_by_position:
            table["opening"] = self._opening
            if share := (others.fit_share or FIT_SHARE) if self._splits else self._fitted_share:
                table["fit_share"] = share
        layout = reader.layout
        if predictor.score.needs_features is False:
            layout = replace(layout, feature_columns=None)
        predictor.remember(replace(layout.usage(), table=table, split=self._settings))

    def _fitting_rows(self, path: str) -> Rows:
        like, missing = self._reader, MissingTargets()
        known = replace(like.layout, needs_features=like.layout.feature_columns is not None)
        with open_rows(path, replace(like.options, split_by=None), known, like.model, with_truth=True) as reader:
            if reader is None:
                raise ValueError(f"{name_of(path)} has no rows to fit on")
            if (column := self._kept.get("time_column")) and not reader.table.has(column):
                reader.options = replace(reader.options, time_column=None)  # Only the earlier calibration names it.
            reader.layout, parts = replace(reader.layout, group_column=None), []
            with progress("fitting") as bar:
                for shard in reader.shards():
                    parts.append(reader.read(shard, None, missing))
                    bar.update(len(shard.ids))
        missing.settle(like.options, like.training_labels)
        return _in_time_order(Rows.join(parts))

    def _train_labels(self, path: str) -> Tensor:
        """Reads the labels as sparse `[n, c]`. The model does not run on these rows."""
        layout, places, texts, rows = self._reader.layout, [torch.empty(2, 0, dtype=torch.int64, device="cpu")], [], 0
        for batch, labels in self._reader.training_rows(path):
            places.append(torch.from_numpy(np.stack(labels.nonzero()) + np.array([[rows], [0]])))
            rows += len(labels)
            if layout.output_columns is None:
                with suppress(TableError):  # Training rows may come without their texts.
                    texts.append(reuse.text_digests(batch.texts(layout.text_columns)))
        if not rows:
            raise ValueError(f"{name_of(path)} has no training rows")
        if not (indices := torch.cat(places, dim=1)).numel():
            raise ValueError(
                f"no row of {name_of(path)} has a label: if their column is another, name it with --label-column"
            )
        if texts:
            self._learned.exact["trained"] = SeenRows.of(np.concatenate(texts))
        ones = torch.ones(indices.shape[1], dtype=torch.uint8, device="cpu")
        return torch.sparse_coo_tensor(
            indices, ones, (rows, len(layout.names)), check_invariants=True, device="cpu"
        ).coalesce()


def _in_time_order(rows: Rows) -> Rows:
    return rows if rows.times is None else rows.take(torch.from_numpy(rows.times.argsort(kind="stable")))
