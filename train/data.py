"""What the text and regression data modules share: splits, loaders and batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from conformal_torch.core.usage import Usage
from conformal_torch.io.tables.cells import folded
from train.splits import Placing, Splits

Outputs = dict[str, Tensor]
"""A model's `preds`, the `target`, and for regression the `features`, for all rows of a split."""


class SplitData(LightningDataModule, ABC):
    """Rows in memory, dealt into `train`, `validation`, `calibration` and `test`.

    `fit` sees only the first two. A batch has `inputs`, `target` and, with a group column, `groups`.
    """

    task: ClassVar[str]
    """`multi-label` or `regression`."""
    export_names: ClassVar[list[str]]
    """The files that `export` writes."""
    target_names: list[str]
    ids: list[str]
    groups: list[str] | None = None
    group_column: str | None = None
    source: Path | None = None
    """The file that the rows came from."""

    def __init__(self, target: Tensor, splits: Splits | None, batch_size: int, placing: Placing | None = None) -> None:
        """`placing` is given for a table's rows. Generated ones need no check of their order."""
        super().__init__()
        self.target, self.batch_size = target, batch_size
        self.rows = (splits or Splits()).deal(len(target), placing, None if placing is None else target)
        self.other_columns: dict[str, Sequence[Any]] = {}
        """The table's remaining columns, which `export` keeps."""

    @abstractmethod
    def inputs(self, rows: list[int]) -> Any:
        """What the model reads of these rows."""

    @abstractmethod
    def export(self, folder: Path, outputs: dict[str, Outputs]) -> None:
        """Writes the splits into `folder`, as files that the command reads."""

    @abstractmethod
    def row_digests(self, split: str, model: Path) -> np.ndarray:
        """Gives the digests by which the command recognises a split's rows when it runs the exported `model`."""

    def usage(self) -> Usage:
        """Gives what is saved with the calibration, so that the command finds the columns without flags."""
        return Usage(group_column=self.group_column or None)

    def groups_of(self, split: str) -> list[str] | None:
        return None if self.groups is None else [self.groups[row] for row in self.rows[split].tolist()]

    def kept_columns(self, split: str, taken: Iterable[str]) -> dict[str, list[Any]]:
        """Gives a split's group and `other_columns`. One whose name is `taken` gets `input_` before it."""
        rows, used = self.rows[split].tolist(), set(map(folded, taken))
        kept: dict[str, list[Any]] = {}
        if self.groups and folded(str(self.group_column)) not in used:
            kept[str(self.group_column)] = [self.groups[row] for row in rows]
        for name, cells in self.other_columns.items():
            if self.groups and folded(name) == folded(str(self.group_column)):
                continue
            if folded(name) in used:
                while folded(name) in {*used, *map(folded, self.other_columns)}:
                    name = f"input_{name}"
            used.add(folded(name))
            kept[name] = [cells[row] for row in rows]
        return kept

    def loader(self, split: str, *, shuffle: bool = False) -> DataLoader:
        rows: Any = self.rows[split].tolist()
        return DataLoader(rows, batch_size=self.batch_size, shuffle=shuffle, collate_fn=self._batch)

    def train_dataloader(self) -> DataLoader:
        return self.loader("train", shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self.loader("validation")

    def test_dataloader(self) -> DataLoader:
        return self.loader("test")

    def _batch(self, rows: list[int]) -> dict[str, Any]:
        batch = {"inputs": self.inputs(rows), "target": self.target[torch.tensor(rows)]}
        if self.groups is not None:
            batch["groups"] = [self.groups[row] for row in rows]
        return batch
