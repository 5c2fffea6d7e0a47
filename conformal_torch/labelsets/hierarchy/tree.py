"""Checks which label has which parent, and moves label combinations up and down that tree.

A cell is a flat position in a `[rows, labels]` matrix. Ascending cells list the ones of a matrix of any size.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from conformal_torch.core.console import some

MAX_DEPTH = 32
"""A label may have at most this many ancestors."""


def checked_parents(parents: Mapping[Any, Any]) -> dict[str, str]:
    """Returns a map from names to their parents' names, without the labels whose parent is None. It has no cycle."""
    if not isinstance(parents, Mapping):
        raise ValueError(
            f'parents must map each label to its parent, as in {{"cs.CV": "cs"}}, got a {type(parents).__name__}'
        )
    for label, parent in parents.items():
        if not isinstance(parent, str | int | np.integer | None) or isinstance(parent, bool) or parent == "":
            raise ValueError(
                f"the parent of {str(label)!r} is {parent!r}, but must be one name or None: map each label to its "
                "parent, not each parent to its labels"
            )
    named = {str(label): str(parent) for label, parent in parents.items() if parent is not None}
    if not named:
        raise ValueError("parents gives no label a parent")
    for label in named:
        _lineage(label, named)
    return named


def _lineage(label: str, parents: dict[str, str]) -> list[str]:
    """Lists a label and its ancestors, from the bottom up."""
    line = [label]
    while line[-1] in parents:
        if (parent := parents[line[-1]]) in line:
            cycle = " → ".join(map(repr, [*line[line.index(parent) :], parent]))
            raise ValueError(f"parents has a cycle, {cycle}: leave out the parent of the label that is at the top")
        line.append(parent)
        if len(line) > MAX_DEPTH + 1:
            raise ValueError(f"{label!r} has more than {MAX_DEPTH} ancestors, which is the limit, or is in a cycle")
    return line


def _refuse_unknown(unknown: list[str], names: list[str], advice: str) -> None:
    if unknown:
        raise ValueError(f"parents names {some(unknown)}, which the model's labels ({some(names)}) lack: {advice}")


def descendants(parents: dict[str, str], labels: list[str]) -> dict[str, str]:
    """Gives one of the `labels` below each ancestor that is no label itself."""
    own = set(labels)
    return {above: label for label in labels for above in _lineage(label, parents) if above not in own}


@dataclass(frozen=True)
class Families:
    """The labels, grouped by their topmost ancestor. A label without a parent is its own."""

    names: list[str]
    """The ancestors' names, in the order of their first labels."""
    of_label: np.ndarray
    """int64 `[c]`: each label's place in `names`."""

    @classmethod
    def of(cls, parents: dict[str, str], labels: list[str]) -> Self:
        known = {*labels, *parents.values()}
        advice = "correct or remove those entries, and give the score its label_names"
        _refuse_unknown([label for label in parents if label not in known], labels, advice)
        places: dict[str, int] = {}
        of_label = [places.setdefault(_lineage(label, parents)[-1], len(places)) for label in labels]
        return cls(list(places), np.array(of_label, np.int64))

    def cells(self, cells: np.ndarray) -> np.ndarray:
        """Turns the cells of labels into those of their families."""
        rows, labels = np.divmod(cells, len(self.of_label))
        return np.unique(rows * len(self.names) + self.of_label[labels])

    def pooled(self, logits: np.ndarray) -> np.ndarray:
        """Adds up each family's odds, which is exact for a softmax and close for independent labels."""
        order = self.of_label.argsort(kind="stable")
        starts = np.searchsorted(self.of_label[order], np.arange(len(self.names)))
        return np.logaddexp.reduceat(logits[:, order], starts, axis=1)


@dataclass(frozen=True)
class Tree:
    """Labels of which some are the parents of others.

    A combination is written by its *tips*: the labels that differ from whether any of their children is on. That
    pairs all combinations with all sets of tips, one to one. Every child has its parent exactly when no tip is an
    ancestor of another, and then the tips are the most specific labels. So the rule becomes a ban on pairs.
    """

    names: list[str]
    parent: np.ndarray
    """int64 `[c]`: each label's parent, or −1."""

    @classmethod
    def of(cls, parents: dict[str, str], labels: list[str]) -> Self:
        place = {label: number for number, label in enumerate(labels)}
        unknown = [name for name in dict.fromkeys([*parents, *parents.values()]) if name not in place]
        advice = (
            "both children and parents must be among its label_names. To answer with other parents, use ParentScore"
        )
        _refuse_unknown(unknown, labels, f"{advice} (--parents)")
        return cls(labels, np.array([place[parents[label]] if label in parents else -1 for label in labels], np.int64))

    @cached_property
    def kin(self) -> tuple[np.ndarray, np.ndarray]:
        """All pairs of a label and one of its ancestors."""
        labels = above = np.arange(len(self.parent))
        pairs = []
        while len(labels):
            above = self.parent[above]
            labels, above = labels[above >= 0], above[above >= 0]
            pairs.append([labels, above])
        return tuple(np.concatenate(pairs, axis=1))

    @cached_property
    def depths(self) -> np.ndarray:
        """Each label's number of ancestors."""
        return np.bincount(self.kin[0], minlength=len(self.parent))

    @cached_property
    def branches(self) -> dict[int, np.ndarray]:
        """Each parent, with itself and all its descendants."""
        below, above = (each[self.kin[1].argsort(kind="stable")] for each in self.kin)
        tops, starts = np.unique(above, return_index=True)
        return {top: np.append(part, top) for top, part in zip(tops.tolist(), np.split(below, starts[1:]), strict=True)}

    def tips(self, cells: np.ndarray) -> np.ndarray:
        """Turns the cells of combinations into those of their tips."""
        return np.setxor1d(cells, self._parent_cells(cells))

    def combinations(self, cells: np.ndarray) -> np.ndarray:
        """Undoes `tips`."""
        for depth in range(self.depths.max(), 0, -1):
            cells = np.setxor1d(cells, self._parent_cells(cells[self.depths[cells % len(self.parent)] == depth]))
        return cells

    def refuse_orphans(self, cells: np.ndarray, name: str) -> None:
        """Refuses true labels that break the rule."""
        labels = cells % len(self.parent)
        orphans = labels[(self.parent[labels] >= 0) & ~np.isin(cells - labels + self.parent[labels], cells)]
        if len(orphans):
            child, parent = self.names[orphans[0]], self.names[self.parent[orphans[0]]]
            raise ValueError(
                f"{name} has a label without its parent {len(orphans):,} times, first {child!r} without {parent!r}: "
                "add the parents to those rows, or do not require them"
            )

    def tip_logits(self, logits: np.ndarray) -> np.ndarray:
        """A label is no likelier than its ancestors, and a parent is a tip when it is on and its children are off."""
        children, tips = np.flatnonzero(self.parent >= 0), logits.T.copy()
        np.minimum.at(tips, self.kin[0], logits.T[self.kin[1]])
        log_on = -np.logaddexp(0, -tips)
        np.subtract.at(log_on, self.parent[children], np.logaddexp(0, logits.T[children]))
        parents = list(self.branches)
        tips[parents] = log_on[parents] - np.log(-np.expm1(log_on[parents]))
        return np.ascontiguousarray(tips.T)

    def _parent_cells(self, cells: np.ndarray) -> np.ndarray:
        labels = cells % len(self.parent)
        return (cells - labels + self.parent[labels])[self.parent[labels] >= 0]
