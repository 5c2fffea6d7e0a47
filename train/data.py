"""What the text and regression data modules share: splits, loaders and batches."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from conformal_torch.core.usage import Usage
from train.splits import Splits

Outputs = dict[str, Tensor]
"""A model's `preds`, the `target`, and for regression the `features`, for all rows of a split."""


class SplitData(LightningDataModule, ABC):
    """Rows in memory, dealt into `train`, `validation`, `calibration` and `test`.

    `fit` sees only the first two. A batch has `inputs`, `target` and, with a group column, `groups`.
    """

    task: ClassVar[str]
    """`multi-label` or `regression`."""
    target_names: list[str]
    ids: list[str]
    target: Tensor
    groups: list[str] | None = None
    group_column: str | None = None

    def __init__(self, rows: int, splits: Splits | None, batch_size: int) -> None:
        super().__init__()
        self.rows = (splits or Splits()).deal(rows)
        self.batch_size = batch_size

    @abstractmethod
    def inputs(self, rows: list[int]) -> Any:
        """What the model reads of these rows."""

    @abstractmethod
    def export(self, folder: Path, outputs: dict[str, Outputs]) -> None:
        """Writes the splits into `folder`, as files that the command reads."""

    def usage(self) -> Usage:
        """Gives what is saved with the calibration, so that the command finds the columns without flags."""
        return Usage(group_column=self.group_column or None)

    def groups_of(self, split: str) -> list[str] | None:
        return None if self.groups is None else [self.groups[row] for row in self.rows[split].tolist()]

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
