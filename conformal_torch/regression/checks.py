"""Checks what callers give a regression score: shapes, missing targets, and values that are not numbers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_tensor, refuse_rows

LARGEST_VALUE = 1e150
"""Sums of squares of anything larger overflow float64."""

_DROP_ADVICE = "create the score with drop_missing=True to leave such rows out"


@dataclass(frozen=True)
class FittingRows:
    """At least two checked rows with no missing target: float64, on one device, and not shared with the caller."""

    preds: Tensor
    """`[n, m]`: the model's outputs."""
    residuals: Tensor
    """`[n, m]`: target − preds."""
    features: Tensor | None
    """`[n, d]`: the features, or None if the score needs none."""

    def take(self, rows: Tensor) -> "FittingRows":
        """Copies the rows that a mask or an index selects."""
        return FittingRows(
            self.preds[rows], self.residuals[rows], None if self.features is None else self.features[rows]
        )


def fitting_rows(
    preds: Array | None, target: Array, features: Array | None, *, needs_features: bool, drop_missing: bool
) -> FittingRows:
    """Checks the arguments of `fit`, and leaves out the rows with a missing target."""
    if preds is None:
        raise ValueError("a regression score learns from residuals: pass preds= to fit as well as target=")
    preds = checked_preds(preds)
    residuals = checked_target(target, preds, drop_missing=drop_missing).double() - preds
    features = checked_features(features, preds) if needs_features else None
    kept = (~residuals.isnan().any(dim=1)).nonzero().flatten()
    if len(kept) < 2:
        raise ValueError(f"fit needs at least 2 rows with no missing target, but got {len(kept)}")
    return FittingRows(preds[kept], residuals[kept], None if features is None else _copied(features, kept))


def _copied(features: Tensor, rows: Tensor) -> Tensor:
    """Copies some rows to float64. With embeddings, this is most of the time that a fit takes."""
    features = features if len(rows) == len(features) else features[rows]
    if not features.is_cpu:
        return features.to(torch.float64, copy=True)
    # NumPy asks Linux for huge pages, which are filled several times as fast as torch's small ones.
    return torch.from_numpy(np.empty(features.shape)).copy_(features)


def checked_preds(preds: Array, n_targets: int | None = None) -> Tensor:
    """Makes float64 `[B, m]` from `[B, m]` or, for one target, `[B]`. It may share memory with `preds`."""
    tensor = _dense(preds, "preds")
    shape = tuple(tensor.shape)
    if shape == (0,) and n_targets is not None:  # An empty list does not say how wide its rows are.
        tensor = tensor.reshape(0, n_targets)
    if tensor.ndim not in (1, 2) or shape[1:] == (0,):
        raise ValueError(f"preds has shape {shape}, but must be [rows, targets], or [rows] for one target")
    tensor = tensor[:, None] if tensor.ndim == 1 else tensor
    if n_targets is not None and tensor.shape[1] != n_targets:
        raise ValueError(f"preds has shape {shape}, but the score was fitted on {n_targets} targets")
    _refuse_bad_values(tensor, "preds")
    return tensor.double()


def checked_target(target: Array, preds: Tensor, *, drop_missing: bool) -> Tensor:
    """Shapes `target` like the checked `preds`, and checks its values."""
    tensor = shaped_target(target, preds)
    refuse_bad_targets(tensor, drop_missing=drop_missing)
    return tensor


def shaped_target(target: Array, preds: Tensor, *, candidates: bool = False) -> Tensor:
    """Shapes `target` like the checked `preds` and moves it to their device, in the caller's dtype.

    With `candidates`, `[B, K, m]` passes too.
    """
    tensor = _dense(target, "target")
    shape, (rows, m) = tuple(tensor.shape), preds.shape
    tensor = tensor.reshape(len(tensor), 1 if len(tensor) else m) if tensor.ndim == 1 else tensor
    if tensor.ndim not in ((2, 3) if candidates else (2,)) or (tensor.shape[0], tensor.shape[-1]) != (rows, m):
        many = f", or ({rows}, K, {m}) for K candidates a row" if candidates else ""
        raise ValueError(f"target has shape {shape}, but must have the shape of preds, {(rows, m)}{many}")
    return tensor.to(preds.device)


def refuse_bad_targets(target: Tensor, *, drop_missing: bool) -> None:
    """Refuses values that are too large. NaN stands for a missing target, and passes only with `drop_missing`."""
    if not _in_range(target):
        if not drop_missing:
            refuse_rows(target.isnan(), "target is missing (NaN)", _DROP_ADVICE)
        _refuse_huge_values(target, "target")


def checked_features(features: Array | None, preds: Tensor, n_features: int | None = None) -> Tensor:
    """Makes `[B, d]` on the device of the checked `preds`, in the caller's dtype. Further dimensions are flattened."""
    if features is None:
        raise ValueError("this score depends on each row's features: pass features=, of shape [rows, features]")
    tensor = _dense(features, "features")
    shape = tuple(tensor.shape)
    if shape[:1] != (len(preds),) or 0 in shape[1:]:
        raise ValueError(f"features has shape {shape}, but must have one or more for each of the {len(preds)} rows")
    if shape == (0,) and n_features is not None:
        tensor = tensor.reshape(0, n_features)
    tensor = tensor[:, None] if tensor.ndim == 1 else tensor.flatten(1)
    if n_features is not None and tensor.shape[1] != n_features:
        raise ValueError(f"features has shape {shape}, but the score was fitted on {n_features} features")
    _refuse_bad_values(tensor, "features")
    return tensor.to(preds.device)


def _dense(values: Array, name: str) -> Tensor:
    tensor = as_tensor(values, name)
    if tensor.layout != torch.strided:
        raise ValueError(f"{name} is sparse, but must be dense: call to_dense() on it")
    return tensor


def _in_range(values: Tensor) -> bool:
    """Tests whether all values are usable, in one pass with no temporary. Meta tensors have no values to refuse."""
    if not values.is_floating_point() or values.numel() == 0 or values.is_meta:
        return True
    ends = values.aminmax()
    low, high = map(float, ends) if values.is_cpu else torch.stack(ends).tolist()  # One wait for a device.
    return low >= -LARGEST_VALUE and high <= LARGEST_VALUE


def _refuse_bad_values(values: Tensor, name: str) -> None:
    if not _in_range(values):
        refuse_rows(values.isnan(), f"{name} is NaN")
        _refuse_huge_values(values, name)


def _refuse_huge_values(values: Tensor, name: str) -> None:
    refuse_rows(values.isinf(), f"{name} is infinite")
    if values.dtype == torch.float64:
        refuse_rows(values.abs() > LARGEST_VALUE, f"{name} exceeds {LARGEST_VALUE:g} in size", "rescale it")
