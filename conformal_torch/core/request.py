"""Puts one question to a predictor, batch after batch."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from conformal_torch.core.columns import AnswerOptions, Column, Record, records
from conformal_torch.core.names import warn_of_lookalikes
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.region import Region
from conformal_torch.core.rows import Rows, strings


@dataclass(frozen=True)
class Request:
    """A predictor at one level, with what the caller wants to see of its regions."""

    predictor: Predictor
    alpha: float
    non_empty: bool
    options: AnswerOptions
    """Given with the names of the model's outputs, which become those that the score answers with."""
    n_outputs: int = 0

    def __post_init__(self) -> None:
        names = self.options.names
        object.__setattr__(self, "n_outputs", self.n_outputs or len(names))
        object.__setattr__(self, "options", replace(self.options, names=self.predictor.score.answer_names(names)))

    def groups(self, rows: Rows) -> Any:
        """Gives the groups that the predictor needs. Those that it was not calibrated with only label the rows."""
        return rows.groups if self.predictor.has_groups else None

    def region(self, rows: Rows) -> Region:
        """Gives the rows' region, which searches nothing yet."""
        if (groups := self.groups(rows)) is not None:
            known = self.predictor.group_sizes
            if unseen := set(groups) - set(known):
                warn_of_lookalikes([*known, *sorted(unseen)])
        return self.predictor.predict(
            rows.preds, alpha=self.alpha, features=rows.features, groups=groups, non_empty=self.non_empty
        )

    def columns(self, rows: Rows, region: Region) -> dict[str, Column]:
        """Gives the rows' ids and groups, and then their region's own fields."""
        names = {"id": rows.ids, "group": self.groups(rows)}
        named = {field: Column(str, list(values)) for field, values in names.items() if values is not None}
        tickets = {} if region._issued is None else {"ticket": Column(str, region._issued.texts())}
        return named | self.answer_columns(rows, region) | tickets

    def answer_columns(self, rows: Rows, region: Region) -> dict[str, Column]:
        """Gives the fields that say what the region is. The review queue has others."""
        return region.columns(self.options)

    def field_types(self, features: Tensor | None) -> dict[str, Any]:
        """Gives the type of each field of a record, by answering no rows. `features` has no rows either."""
        width, nothing = self.n_outputs, strings([])
        shape = (0, width, 2) if self.predictor.score.inputs == "quantiles" else (0, width)
        preds = torch.empty(shape if width else 0, dtype=torch.float64, device="cpu")
        rows = Rows(keys=torch.arange(0, device="cpu"), ids=nothing, groups=nothing, preds=preds, features=features)
        return {field: column.type for field, column in self.columns(rows, self.region(rows)).items()}

    def records(self, rows: Rows, region: Region) -> list[Record]:
        """Gives one record for each row."""
        return records(self.columns(rows, region))
