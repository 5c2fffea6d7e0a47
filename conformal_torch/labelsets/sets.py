"""The region of a multi-label classifier: for each row, a set of whole label combinations."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from conformal_torch.core.columns import AnswerOptions, Column
from conformal_torch.core.inputs import Array
from conformal_torch.core.region import PValues, Region, Size
from conformal_torch.core.settings import whole_number
from conformal_torch.labelsets._search import TooMany
from conformal_torch.labelsets.checks import checked_labels
from conformal_torch.labelsets.explanation import LABELS_COMPARED, Explanation, explain
from conformal_torch.labelsets.fields import BEST_FEW, set_columns
from conformal_torch.labelsets.members import LARGEST_WHOLE_SET, Members, calibrated
from conformal_torch.labelsets.search import MEMORY_LIMIT, Count, Effort, LabelProbabilities, Listing, Search

_ALGORITHMS = ("auto", "ecp", "caecp", "pbecp")
_MAX_MEMBERS = MEMORY_LIMIT // 32  # A member takes 16 bytes, and about as much again for the labels that it shares.
_FEW_MEMBERS = 2**23  # These take 128 MiB, which may be spent on a listing that is then given up.
_MAX_EXPLAINED = 1000
_MAX_WEIGHED = 1_000_000
_CELLS_AT_A_TIME = 2**20
_LARGEST = 2**60  # Limits and budgets stop here, so that C++ can add to them.

# Default budgets for one row. A step takes a few nanoseconds.
_SEARCH_STEPS = 30_000_000
_STEPS_TO_COUNT_BEFORE_ESTIMATING = 600_000
_STEPS_PER_MEMBER = 100
_STEPS_PER_LABEL = 200
_PAPER_FACTOR = 50  # The paper's algorithms score every child of a node.


class LabelBounds(NamedTuple):
    """What all members of each row's set have in common."""

    certain: Tensor
    """bool `[B, c]`: the labels in every member. An empty set has none."""
    possible: Tensor
    """bool `[B, c]`: the labels in some member."""
    complete: Tensor
    """bool `[B]`: False where the work budget ran out. Then too few labels may be certain, and too many possible."""


class LabelPValues(NamedTuple):
    """For each label, the best p-value of any combination with it on, and with it off."""

    on: Tensor
    """float64 `[B, c]`: the label is possible at every α below this."""
    off: Tensor
    """float64 `[B, c]`: the label is in every member at this α and above."""
    complete: Tensor
    """bool `[B]`: False where the work budget ran out. Then p-values may be too high, which is the safe side."""


