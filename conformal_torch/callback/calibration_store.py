"""Holds the callback's calibrations, stores them, and picks the one that belongs to the model's weights."""

from pathlib import Path
from typing import Any

from torch import nn

from conformal_torch.callback.packing import pack, settings_differ, unpack
from conformal_torch.callback.ranks import Ranks
from conformal_torch.core import storage
from conformal_torch.core.errors import StaleCalibrationError, warn
from conformal_torch.core.predictor import Predictor
from conformal_torch.weights import fingerprint, staleness

_RECALIBRATE = (
    "Calibrate these weights first, with trainer.validate(model, calibration_loader) and the same ckpt_path if you "
    "gave one"
)


class CalibrationStore:
    """The callback's calibrations. In the module tree they would be cast, averaged and overwritten from rank 0."""

    def __init__(self, rule: Predictor, path: Path | None) -> None:
        self._rule, self.path = rule, path
        self.current = rule if rule.n_calibration else None
        # Loading a checkpoint replaces `current`, which must not undo a recalibration of that very checkpoint.
        self._last_made: Predictor | None = None

    def keep(self, predictor: Predictor, ranks: Ranks, *, write: bool) -> None:
        """Adopts a new calibration, and may write it to the file. Every rank must call it."""
        self.current = self._last_made = predictor
        if write and (path := self.path) is not None:

            def save() -> None:
                path.parent.mkdir(parents=True, exist_ok=True)
                predictor.save(path)

            ranks.on_rank_zero(save)

    def choose(self, model: nn.Module, ranks: Ranks, *, allow_stale: bool) -> Predictor:
        """The calibration of these weights, which becomes the current one. Every rank must call it."""
        weights = ranks.first(lambda: fingerprint(model)) or []

        def problem(predictor: Predictor) -> str | None:
            return staleness(predictor, lambda: weights)

        candidates = [self._last_made]
        if self._last_made is None or problem(self._last_made):
            candidates = [self._read_file(ranks), self.current, self._last_made]
        known = [predictor for predictor in candidates if predictor is not None]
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

    def warn_if_outdated(self, model: nn.Module) -> None:
        """Warns, at the end of a training, if the weights changed after the last calibration."""
        if self.current is not None and staleness(self.current, lambda: fingerprint(model)):
            warn(
                "the weights changed after the last validation, so ConformalCallback's predictor does not belong to "
                "the model in memory: call its recalibrate, or trainer.validate(model, calibration_loader)"
            )

    def state(self) -> dict[str, Any]:
        """The current calibration, for a checkpoint."""
        return _packed(self.current)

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
        return predictor


def _packed(predictor: Predictor | None) -> dict[str, Any]:
    try:
        return {} if predictor is None else pack(predictor)
    except (ValueError, TypeError) as error:  # The user's checkpoint matters more.
        warn(f"the calibration is left out of checkpoints: {error}")
        return {}
