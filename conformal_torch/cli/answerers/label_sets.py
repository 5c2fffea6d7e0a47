"""Answers that are sets of whole label combinations."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from conformal_torch.cli.answerers.base import SIZE_FIELDS, Columns, LabelAnswerer, Record, size_columns
from conformal_torch.io.row_reader import Rows

_EXPLAINED = ("confidence", "credibility", "exclusions")


class SetAnswerer(LabelAnswerer):
    rule, unit = "sets", "label combinations"

    def explanations(self, rows: Rows, region: Any) -> list[str]:
        return [str(explanation) for explanation in region.explain(self.limit)]

    def _own_fields(self) -> Sequence[str]:
        explained = _EXPLAINED if self.explain else ()
        return "sets", "complete", *SIZE_FIELDS, "certain", "possible", "cut_short", *explained

    def _columns(self, sets: Any) -> Columns:
        members, bounds = sets.members(self.limit), sets.label_bounds()
        log_size, exact = members.counts.double().log(), members.complete.clone()
        if not exact.all():
            size = sets[~members.complete].size()
            # An estimate may fall short of what was listed.
            log_size[~members.complete] = torch.maximum(size.log_size, log_size[~members.complete])
            exact[~members.complete] = size.exact
        columns = {
            "sets": self._listed(members),
            "complete": members.complete.tolist(),
            **size_columns(log_size, exact),
            "certain": self._named(bounds.certain),
            "possible": self._named(bounds.possible),
            "cut_short": (~(members.ranked & bounds.complete)).tolist(),
        }
        if self.explain:
            explanations = sets.explain(top=0)
            columns |= {field: [getattr(each, field) for each in explanations] for field in _EXPLAINED}
            columns["cut_short"] = [
                cut or not each.complete for cut, each in zip(columns["cut_short"], explanations, strict=True)
            ]
        return columns

    def _listed(self, members: Any) -> list[list[Record]]:
        names, p_values = members.of_all_rows()
        listed = ({"labels": labels, "p_value": p} for labels, p in zip(names, p_values.tolist(), strict=True))
        return [list(islice(listed, count)) for count in members.counts.tolist()]
