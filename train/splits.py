"""Deals rows at random into four disjoint splits."""

from dataclasses import dataclass

from torch import Tensor

from conformal_torch import splitting


@dataclass
class Splits:
    """How many rows each split gets: a count, or a share below 1. The rest are training rows.

    Args:
        validation: Rows that choose the checkpoint and fit the score.
        calibration: Rows that set the threshold, and do nothing else.
        test: Rows that check the coverage.
        max_train_rows: Leaves out training rows beyond this number. The other splits stay as they are.
        seed: Of the shuffle, which makes the splits exchangeable however the file is ordered.
    """

    validation: float = 0.15
    calibration: float = 0.15
    test: float = 0.15
    max_train_rows: int | None = None
    seed: int = 0

    def deal(self, rows: int) -> dict[str, Tensor]:
        """The row numbers of `train`, `validation`, `calibration` and `test`."""
        counts = {name: _count(name, getattr(self, name), rows) for name in ("test", "calibration", "validation")}
        held_out = sum(counts.values())
        if held_out >= rows:
            raise ValueError(
                f"the validation, calibration and test splits take {held_out} rows, but there are only {rows}: "
                "none is left for training. Lower data.splits"
            )
        if self.max_train_rows is not None and self.max_train_rows < 1:
            raise ValueError(f"splits.max_train_rows must be at least 1, got {self.max_train_rows}")
        parts = splitting.deal(rows, {**counts, "train": rows - held_out}, self.seed)
        parts["train"] = parts["train"][: self.max_train_rows]
        return dict(reversed(parts.items()))


def _count(name: str, size: float, rows: int) -> int:
    if not (0 < size < 1 or (size >= 1 and float(size).is_integer())):
        raise ValueError(f"splits.{name} must be a share between 0 and 1 or a whole number of rows, got {size}")
    return max(1, round(size * rows)) if size < 1 else int(size)