class LabelSets(Region):
    """For each of `B` rows, every combination of the `c` labels that scores at most the row's threshold.

    Nothing is searched until a method asks. Each search takes `workers`, the number of threads (by default
    `torch.get_num_threads()`), and `max_steps`, its work budget for one row, and says where that ran out.
    `sets[rows]` is the sets of some rows.

    >>> import conformal_torch as ct
    >>> sets = ct.InteractionScore(mu=torch.zeros(3, 3)).region([[4.0, 0.0, -4.0]], threshold=1.0)
    >>> sets.count().value, sets.contains([[1, 1, 0]])
    (tensor([2]), tensor([True]))
    >>> sets.bounds()
    (tensor([[ True, False, False]]), tensor([[ True,  True, False]]))
    """

    def __init__(
        self, search: Search, threshold: Tensor, label_names: list[str] | None, drop_missing: bool = False
    ) -> None:
        self._search = search
        self.threshold = threshold
        self.label_names = label_names
        self.drop_missing = drop_missing

    def __len__(self) -> int:
        return len(self._search)

    def __repr__(self) -> str:
        return f"LabelSets(rows={len(self)}, labels={self._search.n_labels})"

    def __getitem__(self, rows: int | slice | Array) -> "LabelSets":
        index = torch.arange(len(self), device="cpu")[rows.cpu() if isinstance(rows, Tensor) else rows].reshape(-1)
        sets = LabelSets(self._search.select(index), self.threshold[index], self.label_names, self.drop_missing)
        if self._p_values is not None:
            sets._p_values = partial(_of_selected_rows, self._p_values, index)
        return self._as_part(sets, index)

    def contains(self, target: Array) -> Tensor:
        """bool `[B]`: whether each row's set holds its 0/1 `target` `[B, c]`. Needs no search."""
        labels = checked_labels(target, len(self), self._search.n_labels, drop_missing=self.drop_missing)
        return self._here(labels.mask(self._search.score(labels.on, torch.get_num_threads()))) <= self.threshold

    def known(self, target: Array) -> Tensor:
        """bool `[B]`: whether all of each row's labels are known."""
        labels = checked_labels(target, len(self), self._search.n_labels, drop_missing=self.drop_missing)
        return labels.mask(torch.ones_like(self.threshold, dtype=torch.bool), False)

    def count(self, limit: int = 1_000_000, *, workers: int | None = None, max_steps: int | None = None) -> Count:
        """Counts each row's members, up to `limit`, without storing them."""
        limit = min(whole_number(limit, "limit", 0, None), _LARGEST)
        count = self._search.count(self._thresholds, limit, self._effort(workers, max_steps, _steps_for(limit)))
        return Count(*map(self._here, count))

    def members(
        self,
        limit: int | None = None,
        algorithm: str = "auto",
        *,
        workers: int | None = None,
        max_steps: int | None = None,
    ) -> Members:
        """The members of each row's set, best first: the whole set or, if that has more than 10,000, none of it.

        With a `limit` they are the `limit` best, at a cost that follows `limit` and not the set's size.
        `algorithm` may name one of the paper's: `"ecp"`, `"caecp"` or `"pbecp"`. They find the same members, slower.
        More than 2^26 members in all (2 GiB) are refused.
        """
        most = LARGEST_WHOLE_SET if limit is None else whole_number(limit, "limit", 0, None)
        if algorithm not in _ALGORITHMS:
            raise ValueError(f"algorithm must be one of {', '.join(map(repr, _ALGORITHMS))}, got {algorithm!r}")
        steps = _steps_for(min(most, _MAX_MEMBERS)) * (1 if algorithm == "auto" else _PAPER_FACTOR)
        effort = self._effort(workers, max_steps, steps, whole_only=limit is None)
        return self._members(self._listing(most, algorithm, effort), effort.whole_only)

    def size(self, *, workers: int | None = None, max_steps: int | None = None) -> Size:
        """The log of each row's count: exact where counting is cheap (about 10^5 members), else an estimate.

        An estimate depends on its row alone, and comes with a standard error. `max_steps` is spent on counting first.
        """
        return self._size(False, workers, max_steps)

    def quick_size(self) -> Size:
        """The log of each row's count, as from `size` but with less work on each estimate."""
        return self._size(True, None, None)

    def log_size(self, *, workers: int | None = None, max_steps: int | None = None) -> Tensor:
        """float64 `[B]`: natural log of the count; −inf when empty. `size` says which rows are estimates."""
        return self.size(workers=workers, max_steps=max_steps).log_size

    def bounds(self, *, workers: int | None = None, max_steps: int | None = None) -> tuple[Tensor, Tensor]:
        """The labels in every member, and in some member, as bool `[B, c]`. `label_bounds` adds a flag a row."""
        certain, possible, _ = self.label_bounds(workers=workers, max_steps=max_steps)
        return certain, possible

    def label_bounds(self, *, workers: int | None = None, max_steps: int | None = None) -> LabelBounds:
        """The labels in every member and in some member, found without listing."""
        effort, parts = self._effort(workers, max_steps, _SEARCH_STEPS), []
        for sets in self._parts(effort):
            lowest = sets._search.minima(sets._thresholds, None, effort)
            parts.append((*lowest.bounds(sets._thresholds), lowest.complete))
        return LabelBounds(*self._joined(parts))

    def label_p_values(self, *, workers: int | None = None, max_steps: int | None = None) -> LabelPValues:
        """Each label's best p-value with it on and with it off. They do not depend on the `alpha` of these sets."""
        effort, shape = self._effort(workers, max_steps, _SEARCH_STEPS), self._shape_that_fits("p-values")
        on, off = torch.empty(2, *shape, dtype=torch.float64, device="cpu")
        complete, start = torch.empty(len(self), dtype=torch.bool, device="cpu"), 0
        for sets in self._parts(effort):
            p_values, part = calibrated(sets._p_values), slice(start, start + len(sets))
            lowest = sets._search.minima(None, None, effort)
            rows = torch.arange(len(sets), device="cpu")[:, None].expand_as(lowest.on)
            on[part], off[part], complete[part] = p_values(lowest.on, rows), p_values(lowest.off, rows), lowest.complete
            start = part.stop
        return LabelPValues(*map(self._here, (on, off, complete)))

    def label_probabilities(
        self, limit: int = 256, *, workers: int | None = None, max_steps: int | None = None
    ) -> LabelProbabilities:
        """Each label's probability, and the best combination's, with exp(−score) normalised over the `limit` best.

        They are the score's own beliefs: they carry no guarantee, and do not depend on the `alpha` of these sets.
        """
        limit = whole_number(limit, "limit", 1, _MAX_WEIGHED)
        self._shape_that_fits("probabilities")
        effort = self._effort(workers, max_steps, _steps_for(limit))
        parts = [sets._search.label_probabilities(limit, effort) for sets in self._parts(effort, limit)]
        return LabelProbabilities(*self._joined(parts))

    def explain(self, top: int = 5, *, workers: int | None = None, max_steps: int | None = None) -> list[Explanation]:
        """A summary of each row's set for a person to read, with its `top` best combinations. `print` one."""
        effort = self._effort(workers, max_steps, _SEARCH_STEPS)
        counting = self._effort(workers, max_steps, _STEPS_TO_COUNT_BEFORE_ESTIMATING)
        top, explanations = whole_number(top, "top", 0, _MAX_EXPLAINED), []
        for sets in self._parts(effort, LABELS_COMPARED * self._search.n_labels + top):
            # Confidence and credibility speak of the two best combinations, in the set or not.
            best = sets._search.members(torch.full_like(sets._thresholds, math.inf), max(top, 2), "auto", effort)
            size = sets._search.size(sets._thresholds, False, counting)
            explanations += explain(sets._search, sets._thresholds, size, sets._members(best), top, effort)
        return explanations

    def columns(self, options: AnswerOptions) -> dict[str, Column]:
        """The fields that the command writes: the members, the size, and the certain and possible labels.

        Without a limit, `sets` is the whole set or None, and `best_sets` holds the best five members.
        """
        return set_columns(self, options)

    def describe(self, options: AnswerOptions) -> list[str]:
        """The text of each row's `explain`."""
        top = BEST_FEW if options.limit is None else options.limit
        return [str(explanation) for explanation in self._named(options.names).explain(top)]

    def _named(self, names: list[str]) -> "LabelSets":
        sets = copy.copy(self)
        sets.label_names = names  # A calibration that was made in Python may lack them.
        return sets

    def _shape_that_fits(self, result: str) -> tuple[int, int]:
        rows, labels = len(self), self._search.n_labels
        if 16 * rows * labels > MEMORY_LIMIT:
            raise ValueError(
                f"{result} for {rows:,} rows of {labels:,} labels exceed the memory limit of "
                f"{MEMORY_LIMIT >> 30} GiB: take fewer rows at a time, as in sets[:100]"
            )
        return rows, labels

    def _parts(self, effort: Effort, more_cells: int = 0) -> Iterator["LabelSets"]:
        """Splits the rows into small batches, for methods that work with several numbers for each label."""
        rows = max(effort.workers, _CELLS_AT_A_TIME // (self._search.n_labels + more_cells))
        if len(self) <= rows:
            return iter([self])
        return (self[start : start + rows] for start in range(0, len(self), rows))

    @property
    def _thresholds(self) -> Tensor:
        return (self.threshold if self.threshold.is_cpu else self.threshold.cpu()).contiguous()

    def _here(self, result: Tensor) -> Tensor:
        return result if self.threshold.is_cpu else result.to(self.threshold.device)

    def _best_guess(self) -> Iterator[Tensor]:
        effort = self._effort(None, None, _steps_for(1))
        return self._joined([sets._search.best_guess(effort) for sets in self._parts(effort, 1)])

    def _joined(self, parts: Sequence[tuple[Tensor, ...]]) -> Iterator[Tensor]:
        return map(self._here, parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True)))

    def _size(self, quick: bool, workers: int | None, max_steps: int | None) -> Size:
        effort = self._effort(workers, max_steps, _STEPS_TO_COUNT_BEFORE_ESTIMATING)
        size = self._search.size(self._thresholds, quick, effort)
        if self.threshold.is_cpu:
            return size
        return Size(self._here(size.log_size), self._here(size.exact), self._here(size.standard_error))

    def _effort(
        self, workers: int | None, max_steps: int | None, default_steps: int, *, whole_only: bool = False
    ) -> Effort:
        workers = torch.get_num_threads() if workers is None else whole_number(workers, "workers", 1, None)
        if max_steps is None:
            steps = default_steps + _STEPS_PER_LABEL * self._search.n_labels
        else:
            steps = whole_number(max_steps, "max_steps", 1, None)
        return Effort(min(workers, 1024), min(steps, _LARGEST), whole_only=whole_only)

    def _members(self, listing: Listing, whole_only: bool = False) -> Members:
        device = None if self.threshold.is_cpu else self.threshold.device
        return Members(listing, self._search.n_labels, self.label_names, self._p_values, device, whole_only)

    def _listing(self, limit: int, algorithm: str, effort: Effort) -> Listing:
        """Lists the best members, unless they would exceed the memory limit."""
        find = partial(self._search.members, self._thresholds, min(limit, _MAX_MEMBERS), algorithm)
        if limit * len(self) <= _MAX_MEMBERS:
            return find(effort)
        with suppress(TooMany):  # A high limit is harmless when the sets are small.
            return find(replace(effort, max_members=_FEW_MEMBERS))
        total, most = 0, min(limit, _MAX_MEMBERS + 1)
        for rows in torch.arange(len(self), device="cpu").split(max(effort.workers, _MAX_MEMBERS // limit)):
            count = self._search.select(rows).count(self._thresholds[rows], most, effort)
            total += int(torch.where(count.complete, count.value, 0 if effort.whole_only else most).sum())
            if total > _MAX_MEMBERS:
                raise ValueError(
                    f"up to {limit:,} members for each of {len(self):,} rows exceed the memory limit of "
                    f"{MEMORY_LIMIT >> 30} GiB ({_MAX_MEMBERS:,} members): give a lower limit=, or take fewer "
                    "rows at a time"
                )
        return find(effort)


def _steps_for(members: int) -> int:
    return _SEARCH_STEPS + _STEPS_PER_MEMBER * members


def _of_selected_rows(p_values: PValues, selected: Tensor, scores: Tensor, rows: Tensor) -> Tensor:
    return p_values(scores, selected[rows.cpu()])
