"""The callback itself: its arguments, and which of Lightning's hooks does what."""

from collections.abc import MutableMapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer

from conformal_torch.callback.base import Callback
from conformal_torch.callback.calibration_store import CalibrationStore
from conformal_torch.callback.evaluation import logged_values
from conformal_torch.callback.fitting import Fit, Fitter
from conformal_torch.callback.lightning_internals import include_empty_ranks, starts_processes
from conformal_torch.callback.passes import HeldOutPass, ValidationPass
from conformal_torch.callback.ranks import Ranks, shards_weights
from conformal_torch.callback.roles import Roles, resolve_roles, same_rows
from conformal_torch.callback.settings import Settings, checked_alphas, checked_rule
from conformal_torch.callback.spawned_state import SpawnedState
from conformal_torch.callback.step_outputs import read_step
from conformal_torch.core.errors import warn
from conformal_torch.core.inputs import as_tensor
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.score import Score
from conformal_torch.evaluation.result import Evaluation


class ConformalCallback(Callback):
    """Calibrates at every validation, and logs the threshold, the coverage and the size of the regions.

    `validation_step` and `test_step` return a dict with `preds` and `target` (`[B, ...]` each), and optionally
    `features`, `groups` and `index` (an integer or a string that names each row). `trainer.test` measures with the
    threshold frozen. `trainer.predict` adds `"conformal/region"` to a dict with `preds` from `predict_step`.

    Coverage is at least 1 − α for new rows that are exchangeable with the calibration rows, if those rows played no
    part in training or in choosing the checkpoint. `recalibrate` is the last step that makes this so.

    >>> import conformal_torch as ct
    >>> conformal = ConformalCallback(ct.InteractionScore(), alpha=0.1)  # For Trainer(callbacks=[conformal]).
    >>> conformal.predictor.n_calibration
    0

    Args:
        score: a score, or a predictor for another rule, such as `RecallPredictor()`. An unfitted score is copied, and
            the copy is fitted. A calibrated predictor serves for testing and predicting as it is.
        alpha: the share of misses allowed, or several. With several, the logged keys also come with each appended.
        calibration_loader: the position or key of the validation loader that calibrates; by default the first that
            has no other role.
        evaluation_loader: the one that measures coverage and size. Without it, coverage comes from calibrating on a
            random half of the calibration rows and testing on the other.
        fit_loader: the one that fits the score, or `"train"`. By default an unfitted score learns from the training
            loader, and `LearnedInteractionScore` from a random half of the calibration loader.
        path: a calibration file, written at every calibration, and used for testing if it fits the weights.
        name: begins the logged keys. By default `conformal`, then `conformal_2` for a Trainer's second such callback.
        non_empty: whether a region that would be empty holds the row's best output instead.
        allow_stale: whether to test and predict with a calibration of other weights, which has no guarantee.
        plots: whether to send plots of coverage and size to TensorBoard.
        size_rows: sizes are measured on a random sample of at most this many rows; 0 for none.
        fit_rows: at most about this many training rows go through the model to fit the score.
    """

    def __init__(
        self,
        score: Score | Predictor,
        alpha: float | Sequence[float] = 0.1,
        *,
        calibration_loader: int | str | None = None,
        evaluation_loader: int | str | None = None,
        fit_loader: int | str | None = None,
        path: str | Path | None = None,
        name: str | None = None,
        non_empty: bool = False,
        allow_stale: bool = False,
        plots: bool = False,
        size_rows: int = 4096,
        fit_rows: int = 100_000,
    ) -> None:
        super().__init__()
        rule = checked_rule(score)
        self._settings = Settings(
            rule=rule,
            alphas=checked_alphas(alpha),
            calibration_loader=calibration_loader,
            evaluation_loader=evaluation_loader,
            fit_loader=fit_loader,
            non_empty=non_empty,
            size_rows=size_rows,
            fit_rows=fit_rows,
        )
        self.allow_stale = allow_stale
        self._name, self._plots = name, plots
        self._fitter = Fitter(rule.score, fit_loader)
        self._store = CalibrationStore(rule, None if path is None else Path(path).expanduser())
        self._spawned = SpawnedState()
        self._changed_loops: list[tuple[Any, type]] = []
        self._validation: ValidationPass | None = None
        self._test: HeldOutPass | None = None
        self._predicting: Predictor | None = None

    @property
    def predictor(self) -> Predictor:
        """The latest calibration, with the fingerprint of its weights. Before the first, `n_calibration` is 0."""
        self._collect()
        return self._settings.rule if self._store.current is None else self._store.current

    def recalibrate(
        self,
        trainer: Trainer,
        model: LightningModule,
        calibration_loader: Any,
        *,
        fit_loader: Any = None,
        ckpt_path: str | Path | None = "best",
    ) -> Predictor:
        """Loads a checkpoint into `model`, calibrates it on a DataLoader of untouched rows, and writes `path`.

        `fit_loader` is a DataLoader of other held-out rows, to fit the score on first; the rows that chose the
        checkpoint will do. Without it, `LearnedInteractionScore` takes half of the untouched rows for that. With
        `ckpt_path=None` the model's present weights are calibrated.
        """
        if not any(callback is self for callback in _all_in(trainer)):
            raise ValueError("this callback is not one of the Trainer's: pass it in Trainer(callbacks=[...])")
        if fit_loader is not None and same_rows(fit_loader, calibration_loader):
            raise ValueError("fit_loader and calibration_loader must have different rows")
        limit, trainer.limit_val_batches, self._fitter.given_loader = trainer.limit_val_batches, 1.0, fit_loader
        try:
            trainer.validate(model, calibration_loader, ckpt_path=ckpt_path, verbose=False)
        finally:
            trainer.limit_val_batches, self._fitter.given_loader = limit, None
        return self.predictor

    @property
    def state_key(self) -> str:
        self._collect()
        # A Trainer wants distinct keys before `setup` can give out names.
        return f"ConformalCallback[{self._name or id(self)}]"

    def state_dict(self) -> dict[str, Any]:
        self._collect()
        return self._store.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._collect()
        self._store.load_state(state_dict)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._collect()
        siblings = _all_in(trainer)
        paths = [each._store.path.resolve() for each in siblings if each._store.path is not None]
        if len(set(paths)) < len(paths):
            raise ValueError("two ConformalCallbacks have the same path, and would overwrite each other's calibration")
        if self._name is None:
            taken = {each._name for each in siblings}
            names = ["conformal", *(f"conformal_{number + 2}" for number in range(len(taken)))]
            self._name = next(name for name in names if name not in taken)
        if stage == "fit":
            self._fitter.forget_training_labels()
        self._changed_loops = include_empty_ranks(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for loop, old_class in self._changed_loops:
            loop.__class__ = old_class
        self._changed_loops = []
        if starts_processes(trainer) and trainer.local_rank == 0:
            self._spawned.write({"name": self._name, "calibrations": self._store.whole_state()})

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._validation = self._test = self._predicting = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            warn("this training has no validation, so ConformalCallback will not calibrate until trainer.validate")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and not shards_weights(trainer):
            self._store.warn_if_outdated(pl_module)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            earlier = Fit.of(self._store.current, self._settings.rule)
            self._validation = ValidationPass(trainer, self._settings, self._roles(trainer), self._fitter, earlier)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._validation is not None:
            self._validation.add(outputs, batch, dataloader_idx)
        elif trainer.world_size == 1 and dataloader_idx in self._roles(trainer).loaders:
            read_step(outputs, "validation_step", torch.arange)  # The sanity check finds a wrong result early.

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _start_passes(trainer)
        finished, self._validation = self._validation, None
        if finished is not None and (result := finished.finish()) is not None:
            self._store.keep(result[0], finished.ranks, write=not getattr(trainer, "fast_dev_run", False))
            self._report(trainer, result[1])

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._test = HeldOutPass(trainer, self._settings, lambda ranks: self._choose(pl_module, ranks))

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._test is not None:
            self._test.add(outputs, batch, dataloader_idx)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _start_passes(trainer)
        finished, self._test = self._test, None
        by_loader = [] if finished is None else finished.finish()
        for loader, evaluations in enumerate(by_loader):
            self._report(trainer, evaluations, f"/dataloader_idx_{loader}" if len(by_loader) > 1 else "")

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._predicting is None:
            self._predicting = self._choose(pl_module, Ranks(trainer))
        if not isinstance(outputs, MutableMapping) or "preds" not in outputs:
            return
        # On the CPU, because the Trainer keeps every batch's result.
        preds, features = as_tensor(outputs["preds"], "preds").cpu(), outputs.get("features")
        features = None if features is None else as_tensor(features, "features").cpu()
        for alpha in self._settings.alphas:
            region = self._settings.region(self._predicting, preds, features, outputs.get("groups"), alpha)
            outputs.update({f"{self._name}/region{suffix}": region for suffix in self._settings.suffixes(alpha)})

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._predicting is None:  # This rank had no batch, and the others wait for it.
            self._choose(pl_module, Ranks(trainer))
        self._predicting = None

    def _roles(self, trainer: Trainer) -> Roles:
        named = self._settings
        return resolve_roles(
            trainer, calibration=named.calibration_loader, evaluation=named.evaluation_loader, fit=named.fit_loader
        )

    def _choose(self, pl_module: LightningModule, ranks: Ranks) -> Predictor:
        return self._store.choose(pl_module, ranks, allow_stale=self.allow_stale)

    def _report(self, trainer: Trainer, evaluations: list[Evaluation], ending: str = "") -> None:
        values = {
            f"{self._name}/{key}{suffix}{ending}": value
            for evaluation in evaluations
            for key, value in logged_values(evaluation, self.predictor).items()
            for suffix in self._settings.suffixes(evaluation.alpha)
        }
        # All ranks hold the same values. Their maximum is exactly that; their mean need not be.
        trainer.lightning_module.log_dict(values, reduce_fx="max", sync_dist=True, add_dataloader_idx=False)
        if self._plots and evaluations and trainer.is_global_zero:
            from conformal_torch.callback.figures import log_figures  # matplotlib is slow to import.

            prefix = f"{self._name}/test_" if trainer.testing else f"{self._name}/"
            log_figures(trainer, evaluations[0], lambda plot: f"{prefix}{plot}{ending}")

    def _collect(self) -> None:
        if (handed := self._spawned.news()) is not None:
            self._name = handed["name"]
            self._store.load_whole_state(handed["calibrations"])


def _all_in(trainer: Trainer) -> list[ConformalCallback]:
    return [each for each in getattr(trainer, "callbacks", ()) if isinstance(each, ConformalCallback)]


def _start_passes(trainer: Trainer) -> None:
    """Starts every callback's pass on a rank that had no batch, as the other ranks have done already."""
    for callback in _all_in(trainer):
        if (running := callback._validation or callback._test) is not None:
            running.start_once()
