"""The output fields of label sets."""

from typing import TYPE_CHECKING

import torch

from conformal_torch.core.columns import AnswerOptions, Column, size_columns
from conformal_torch.labelsets.members import MEMBERS_TYPE

if TYPE_CHECKING:
    from conformal_torch.labelsets.sets import LabelSets

BEST_FEW = 5
"""How many members an answer shows for a person to read, unless the caller gave a limit."""


def set_columns(sets: "LabelSets", options: AnswerOptions) -> dict[str, Column]:
    """Gives `LabelSets.columns`. A row that is listed whole is searched once: its size and bounds follow from that."""
    names, only_best = options.names, options.limit is None and not options.whole_sets
    members = sets.members(BEST_FEW if only_best else options.limit)
    listed = {"sets": Column(MEMBERS_TYPE, [None] * len(sets)) if only_best else members.column(names)}
    finished = members.ranked.cpu().clone()
    if options.limit is None:
        best = members if only_best else sets.members(BEST_FEW)
        listed["best_sets"] = best.column(names)
        finished &= best.ranked.cpu()

    complete = members.complete.cpu()
    certain, possible = map(torch.from_numpy, members._bounds())
    log_size, exact = members.counts.cpu().double().log(), complete.clone()
    if len(rest := (~complete).nonzero().flatten()):
        larger = sets[rest]
        size, bounds = larger.size(), larger.label_bounds()
        # An estimate may fall short of what was listed.
        log_size[rest], exact[rest] = size.log_size.cpu().maximum(log_size[rest]), size.exact.cpu()
        certain[rest], possible[rest] = bounds.certain.cpu(), bounds.possible.cpu()
        finished[rest] &= bounds.complete.cpu()

    explained = {}
    if options.explain:
        explanations = sets._named(names).explain(top=0)
        finished &= torch.tensor([each.complete for each in explanations], dtype=torch.bool, device="cpu")
        for name, kind in (("confidence", float), ("credibility", float), ("exclusions", [[str]])):
            explained[name] = Column(kind, [getattr(each, name) for each in explanations])
    return {
        **listed,
        "complete": Column.of(complete),
        **size_columns(log_size, exact),
        "certain": Column.labels(certain, names),
        "possible": Column.labels(possible, names),
        "cut_short": Column.of(~finished),
        **explained,
    }
