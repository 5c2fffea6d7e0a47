"""Counts the rows whose truth is unknown, and refuses them unless the user has said what to do with them."""

from dataclasses import dataclass
from typing import Any

from conformal_torch.core.console import say
from conformal_torch.core.unlabelled import LabelCounts
from conformal_torch.io.options import TableOptions


@dataclass
class MissingTargets:
    """The rows of a table or a shard that lack a true value or label. `vars` gives JSON values that `add` takes."""

    count: int = 0
    first: str | None = None
    labels: dict[str, Any] | None = None
    """The `LabelCounts` of the other rows, which show whether those without labels are believable."""
    first_empty: str | None = None

    def add(
        self, count: int, first: str | None, labels: dict[str, Any] | None = None, first_empty: str | None = None
    ) -> None:
        """Counts further rows, of which the `first` that lacks its truth is at this place."""
        self.count, self.first = self.count + count, self.first or first
        self.first_empty = self.first_empty or first_empty
        if labels is not None:
            self.labels = vars(LabelCounts(**self.labels or {}) + LabelCounts(**labels))

    def settle(self, options: TableOptions, training: LabelCounts | None = None) -> None:
        """Raises unless the caller allowed leaving the rows out, and where empty rows look unlabelled."""
        what = "a true value" if self.labels is None else "a known label"
        problem = f"{self.count:,} row{' lacks' if self.count == 1 else 's lack'} {what}, first at {self.first}"
        if self.count and not options.drop_missing_targets and options.empty_labels != "unknown":
            raise ValueError(f"{problem}. Fill them in, or leave such rows out with --drop-missing-targets")
        counts = LabelCounts(**self.labels or {})
        if options.empty_labels is None and (reason := counts.looks_unlabelled(training)):
            raise ValueError(
                f"{counts.empty:,} of {counts.rows:,} rows have no label, first at {self.first_empty}, but {reason}. "
                "If they are not labelled yet, leave them out with --empty-labels unknown; if they truly have no "
                "label, give --empty-labels none. If the labels are in another column, name it with --label-column"
            )
        if self.count:
            say(f"left out: {problem}")
