"""Sums up a label set, however large, in a few lines that a person can act on."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.packed import starts_of
from conformal_torch.core.region import Size
from conformal_torch.labelsets import _search
from conformal_torch.labelsets.members import Members
from conformal_torch.labelsets.search import Effort, Search

LABELS_COMPARED = 6
_LABELS_SHOWN = 10
_PAIRS_SHOWN = 4


@dataclass(frozen=True)
class Explanation:
    """A short summary of one row's set. `str()` gives it as text."""

    certain: list[str]
    """The labels in every member."""
    possible: list[str]
    """The other labels in some member, most plausible first."""
    best: list[list[str]]
    """The best few members."""
    p_values: list[float] | None
    """The p-values of `best`. They are None without a calibration, like `confidence` and `credibility`."""
    exclusions: list[tuple[str, str]]
    """The pairs that no member has together, among the six most plausible of `possible`."""
    log_size: float
    size_is_exact: bool
    confidence: float | None
    """1 − the p-value of the second-best combination: high when the best one has no rival."""
    credibility: float | None
    """The p-value of the best combination: low when no combination fits. It does not detect unfamiliar input."""
    complete: bool
    """False if a work budget ran out. Then better members may be missing, and the rest errs on the safe side."""
    size_is_lower_bound: bool = False
    """True where no error can be stated for the size, which may then be far larger."""

    def __str__(self) -> str:
        lines = [("Set", self._size_text())]
        if self.log_size > -math.inf:
            lines += [("Certain", _shortened(self.certain)), ("Possible", _shortened(self.possible))]
        for place, labels in enumerate(self.best):
            p_value = "" if self.p_values is None else f"p={self.p_values[place]:.3f}  "
            lines.append(("" if place else "Best", p_value + (" + ".join(labels) or "(no labels)")))
        for place, (one, other) in enumerate(self.exclusions[:_PAIRS_SHOWN]):
            lines.append(("" if place else "Not both", f"{one} | {other}"))
        if self.confidence is not None:
            lines.append(("Confidence", f"{self.confidence:.2f}, credibility {self.credibility:.2f}"))
        if not self.complete:
            lines.append(("Cut short", "the search ran out of work: more may be certain, and fewer possible"))
        return "\n".join(f"{title:<12}{text}" for title, text in lines)

    def _size_text(self) -> str:
        if self.log_size == -math.inf:
            return "empty: no combination is plausible at this level" if self.size_is_exact else "none found"
        hedge = "at least about" if self.size_is_lower_bound else "about"
        if self.log_size > math.log(1e9):
            return f"{hedge} 10^{self.log_size / math.log(10):.1f} combinations"
        count = round(math.exp(self.log_size))
        if not self.size_is_exact:
            return f"{hedge} {float(f'{count:.2g}'):,.0f} combinations"
        return f"{count:,} combination{'s' * (count != 1)}"


def explain(
    search: Search, thresholds: Tensor, size: Size, best: Members, top: int, effort: Effort
) -> list[Explanation]:
    """Sums up each row's set. `best` has at least its two best combinations, whether or not they are members."""
    names = best._names
    name = str if names is None else names.__getitem__
    # NumPy, because torch's fixed cost for each operation would be most of the time for one row.
    on, off, complete = (field.numpy() for field in search.minima(None, None, effort))
    limits = thresholds.numpy()[:, None]
    certain = (on <= limits) & (off > limits)
    doubtful = [_by_plausibility(*row) for row in zip(on, (on <= limits) & ~certain, strict=True)]
    exclusions, compared = _exclusions(search, limits[:, 0], doubtful, effort)
    complete = (complete & compared & best._listing.ranked).tolist()

    starts, labels, scores = best._unpacked
    members, places = _search.nested_lists(starts, labels, None), starts_of(best._counts).tolist()
    p_values = best._all_p_values().tolist() if best.has_p_values else None
    log_sizes, exact, errors = size.log_size.tolist(), size.exact.tolist(), size.standard_error.tolist()
    explanations = []
    for row, (first, end) in enumerate(pairwise(places)):
        inside = min(top, int(scores[first:end].searchsorted(limits[row, 0], side="right")))
        p = None if p_values is None else p_values[first:end]
        explanations.append(
            Explanation(
                certain=list(map(name, certain[row].nonzero()[0].tolist())),
                possible=list(map(name, doubtful[row])),
                best=[list(map(name, member)) for member in members[first : first + inside]],
                p_values=None if p is None else p[:inside],
                exclusions=[(name(one), name(other)) for one, other in exclusions[row]],
                log_size=log_sizes[row],
                size_is_exact=exact[row],
                confidence=None if p is None else 1 - p[:2][-1],
                credibility=None if p is None else p[0],
                complete=complete[row],
                size_is_lower_bound=errors[row] == math.inf,
            )
        )
    return explanations


def _by_plausibility(lowest_on: np.ndarray, marked: np.ndarray) -> list[int]:
    labels = marked.nonzero()[0]
    return labels[lowest_on[labels].argsort(kind="stable")].tolist()


def _exclusions(
    search: Search, thresholds: np.ndarray, doubtful: list[list[int]], effort: Effort
) -> tuple[list[list[tuple[int, int]]], np.ndarray]:
    """Finds, for each row, the pairs among its first `doubtful` labels that no member holds."""
    pairs: list[list[tuple[int, int]]] = [[] for _ in doubtful]
    complete = np.ones(len(doubtful), dtype=bool)
    asked = [(row, label) for row, labels in enumerate(doubtful) for label in labels[1:LABELS_COMPARED]]
    if not asked:
        return pairs, complete
    rows, required = np.array(asked, np.int64).T.copy()
    copies = search.select(torch.from_numpy(rows))
    with_label = copies.minima(torch.from_numpy(thresholds[rows]), torch.from_numpy(required), effort)
    complete[rows[~with_label.complete.numpy()]] = False
    for (row, label), excluded in zip(asked, with_label.on.numpy() > thresholds[rows, None], strict=True):
        pairs[row] += [(other, label) for other in doubtful[row][: doubtful[row].index(label)] if excluded[other]]
    return pairs, complete


def _shortened(labels: list[str]) -> str:
    more = f" and {len(labels) - _LABELS_SHOWN:,} more" if len(labels) > _LABELS_SHOWN else ""
    separator = "; " if any("," in label for label in labels) else ", "
    return separator.join(labels[:_LABELS_SHOWN]) + more if labels else "none"
