"""Lets the callback's predictor refuse outputs that its module made in training mode, or with other weights."""

import inspect
import weakref
from numbers import Real
from typing import Any

from torch import Tensor, nn

from conformal_torch.core.copies import digests_of
from conformal_torch.core.errors import StaleCalibrationError
from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.predictor import Predictor
from conformal_torch.weights import parameter_digest, recent_fingerprint, staleness

_MOST_VOUCHED = 100_000
_RUN_MODEL = "ct.run_model(predictor, model, inputs)"
_TRAINING_MODE = (
    "where dropout and batch statistics change the outputs, so the regions would cover too little. Use "
    f"{_RUN_MODEL}, or call model.eval() before running the model"
)


class WatchedModule:
    """What the callback knows of its module. Nothing is attached to the module, which may be scripted or pickled."""

    def __init__(self) -> None:
        self._module: weakref.ref[nn.Module] | None = None
        self._active_by_design: set[str] = set()
        self._vouched: set[int] = set()
        self._checks_weights = True

    def __reduce__(self) -> tuple[Any, ...]:
        return WatchedModule, ()  # Another process has another module.

    def watch(self, module: nn.Module, *, checks_weights: bool) -> None:
        """Starts a run of the Trainer on `module`."""
        self._module, self._checks_weights, self._vouched = weakref.ref(module), checks_weights, set()

    def note_modes(self, module: nn.Module) -> None:
        """Notes the parts that are active during a pass, such as dropout that is meant to stay on."""
        self._active_by_design = set(_active_parts(module))

    def vouch_for(self, preds: Any) -> None:
        """Notes a batch that the Trainer made rightly, which the user may bring after it has restored training mode."""
        if isinstance(preds, Tensor) and preds.ndim and len(preds) and len(self._vouched) < _MOST_VOUCHED:
            self._vouched.add(_first_row(preds))

    def guard(self, predictor: Predictor) -> Predictor:
        """Makes `predictor` check the outputs that it is given, and returns it."""
        predictor._check_outputs = _Check(self, predictor)
        return predictor

    def check(self, predictor: Predictor, preds: Array) -> None:
        """Raises unless the module, as it is now, would make outputs like the calibrated ones."""
        if self._module is None or (module := self._module()) is None:
            return
        graph = _graph_of(preds)
        leaves = (getattr(node, "variable", None) for node in graph)
        sources = {id(leaf): leaf for leaf in leaves if isinstance(leaf, nn.Parameter)}
        if not self._active_by_design and any(map(_ran_in_training_mode, graph)):
            raise ValueError(f"these outputs were made in training mode, {_TRAINING_MODE}")
        if sources and not sources.keys() & set(map(id, module.parameters())):
            # Another copy of the model made them, such as one that was loaded from a checkpoint.
            foreign = set(map(parameter_digest, sources.values())).difference(predictor.fingerprint or ())
            if foreign and predictor.fingerprint is not None and self._checks_weights:
                raise StaleCalibrationError("these outputs come from other weights than the calibrated ones")
            return
        active = [name for name in _active_parts(module) if name not in self._active_by_design]
        stale = self._checks_weights and staleness(predictor, lambda: recent_fingerprint(module))
        if not (active or stale) or (not sources and self._is_vouched_for(preds)):
            return
        if active:
            raise ValueError(f"the model{f'.{active[0]}' * bool(active[0])} is in training mode, {_TRAINING_MODE}")
        raise StaleCalibrationError(
            f"{stale}. Calibrate the model's present weights with the callback's recalibrate, or give the calibrated "
            f"ones to {_RUN_MODEL}"
        )

    def _is_vouched_for(self, preds: Array) -> bool:
        rows = as_tensor(preds, "preds")
        return bool(rows.ndim and len(rows)) and _first_row(rows) in self._vouched


class _Check:
    def __init__(self, watched: WatchedModule, predictor: Predictor) -> None:
        self._watched, self._predictor = watched, weakref.ref(predictor)

    def __call__(self, preds: Array) -> None:
        if (predictor := self._predictor()) is not None:
            self._watched.check(predictor, preds)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A deep copy of the predictor is on its own.


def _first_row(preds: Tensor) -> int:
    return int(digests_of(preds[:1])[0])


def _active_parts(module: nn.Module) -> list[str]:
    return [name for name, part in module.named_modules() if part.training and _depends_on_mode(part)]


def _depends_on_mode(part: nn.Module) -> bool:
    """Says whether `part` keeps running statistics, or has a `forward` that asks for its mode and a rate above 0."""
    if (tracks := getattr(part, "track_running_stats", None)) is not None:
        return bool(tracks)
    code = getattr(inspect.unwrap(type(part).forward), "__code__", None)
    if code is None or "training" not in code.co_names:
        return False
    rates = [value for key, value in vars(part).items() if (key == "p" or "drop" in key) and isinstance(value, Real)]
    # The libraries' own containers ask for the mode only to choose a faster path.
    return (
        any(rates) if rates else not type(part).__module__.startswith(("torch.nn.modules.transformer", "transformers."))
    )


def _graph_of(preds: Array) -> set[Any]:
    """Gives the nodes of the autograd graph that led to `preds`."""
    seen, waiting = set(), [getattr(preds, "grad_fn", None)]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def _ran_in_training_mode(node: Any) -> bool:
    name = node.name()
    if name.startswith("NativeDropout") or getattr(node, "_saved_dropout_p", 0):
        return True
    try:
        if "BatchNorm" in name:  # Without running statistics, it is the same in both modes.
            return bool(getattr(node, "_saved_training", False)) and node._saved_running_mean is not None
        # On the CPU, dropout multiplies by a constant whose values are 0 and one scale above 1.
        mask = node._saved_other if name == "MulBackward0" else None
    except RuntimeError:  # A backward pass has freed what was saved.
        return False
    if mask is None or mask.requires_grad or mask.numel() < 2:
        return False
    return bool((scale := mask.max()) > 1) and bool((mask == 0).any()) and bool(((mask == 0) | (mask == scale)).all())
