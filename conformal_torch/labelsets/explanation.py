"""Sums up a label set, however large, in a few lines that a person can act on."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from conformal_torch.core.region import Size
from conformal_torch.labelsets.members import Members
from conformal_torch.labelsets.search import Effort, Search

_LABELS_COMPARED = 6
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
    """The p-value of the best combination: low when the row is unlike the calibration rows."""
    complete: bool
    """False if a work budget ran out. Then better members may be missing, and the rest errs on the safe side."""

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
        if self.log_size > math.log(1e9):
            return f"about 10^{self.log_size / math.log(10):.1f} combinations"
        count = round(math.exp(self.log_size))
        if not self.size_is_exact:
            return f"about {float(f'{count:.2g}'):,.0f} combinations"
        return f"{count:,} combination{'s' * (count != 1)}"


def explain(
    search: Search, thresholds: Tensor, size: Size, best: Members, top: int, effort: Effort
) -> list[Explanation]:
    """Sums up each row's set. `best` has at least its two best combinations, whether or not they are members."""
    name = best._name
    lowest = search.minima(None, None, effort)
    certain, possible = lowest.bounds(thresholds)
    doubtful = possible & ~certain
    order = lowest.on.masked_fill(~doubtful, math.inf).argsort(dim=1, stable=True)
    exclusions, compared = _exclusions(search, thresholds, order, doubtful.sum(dim=1), effort)
    complete = best.ranked.cpu() & lowest.complete & compared

    explanations = []
    for row in range(len(search)):
        inside = min(top, int((best.scores(row).cpu() <= thresholds[row]).sum()))
        p = best.p_values(row).tolist() if best.has_p_values else None
        explanations.append(
            Explanation(
                certain=[name(label) for label in certain[row].nonzero().flatten().tolist()],
                possible=[name(label) for label in order[row, : int(doubtful[row].sum())].tolist()],
                best=best.names(row)[:inside],
                p_values=None if p is None else p[:inside],
                exclusions=[(name(one), name(other)) for one, other in exclusions[row]],
                log_size=float(size.log_size[row]),
                size_is_exact=bool(size.exact[row]),
                confidence=None if p is None else 1 - p[:2][-1],
                credibility=None if p is None else p[0],
                complete=bool(complete[row]),
            )
        )
    return explanations


def _exclusions(
    search: Search, thresholds: Tensor, order: Tensor, doubtful: Tensor, effort: Effort
) -> tuple[list[list[tuple[int, int]]], Tensor]:
    """Finds, for each row, the pairs among its first `doubtful` labels in `order` that no member holds."""
    pairs: list[list[tuple[int, int]]] = [[] for _ in range(len(search))]
    complete = torch.ones(len(search), dtype=torch.bool)
    for place in range(1, min(_LABELS_COMPARED, search.n_labels)):
        rows = (doubtful > place).nonzero().flatten()
        label, earlier = order[rows, place], order[rows, :place]
        with_label = search.select(rows).minima(thresholds[rows], label, effort)
        complete[rows] &= with_label.complete
        for index, other in (with_label.on.gather(1, earlier) > thresholds[rows, None]).nonzero().tolist():
            pairs[int(rows[index])].append((int(earlier[index, other]), int(label[index])))
    return pairs, complete


def _shortened(labels: list[str]) -> str:
    more = f" and {len(labels) - _LABELS_SHOWN:,} more" if len(labels) > _LABELS_SHOWN else ""
    separator = "; " if any("," in label for label in labels) else ", "
    return separator.join(labels[:_LABELS_SHOWN]) + more if labels else "none"
