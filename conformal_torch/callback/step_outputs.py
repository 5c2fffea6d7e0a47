"""Reads the rows that a step returns."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from conformal_torch.core.groups import group_names
from conformal_torch.core.inputs import as_tensor
from conformal_torch.core.keys import row_keys, shuffled
from conformal_torch.core.rows import Rows, strings


def read_step(outputs: Any, step: str, positions: Callable[[int], Tensor]) -> Rows:
    """The checked result of the method `step`. Without an `index` in it, `positions` gives the keys of so many rows."""
    if not isinstance(outputs, Mapping) or outputs.get("preds") is None or outputs.get("target") is None:
        found = f"the keys {list(outputs)}" if isinstance(outputs, Mapping) else type(outputs).__name__
        raise ValueError(
            f'ConformalCallback needs {step} to return {{"preds": ..., "target": ...}}, with "features", "groups" '
            f'and "index" if they apply, but it returned {found}'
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
    return (bits * shuffled(torch.arange(bits.shape[1]), 1).to(bits.device)).sum(dim=1).cpu()
