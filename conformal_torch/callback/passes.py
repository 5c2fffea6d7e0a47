"""One validation pass, which fits and calibrates, and one test pass, which only measures.

Each starts, with collective calls, at the first batch of any loader, which is after any swap to averaged weights. On
a rank without batches all callbacks' passes start before any finishes, so every rank makes the calls in one order.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from conformal_torch.callback.evaluation import evaluate_levels, halves, with_targets
from conformal_torch.callback.extra_rows import ExtraRows, TargetPlace
from conformal_torch.callback.faults import first_rows_only, loader_fault, rounding_fault
from conformal_torch.callback.fitting import Fit, Fitter
from conformal_torch.callback.forward_probe import ForwardProbe
from conformal_torch.callback.lightning_internals import running_loaders
from conformal_torch.callback.ranks import Ranks, shards_weights
from conformal_torch.callback.reader import LoaderReader
from conformal_torch.callback.roles import Roles
from conformal_torch.callback.scored_rows import ScoreCollector, Scored
from conformal_torch.callback.settings import Settings
from conformal_torch.callback.step_outputs import step_dict
from conformal_torch.callback.training_rows import BatchDigests, TrainingRows
from conformal_torch.core.errors import warn
from conformal_torch.core.fitted_rows import ReusedRowsError, refuse_fitted_rows
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.rows import Rows
from conformal_torch.core.usage import Usage
from conformal_torch.evaluation.result import Evaluation
from conformal_torch.splitting import drawn
from conformal_torch.weights import fingerprint

_SPLIT_SEED = 4


class _Pass:
    """Reads the batches of some loaders, and scores them as soon as there is a predictor."""

    def __init__(self, trainer: Trainer, settings: Settings, step: str, loaders: Iterable[int] | None) -> None:
        self.ranks = Ranks(trainer)
        self._trainer, self._settings, self._step = trainer, settings, step
        running = running_loaders(trainer)
        positions = range(len(running)) if loaders is None else loaders
        self._readers = {at: LoaderReader(running[at], self.ranks, step) for at in positions}
        self._collectors: dict[int, ScoreCollector] = {}
        self._waiting: dict[int, list[Rows]] = {at: [] for at in self._readers}
        self._started = False
        self._device = self.ranks.device
        self._rounding: str | None = None

    def add(self, outputs: Any, batch: Any, loader: int) -> Tensor | None:
        """Takes the result of one step, and gives its `preds`."""
        rows = None
        if loader in self._readers:
            outputs = self._in_batch(loader, lambda: step_dict(outputs, batch, self._settings.extract))
            rows = self._in_batch(loader, lambda: self._readers[loader].read(outputs))
        if rows is not None:
            self.ranks.attempt(lambda: self._note(rows, batch, loader))
        self.start_once(batch, outputs)
        if rows is not None and self._readers[loader].batches == 1:
            self._rounding = self._rounding or rounding_fault(self._trainer, self._settings.rule.score, rows)
        if rows is not None and self._collectors:
            self._in_batch(loader, lambda: self._collectors[loader].add(rows))
        elif rows is not None and len(rows):
            self._waiting[loader].append(rows.take(torch.arange(len(rows), device="cpu")))
        return None if rows is None else rows.preds

    def start_once(self, batch: Any = None, outputs: Any = None) -> None:
        """Starts the pass unless it has started. Every rank must call it before `finish`."""
        if not self._started:
            self._started = True
            self._start(batch, outputs)

    def _start(self, batch: Any, outputs: Any) -> None:
        raise NotImplementedError

    def _note(self, rows: Rows, batch: Any, loader: int) -> None:
        """Looks at a batch beside its rows."""

    def _end_reading(self) -> None:
        for reader in self._readers.values():
            reader.check_order()

    def _in_batch(self, loader: int, work: Callable[[], Any]) -> Any:
        def located() -> Any:
            try:
                return work()
            except ValueError as error:
                error.add_note(
                    f"in batch {max(self._readers[loader].batches - 1, 0)} of loader {loader}, from {self._step}"
                )
                raise

        return self.ranks.attempt(located)

    def _start_scoring(self, loader: int, predictor: Predictor, *, measured: bool, marks: bool = False) -> None:
        size_rows, non_empty = self._settings.size_rows * measured, self._settings.non_empty and measured
        self._collectors[loader] = ScoreCollector(
            predictor.to(self._device), size_rows=size_rows, non_empty=non_empty, marks=marks
        )

    def _evaluate(self, loader: int, rows: Scored, predictor: Predictor, *, own_rows: bool) -> list[Evaluation]:
        sample = self.ranks.attempt(lambda: self._collectors[loader].sample(rows.keys))
        sample = None if sample is None else sample.to(self._device)
        rows = with_targets(rows, predictor)
        if not len(rows):
            return []
        tested, rows = halves(predictor, rows) if own_rows else (predictor, rows)
        return evaluate_levels(predictor, tested, rows, sample, self._settings, self.ranks)


class ValidationPass(_Pass):
    """Outputs wait, on the CPU, only when rows of this very pass have to fit the score first."""

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        roles: Roles,
        fitter: Fitter,
        current: Predictor | None,
        training: TrainingRows | None,
    ) -> None:
        super().__init__(trainer, settings, "validation_step", roles.loaders)
        self._roles, self._fitter, self._earlier = roles, fitter, Fit.of(current, settings.rule)
        self._alpha = settings.levels(current or settings.rule)[0]
        self._training, self._batches = training, BatchDigests()
        self.fault: str | None = None
        """After `finish`: why the rows cannot give the guarantee, if they cannot."""
        self.was_cut = False
        loader_idx = roles.calibration if len(running_loaders(trainer)) > 1 else None
        self._extra = ExtraRows(
            trainer, self.ranks, settings.fit_rows, loader_idx, settings.extract, settings.rule.score.task == "labels"
        )
        self._fit: Fit | None = None
        self._weights: list[str] | None = None
        self._place: TargetPlace | None = None
        self._probe: ForwardProbe | None = None
        self._forward_matches: dict[str, bool] | None = None

    def start_probe(self, loader: int) -> None:
        """Watches the module's forward during the next step, if that is the first of the calibration loader."""
        if (
            loader == self._roles.calibration
            and not self._readers[loader].batches
            and not shards_weights(self._trainer)
        ):
            self._probe = ForwardProbe(self._trainer.lightning_module)

    def stop_probe(self) -> None:
        """Leaves the module as it was before `start_probe`."""
        if self._probe is not None:
            self._probe.stop()

    def finish(self) -> tuple[Predictor, list[Evaluation]] | None:
        """The calibration and its evaluation at each level; None if no rank had a calibration row."""
        self._end_reading()
        roles = self._roles
        fit = self._fit or self._fit_on_waiting_rows()
        rows = None if fit is None else self._collectors[roles.calibration].gather(self.ranks)
        if fit is None or rows is None:
            warn("the calibration loader gave no rows, so ConformalCallback did not calibrate")
            return None
        self.fault = self._fault(fit, rows)
        predictor = fit.predictor(self._settings.rule)
        # The scores were made by a predictor of its own, which has learned the shape of the outputs.
        predictor.metadata = self._collectors[roles.calibration].predictor.metadata
        predictor.alpha = self._alpha
        usable = with_targets(rows, predictor)
        predictor.calibrate_scores(usable.scores, groups=usable.groups).fingerprint = self._weights
        predictor.remember(Usage(forward_matches=self.ranks.first(lambda: self._forward_matches or None)))
        measured = roles.calibration if roles.evaluation is None else roles.evaluation
        rows = rows if roles.evaluation is None else self._collectors[measured].gather(self.ranks)
        if rows is None:
            raise ValueError("the evaluation loader gave no rows")
        evaluations = self._evaluate(measured, rows, predictor, own_rows=roles.evaluation is None)
        return predictor.to("cpu"), evaluations

    def _start(self, batch: Any, outputs: Any) -> None:
        module = self._trainer.lightning_module
        self._weights = self.ranks.first(lambda: None if batch is outputs is None else fingerprint(module))
        self._place = self.ranks.first(lambda: TargetPlace.find(batch, outputs))
        if self._roles.fit is None and self._weights is not None:
            self._adopt(self._fitter.before_pass(self._extra, self._place, self._earlier))

    def _note(self, rows: Rows, batch: Any, loader: int) -> None:
        if self._training is not None and loader == self._roles.calibration:
            self._batches.add(batch, rows.target)
        if self._probe is not None:
            self._forward_matches, self._probe = self._probe.matches(rows.preds, self._settings.rule.score), None

    def _adopt(self, fit: Fit | None) -> None:
        self._fit = fit
        if fit is not None:
            predictor, roles = fit.predictor(self._settings.rule), self._roles
            marks = bool(fit.other_rows)
            self._start_scoring(roles.calibration, predictor, measured=roles.evaluation is None, marks=marks)
            if roles.evaluation is not None:
                self._start_scoring(roles.evaluation, predictor, measured=True)

    def _fit_on_waiting_rows(self) -> Fit | None:
        if not self.ranks.gather(lambda: any(self._waiting.values()) or None):
            return None
        own = self._take_fitting_half() if self._roles.fit is None else self._waiting.pop(self._roles.fit)
        parts = self.ranks.gather(lambda: Rows.join(own) if own else None)
        if not parts:
            raise ValueError("there are no rows to fit the score on: the loader that fits it gave none")
        score = self._fitter.on_rows(Rows.join(parts).distinct(), self._extra, self._place)
        self._adopt(Fit(score, "half" if self._roles.fit is None else "fit loader"))
        self.ranks.attempt(self._score_waiting_rows)
        return self._fit

    def _take_fitting_half(self) -> list[Rows]:
        batches = self._waiting[self._roles.calibration]
        if not (parts := self.ranks.gather(lambda: torch.cat([rows.keys for rows in batches]) if batches else None)):
            return []
        keys = torch.cat(parts).unique()
        if not batches:
            return []
        fitting = drawn(torch.cat([rows.keys for rows in batches]), keys, len(keys) // 2, _SPLIT_SEED)
        masks = list(zip(batches, fitting.split([len(rows) for rows in batches]), strict=True))
        self._waiting[self._roles.calibration] = [rows.take(~mask) for rows, mask in masks]
        return [rows.take(mask) for rows, mask in masks]

    def _score_waiting_rows(self) -> None:
        for loader, collector in self._collectors.items():
            for rows in self._waiting.pop(loader):
                collector.add(rows.to(self._device))

    def _fault(self, fit: Fit, rows: Scored) -> str | None:
        """Words why these calibration rows cannot give the guarantee. Every rank must call it."""
        trainer, ranks, limit = self._trainer, self.ranks, self._trainer.limit_val_batches
        reader = self._readers[self._roles.calibration]
        cut = ranks.first(lambda: reader.shortfall(None if isinstance(limit, float) and limit == 1 else limit))
        fault = ranks.first(lambda: self._rounding or loader_fault(trainer, self._roles))
        if not fault and self._training is not None:
            fault = self._training.fault(self._batches, ranks)
        if not fault and rows.marks is not None:
            try:
                refuse_fitted_rows(fit.other_rows, rows.marks.numpy())
            except ReusedRowsError as error:
                fault = f"{error}{'. It learned from the training loader' * (fit.source == 'training loader')}"
        self.was_cut = cut is not None
        return first_rows_only(cut) if cut else fault


class HeldOutPass(_Pass):
    """Measures every test loader against a threshold that stays as it is."""

    def __init__(self, trainer: Trainer, settings: Settings, choose: Callable[[Ranks], Predictor]) -> None:
        super().__init__(trainer, settings, "test_step", None)
        self._choose = choose

    def finish(self) -> list[list[Evaluation]]:
        """Gives each loader's evaluation at each level."""
        self._end_reading()
        if fault := self.ranks.first(lambda: self._rounding):
            raise ValueError(fault)
        evaluations = []
        for loader, collector in self._collectors.items():
            rows = collector.gather(self.ranks)
            evaluations.append([] if rows is None else self._evaluate(loader, rows, self.predictor, own_rows=False))
        self.predictor.to("cpu")
        return evaluations

    def _start(self, batch: Any, outputs: Any) -> None:
        self.predictor = self._choose(self.ranks)
        for loader in self._readers:
            self._start_scoring(loader, self.predictor, measured=True)
