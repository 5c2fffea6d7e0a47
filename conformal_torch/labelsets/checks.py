"""Checks a multi-label classifier's outputs, labels and label names."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_tensor, refuse_rows
from conformal_torch.labelsets.probability_check import are_probabilities

MAX_LABELS = 10_000_000
_DROP_ADVICE = "fill them in, or create the score or the rule with drop_missing=True to leave such rows out"
_ROWS_THAT_SHOW_SIGNS = 20


class Labels(NamedTuple):
    """The true labels of a batch, on the CPU."""

    on: Tensor
    """Contiguous bool `[B, c]`. An unknown label is off."""
    unknown: Tensor | None
    """bool `[B]`: the rows with an unknown label. It is None if there are none."""

    def mask(self, values: Tensor, fill: float = math.nan) -> Tensor:
        """Gives `values` `[B, ...]` with `fill` in the rows that have an unknown label."""
        if self.unknown is None:
            return values
        return values.masked_fill(self.unknown.to(values.device).reshape(-1, *[1] * (values.ndim - 1)), fill)


class LabelLists(NamedTuple):
    """A 0/1 matrix by rows: row `r` has the ascending int32 `labels[starts[r] : starts[r + 1]]`."""

    starts: Tensor
    labels: Tensor
    n_labels: int
    unknown: Tensor | None = None
    """bool `[n]`: the rows of the given matrix that were left out for an unknown label, or None if none was."""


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


def output_values(preds: Tensor, n_labels: int, inputs: str | None, *, copy: bool = False) -> np.ndarray:
    """Returns logits or probabilities as contiguous float32 or float64 `[B, c]`, losing no precision.

    With `inputs` None they are taken as logits, unless they are plainly probabilities.
    """
    preds = _matrix(preds, "preds", n_labels)
    if preds.layout != torch.strided:
        raise ValueError("preds is sparse, but must be dense, with an output for every label")
    given = preds.dtype
    dtype = torch.float32 if given.is_floating_point and given.itemsize <= 4 else torch.float64
    is_shared = preds.is_cpu and given == dtype
    values = (preds if is_shared else preds.to("cpu", dtype)).numpy()
    # NumPy copies, because it asks for huge pages, which fill several times faster.
    values = values.copy() if copy and is_shared else np.ascontiguousarray(values)
    if values.size == 0:
        return values
    smallest = values.item(values.argmin())  # Like min, it finds any NaN, but it starts several times sooner.
    if math.isnan(smallest):
        refuse_rows(preds.isnan(), "preds has NaN")
    if inputs == "probabilities" and not 0 <= smallest <= values.max() <= 1:
        refuse_rows((preds < 0) | (preds > 1), "probabilities are outside [0, 1]", 'for logits use inputs="logits"')
    if inputs is None and 0 <= smallest <= values.max() <= 1 and are_probabilities(values):
        raise ValueError(
            f"preds look like probabilities, since all {values.size:,} values lie between 0 and 1, but logits are "
            'expected: pass the outputs from before the sigmoid, or calibrate with inputs="probabilities". '
            'If they are logits, say so with inputs="logits"'
        )
    return values


def checked_labels(target: Array, rows: int, n_labels: int, *, drop_missing: bool) -> Labels:
    """Checks 0/1 labels `[rows, n_labels]`, dense or sparse. NaN, −1 and −100 pass only with `drop_missing`."""
    target = _matrix(dense_or_coo(target, "target"), "target", n_labels)
    if target.shape[0] != rows:
        raise ValueError(f"target has shape {tuple(target.shape)}, but preds has shape {(rows, n_labels)}")
    on, unknown = _ones(target, "target", drop_missing)
    if not target.is_sparse:
        return Labels(on.contiguous(), unknown)
    dense = torch.zeros(rows, n_labels, dtype=torch.bool, device="cpu")
    dense[tuple(target.indices()[:, on])] = True
    return Labels(dense, unknown)


def checked_target(target: Array, rows: int, n_labels: int) -> Tensor:
    """Returns 0/1 labels, dense or sparse, as contiguous bool `[rows, n_labels]` on the CPU. All must be known."""
    return checked_labels(target, rows, n_labels, drop_missing=False).on


def label_lists(target: Array, name: str = "target", *, drop_missing: bool = False) -> LabelLists:
    """Lists 0/1 labels `[n, c]`, dense or sparse (torch or SciPy), without ever making a sparse matrix dense.

    With `drop_missing`, rows with an unknown label are left out.
    """
    target = dense_or_coo(target, name)
    if target.ndim != 2 or target.shape[1] == 0:
        raise ValueError(f"{name} has shape {tuple(target.shape)}, but must be a 0/1 matrix of shape (rows, labels)")
    if target.shape[1] > MAX_LABELS:
        raise ValueError(f"{name} has {target.shape[1]:,} labels, and the limit is {MAX_LABELS:,}")
    on, unknown = _ones(target, name, drop_missing)
    rows, labels = target.indices()[:, on] if target.is_sparse else on.nonzero(as_tuple=True)
    kept = torch.arange(len(target) + 1, device="cpu")
    if unknown is not None:
        if unknown.all():
            raise ValueError(f"every row of {name} has an unknown label, so none is left to learn from")
        rows, labels = rows[~unknown[rows]], labels[~unknown[rows]]
        kept = torch.cat([kept[:-1][~unknown], kept[-1:]])
    return LabelLists(torch.searchsorted(rows.contiguous(), kept), labels.int().contiguous(), target.shape[1], unknown)


def dense_or_coo(values: Array, name: str) -> Tensor:
    """Returns a tensor on the CPU. Every sparse layout of torch and SciPy becomes COO, with no place listed twice."""
    if hasattr(values, "tocoo"):
        entries = values.tocoo()
        if entries.ndim != 2:
            raise ValueError(f"{name} has shape {entries.shape}, but must be a matrix")
        places = torch.from_numpy(np.stack([entries.row, entries.col]).astype(np.int64))
        data = as_tensor(entries.data, name)
        values = torch.sparse_coo_tensor(places, data, entries.shape, device="cpu", check_invariants=True)
    tensor = as_tensor(values, name).cpu()
    if tensor.layout == torch.strided:
        return tensor
    return tensor.to_dense() if tensor.dense_dim() else tensor.to_sparse_coo().coalesce()


def _ones(target: Tensor, name: str, drop_missing: bool) -> tuple[Tensor, Tensor | None]:
    """Marks which values are ones (of a sparse matrix, which stored values), and which rows have an unknown label."""
    values = target.values() if target.is_sparse else target
    if values.dtype == torch.bool:
        return values, None
    ones = values == 1
    if ones.equal(values.bool()):
        return ones, None
    odd = ~ones & (values != 0)

    def rows_with(marked: Tensor) -> Tensor:
        if not target.is_sparse:
            return marked.any(dim=1)
        return target.indices()[0, marked].bincount(minlength=len(target)) > 0

    values = values if values.dtype.is_signed else values.long()  # Else 255 would equal −1.
    minus_ones = values == -1
    unknown = values.isnan() | minus_ones | (values == -100)
    refuse_rows(rows_with(odd & ~unknown), f"{name} has values other than 0 and 1")
    only_signs = not target.is_sparse and bool((ones | minus_ones).all())
    if only_signs and (rows_with(ones) & rows_with(minus_ones)).sum() >= _ROWS_THAT_SHOW_SIGNS:
        raise ValueError(f"{name} has only 1 and -1, but -1 means unknown: if it means no here, pass {name} > 0")
    if not drop_missing:
        refuse_rows(
            rows_with(unknown), f"{name} has unknown labels (NaN, -1 or -100) in place of 0 and 1", _DROP_ADVICE
        )
    return ones, rows_with(unknown)


def _matrix(values: Tensor, name: str, n_labels: int) -> Tensor:
    shape = values.shape
    if shape == (0,):  # An empty list has no second dimension to show.
        return values.reshape(0, n_labels)
    if len(shape) != 2:
        raise ValueError(f"{name} has shape {tuple(shape)}, but must have shape (rows, {n_labels})")
    if shape[1] != n_labels:
        raise ValueError(f"{name} has shape {tuple(shape)}, but the score was fitted on {n_labels} labels")
    return values
