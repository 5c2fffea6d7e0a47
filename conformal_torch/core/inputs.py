"""Turns what callers pass into checked tensors."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any
"""A tensor, a NumPy array of any real dtype, or anything that `numpy.asarray` makes one of."""

_WITHOUT_ARITHMETIC = (torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2)


def as_tensor(values: Array, name: str) -> Tensor:
    """A real tensor with no graph. It may share memory with `values`: clone it before keeping it."""
    tensor = values if isinstance(values, Tensor) else _from_numpy(values, name)
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_complex():
        raise ValueError(f"{name} must hold real numbers, but has dtype {tensor.dtype}")
    if tensor.is_mps:  # Scores are float64, which MPS lacks.
        tensor = tensor.cpu()
    return tensor.double() if tensor.dtype in _WITHOUT_ARITHMETIC else tensor


def as_device(device: torch.device | str) -> torch.device:
    """Where a score keeps what it learned, for inputs on `device`."""
    # Not left to `Tensor.to`, which also takes a dtype and would round the score under its calibration.
    try:
        device = torch.device(device)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f'device must be a device, such as "cpu" or "cuda:0", got {device!r}') from error
    return torch.device("cpu") if device.type == "mps" else device


def _from_numpy(values: Array, name: str) -> Tensor:
    if hasattr(values, "toarray"):
        raise ValueError(f"{name} is sparse, but must be dense: call toarray() on it")
    try:
        array = np.asarray(values)
        if array.dtype == object:  # What a table gives when its columns differ in type.
            array = np.array(array.tolist())
    except (TypeError, ValueError, RuntimeError) as error:
        if "inhomogeneous" in str(error):
            raise ValueError(f"{name} has rows that differ in length, but each must have as many entries") from None
        raise ValueError(f"{name} is not an array of numbers: {error}") from error
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries: fill them in, or leave their rows out")
    if array.dtype == object and array.ndim:
        for entry in array.flat:
            if not isinstance(entry, float | int | np.number):
                raise ValueError(f"{name} must hold floats or integers, with NaN for a gap, but holds {entry!r}")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, but is a {type(values).__name__} of dtype {array.dtype}")
    # Torch takes neither long doubles, nor foreign byte order, nor negative strides.
    dtype = np.dtype(np.float64) if array.dtype.itemsize > 8 else array.dtype.newbyteorder("=")
    array = np.asarray(array, dtype=dtype, order="C")
    if any(stride < 0 for stride in array.strides):
        array = array.copy()
    if array.flags.writeable:  # Touching the warning filters makes Python repeat warnings that it has shown.
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        # Read-only arrays (memory maps, table columns) are fine: inputs are never written.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def refuse_rows(bad: Tensor, problem: str, advice: str = "") -> None:
    """Raises, with their number and the first one, if any rows of the bool `[B, ...]` tensor `bad` are marked."""
    if bad.is_meta or not bad.any():
        return
    rows = bad.reshape(len(bad), -1).any(dim=1).nonzero().flatten()
    where = f"{problem} in {len(rows)} of {len(bad)} rows, first in row {int(rows[0])}"
    raise ValueError(f"{where}; {advice}" if advice else where)


def marked_cells(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and columns of a matrix's non-zero entries. NumPy finds a few in a flat array ten times as fast."""
    places = torch.from_numpy(np.flatnonzero(matrix.bool().cpu().numpy())).to(matrix.device)
    return places // matrix.shape[1], places % matrix.shape[1]


def refuse_rounded(dtype: torch.dtype) -> None:
    """Raises if a regressor's targets have a 16-bit `dtype`, so that regions would hold only the rounded values."""
    if dtype in (torch.bfloat16, torch.float16):
        raise ValueError(
            f"the targets were rounded to {dtype}, and bfloat16 turns 1001.7 into 1000, so the regions would miss the "
            "true values. Keep targets in float32 from the start, as precision='bf16-mixed' does"
        )


def row_thresholds(threshold: float | Array, rows: int, device: torch.device) -> Tensor:
    """One float64 threshold per row, from one number or from `[B]` numbers."""
    given = as_tensor(threshold, "threshold")
    if given.shape == (rows,) and given.dtype == torch.float64 and given.is_cpu and device == given.device:
        # What a predictor gives. NumPy copies and checks one row in a fraction of torch's time.
        values = given.numpy().copy()
        if rows and not math.isnan(values.item(values.argmin())):
            return torch.from_numpy(values)
    if given.shape not in ((), (rows,)):
        raise ValueError(f"threshold has shape {tuple(given.shape)}, but must be one number or {rows}, one a row")
    thresholds = given.to(device, torch.float64, copy=True)
    if not thresholds.is_meta and not thresholds.equal(thresholds):  # NaN alone differs from itself.
        raise ValueError("threshold is NaN")
    return thresholds if thresholds.ndim else thresholds.expand(rows)


def count_rows(values: Array, name: str = "preds") -> int:
    """Counts the rows of `values`, which must not be a single number."""
    tensor = as_tensor(values, name)
    if tensor.ndim == 0:
        raise ValueError(f"{name} is a single number, but must have one entry a row")
    return tensor.shape[0]
