"""Lets `run_model` refuse a model whose outputs a validation step changed before they were calibrated."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from conformal_torch.core.containers import Expected, unpack
from conformal_torch.core.inputs import as_tensor
from conformal_torch.core.predictor import Predictor

_CHANGED = (
    "validation_step changed the outputs of {name} before they were calibrated, for example by scaling them, so their "
    "regions would miss. Make forward return what the step calibrates and calibrate again, or give run_model a module "
    "that makes the same change, or give the changed outputs to predictor.predict"
)


def module_kind(module: nn.Module) -> str:
    """Names a module in a calibration. The number of its parts tells a `Sequential` from another around it."""
    return f"{type(module).__name__} of {sum(1 for _ in module.modules())} modules"


def picked_preds(outputs: Any) -> Tensor | None:
    """Gives the tensor that a predictor would take from a model's outputs, or None if it would refuse them."""
    try:
        return as_tensor(unpack(outputs, "preds", Expected()).values, "preds").to_dense()
    except (TypeError, ValueError, LookupError, RuntimeError):
        return None


@contextmanager
def refusing_changed_outputs(predictor: Predictor, model: nn.Module) -> Iterator[list[Any]]:
    """Raises if the model's outputs, which the block appends, are known not to be what was calibrated."""
    matches = known if isinstance(known := predictor.metadata.get("forward_matches"), dict) else {}
    served: list[Any] = []
    model = getattr(model, "_orig_mod", model)  # Inside `torch.compile`.
    if all(matches.values()) or matches.get(module_kind(model)):
        yield served
        return
    if module_kind(model) in matches:
        raise ValueError(_CHANGED.format(name=type(model).__name__))
    # A model that was never seen to run may make the step's change itself, or only hand on a part's outputs.
    inner: list[tuple[nn.Module, Tensor, Tensor]] = []

    def note(part: nn.Module, inputs: Any, outputs: Any) -> None:
        if (preds := picked_preds(outputs)) is not None:
            inner.append((part, preds, preds.clone()))

    names = {kind.partition(" ")[0] for kind in matches}
    with ExitStack() as hooks:
        for part in model.modules():
            if type(part).__name__ in names and matches.get(module_kind(part)) is False:
                hooks.enter_context(part.register_forward_hook(note))
        yield served
    if (final := picked_preds(served[0])) is not None and final.numel():
        for part, preds, before in inner:
            if preds.data_ptr() == final.data_ptr() and torch.equal(before.flatten(), final.flatten()):
                raise ValueError(_CHANGED.format(name=type(part).__name__))
