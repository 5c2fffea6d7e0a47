"""Finds out, during one validation batch, whether the step's `preds` are what the module's forward returned."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from conformal_torch.core.copies import digests_of
from conformal_torch.core.score import Score
from conformal_torch.models.forward_outputs import module_kind, picked_preds

_MOST_VALUES = 1 << 24


class ForwardProbe:
    """Keeps the outputs, until `stop`, of the module and of each part that `run_model` would take in its place."""

    def __init__(self, module: nn.Module) -> None:
        self._outputs: dict[nn.Module, list[Tensor] | None] = {part: [] for part in _whole_models(module)}
        self._shadowed = {part: vars(part).get("forward") for part in self._outputs}
        for part in self._outputs:
            # A hook would miss `self.forward(x)`, and under DDP would see the whole step as a call of the module.
            vars(part)["forward"] = self._recording(part)

    def stop(self) -> None:
        """Leaves the modules as they were. Probes of one module stop in the reverse order of their start."""
        while self._shadowed:
            part, forward = self._shadowed.popitem()
            del vars(part)["forward"]
            if forward is not None:
                vars(part)["forward"] = forward

    def matches(self, preds: Tensor, score: Score) -> dict[str, bool]:
        """Says for each kind of module that ran whether every row of `preds` is one of its rows."""
        found, width = {}, preds.shape[1:].numel()
        for part, outputs in self._outputs.items():
            with suppress(RuntimeError):  # What was returned under `vmap` cannot be read afterwards.
                # Outputs of another size were asked for another purpose, or the score refuses them by their shape.
                rows = [each.reshape(-1, width) for each in outputs or () if _has_rows_of(each, width)]
                if rows and len(preds):
                    made = [digests_of(form) for each in rows for form in _equivalents(each, score)]
                    found[module_kind(part)] = bool(np.isin(digests_of(preds), np.concatenate(made)).all())
        return found

    def _recording(self, part: nn.Module) -> Any:
        forward = part.forward

        @functools.wraps(forward)
        def recording(*args: Any, **kwargs: Any) -> Any:
            outputs = forward(*args, **kwargs)
            if (kept := self._outputs[part]) is not None and (preds := picked_preds(outputs)) is not None:
                # With a switch among the arguments, another call may return something else.
                has_switch = any(isinstance(each, bool | str) for each in (*args, *kwargs.values()))
                if has_switch or sum(each.numel() for each in (*kept, preds)) > _MOST_VALUES:
                    self._outputs[part] = None
                else:
                    kept.append(preds.clone())  # The step may go on to change it in place.
            return outputs

        return recording


def _whole_models(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the module and its parts that have all the parameters, short of compiled code, which must not change."""
    is_compiled = hasattr(module, "_orig_mod") or any(
        getattr(module, name, None) for name in ("_compiler_ctx", "_compiled_call_impl")
    )
    if is_compiled or isinstance(module, torch.jit.ScriptModule):
        return
    yield module
    count = sum(1 for _ in module.parameters())
    for child in module.children():
        if count and sum(1 for _ in child.parameters()) == count:
            yield from _whole_models(child)


def _has_rows_of(outputs: Tensor, width: int) -> bool:
    shape = outputs.shape
    return width > 0 and any(shape[start:].numel() == width for start in range(len(shape) + 1))


def _equivalents(rows: Tensor, score: Score) -> list[Tensor]:
    """Lists the forms of some outputs that give the same regions, to within a cast."""
    forms = [rows]
    if score.one_label_a_row and score.inputs == "logits" and rows.is_floating_point():
        forms += [rows.log_softmax(dim=1), rows.float().log_softmax(dim=1)]
    return [*forms, *(form.to(dtype) for form in forms for dtype in (torch.float16, torch.bfloat16))]
