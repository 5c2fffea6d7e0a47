"""The rows that a step returns, and what is kept of them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.groups import group_names
from conformal_torch.core.inputs import as_tensor
from conformal_torch.core.keys import first_rows, row_keys


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Fields of equal length, or None. Selecting, moving and joining treat all of a subclass's fields alike."""

    keys: Tensor
    """int64: which row of the data set each is. The same for any number of ranks."""
    digests: Tensor | None = None
    """int64: of each row's target, where the keys come from the user's `index` and so need checking."""
    groups: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, rows: Tensor) -> Self:
        """A copy, on the CPU, of the rows that a mask or an index on the CPU selects."""
        taken: dict[str, Any] = {
            name: column[rows.to(column.device)].cpu() if isinstance(column, Tensor) else column[rows.numpy()]
            for name, column in vars(self).items()
            if column is not None
        }
        return replace(self, **taken)

    def distinct(self) -> Self:
        """One row for each key, in the order of the keys. Never by value: ties between different rows are real."""
        rows = self.take(first_rows(self.keys))
        if self.digests is not None and rows.digests is not None:
            differs = self.digests != rows.digests[torch.searchsorted(rows.keys, self.keys)]
            if differs.any():
                raise ValueError(
                    f"{int(differs.sum())} rows share their index with a row that has another target: index must "
                    "name each row of the whole data set, not its place in a batch or on a rank"
                )
        return rows

    @classmethod
    def join(cls, parts: Sequence[Self], **joiners: Callable[[list[Tensor]], Tensor]) -> Self:
        """One or more parts, end to end. `joiners` stand in for `torch.cat` for the fields that they name."""
        joined: dict[str, Any] = {}
        for name in vars(parts[0]):
            columns = [getattr(part, name) for part in parts]
            given = [column is not None for column in columns]
            if any(given) and not all(given):
                raise ValueError(f"some batches have {'index' if name == 'digests' else name}, but others do not")
            if all(given):
                joined[name] = np.concatenate(columns) if name == "groups" else joiners.get(name, torch.cat)(columns)
        return cls(**joined)


@dataclass(frozen=True, kw_only=True)
class Rows(Columns):
    """What a step returned."""

    preds: Tensor
    target: Tensor
    features: Tensor | None = None

    def to(self, device: torch.device) -> Self:
        """With the model's tensors on `device`."""
        features = None if self.features is None else self.features.to(device)
        return replace(self, preds=self.preds.to(device), target=self.target.to(device), features=features)


def read_step(outputs: Any, step: str, positions: Callable[[int], Tensor]) -> Rows:
    """The checked result of the method `step`. Without an `index` in it, `positions` gives the keys of so many rows."""
    if not isinstance(outputs, Mapping) or outputs.get("preds") is None or outputs.get("target") is None:
        found = f"the keys {list(outputs)}" if isinstance(outputs, Mapping) else type(outputs).__name__
        raise ValueError(
            f'ConformalCallback needs {step} to return {{"preds": ..., "target": ...}}, with "features", "groups" '
            f'and "index" if they apply, but it returned {found}'
        )
    names = [name for name in ("preds", "target", "features") if outputs.get(name) is not None]
    tensors = {name: as_tensor(outputs[name], name).to_dense() for name in names}
    if any(tensor.ndim == 0 or len(tensor) != len(tensors["preds"]) for tensor in tensors.values()):
        shapes = ", ".join(f"{name} of shape {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"{step} returned {shapes}, but each must have one entry a row")
    count, index, groups = len(tensors["preds"]), outputs.get("index"), outputs.get("groups")
    if groups is not None:
        groups = np.array([sys.intern(str(name)) for name in group_names(groups, count)], dtype=object)
    return Rows(
        keys=positions(count) if index is None else row_keys(index, count),
        digests=None if index is None else _digests(tensors["target"]),
        groups=groups,
        **tensors,
    )


def shuffled(keys: Tensor, seed: int) -> Tensor:
    """A pseudo-random int64 for each key (SplitMix64), to draw rows whatever rank holds them and with no RNG state."""
    bits = keys.numpy().view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy(bits.view(np.int64))


def drawn(keys: Tensor, population: Tensor, count: int, seed: int) -> Tensor:
    """bool: which `keys` are among `count` rows drawn at random from the distinct keys `population`."""
    if count >= len(population):
        return torch.ones_like(keys, dtype=torch.bool)
    return shuffled(keys, seed) < np.partition(shuffled(population, seed).numpy(), count)[count].item()


def _digests(target: Tensor) -> Tensor:
    bits = target[..., None].flatten(1).float().contiguous().view(torch.int32)
    return (bits * shuffled(torch.arange(bits.shape[1]), 1).to(bits.device)).sum(dim=1).cpu()
