"""The callback itself: its arguments, and which of Lightning's hooks does what."""

import copy
from collections import defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from conformal_torch.callback.base import Callback
from conformal_torch.callback.calibration_store import CalibrationStore
from conformal_torch.callback.evaluation import log_evaluations
from conformal_torch.callback.faults import check_early, is_debugging, loader_fault
from conformal_torch.callback.fitting import Fitter
from conformal_torch.callback.kept_weights import KeptWeights
from conformal_torch.callback.lightning_internals import include_empty_ranks, running_loaders, starts_processes
from conformal_torch.callback.module_check import WatchedModule
from conformal_torch.callback.passes import HeldOutPass, ValidationPass
from conformal_torch.callback.ranks import Ranks, shards_weights
from conformal_torch.callback.roles import Roles, resolve_roles
from conformal_torch.callback.settings import Settings, checked_alphas, checked_rule
from conformal_torch.callback.shared_rows import share_rows
from conformal_torch.callback.spawned_state import SpawnedState
from conformal_torch.callback.step_outputs import Extract, RowShapes, step_dict
from conformal_torch.callback.training_rows import TrainingRows
from conformal_torch.core.errors import warn
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.score import Score
from conformal_torch.evaluation.result import Evaluation


class ConformalCallback(Callback):
    """Calibrates at every validation, and logs the threshold, the coverage and the size of the regions.

    `validation_step` and `test_step` return a transformers output, or a dict with `preds` and `target` or `logits` and
    `labels` (`[B, ...]` each), and optionally `features`, `groups` and `index` (an integer or a string that names each
    row). `trainer.test` measures with the threshold frozen. `trainer.predict` adds `"conformal/region"` to such a dict.

    Coverage is at least 1 − α for new rows that are exchangeable with the calibration rows, if those rows played no
    part in training or in choosing the checkpoint. `recalibrate` is the last step that makes this so.

    >>> import conformal_torch as ct
    >>> conformal = ConformalCallback(ct.InteractionScore(), alpha=0.1)  # For Trainer(callbacks=[conformal]).
    >>> conformal.predictor.n_calibration
    0

    Args:
        score: a score, or a predictor for another rule, such as `RecallPredictor()`. An unfitted score is copied, and
            the copy is fitted. A calibrated predictor serves for testing and predicting as it is.
        alpha: the share of misses allowed, or several. The first is stored with the calibration. With several, the
            logged keys also come with each appended. By default it is the stored one, or else 0.1.
        extract: a function of a step's output and its batch that gives such a dict, or `(preds, target)`.
        calibration_loader: the position or key of the validation loader that calibrates; by default the first that
            has no other role.
        evaluation_loader: the one that measures coverage and size. Without it, coverage comes from calibrating on a
            random half of the calibration rows and testing on the other.
        fit_loader: the one that fits the score, or `"train"`. By default an unfitted score learns from the training
            loader, and `LearnedInteractionScore` and `AutoScore` from a random half of the calibration loader.
        path: a calibration file, which is used for testing if it fits the weights. During a training it follows the
            best checkpoint, or without checkpoints the last validation.
        force: whether `path` may replace a file that is not a calibration.
        store_rows: whether a score that keeps its fitting rows may go into `path` and into checkpoints.
        output_names: the names of a regressor's targets, by which named columns are matched later.
        feature_names: the names of the features, likewise.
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
        alpha: float | Sequence[float] | None = None,
        *,
        extract: Extract | None = None,
        calibration_loader: int | str | None = None,
        evaluation_loader: int | str | None = None,
        fit_loader: int | str | None = None,
        path: str | Path | None = None,
        force: bool = False,
        store_rows: bool = False,
        output_names: Sequence[str] | None = None,
        feature_names: Sequence[str] | None = None,
        name: str | None = None,
        non_empty: bool = False,
        allow_stale: bool = False,
        plots: bool = False,
        size_rows: int = 4096,
        fit_rows: int = 100_000,
    ) -> None:
        super().__init__()
        rule = checked_rule(score, output_names=output_names, feature_names=feature_names)
        self._settings = Settings(
            rule=rule,
            alphas=checked_alphas(alpha),
            extract=extract,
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
        file, first = None if path is None else Path(path).expanduser(), next(iter(self._settings.alphas), None)
        self._store = CalibrationStore(rule, file, first, store_rows=store_rows, force=force)
        self._watched, self._training_rows = WatchedModule(), TrainingRows(are_classes=rule.score.one_label_a_row)
        self._first_epoch, self._rows_cleared = 0, False
        self._kept: KeptWeights | None = None
        self._spawned = SpawnedState()
        self._changed_loops: list[tuple[Any, type]] = []
        self._validation: ValidationPass | None = None
        self._test: HeldOutPass | None = None
        self._predicting: Predictor | None = None
        self._shapes: dict[int, RowShapes] = defaultdict(RowShapes)  # For the sanity check and for predicting.

    @property
    def predictor(self) -> Predictor:
        """The latest calibration, with the fingerprint of its weights. Before the first, `n_calibration` is 0.

        It refuses outputs while the module has dropout or batch statistics active, or has other weights.
        """
        self._collect()
        if self._store.current is not None:
            return self._watched.guard(self._store.current)
        rule = copy.copy(self._settings.rule)
        rule._why_uncalibrated = self._store.fault or "no validation has run"
        return rule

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
        if fit_loader is not None and share_rows(fit_loader, calibration_loader):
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
        return f"ConformalCallback[{self._name or id(self)}]"  # Keys must differ before `setup` gives out names.

    def state_dict(self) -> dict[str, Any]:
        self._collect()
        state, rows = self._store.state(), self._training_rows.state()
        left_out = not state and self._store.current is not None
        return state | {"training_rows": rows} if rows and not left_out else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._collect()
        self._store.load_state({key: value for key, value in state_dict.items() if key != "training_rows"})
        self._training_rows.load_state(state_dict.get("training_rows", []))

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
        self._shapes.clear()
        if stage == "fit":
            self._fitter.forget_training_labels()
            self._training_rows.forget()
            self._rows_cleared = False
        if stage in ("fit", "validate"):
            self._store.check_destinations(checkpoints=stage == "fit" and bool(trainer.checkpoint_callbacks))
        self._watched.watch(pl_module, checks_weights=not self.allow_stale and not shards_weights(trainer))
        self._changed_loops = include_empty_ranks(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for loop, old_class in self._changed_loops:
            loop.__class__ = old_class
        self._changed_loops = []
        if starts_processes(trainer) and trainer.local_rank == 0:
            calibrations, rows = self._store.whole_state(), self._training_rows.state()
            self._spawned.write({"name": self._name, "calibrations": calibrations, "training_rows": rows})

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        _stop_probes(trainer)
        self._validation = self._test = self._predicting = self._kept = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            warn("this training has no validation, so ConformalCallback will not calibrate until trainer.validate")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_epoch = trainer.current_epoch
        if trainer.is_global_zero and not getattr(trainer, "fast_dev_run", False):
            self._kept = KeptWeights(trainer, self._store)
        checks = trainer.enable_validation and running_loaders(trainer) and not is_debugging(trainer)
        if checks and (fault := loader_fault(trainer, self._roles(trainer))):
            raise ValueError(fault)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if trainer.current_epoch == self._first_epoch:
            self._training_rows.batches.add(batch)
        if self._kept is not None:
            self._kept.follow(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch == self._first_epoch:
            self._training_rows.sample(Ranks(trainer))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        kept, self._kept = self._kept, None
        if kept is not None:
            kept.finish(trainer)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._watched.note_modes(pl_module)
            # Once the first epoch's rows are cleared, the later epochs have no others.
            cleared = trainer.state.fn == "fit" and self._rows_cleared
            training, roles = None if cleared else self._training_rows, self._roles(trainer)
            self._validation = ValidationPass(
                trainer, self._settings, roles, self._fitter, self._store.current, training
            )

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._validation is not None:
            self._validation.start_probe(dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        _stop_probes(trainer)
        if self._validation is not None:
            self._validation.add(outputs, batch, dataloader_idx)
        elif trainer.world_size == 1 and dataloader_idx in self._roles(trainer).loaders:
            check_early(trainer, self._settings, outputs, batch, dataloader_idx, self._shapes[dataloader_idx])

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _start_passes(trainer)
        finished, self._validation = self._validation, None
        if finished is None or (result := finished.finish()) is None:
            return
        if finished.fault is None:
            self._store.keep(result[0])
            self._rows_cleared = trainer.current_epoch > self._first_epoch
            if trainer.state.fn == "fit":
                finished.ranks.on_rank_zero(lambda: self._kept.calibrated(trainer) if self._kept else None)
            elif not getattr(trainer, "fast_dev_run", False):
                finished.ranks.on_rank_zero(self._store.write)
        elif is_debugging(trainer) or (finished.was_cut and trainer.state.fn == "fit"):
            self._store.fault = finished.fault
            warn(f"this validation gives no calibration and no coverage: {finished.fault}")
        else:
            raise ValueError(finished.fault)
        self._report(trainer, result[1], result[0])

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._skips(trainer):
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
            self._watched.vouch_for(self._test.add(outputs, batch, dataloader_idx))

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _start_passes(trainer)
        finished, self._test = self._test, None
        by_loader = [] if finished is None else finished.finish()
        for loader, evaluations in enumerate(by_loader):
            self._report(
                trainer, evaluations, self.predictor, f"/dataloader_idx_{loader}" if len(by_loader) > 1 else ""
            )

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._skips(trainer):
            return
        if self._predicting is None:
            self._predicting = self._choose(pl_module, Ranks(trainer))
        found = step_dict(outputs, batch, self._settings.extract if isinstance(outputs, MutableMapping) else None)
        found = self._shapes[dataloader_idx].restored(found)
        self._watched.vouch_for(found.get("preds") if isinstance(found, Mapping) else found)
        if isinstance(outputs, MutableMapping) and "preds" in found:
            for suffix, region in self._settings.regions(self._predicting, found):
                outputs[f"{self._name}/region{suffix}"] = region

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._predicting is None and not self._skips(trainer):  # This rank had no batch, and the others wait for it.
            self._choose(pl_module, Ranks(trainer))
        self._predicting = None

    def _roles(self, trainer: Trainer) -> Roles:
        named = self._settings
        return resolve_roles(
            trainer, calibration=named.calibration_loader, evaluation=named.evaluation_loader, fit=named.fit_loader
        )

    def _skips(self, trainer: Any) -> bool:
        """Says whether this is a `fast_dev_run` that has no calibration to test or predict with."""
        return bool(trainer.fast_dev_run) and self._store.current is None and self._store.fault is not None

    def _choose(self, pl_module: LightningModule, ranks: Ranks) -> Predictor:
        return self._store.choose(pl_module, ranks, allow_stale=self.allow_stale)

    def _report(self, trainer: Trainer, evaluations: list[Evaluation], predictor: Predictor, ending: str = "") -> None:
        is_void, prefix = predictor is not self._store.current, f"{self._name}/"
        log_evaluations(trainer, evaluations, predictor, self._settings, (prefix, ending), sizes_only=is_void)
        if self._plots and evaluations and not is_void and trainer.is_global_zero:
            from conformal_torch.callback.figures import log_figures  # matplotlib is slow to import.

            log_figures(trainer, evaluations[0], lambda plot: f"{prefix}{'test_' * trainer.testing}{plot}{ending}")

    def _collect(self) -> None:
        if (handed := self._spawned.news()) is not None:
            self._name = handed["name"]
            self._store.load_whole_state(handed["calibrations"])
            self._training_rows.load_state(handed["training_rows"])


def _all_in(trainer: Trainer) -> list[ConformalCallback]:
    return [each for each in getattr(trainer, "callbacks", ()) if isinstance(each, ConformalCallback)]


def _stop_probes(trainer: Trainer) -> None:
    """Stops every callback's probe, the latest first, before any callback runs the module on other rows."""
    for callback in reversed(_all_in(trainer)):
        if callback._validation is not None:
            callback._validation.stop_probe()


def _start_passes(trainer: Trainer) -> None:
    """Starts every callback's pass on a rank that had no batch, as the other ranks have done already."""
    for callback in _all_in(trainer):
        if (running := callback._validation or callback._test) is not None:
            running.start_once()
