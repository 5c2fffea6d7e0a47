"""Checks a multi-label classifier's outputs, labels and label names."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_tensor, refuse_rows

MAX_LABELS = 10_000_000
_NOT_BINARY = "has values other than 0 and 1"


class LabelLists(NamedTuple):
    """A 0/1 matrix by rows: row `r` has the ascending int32 `labels[starts[r] : starts[r + 1]]`."""

    starts: Tensor
    labels: Tensor
    n_labels: int


def checked_inputs(inputs: str) -> str:
    """Returns `inputs` if a score can take it."""
    if inputs not in ("logits", "probabilities"):
        raise ValueError(f'inputs must be "logits" or "probabilities", got {inputs!r}')
    return inputs


def checked_names(names: Iterable[str] | None, n_labels: int | None = None) -> list[str] | None:
    """Returns label names as distinct plain strings, one for each label."""
    if names is None:
        return None
    if isinstance(names, str | dict | set):
        raise ValueError(f"label_names must be a list of names in column order, got a {type(names).__name__}")
    names = [str(name) for name in names]
    repeated = [name for name, times in Counter(names).items() if times > 1]
    if repeated:
        raise ValueError(f"label_names has {repeated[0]!r} more than once")
    if n_labels is not None and len(names) != n_labels:
        raise ValueError(f"label_names has {len(names)} names, but there are {n_labels} labels")
    return names


def checked_outputs(preds: Array, n_labels: int, inputs: str, *, copy: bool = False) -> Tensor:
    """Returns logits or probabilities as contiguous float32 or float64 `[B, c]` on the CPU, losing no precision."""
    preds = _matrix(as_tensor(preds, "preds"), "preds", n_labels)
    if preds.layout != torch.strided:
        raise ValueError("preds is sparse, but must be dense, with an output for every label")
    dtype = torch.float32 if preds.is_floating_point() and preds.element_size() <= 4 else torch.float64
    outputs = preds.to("cpu", dtype).contiguous()
    if outputs.numel() == 0:
        return outputs
    if copy and outputs.data_ptr() == preds.data_ptr():
        # NumPy asks for huge pages, which fill several times faster.
        outputs = torch.from_numpy(outputs.numpy().copy())
    smallest = outputs.numpy().min()
    if np.isnan(smallest):
        refuse_rows(outputs.isnan(), "preds has NaN")
    if inputs == "probabilities" and not 0 <= smallest <= outputs.numpy().max() <= 1:
        refuse_rows((outputs < 0) | (outputs > 1), "probabilities are outside [0, 1]", 'for logits use inputs="logits"')
    return outputs


def checked_target(target: Array, rows: int, n_labels: int) -> Tensor:
    """Returns 0/1 labels, dense or sparse, as contiguous bool `[rows, n_labels]` on the CPU."""
    target = _matrix(dense_or_coo(target, "target"), "target", n_labels)
    if len(target) != rows:
        raise ValueError(f"target has shape {tuple(target.shape)}, but preds has shape {(rows, n_labels)}")
    if not target.is_sparse:
        return _binary(target, "target").contiguous()
    dense = torch.zeros(rows, n_labels, dtype=torch.bool)
    dense[_ones(target, "target")] = True
    return dense


def label_lists(target: Array, name: str = "target") -> LabelLists:
    """Lists 0/1 labels `[n, c]`, dense or sparse (torch or SciPy), without ever making a sparse matrix dense."""
    target = dense_or_coo(target, name)
    if target.ndim != 2 or target.shape[1] == 0:
        raise ValueError(f"{name} has shape {tuple(target.shape)}, but must be a 0/1 matrix of shape (rows, labels)")
    if target.shape[1] > MAX_LABELS:
        raise ValueError(f"{name} has {target.shape[1]:,} labels, and the limit is {MAX_LABELS:,}")
    rows, labels = _ones(target, name)
    starts = torch.searchsorted(rows.contiguous(), torch.arange(len(target) + 1))
    return LabelLists(starts, labels.int().contiguous(), target.shape[1])


def dense_or_coo(values: Array, name: str) -> Tensor:
    """Returns a tensor on the CPU. Every sparse layout of torch and SciPy becomes COO, with no place listed twice."""
    if hasattr(values, "tocoo"):
        entries = values.tocoo()
        if entries.ndim != 2:
            raise ValueError(f"{name} has shape {entries.shape}, but must be a matrix")
        places = torch.from_numpy(np.stack([entries.row, entries.col]).astype(np.int64))
        values = torch.sparse_coo_tensor(places, as_tensor(entries.data, name), entries.shape, check_invariants=True)
    tensor = as_tensor(values, name).cpu()
    if tensor.layout == torch.strided:
        return tensor
    return tensor.to_dense() if tensor.dense_dim() else tensor.to_sparse_coo().coalesce()


def _ones(target: Tensor, name: str) -> tuple[Tensor, ...]:
    """The rows and the columns of the ones, in order."""
    if not target.is_sparse:
        return _binary(target, name).nonzero(as_tuple=True)
    (rows, labels), values = target.indices(), target.values()
    bad_rows = torch.zeros(len(target), dtype=torch.bool)
    bad_rows[rows[(values != 0) & (values != 1)]] = True
    refuse_rows(bad_rows, f"{name} {_NOT_BINARY}")
    return rows[values != 0], labels[values != 0]


def _matrix(values: Tensor, name: str, n_labels: int) -> Tensor:
    if values.shape == (0,):  # An empty list has no second dimension to show.
        return values.reshape(0, n_labels)
    if values.ndim != 2:
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but must have shape (rows, {n_labels})")
    if values.shape[1] != n_labels:
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but the score was fitted on {n_labels} labels")
    return values


def _binary(values: Tensor, name: str) -> Tensor:
    if values.dtype == torch.bool:
        return values
    ones = values == 1
    refuse_rows(~ones & (values != 0), f"{name} {_NOT_BINARY}")
    return ones
