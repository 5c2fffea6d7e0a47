"""Checks a multi-label classifier's outputs, labels and label names."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from conformal_torch.inputs import Array, as_tensor, refuse_rows

MAX_LABELS = 10_000_000
_NOT_BINARY = "has values other than 0 and 1"


class LabelLists(NamedTuple):
    """A 0/1 matrix by rows: row `r` has the ascending `labels[starts[r] : starts[r + 1]]`."""

    starts: Tensor
    """int64 `[n + 1]`."""
    labels: Tensor
    """int32."""
    n_labels: int


def checked_inputs(inputs: str) -> str:
    """The `inputs` argument of a score."""
    if inputs not in ("logits", "probabilities"):
        raise ValueError(f'inputs must be "logits" or "probabilities", got {inputs!r}')
    return inputs


def checked_names(names: Iterable[str] | None, n_labels: int | None = None) -> list[str] | None:
    """Label names as distinct plain strings, one for each label."""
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
    """Logits or probabilities as contiguous float32 or float64 `[B, c]` on the CPU, with no loss of precision."""
    preds = _matrix(as_tensor(preds, "preds"), "preds", n_labels)
    dtype = torch.float32 if preds.is_floating_point() and preds.element_size() <= 4 else torch.float64
    outputs = preds.to("cpu", dtype).contiguous()
    if outputs.numel() == 0:
        return outputs
    if copy and outputs.data_ptr() == preds.data_ptr():
        outputs = torch.from_numpy(
            outputs.numpy().copy()
        )  # NumPy asks for huge pages, which fill several times faster.
    smallest = outputs.numpy().min()
    if np.isnan(smallest):
        refuse_rows(outputs.isnan(), "preds has NaN")
    if inputs == "probabilities" and not 0 <= smallest <= outputs.numpy().max() <= 1:
        refuse_rows((outputs < 0) | (outputs > 1), "probabilities are outside [0, 1]", 'for logits use inputs="logits"')
    return outputs


def checked_target(target: Array, rows: int, n_labels: int) -> Tensor:
    """0/1 labels, dense or sparse, as contiguous bool `[rows, n_labels]` on the CPU."""
    if _is_sparse(target):
        lists = label_lists(target)
        target = torch.zeros(len(lists.starts) - 1, lists.n_labels, dtype=torch.bool)
        target[torch.repeat_interleave(lists.starts.diff()), lists.labels.long()] = True
    target = _matrix(as_tensor(target, "target"), "target", n_labels)
    if len(target) != rows:
        raise ValueError(f"target has shape {tuple(target.shape)}, but preds has shape {(rows, n_labels)}")
    return _binary(target.cpu(), "target").contiguous()


def label_lists(target: Array, name: str = "target") -> LabelLists:
    """0/1 labels `[n, c]`, dense or sparse (torch or SciPy), without ever making a sparse matrix dense."""
    if hasattr(target, "tocoo"):
        entries = target.tocoo()
        _refuse_shape(entries.shape, name)
        places = torch.from_numpy(np.stack([entries.row, entries.col]).astype(np.int64))
        target = torch.sparse_coo_tensor(places, as_tensor(entries.data, name), entries.shape, check_invariants=True)
    target = as_tensor(target, name).cpu()
    _refuse_shape(tuple(target.shape), name)
    if target.layout == torch.strided:
        rows, labels = _binary(target, name).nonzero(as_tuple=True)
    else:
        entries = target.to_sparse_coo().coalesce()
        rows, labels = entries.indices()
        values = entries.values()
        bad_rows = torch.zeros(len(target), dtype=torch.bool)
        bad_rows[rows[(values != 0) & (values != 1)]] = True
        refuse_rows(bad_rows, f"{name} {_NOT_BINARY}")
        rows, labels = rows[values != 0], labels[values != 0]
    starts = torch.searchsorted(rows.contiguous(), torch.arange(len(target) + 1))
    return LabelLists(starts, labels.int().contiguous(), target.shape[1])


def _is_sparse(values: Array) -> bool:
    return hasattr(values, "tocoo") or (isinstance(values, Tensor) and values.layout != torch.strided)


def _refuse_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(f"{name} has shape {shape}, but must be a 0/1 matrix of shape (rows, labels)")
    if shape[1] > MAX_LABELS:
        raise ValueError(f"{name} has {shape[1]:,} labels, and the limit is {MAX_LABELS:,}")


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
