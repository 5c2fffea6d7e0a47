"""Holds the callback's calibrations, stores them, and picks the one that belongs to the model's weights."""

import copy
from pathlib import Path
from typing import Any

from torch import nn

from conformal_torch.callback.packing import pack, settings_differ, unpack
from conformal_torch.callback.ranks import Ranks
from conformal_torch.core import storage
from conformal_torch.core.atomic import refuse_to_replace, replacing
from conformal_torch.core.errors import StaleCalibrationError, warn
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.storage import is_calibration_file, rows_need_consent
from conformal_torch.weights import fingerprint, staleness

_RECALIBRATE = (
    "Calibrate these weights first, with trainer.validate(model, calibration_loader) and the same ckpt_path if you "
    "gave one"
)


class CalibrationStore:
    """The callback's calibrations. In the module tree they would be cast, averaged and overwritten from rank 0."""

    def __init__(
        self, rule: Predictor, path: Path | None, alpha: float | None, *, store_rows: bool, force: bool
    ) -> None:
        self._rule, self.path, self._alpha = rule, path, alpha
        self._store_rows, self._force = store_rows, force
        self.current = self._at_level(rule) if rule.n_calibration else None
        self.fault: str | None = None
        """Why the last validation gave no calibration."""
        # Loading a checkpoint replaces `current`, which must not undo a recalibration of that very checkpoint.
        self._last_made: Predictor | None = None
        self._written: Predictor | None = None
        self._replaced: bytes | None = None

    def check_destinations(self, *, checkpoints: bool) -> None:
        """Raises now, and not after the training, for what could not be saved."""
        score = self._rule.score
        if score.stores_rows and not (self._store_rows or score._rows_were_stored) and (self.path or checkpoints):
            raise ValueError(rows_need_consent(repr(score)))
        if self.path is not None and not self._force:
            refuse_to_replace(self.path, is_calibration_file, "a calibration file")

    def keep(self, predictor: Predictor) -> None:
        """Adopts a new calibration."""
        self.current, self._last_made, self.fault = predictor, predictor, None

    def write(self) -> None:
        """Writes the current calibration to the file, if there is one. Only rank 0 calls it."""
        if self.path is not None and self.current is not None and self.current is not self._written:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self._written is None:
                self._replaced = (
                    self.path.read_bytes() if self.path.is_file() and is_calibration_file(self.path) else None
                )
            self.current.save(self.path, store_rows=self._store_rows, force=self._force)
            self._written = self.current

    def withdraw(self) -> None:
        """Puts back what the file was before this training, because nobody keeps the weights that it is now for."""
        if self.path is not None and self._written is not None:
            if self._replaced is None:
                self.path.unlink(missing_ok=True)
            else:
                with replacing(self.path) as temporary:
                    temporary.write_bytes(self._replaced)
        self._written = None

    def forget_writing(self) -> None:
        """Starts a training, which never withdraws the file of an earlier run."""
        self._written = None

    def choose(self, model: nn.Module, ranks: Ranks, *, allow_stale: bool) -> Predictor:
        """The calibration of these weights, which becomes the current one. Every rank must call it."""
        weights = ranks.first(lambda: fingerprint(model)) or []

        def problem(predictor: Predictor) -> str | None:
            return staleness(predictor, lambda: weights)

        candidates = [self._last_made]
        if self._last_made is None or problem(self._last_made):
            candidates = [self._read_file(ranks), self.current, self._last_made]
        known = [predictor for predictor in candidates if predictor is not None]
        if not known and self.fault:
            raise ValueError(f"ConformalCallback is not calibrated: {self.fault}")
        if not known:
            raise ValueError(
                "ConformalCallback is not calibrated: no validation has run, and no checkpoint with a calibration was "
                f"loaded (save_weights_only=True keeps none). {_RECALIBRATE}"
            )
        chosen = next((predictor for predictor in known if not problem(predictor)), self.current or known[0])
        if problem(chosen) and not allow_stale:
            raise StaleCalibrationError(
                f"{problem(chosen)}. {_RECALIBRATE}, or give up the guarantee with ConformalCallback(allow_stale=True)"
            )
        if settings_differ(chosen, self._rule):
            warn(
                "the stored calibration is used as it is, although its score has other settings than the callback's: "
                "to use the callback's, call trainer.validate first"
            )
        self.current = chosen
        return chosen

    def state(self) -> dict[str, Any]:
        """Gives the current calibration, for a checkpoint."""
        return _packed(self.current, store_rows=self._store_rows)

    def load_state(self, state: dict[str, Any]) -> None:
        """Adopts a checkpoint's calibration."""
        if state:
            self.current = self._if_same_method(unpack(state, self._rule), "the checkpoint") or self.current

    def whole_state(self) -> list[dict[str, Any]]:
        """All calibrations, for another process."""
        return [_packed(self.current), _packed(self._last_made)]

    def load_whole_state(self, states: list[dict[str, Any]]) -> None:
        self.current, self._last_made = (unpack(state, self._rule) if state else None for state in states)

    def _read_file(self, ranks: Ranks) -> Predictor | None:
        if (path := self.path) is None:
            return None
        # Read by the rank that writes it, as other nodes may not see that folder.
        packed = ranks.on_rank_zero(lambda: pack(storage.load(path)) if path.exists() else None)
        return None if packed is None else self._if_same_method(unpack(packed, self._rule), str(path))

    def _if_same_method(self, predictor: Predictor, origin: str) -> Predictor | None:
        found, own = (f"{type(each).__name__} with {type(each.score).__name__}" for each in (predictor, self._rule))
        if found != own:
            warn(f"the calibration in {origin} is ignored: it is a {found}, and the callback has a {own}")
            return None
        return self._at_level(predictor)

    def _at_level(self, predictor: Predictor) -> Predictor:
        """Gives `predictor` with the callback's α as its default, if the callback was given one."""
        if self._alpha not in (None, predictor.alpha):
            predictor = copy.copy(predictor)
            predictor.alpha = self._alpha
        return predictor


def _packed(predictor: Predictor | None, *, store_rows: bool = True) -> dict[str, Any]:
    try:
        return {} if predictor is None else pack(predictor, store_rows=store_rows)
    except (ValueError, TypeError) as error:  # The user's checkpoint matters more.
        warn(f"the calibration is left out of checkpoints: {error}")
        return {}
