"""Makes the calibration file belong to the weights that a training keeps."""

from typing import Any

from pytorch_lightning import Trainer

from conformal_torch.callback.calibration_store import CalibrationStore
from conformal_torch.callback.lightning_internals import kept_checkpoint
from conformal_torch.callback.ranks import shards_weights
from conformal_torch.core.errors import warn
from conformal_torch.weights import fingerprint, staleness

_LAST_STEP = "End with the callback's recalibrate, which calibrates the best checkpoint on untouched rows"


class KeptWeights:
    """Follows one training on rank 0. With checkpoints, the file is written only when the best one changes."""

    def __init__(self, trainer: Trainer, store: CalibrationStore) -> None:
        self._store = store
        self._checkpoint: Any = kept_checkpoint(trainer)
        self._calibrated_at: int | None = None
        self._best_at: int | None = None
        self._best_is_calibrated = True
        store.forget_writing()

    def calibrated(self, trainer: Trainer) -> None:
        """Notes a new calibration, and writes it if there are no checkpoints to follow."""
        self._calibrated_at = trainer.global_step
        if self._checkpoint is None:
            self._store.write()

    def follow(self, trainer: Trainer) -> None:
        """Writes the calibration if its weights have just become the best checkpoint. It runs before each step."""
        if (checkpoint := kept_checkpoint(trainer)) != self._checkpoint:
            self._checkpoint, self._best_at = checkpoint, trainer.global_step
            self._best_is_calibrated = self._calibrated_at == trainer.global_step
            if self._best_is_calibrated:
                self._store.write()
            else:
                self._store.withdraw()

    def finish(self, trainer: Trainer) -> None:
        """Ends the training, and says where the calibration and the kept weights differ."""
        self.follow(trainer)
        current, path, best = self._store.current, self._store.path, self._checkpoint and self._checkpoint[0]
        if current is None or self._calibrated_at is None:
            return
        outdated = self._calibrated_at != trainer.global_step
        if not shards_weights(trainer):
            outdated = staleness(current, lambda: fingerprint(trainer.lightning_module)) is not None
        if not best and outdated:
            self._store.withdraw()
        elif not best:
            self._store.write()
        if outdated:
            warn(
                "the weights changed after the last validation, so ConformalCallback's predictor does not belong to "
                f"the model in memory{f', and {path} is as it was before' if path and not best else ''}: call its "
                "recalibrate, or trainer.validate(model, calibration_loader)"
            )
        if best and path and not self._best_is_calibrated:
            warn(f"no validation saw the weights of {best}, so {path} is as it was before. {_LAST_STEP}")
        elif best and self._best_at != self._calibrated_at and self._best_is_calibrated:
            in_file = f"{path} belongs to that checkpoint, and " if path else ""
            warn(
                f"the best checkpoint, {best}, is not of the last epoch: {in_file}the callback's predictor belongs to "
                f"the model in memory. {_LAST_STEP}"
            )
