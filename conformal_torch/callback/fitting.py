"""Decides which rows the score learns from, and fits it the same on every rank."""

import contextlib
import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from conformal_torch.callback.extra_rows import ExtraRows, TargetPlace
from conformal_torch.callback.isolation import random_state_restored
from conformal_torch.callback.loader_copies import UnreadableError
from conformal_torch.callback.packing import pack, settings_differ, settings_digest, unpack
from conformal_torch.callback.ranks import Ranks
from conformal_torch.callback.roles import TRAINING_LOADER, LoaderName
from conformal_torch.core.errors import warn
from conformal_torch.core.fitted_rows import FittedRows
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.rows import Rows
from conformal_torch.core.score import Score
from conformal_torch.core.usage import FitSource, Usage
from conformal_torch.fitting import fit_score

_ALTERNATIVES = "name a validation loader as fit_loader, or pass a score that is already fitted"


@dataclass(frozen=True)
class Fit:
    """A fitted score and where it learned, which decides whether a later pass may use it again."""

    score: Score
    source: FitSource

    @staticmethod
    def of(predictor: Predictor | None, rule: Predictor) -> "Fit | None":
        """The fit behind an earlier calibration, unless that is a checkpoint's with other settings than `rule`."""
        if predictor is None or settings_differ(predictor, rule):
            return None
        return Fit(predictor.score, predictor.usage.score_fitted_on or "given")

    @property
    def other_rows(self) -> FittedRows:
        """What the score learned from beside the calibration loader, whose own halves never share a row."""
        known = self.score._fitted_rows or {}
        return {kind: seen for kind, seen in known.items() if self.source != "half" or kind == "train_targets"}

    def predictor(self, rule: Predictor) -> Predictor:
        """A new predictor of the same kind as `rule`, so that calibrating it changes no earlier one."""
        predictor = copy.copy(rule)
        predictor.score = self.score
        predictor.remember(Usage(score_fitted_on=self.source, score_settings=settings_digest(rule.score)))
        return predictor


class Fitter:
    """Fits copies of `score`, so that one score can serve several callbacks and earlier predictors stay valid."""

    def __init__(self, score: Score, fit_loader: LoaderName | None) -> None:
        self._score, self._fit_loader = score, fit_loader
        self._label_fit: Fit | None = None
        self._train_target: Tensor | None = None
        self.given_loader: Any = None
        """A loader to fit on in place of any other, during `recalibrate`."""

    def forget_training_labels(self) -> None:
        """Forgets what the training labels taught, because a new run may have other rows."""
        self._label_fit = self._train_target = None

    def before_pass(self, extra: ExtraRows, place: TargetPlace | None, earlier: Fit | None) -> Fit | None:
        """The score for a pass with no fit loader in it; None if half of its calibration loader has to fit one."""
        if self.given_loader is not None:
            try:
                rows = replace(extra, loader=self.given_loader).outputs()
            except UnreadableError as error:
                raise ValueError(f"cannot fit the score on fit_loader: {error}") from error
            return Fit(self.on_rows(rows, extra, place), "fit loader")
        if self._fit_loader is None and self._score.is_fitted:
            return Fit(self._score, "given")
        if self._fit_loader not in (None, TRAINING_LOADER):
            # A fit on half of some loader is never used again: this pass may calibrate on all of that loader.
            if earlier is not None and earlier.source == "fit loader":
                return earlier
            warn("this pass has no fit loader, and no earlier fit is known: half of its rows fit the score")
            return None
        if self._fit_loader is None and (self._score.takes_train_target or self._score.needs_held_out_rows):
            return None  # It learns how the model errs, which training rows understate.
        return self._from_training_loader(extra, place, earlier)

    def on_rows(self, rows: Rows, extra: ExtraRows, place: TargetPlace | None) -> Score:
        """The score, fitted on the gathered `rows`."""
        if self._score.takes_train_target and self._train_target is None:
            try:
                self._train_target = extra.labels(place, sparse=True)
            except UnreadableError as error:
                warn(f"the score learns without the training labels, as the training loader is unusable: {error}")
        return self._fitted(extra.ranks, rows.to(extra.ranks.device), self._train_target)

    def _from_training_loader(self, extra: ExtraRows, place: TargetPlace | None, earlier: Fit | None) -> Fit | None:
        earlier = earlier if earlier is not None and earlier.source == "training loader" else None
        try:
            if self._score.learns_from_preds:
                return Fit(self.on_rows(extra.outputs(), extra, place), "training loader")
            if self._label_fit is None and extra.trainer.state.fn != "fit":
                self._label_fit = earlier
            if self._label_fit is None:
                labels = extra.labels(place, sparse=self._score.task == "labels")
                self._label_fit = Fit(self._fitted(extra.ranks, None, labels), "training loader")
            return self._label_fit
        except UnreadableError as error:
            if earlier is not None:
                return earlier
            problem = f"cannot fit the score on the training loader: {error}"
            if self._fit_loader is not None:
                raise ValueError(f"{problem}; {_ALTERNATIVES}") from error
            warn(f"{problem}. Half of the calibration rows fit it instead; to keep them all, {_ALTERNATIVES}")
            return None

    def _fitted(self, ranks: Ranks, rows: Rows | None, train_target: Tensor | None) -> Score:
        score = copy.deepcopy(self._score)
        learned_from: Any = train_target if rows is None else rows

        def fit() -> None:
            # Copied outside inference mode, because a score may train a network on these tensors.
            with torch.inference_mode(False), random_state_restored():
                try:
                    fit_score(score, *copy.deepcopy((rows, train_target)))
                except ValueError as error:
                    error.add_note(
                        f"ConformalCallback was fitting the score on {len(learned_from)} rows, which fit_loader "
                        'chooses. It takes "preds", "target" and "features" from the dict that validation_step returns'
                    )
                    raise

        def fit_and_pack() -> tuple[Any, ...] | None:
            fit()
            with contextlib.suppress(ValueError):
                return (pack(score), score._fitted_rows, score._fitted_names) if ranks.count > 1 else None
            return None

        # Rank 0 fits for all, because two GPUs need not round alike. A score that cannot be stored is fitted by each.
        packed = ranks.on_rank_zero(fit_and_pack)
        if packed is not None:
            score = unpack(packed[0], self._score)
            score._fitted_rows, score._fitted_names = packed[1:]
            return score
        ranks.gather(lambda: None if ranks.rank == 0 else fit())
        return score
