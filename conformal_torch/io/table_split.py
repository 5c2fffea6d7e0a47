"""Decides which rows of one table fit the score, which calibrate and which are held out."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformal_torch import splitting
from conformal_torch.core.dependence import depends_on_neighbors
from conformal_torch.core.rows import Rows
from conformal_torch.core.score import Score
from conformal_torch.io.row_reader import RowReader, Shard
from conformal_torch.rules.watching import errors_of, outputs_of

FIT_SHARE = 0.5
_FIT, _CALIBRATE, _HOLD_OUT, _GAP = range(4)
_WATCHED_ROWS, _WATCHED_TARGETS = 50_000, 256


@dataclass(frozen=True)
class OtherRows:
    """Which rows train, fit or are held out. Each field is the command's flag of the same name."""

    train: str | None = None
    fit: str | None = None
    fit_share: float | None = None
    hold_out: float | None = None
    seed: int = 0
    order: str | None = None
    gap: int | None = None


class TableSplit:
    """The part that each row of a table plays. A split by time or by key reads the whole table first."""

    def __init__(self, reader: RowReader, others: OtherRows, *, fits: bool, fitted_share: float | None = None) -> None:
        """`fitted_share` says that an earlier random split has fitted the score, on rows that are now left out."""
        timed, keyed = reader.options.time_column is not None, reader.options.split_by is not None
        if timed and others.order == "random":
            raise ValueError("--time-column splits by time, so it does not go with --order random")
        self.by_time = timed or others.order == "time"
        if others.gap and not self.by_time:
            raise ValueError("--gap is a number of rows between parts in time: give --order time or --time-column")
        held, fitting = others.hold_out or 0.0, (others.fit_share or FIT_SHARE) if fits else 0.0
        self._random, self._name = splitting.Split(held, fitted_share or fitting, others.seed), reader.name
        self._was_fitted = fitted_share is not None
        self._unasked = bool(held or fitting) and not (self.by_time or keyed or others.order or fitted_share)
        self._errors: dict[Any, list[np.ndarray]] = {}
        self._watched = 0
        self.shards: Iterable[Shard] = reader.shards()
        self._parts: np.ndarray | None = None
        if (held or fitting) and (self.by_time or keyed):
            self.shards = list(self.shards)
            shares = {_FIT: fitting * (1 - held), _CALIBRATE: (1 - fitting) * (1 - held), _HOLD_OUT: held}
            self._parts = self._deal(reader, {str(part): share for part, share in shares.items() if share}, others)

    @property
    def is_by_position(self) -> bool:
        """Whether a row's position and the seed alone give its part."""
        return self._parts is None

    def held_out(self, positions: np.ndarray) -> np.ndarray:
        """Says which of these rows are kept for evaluation."""
        return self._random.held_out(positions) if self._parts is None else self._parts[positions] == _HOLD_OUT

    def used(self, positions: np.ndarray) -> np.ndarray:
        """Says which of these rows fit or calibrate."""
        if self._parts is not None:
            return self._parts[positions] <= _CALIBRATE
        return ~(self.held_out(positions) | (self._was_fitted and self.fits(torch.from_numpy(positions)).numpy()))

    def fits(self, positions: Tensor) -> Tensor:
        """Says which of these rows fit the score."""
        if self._parts is None:
            return self._random.fits(positions)
        return torch.from_numpy(self._parts[positions.numpy()] == _FIT)

    def watch(self, rows: Rows, score: Score) -> None:
        """Keeps the errors of some rows, in the table's order, for `refuse_dependent_rows`."""
        if not self._unasked or not len(rows) or self._watched >= _WATCHED_ROWS:
            return
        errors = errors_of(score, outputs_of(score, rows.preds), rows.target)
        if score.task == "labels":  # One label's errors are alike wherever a table is sorted by topic.
            errors = np.column_stack([errors.sum(axis=1), np.abs(errors).sum(axis=1)])
        self._watched += len(rows)
        # Each group is calibrated apart, so it does no harm that groups differ and stand together.
        groups = np.zeros(len(rows)) if rows.groups is None else rows.groups
        for group in set(groups.tolist()):
            self._errors.setdefault(group, []).append(errors[groups == group, :_WATCHED_TARGETS])

    def refuse_dependent_rows(self) -> None:
        """Raises if nobody asked for a random split, and the errors clearly depend on their neighbours."""
        largest = max((np.concatenate(parts) for parts in self._errors.values()), key=len, default=None)
        if largest is not None and depends_on_neighbors(largest):
            raise ValueError(
                f"the errors in {self._name} clearly depend on those of the rows next to them, so a random split "
                "would promise more than later rows get. If the rows are in time order, give --order time, or "
                "--time-column NAME. If neighbours are related, give --split-by COLUMN. If the table is only sorted, "
                "or new rows will be drawn like these, give --order random"
            )

    def _deal(self, reader: RowReader, shares: dict[str, float], others: OtherRows) -> np.ndarray:
        def column(read: Any) -> Any:
            parts = [read(shard) for shard in self.shards]
            return None if parts[0] is None else np.concatenate(parts)

        positions, times, keys = column(lambda shard: shard.positions), column(reader.times), column(reader.split_keys)
        if self.by_time:
            dealt = splitting.in_time_order(positions if times is None else times, shares, others.gap or 0, keys)
        else:
            dealt = splitting.by_key(keys, shares, others.seed)
        parts = np.full(len(positions), _GAP, dtype=np.int8)
        for part, rows in dealt.items():
            parts[rows.numpy()] = int(part)
        return parts
