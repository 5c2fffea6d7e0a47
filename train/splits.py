"""Splits rows into four disjoint parts: at random, by time, by a key, or as a data set was published."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch import splitting
from conformal_torch.core.console import some
from conformal_torch.core.dependence import depends_on_neighbors
from conformal_torch.io.tables import Batch
from conformal_torch.io.tables.group_names import group_key

NAMES = ("train", "validation", "calibration", "test")
"""The splits, in the order that they have in time."""

_SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "development", "tune"),
    "calibration": ("calibration", "calib", "cal"),
    "test": ("test", "testing"),
}


@dataclass(frozen=True)
class Placing:
    """What a table says about each row's split, as arrays `[n]`."""

    times: np.ndarray | None = None
    keys: np.ndarray | None = None
    published: np.ndarray | None = None

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        columns = ([getattr(part, each.name) for part in parts] for each in fields(cls))
        return cls(*(None if column[0] is None else np.concatenate(column) for column in columns))

    def take(self, rows: np.ndarray | list[int]) -> Self:
        return type(self)(*(None if column is None else column[rows] for column in vars(self).values()))


@dataclass
class Splits:
    """Which rows each split gets. A size is a count, or a share below 1. The rest are training rows.

    Args:
        validation: Rows that choose the checkpoint and fit the score.
        calibration: Rows that set the threshold, and do nothing else.
        test: Rows that check the coverage.
        max_train_rows: Leaves out training rows beyond this number, the earliest ones if the split is by time.
        seed: Of the shuffle.
        order: `time` gives train the first rows, then validation, calibration and test. `random` shuffles them, as
            happens unasked unless the targets depend on their neighbours.
        time_column: Splits by time, in the order of this column's numbers or dates instead of the file's.
        date_format: `day-first`, `month-first` or a strptime pattern, where the dates are ambiguous.
        gap: Rows left out between one split and the next, when splitting by time.
        split_by: Rows with the same value in these columns stay in one split.
        column: A column that names each row's published split.
        published: Keeps the splits of a hub data set.
    """

    validation: float = 0.15
    calibration: float = 0.15
    test: float = 0.15
    max_train_rows: int | None = None
    seed: int = 0
    order: Literal["time", "random"] | None = None
    time_column: str | None = None
    date_format: str | None = None
    gap: int = 0
    split_by: str | list[str] | None = None
    column: str | None = None
    published: bool = False

    @property
    def columns(self) -> list[str]:
        """The columns that decide the split, and so are no features."""
        keys = [self.split_by] if isinstance(self.split_by, str) else self.split_by or []
        return [name for name in (self.time_column, *keys, self.column) if name]

    @property
    def by_time(self) -> bool:
        return self.order == "time" or self.time_column is not None

    def read(self, batch: Batch) -> Placing:
        """Reads those columns of some rows."""
        times = batch.times(self.time_column, self.date_format).values if self.time_column else None
        keys, published = (
            np.array(list(map(group_key, batch.groups(columns))), dtype=object) if columns else None
            for columns in (self.split_by, self.column)
        )
        return Placing(times, keys, published)

    def deal(self, rows: int, placing: Placing | None = None, target: Tensor | None = None) -> dict[str, Tensor]:
        """The row numbers of each of `NAMES`. With `target`, rows that depend on their neighbours need an `order`."""
        placing = placing or Placing()
        self._check(placing)
        counts = {name: _count(name, getattr(self, name), rows) for name in NAMES[1:]}
        parts = {"train": np.arange(rows)} if placing.published is None else _published(placing.published)
        if placing.published is not None and placing.keys is not None:
            _refuse_shared_keys(placing.keys, parts)
        if lacking := {name: count for name, count in counts.items() if name not in parts}:
            # Published validation rows are meant to resemble the test rows, which training rows often do not.
            source = "validation" if "validation" in parts else "train"
            pool = parts[source]
            left = len(pool) - self.gap * len(lacking)
            if source == "train" and sum(lacking.values()) >= left:
                raise ValueError(
                    f"the {', '.join(lacking)} splits{' and the gaps' * bool(self.gap)} take "
                    f"{sum(lacking.values()) + len(pool) - left} rows, but there are only {len(pool)}: none is left "
                    "for training. Lower data.splits"
                )
            sizes = {source: counts[source] if source in counts else left - sum(lacking.values())} | lacking
            found = self._divide(len(pool), sizes, placing.take(pool), None if target is None else target[pool])
            parts |= {name: pool[chosen.numpy()] for name, chosen in found.items()}
        if self.by_time and placing.times is not None:
            parts = {name: part[placing.times[part].argsort(kind="stable")] for name, part in parts.items()}
        if self.max_train_rows is not None:
            parts["train"] = self._fewer(parts["train"], shuffled=not lacking or "train" not in sizes)
        return {name: torch.from_numpy(parts[name]) for name in NAMES}

    def _check(self, placing: Placing) -> None:
        if self.max_train_rows is not None and self.max_train_rows < 1:
            raise ValueError(f"splits.max_train_rows must be at least 1, got {self.max_train_rows}")
        if self.time_column and self.order == "random":
            raise ValueError("--time-column splits by time, but the order is random: give --order time as well")
        if self.gap < 0 or (self.gap and not self.by_time):
            raise ValueError("--gap is a number of rows between splits by time: give --order time or --time-column")
        if self.columns and all(column is None for column in vars(placing).values()):
            raise ValueError(f"generated rows have no column {self.columns[0]!r}")
        if self.published and placing.published is None:
            raise ValueError("splits.published is for a hub data set: name a file's column in --data.splits.column")

    def _divide(
        self, rows: int, sizes: dict[str, int], placing: Placing, target: Tensor | None
    ) -> Mapping[str, Tensor]:
        if self.by_time:
            times = np.arange(rows, dtype=float) if placing.times is None else placing.times
            return splitting.in_time_order(times, sizes, self.gap, placing.keys)
        if self.order is None and target is not None:
            # Related rows are expected to be alike, so one stands for each key.
            single = slice(None) if placing.keys is None else np.sort(np.unique(placing.keys, return_index=True)[1])
            if depends_on_neighbors(target[single]):
                raise ValueError(
                    "the targets clearly depend on those of the rows next to them, so a random split would promise "
                    "more than later rows get. If the rows are in time order, give --order time, or --time-column "
                    "NAME. If neighbours are related, give --split-by COLUMN. If the file is only sorted, or new rows "
                    "will be drawn like these, give --order random"
                )
        if placing.keys is None and sum(sizes.values()) == rows:
            return splitting.deal(rows, dict(reversed(sizes.items())), self.seed)
        return splitting.by_key(np.arange(rows) if placing.keys is None else placing.keys, sizes, self.seed)

    def _fewer(self, train: np.ndarray, shuffled: bool) -> np.ndarray:
        assert self.max_train_rows is not None
        if self.by_time:
            return train[-self.max_train_rows :]
        return (np.random.RandomState(self.seed).permutation(train) if shuffled else train)[: self.max_train_rows]


def _count(name: str, size: float, rows: int) -> int:
    if not (0 < size < 1 or (size >= 1 and float(size).is_integer())):
        raise ValueError(f"splits.{name} must be a share between 0 and 1 or a whole number of rows, got {size}")
    return max(1, round(size * rows)) if size < 1 else int(size)


def _published(published: np.ndarray) -> dict[str, np.ndarray]:
    if unknown := sorted(set(published.tolist()).difference(*_SPELLINGS.values())):
        raise ValueError(f"the published splits {some(unknown)} are none of {', '.join(NAMES)}: rename or remove them")
    parts = {name: np.flatnonzero(np.isin(published, words)) for name, words in _SPELLINGS.items()}
    if not len(parts["train"]):
        raise ValueError("the published splits have no training rows")
    return {name: rows for name, rows in parts.items() if len(rows)}


def _refuse_shared_keys(keys: np.ndarray, parts: dict[str, np.ndarray]) -> None:
    owner: dict[str, str] = {}
    for name, rows in parts.items():
        for key in keys[rows]:
            if owner.setdefault(key, name) != name:
                raise ValueError(
                    f"the published splits {owner[key]} and {name} both hold {key!r}, so --split-by cannot apply"
                )
