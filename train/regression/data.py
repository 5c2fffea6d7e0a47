"""Rows of numbers, from a table or generated."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from torch import Tensor

from conformal_torch.core import reuse
from conformal_torch.core.console import say
from conformal_torch.core.rows import Rows
from conformal_torch.core.usage import Usage
from conformal_torch.io.tables import Batch, TableError
from conformal_torch.models.regressor import TableModel, standardized_names
from train.data import Outputs, SplitData
from train.regression.synthetic import synthetic_rows
from train.source import FileFormat, OtherColumns, expanded, open_file
from train.splits import NAMES, Placing, Splits

_ROWS_AT_ONCE = 4096


class RegressionData(SplitData):
    """float64 `features` `[n, d]` and `target` `[n, m]`, for `Regressor`."""

    task = "regression"
    export_names: ClassVar = [f"{split}.parquet" for split in NAMES[1:]]
    feature_names: list[str]
    features: Tensor

    def inputs(self, rows: list[int]) -> Tensor:
        return self.features[rows]

    def export(self, folder: Path, outputs: dict[str, Outputs]) -> None:
        """`SPLIT.parquet` for each held-out split: predictions, targets, the score's features and the other columns."""
        for split, found in outputs.items():
            rows = self.rows[split].tolist()
            columns: dict[str, Any] = {"id": [self.ids[row] for row in rows]}
            for kind, names, values in (
                ("pred", self.target_names, found["preds"]),
                ("target", self.target_names, self.target[rows]),
                ("feature", standardized_names(self.feature_names), found["features"]),
            ):
                columns |= {f"{kind}_{name}": column for name, column in zip(names, values.numpy().T, strict=True)}
            # A column that is named like a target would be a second candidate for its truth.
            columns |= self.kept_columns(split, [*columns, *self.target_names])
            pyarrow.parquet.write_table(pyarrow.table(columns), folder / f"{split}.parquet")

    def row_digests(self, split: str, model: Path) -> np.ndarray:
        network, parts = TableModel(str(model), torch.device("cpu")).module, self.rows[split].split(_ROWS_AT_ONCE)
        found = (Rows(keys=rows, preds=network(self.features[rows]), target=self.target[rows]) for rows in parts)
        return np.concatenate(list(map(reuse.row_digests, found)))

    def usage(self) -> Usage:
        return replace(
            super().usage(), target_names=self.target_names, feature_columns=standardized_names(self.feature_names)
        )

    def _keep_features(self, features: Tensor) -> None:
        self.features = features
        self.other_columns |= dict(zip(self.feature_names, features.numpy().T, strict=True))


class TableData(RegressionData):
    """A table with one row per example. A feature may be missing; `Regressor` gives it the training median.

    Args:
        path: CSV, TSV, JSON Lines, Parquet or xlsx. Environment variables are expanded.
        target_columns: Names, or a pattern with `*`.
        feature_columns: Names, or a pattern with `*`. By default every column that has no other role.
        ignored_columns: Names, or a pattern, left out of that default: notes or dates, for instance.
        id_column: By default `id`, or else the row's number.
        group_column: Calibrates each of this column's values on its own, so that each has the guarantee.
        drop_missing_targets: Leaves out the rows that lack a target. The guarantee then holds for complete rows.
        splits: Which rows each split gets.
        format: How to read an ambiguous file.
        batch_size: Rows per step and device.
    """

    def __init__(
        self,
        path: str,
        target_columns: str | list[str] = "target_*",
        feature_columns: str | list[str] | None = None,
        ignored_columns: str | list[str] | None = None,
        id_column: str | None = None,
        group_column: str | None = None,
        drop_missing_targets: bool = False,
        splits: Splits | None = None,
        format: FileFormat | None = None,
        batch_size: int = 64,
    ) -> None:
        ids, groups, features, target, placings = [], [], [], [], []
        splits = splits or Splits()
        with open_file(path, format) as table:
            targets = table.select(target_columns)
            self.target_names = table.suffixes(target_columns)
            roles = [name for name in (id_column or "id", group_column) if name and table.has(name)]
            taken = {*targets, *(table.select(roles) if roles else [])}
            taken.update(name for spec in (ignored_columns, splits.columns) if spec for name in table.select(spec))
            others = [name for name in table.columns if name not in taken]
            self.feature_names = table.select(feature_columns) if feature_columns else others
            if not self.feature_names:
                raise ValueError(f"{table.name} has no column left to serve as a feature")
            if leaked := [name for name in self.feature_names if name in targets]:
                raise ValueError(f"the column {leaked[0]!r} is both a feature and a target")
            plain_id = table.select("id") if table.has("id") and not id_column else []
            kept_as_text = OtherColumns(table, [*targets, *self.feature_names, *plain_id])
            for batch in table.batches():
                placings.append(splits.read(batch))
                kept_as_text.add(batch)
                ids += batch.ids(id_column)
                groups += batch.groups(group_column) if group_column else []
                features.append(_features(batch, self.feature_names))
                target.append(batch.numbers(targets, width=len(targets), missing=True))
        if not ids:
            raise ValueError(f"{table.name} has no rows")
        missing = np.isnan(np.concatenate(target))
        complete = ~missing.any(axis=1)
        if not complete.all() and not drop_missing_targets:
            row, column = np.argwhere(missing)[0]
            raise ValueError(
                f"{table.name}: {(~complete).sum()} of {len(ids)} rows lack a target, the first with id "
                f"{ids[row]}, in {targets[column]!r}. Pass --data.drop_missing_targets true to leave them out"
            )
        kept = np.flatnonzero(complete)
        if len(kept) < len(ids):
            say(f"left out {len(ids) - len(kept):,} of {len(ids):,} rows, which lack a target")
        known = torch.from_numpy(np.concatenate(target)[kept])
        super().__init__(known, splits, batch_size, Placing.join(placings).take(kept))
        self.source, self.other_columns = expanded(path), kept_as_text.take(kept.tolist())
        self._keep_features(torch.from_numpy(np.concatenate(features)[kept]))
        self.ids = [ids[row] for row in kept]
        self.group_column, self.groups = group_column, [groups[row] for row in kept] if groups else None
        self._layout: dict[str, Any] = {"id_column": id_column, "target_columns": targets}

    def usage(self) -> Usage:
        return replace(super().usage(), **self._layout)


class SyntheticData(RegressionData):
    """Two targets whose errors are correlated one way or the other, depending on two features.

    Args:
        rows: How many to generate.
        seed: Of the generator.
        splits: Which rows each split gets.
        batch_size: Rows per step and device.
    """

    def __init__(self, rows: int = 50_000, seed: int = 0, splits: Splits | None = None, batch_size: int = 256) -> None:
        features, target = map(torch.from_numpy, synthetic_rows(rows, np.random.default_rng(seed)))
        super().__init__(target, splits, batch_size)
        self.feature_names, self.target_names = ["x1", "x2"], ["y1", "y2"]
        self._keep_features(features)
        self.ids = [str(row + 1) for row in range(rows)]


def _features(batch: Batch, names: list[str]) -> np.ndarray:
    try:
        return batch.numbers(names, width=len(names), missing=True)
    except TableError as error:
        raise TableError(f"{error}. If that column is no feature, name it in --data.ignored_columns") from error
