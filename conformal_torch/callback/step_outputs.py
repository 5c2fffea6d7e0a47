"""Reads the rows that a step returns."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from conformal_torch.core.containers import PREDS_KEYS, TARGET_KEYS
from conformal_torch.core.groups import group_names
from conformal_torch.core.inputs import as_tensor
from conformal_torch.core.keys import row_keys, shuffled
from conformal_torch.core.rows import Rows, strings

Extract = Callable[[Any, Any], Any]
"""Makes a step's dict, or `(preds, target)`, from the step's output and its batch."""

_STEP_KEYS = ("preds", "target", "features", "groups", "index")


def step_dict(outputs: Any, batch: Any, extract: Extract | None) -> Any:
    """Gives a step's result with the keys `preds` and `target`, as far as it or its batch has them under any name."""
    if extract is not None:
        outputs = extract(outputs, batch)
        if isinstance(outputs, tuple | list) and len(outputs) == 2:
            outputs = {"preds": outputs[0], "target": outputs[1]}
    if not isinstance(outputs, Mapping):
        return outputs
    preds, target = _entry(outputs, PREDS_KEYS), _entry(outputs, TARGET_KEYS)
    if outputs.get("logits") is not None and _are_decisions(preds):
        preds = outputs["logits"]
    if isinstance(preds, Mapping):  # A transformers output.
        preds = _entry(preds, PREDS_KEYS)
    if target is None and isinstance(batch, Mapping):
        target = _entry(batch, (*TARGET_KEYS, "label"))
    elif target is None and isinstance(batch, tuple | list) and len(batch) == 2:
        target = batch[1]
    found = {name: value for name, value in (("preds", preds), ("target", target)) if value is not None}
    return {**outputs, **found}


def _are_decisions(preds: Any) -> bool:
    """Says whether `preds` are class numbers or 0/1 marks, which many steps return beside their logits."""
    return isinstance(preds, Tensor) and (not preds.is_floating_point() or bool(((preds == 0) | (preds == 1)).all()))


def _entry(entries: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((entries[key] for key in keys if entries.get(key) is not None), None)


def tensors_in(batch: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    """Yields each tensor of a nested batch, with the keys that lead to it."""
    if isinstance(batch, Tensor):
        yield path, batch
    elif isinstance(batch, Mapping | list | tuple):
        for key, item in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from tensors_in(item, (*path, key))
    elif is_dataclass(batch):
        yield from tensors_in({each.name: getattr(batch, each.name, None) for each in fields(batch)}, path)


class RowShapes:
    """The shape of a row in one loader's batches, which shows where `squeeze()` took away the axis of a single row."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[int, ...]] = {}

    def restored(self, outputs: Any) -> Any:
        """Gives a `step_dict` in which each tensor has its axis of rows."""
        if not isinstance(outputs, Mapping):
            return outputs
        found = {name: outputs[name] for name in _STEP_KEYS if hasattr(outputs.get(name), "shape")}
        shapes = {name: tuple(values.shape) for name, values in found.items()}
        # A rank's first batch may be its last. Then a target that has kept the axis shows the shape.
        if "preds" in shapes and shapes["preds"] != (1,) and shapes.get("target") == (1, *shapes["preds"]):
            self._known.setdefault("preds", shapes["preds"])
        lost = {name: found[name][None] for name, shape in shapes.items() if self._known.get(name) == shape}
        if all(shape[:1] == (1,) for name, shape in shapes.items() if name not in lost):
            outputs = {**outputs, **lost}
        self._known = {name: tuple(outputs[name].shape[1:]) for name in found if outputs[name].shape} | self._known
        return outputs


def read_step(outputs: Any, step: str, positions: Callable[[int], Tensor]) -> Rows:
    """Checks the `step_dict` of the method `step`. Without an `index`, `positions` gives the keys of so many rows."""
    if not isinstance(outputs, Mapping) or outputs.get("preds") is None or outputs.get("target") is None:
        found = f"the keys {list(outputs)}" if isinstance(outputs, Mapping) else type(outputs).__name__
        raise ValueError(
            f'ConformalCallback needs {step} to return {{"preds": ..., "target": ...}}, or "logits" and "labels", with '
            f'"features", "groups" and "index" if they apply, but it returned {found}. To leave the step as it is, '
            "give the callback extract=lambda output, batch: (preds, target)"
        )
    names = [name for name in ("preds", "target", "features") if outputs.get(name) is not None]
    tensors: dict[str, Any] = {name: as_tensor(outputs[name], name).to_dense() for name in names}
    if any(tensor.ndim == 0 or len(tensor) != len(tensors["preds"]) for tensor in tensors.values()):
        shapes = ", ".join(f"{name} of shape {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"{step} returned {shapes}, but each must have one entry a row")
    count, index, groups = len(tensors["preds"]), outputs.get("index"), outputs.get("groups")
    if groups is not None:
        groups = strings(sys.intern(str(name)) for name in group_names(groups, count))
    return Rows(
        keys=positions(count) if index is None else row_keys(index, count),
        digests=None if index is None else _digests(tensors["target"]),
        groups=groups,
        **tensors,
    )


def _digests(target: Tensor) -> Tensor:
    bits = target[..., None].flatten(1).float().contiguous().view(torch.int32)
    return (bits * shuffled(torch.arange(bits.shape[1], device="cpu"), 1).to(bits.device)).sum(dim=1).cpu()
