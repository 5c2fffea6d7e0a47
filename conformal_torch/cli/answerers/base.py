"""What all kinds of answer share."""

import gc
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

from torch import Tensor

from conformal_torch.core.names import warn_of_lookalikes
from conformal_torch.evaluation.result import Rule, Unit
from conformal_torch.io.row_reader import Rows

Record = dict[str, Any]
Columns = dict[str, Sequence[Any]]
"""For each field, one value a row."""

SIZE_FIELDS = ("size", "size_exact", "log_size")
_LARGEST_EXACT_FLOAT = 2**53
_LOG_LARGEST_FLOAT = 709.0


@dataclass
class Answerer(ABC):
    """A predictor at one level. Records hold JSON values only: what is infinite is None."""

    rule: ClassVar[Rule]
    unit: ClassVar[Unit]

    predictor: Any
    names: list[str]
    alpha: float
    non_empty: bool
    limit: int
    explain: bool

    @property
    def fields(self) -> list[str]:
        """The keys of a record, in order."""
        return ["id", *(["group"] if self.predictor.group_sizes else []), *self._own_fields()]

    def context(self, rows: Rows) -> dict[str, Any]:
        """The keywords that the predictor needs. Groups that it was not calibrated with only label the rows."""
        return {"features": rows.features, "groups": rows.groups if self.predictor.group_sizes else None}

    def region(self, rows: Rows) -> Any:
        """The rows' region, which searches nothing yet."""
        known = self.predictor.group_sizes
        if known and (unseen := set(rows.groups or ()) - set(known)):
            warn_of_lookalikes([*known, *sorted(unseen)])
        return self.predictor.predict(rows.preds, alpha=self.alpha, non_empty=self.non_empty, **self.context(rows))

    def records(self, rows: Rows, region: Any) -> list[Record]:
        """One record a row."""
        fields = self.fields
        with _collector_paused():
            columns: dict[str, Any] = {"id": rows.ids, "group": rows.groups, **self._columns(region)}
            lines = zip(*(columns[field] for field in fields), strict=True)
            return [dict(zip(fields, line, strict=True)) for line in lines]

    def measure(self, region: Any, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each row: how much of it is covered, its log size in `unit`, and whether that size is exact."""
        size = region.quick_size()
        return region.contains(target).double(), size.log_size, size.exact

    @abstractmethod
    def explanations(self, rows: Rows, region: Any) -> list[str]:
        """A few lines a row, for a person."""

    @abstractmethod
    def truth(self, target: list[Any]) -> list[str] | dict[str, float]:
        """One row's target, by name."""

    @abstractmethod
    def _own_fields(self) -> Sequence[str]: ...

    @abstractmethod
    def _columns(self, region: Any) -> Columns: ...


class LabelAnswerer(Answerer):
    """For a multi-label classifier."""

    def region(self, rows: Rows) -> Any:
        region = super().region(rows)
        region.label_names = self.names  # A calibration that was made in Python may lack them.
        return region

    def truth(self, target: list[Any]) -> list[str]:
        return [name for name, on in zip(self.names, target, strict=True) if on]

    def found(self, region: Any, covered: Tensor, row: Tensor, label: Tensor) -> Tensor:
        """Whether each true `label` of a `row` counts as covered."""
        return covered[row]

    def _named(self, labels: Tensor) -> list[list[str]]:
        names = map(self.names.__getitem__, labels.nonzero()[:, 1].tolist())
        return [list(islice(names, count)) for count in labels.sum(dim=1).tolist()]


def size_columns(log_size: Tensor, exact: Tensor) -> Columns:
    logs = log_size.tolist()
    return {
        "size": list(map(_count, logs)),
        "size_exact": exact.tolist(),
        "log_size": list(map(finite, logs)),
    }


def _count(log: float) -> int | float | None:
    if log >= _LOG_LARGEST_FLOAT:
        return None
    count = round(math.exp(log))
    # The only large sizes that are exact are powers of two, whose last digits a log has lost.
    if count and math.isclose(count, power := 2 ** round(math.log2(count)), rel_tol=1e-12):
        count = power
    return count if count < _LARGEST_EXACT_FLOAT else float(count)  # Many JSON readers refuse a longer integer.


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Records are many small lists without cycles, and searching them for garbage would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
