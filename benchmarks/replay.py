"""A Trainer and a model that cost almost nothing, so that what remains is the callback's."""

import logging
import warnings

import pytorch_lightning as pl
from torch import Tensor


class Replay(pl.LightningModule):
    """Its batches are already the outputs and the targets."""

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> dict[str, Tensor]:
        return {"preds": batch[0], "target": batch[1]}


def quiet_trainer(*callbacks: pl.Callback) -> pl.Trainer:
    for package in ("pytorch_lightning", "lightning.pytorch"):
        logging.getLogger(package).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    return pl.Trainer(
        accelerator="cpu",
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
