"""Answers that judge each label on its own: binary relevance and recall control."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from conformal_torch.cli.answerers.base import SIZE_FIELDS, Columns, LabelAnswerer, Record, size_columns
from conformal_torch.io.row_reader import Rows


class BoxAnswerer(LabelAnswerer):
    rule, unit = "binary-relevance", "label combinations"

    def explanations(self, rows: Rows, region: Any) -> list[str]:
        return [_box_text(record) for record in self.records(rows, region)]

    def _own_fields(self) -> Sequence[str]:
        return *SIZE_FIELDS, "certain", "possible"

    def _columns(self, boxes: Any) -> Columns:
        sizes = size_columns(boxes.log_size(), torch.ones(len(boxes), dtype=torch.bool))
        return {**sizes, "certain": self._named(boxes.certain), "possible": self._named(boxes.possible)}


class ListAnswerer(LabelAnswerer):
    rule, unit = "recall", "labels"

    def measure(self, region: Any, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_size = region.possible.sum(dim=1).double().log()
        return region.recall(target), log_size, torch.ones(len(region), dtype=torch.bool)

    def found(self, region: Any, covered: Tensor, row: Tensor, label: Tensor) -> Tensor:
        # A label is found or missed on its own, whatever happens to the rest of its row.
        return region.possible[row, label].double()

    def explanations(self, rows: Rows, region: Any) -> list[str]:
        return [_line("Labels", labels) for labels in self._named(region.possible)]

    def _own_fields(self) -> Sequence[str]:
        return "labels", "size"

    def _columns(self, boxes: Any) -> Columns:
        return {"labels": self._named(boxes.possible), "size": boxes.possible.sum(dim=1).tolist()}


def _box_text(record: Record) -> str:
    if record["size"] == 0:
        return _line("Set", ["empty: no combination is plausible at this level"])
    undecided = [name for name in record["possible"] if name not in record["certain"]]
    return f"{_line('Certain', record['certain'])}\n{_line('Possible', undecided)}"


def _line(title: str, names: list[str]) -> str:
    return f"{title:<12}{'; '.join(names) or 'none'}"
