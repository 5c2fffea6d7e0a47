"""What the two reference models share: the steps and the optimiser."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

_WARMUP_SHARE = 0.05


class Model(LightningModule, ABC):
    """A model whose evaluation steps return the dict that `ConformalCallback` reads."""

    task: ClassVar[str]
    """`multi-label` or `regression`."""
    tokenizer: Any = None

    def __init__(self, learning_rate: float, weight_decay: float) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay

    @abstractmethod
    def loss(self, preds: Tensor, target: Tensor) -> Tensor:
        """The mean loss of a batch."""

    @abstractmethod
    def quality(self, preds: Tensor, target: Tensor) -> dict[str, float]:
        """How good the point predictions of a whole split are."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Writes what is needed to predict, without the optimiser's state."""

    def export_names(self) -> list[str]:
        """Lists the files that `export` writes."""
        return ["config.json", "model.safetensors"]

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> Tensor:
        loss = self.loss(self(batch["inputs"]), batch["target"])
        self.log("train/loss", loss, batch_size=len(batch["target"]))
        return loss

    def validation_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        outputs = self.predict_step(batch, batch_idx)
        loss = self.loss(outputs["preds"], batch["target"])
        self.log("validation/loss", loss, batch_size=len(batch["target"]), prog_bar=True, sync_dist=True)
        return outputs

    def test_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Any]:
        return self.predict_step(batch, batch_idx)

    def predict_step(self, batch: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        outputs: dict[str, Any] = {name: batch[name] for name in ("target", "groups") if name in batch}
        return {"preds": self(batch["inputs"]), **outputs}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        # Biases and norms carry the labels' base rates and the activations' scales, which decay would distort.
        groups = [
            {"params": [each for each in trained if each.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [each for each in trained if each.ndim <= 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=self.learning_rate)
        steps = self.trainer.estimated_stepping_batches
        if not 0 <= steps < float("inf"):
            raise ValueError("the learning rate falls to zero over the run: set trainer.max_epochs or max_steps")
        warmup = max(1.0, _WARMUP_SHARE * steps)
        schedule = LambdaLR(optimizer, lambda step: min((step + 1) / warmup, 1 - step / max(steps, 1)))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
