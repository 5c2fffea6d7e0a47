"""Ties a calibration to the weights that it was made with."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from conformal_torch.core.errors import StaleCalibrationError
from conformal_torch.core.predictor import Predictor

__all__ = ["check_weights", "record_weights"]

# These two sizes are part of the stored format.
_SAMPLED_VALUES = 1024
_BLOCK = 1024
_PARAMETER, _BUFFER = "p:", "b:"


def record_weights(predictor: Predictor, model: nn.Module) -> Predictor:
    """Stores the fingerprint of `model` in `predictor`, and returns it. Call it after `calibrate`, which clears it.

    The fingerprint covers every value of the parameters and persistent buffers. It does not depend on their names or
    device, or on wrappers such as `torch.compile`, DDP or a LightningModule.

    >>> import conformal_torch as ct
    >>> model = nn.Linear(4, 2)
    >>> predictor = ct.ConformalPredictor(ct.InteractionScore(mu=torch.zeros(2, 2))).calibrate_scores(torch.rand(20))
    >>> predictor = record_weights(predictor, model)
    >>> check_weights(predictor, nn.Sequential(model))
    >>> check_weights(predictor, nn.Linear(4, 2))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    conformal_torch.core.errors.StaleCalibrationError: the calibration was made with other weights: 2 of the ...
    """
    predictor.fingerprint = fingerprint(model)
    return predictor


def check_weights(predictor: Predictor, model: nn.Module) -> None:
    """Raises `StaleCalibrationError` unless `model` has the weights that were recorded.

    A predictor with no fingerprint passes. Casting to a wider dtype keeps every value and passes; rounding to a
    narrower one moves the outputs and does not. Buffers may be added or dropped, as exporting does, but not changed.
    """
    if problem := staleness(predictor, lambda: fingerprint(model)):
        raise StaleCalibrationError(
            f"{problem}. Calibrate again with these weights, then call record_weights(predictor, model)."
        )


def staleness(predictor: Predictor, weights: Callable[[], list[str]]) -> str | None:
    """Why `predictor` does not belong to these `weights`; None if it does, or has no fingerprint to compare."""
    problem = None if predictor.fingerprint is None else _difference(predictor.fingerprint, weights())
    return problem and f"the calibration was made with other weights: {problem}"


def fingerprint(model: nn.Module) -> list[str]:
    """One short digest per tensor, sorted. With `DTensor` weights, every rank must call it."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, got a {type(model).__name__}")
    # A set, because saving and loading may turn tied parameters into equal copies.
    parameters = {_PARAMETER + _digest(tensor) for tensor in model.parameters() if not nn.parameter.is_lazy(tensor)}
    buffers = [_BUFFER + _digest(tensor) for tensor in _persistent_buffers(model)]
    return sorted([*parameters, *buffers])


def _difference(recorded: list[str], current: list[str]) -> str | None:
    """How two fingerprints differ, in words; None if they belong to the same weights."""
    gone, new = Counter(recorded) - Counter(current), Counter(current) - Counter(recorded)
    if gone and new:
        return (
            f"{new.total()} of the model's {len(current)} tensors differ "
            "(training, averaging and rounding to a lower precision all change them)"
        )
    if lacking := sum(digest.startswith(_PARAMETER) for digest in gone):
        return f"the model lacks {lacking} of the parameters that were calibrated"
    if added := sum(digest.startswith(_PARAMETER) for digest in new):
        return f"{added} of the model's parameters were not there at calibration"
    return None


def _persistent_buffers(model: nn.Module) -> Iterator[Tensor]:
    # The others are caches, which a reload builds afresh.
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set and not nn.parameter.is_lazy(buffer):
                yield buffer


def _digest(tensor: Tensor) -> str:
    """Sums of blocks notice edits, a sample notices most reordering, and neither copies the tensor off its device."""
    bits = _bits(tensor)
    whole = len(bits) - len(bits) % _BLOCK
    # Integer sums wrap around exactly, in any order, so every device agrees.
    sums = bits[:whole].view(-1, _BLOCK).sum(dim=1, dtype=torch.int32)
    sample = bits[:whole][:: whole // _SAMPLED_VALUES | 1]
    summary = torch.cat([sums, sample, bits[whole:]]).cpu().numpy().astype("<i4")
    return hashlib.blake2b(str(list(tensor.shape)).encode() + summary.tobytes(), digest_size=8).hexdigest()


def _bits(tensor: Tensor) -> Tensor:
    """The values as flat int32 bit patterns: of float32 where that holds them exactly, else of float64."""
    if tensor.is_meta:
        raise ValueError("the model has weights on the meta device, which hold no values: load it fully first")
    values = tensor.full_tensor().detach() if hasattr(tensor, "full_tensor") else tensor.detach()
    values = values.dequantize() if values.is_quantized else values.to_dense()
    values = (torch.view_as_real(values) if values.is_complex() else values).flatten()
    narrow = values.float()
    if values.dtype == torch.float64 and not torch.equal(narrow.double(), values):
        return values.contiguous().view(torch.int32)
    return narrow.contiguous().view(torch.int32)
