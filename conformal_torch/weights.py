"""Ties a calibration to the weights that it was made with."""

import hashlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from conformal_torch.core.errors import StaleCalibrationError
from conformal_torch.core.predictor import Predictor

__all__ = ["check_weights", "record_weights"]

# These two sizes are part of the stored format.
_SAMPLED_VALUES = 1024
_BLOCK = 1024
_PARAMETER, _BUFFER, _TOKENIZER = "p:", "b:", "t:"
_UNSEEN = "?:unseen"
_UNSEEN_CAUSE = "some of its weights cannot be seen, because they are partitioned among the ranks, as under ZeRO-3"
# Part of the stored format too. It shows how a tokenizer treats case, accents, digits, signs, spaces and scripts.
_PROBE = (
    "The Café's NAÏVE e-mail, 12,345.67 km² (déjà vu)!  unbelievably\tﬁne\n日本語 Привет مرحبا 🙂 @x #y https://a.b/c"
)
_PROBED_TOKENS = 2000

_recent: weakref.WeakKeyDictionary[nn.Module, tuple[list[Any], list[str]]] = weakref.WeakKeyDictionary()


def record_weights(predictor: Predictor, model: nn.Module, tokenizer: Any = None) -> Predictor:
    """Stores the fingerprint of `model` in `predictor`, and returns it. Call it after `calibrate`, which clears it.

    The fingerprint covers every value of the parameters and persistent buffers. It does not depend on their names or
    device, or on wrappers such as `torch.compile`, DDP or a LightningModule. With a transformers `tokenizer`, it also
    covers the vocabulary and how texts are split.

    >>> import conformal_torch as ct
    >>> model = nn.Linear(4, 2)
    >>> predictor = ct.ConformalPredictor(ct.InteractionScore(mu=torch.zeros(2, 2))).calibrate_scores(torch.rand(20))
    >>> predictor = record_weights(predictor, model)
    >>> check_weights(predictor, nn.Sequential(model))
    >>> check_weights(predictor, nn.Linear(4, 2))  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    conformal_torch.core.errors.StaleCalibrationError: the calibration was made with other weights: 2 of the ...
    """
    if _UNSEEN in (found := fingerprint(model, tokenizer)):
        raise ValueError(f"cannot record this model: {_UNSEEN_CAUSE}. Gather them, or load the saved model")
    predictor.fingerprint = found
    return predictor


def check_weights(predictor: Predictor, model: nn.Module, tokenizer: Any = None) -> None:
    """Raises `StaleCalibrationError` unless `model`, and `tokenizer` if it is given, are those that were recorded.

    A predictor with no fingerprint passes. Casting to a wider dtype keeps every value and passes; rounding to a
    narrower one moves the outputs and does not. Buffers may be added or dropped, as exporting does, but not changed.
    """
    if problem := staleness(predictor, lambda: fingerprint(model, tokenizer)):
        raise StaleCalibrationError(
            f"{problem}. Calibrate again with these weights, then call record_weights(predictor, model)."
        )


def staleness(predictor: Predictor, weights: Callable[[], list[str]]) -> str | None:
    """Says why `predictor` does not belong to these `weights`. None means that it does, or has no fingerprint."""
    if predictor.fingerprint is None:
        return None
    both = predictor.fingerprint, weights()
    if any(_UNSEEN in digests for digests in both):
        return f"nothing shows that the calibration belongs to this model: {_UNSEEN_CAUSE}"
    if problem := _difference(*([each for each in digests if not each.startswith(_TOKENIZER)] for digests in both)):
        return f"the calibration was made with other weights: {problem}"
    if len({each for each in chain(*both) if each.startswith(_TOKENIZER)}) > 1:
        return "the calibration was made with another tokenizer, which splits texts differently"
    return None


def fingerprint(model: nn.Module, tokenizer: Any = None) -> list[str]:
    """Gives one short digest for each tensor, sorted. With `DTensor` weights, every rank must call it."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, got a {type(model).__name__}")
    named = [(name, tensor) for name, tensor in model.named_parameters() if not nn.parameter.is_lazy(tensor)]
    # A set, because saving and loading may turn tied parameters into equal copies.
    parameters = {_UNSEEN if _is_partitioned(name, tensor) else parameter_digest(tensor) for name, tensor in named}
    buffers = [_BUFFER + _digest(tensor) for tensor in _persistent_buffers(model)]
    return sorted([*parameters, *buffers, *([] if tokenizer is None else [_tokenizer_digest(tokenizer)])])


def recent_fingerprint(model: nn.Module) -> list[str]:
    """Gives `fingerprint`, and computes it again only after a tensor was replaced or written to."""
    tensors = [each for each in chain(model.parameters(), model.buffers()) if not nn.parameter.is_lazy(each)]
    stamp = list(map(_stamp, tensors))
    if model not in _recent or _recent[model][0] != stamp:
        _recent[model] = stamp, fingerprint(model)
    return _recent[model][1]


def parameter_digest(parameter: Tensor) -> str:
    """Gives one parameter's entry in a fingerprint."""
    return _PARAMETER + _digest(parameter)


def _stamp(tensor: Tensor) -> tuple[Any, ...]:
    # Writes through `.data` leave the version alone, so on the CPU, where it is cheap, a value is read as well.
    readable = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
    value = tensor.detach()[(-1,) * tensor.ndim].item() if readable and tensor.numel() else None
    return id(tensor), tensor.dtype, None if tensor.is_inference() else tensor._version, value


def _is_partitioned(name: str, parameter: Tensor) -> bool:
    is_empty = parameter.shape == (0,)  # What DeepSpeed and FSDP leave in a parameter's place.
    return is_empty and (hasattr(parameter, "ds_id") or name.rpartition(".")[2].startswith(("weight", "bias")))


def _tokenizer_digest(tokenizer: Any) -> str:
    """Digests what the tokenizer does and not its files, which another release of transformers writes differently."""
    vocabulary = sorted(tokenizer.get_vocab().items())
    words = [token for token, _ in vocabulary[:: len(vocabulary) // _PROBED_TOKENS + 1] if token.isascii()]
    # A small vocabulary reads all of `_PROBE` as unknown, so its own words are tried in capitals and accented too.
    changed = [form for word in words for form in (word.upper(), f"{word}\u0301")]
    split = tokenizer([_PROBE, *words, *changed, "".join(words[::20])], verbose=False)["input_ids"]
    described = ascii((vocabulary, split, tokenizer.truncation_side))
    return _TOKENIZER + hashlib.blake2b(described.encode(), digest_size=8).hexdigest()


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
