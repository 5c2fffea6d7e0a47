"""Runs a PyTorch model as it was run for the calibration, and gives its regions."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from conformal_torch.core.errors import StaleCalibrationError
from conformal_torch.core.inputs import Array
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.region import Region
from conformal_torch.core.trust import trusting_outputs
from conformal_torch.models.forward_outputs import refusing_changed_outputs
from conformal_torch.weights import recent_fingerprint, staleness

_RegionT = TypeVar("_RegionT", bound=Region)


def run_model(
    predictor: Predictor[_RegionT],
    model: nn.Module,
    *inputs: Any,
    alpha: float | None = None,
    features: Array | None = None,
    groups: Array | None = None,
    non_empty: bool = False,
) -> _RegionT:
    """Gives the regions of `model(*inputs)`, run in evaluation mode, without gradients and on the model's device.

    It raises `StaleCalibrationError` if the calibration has the fingerprint of other weights, and leaves the model's
    modes as they were. One dict, such as a tokenizer's result, is passed as keywords if the model
    takes them. The model returns a tensor, a transformers output, or a dict with `preds` and perhaps `features`.

    >>> import conformal_torch as ct
    >>> model = nn.Sequential(nn.Linear(4, 2), nn.Dropout(0.5))
    >>> predictor = ct.ConformalPredictor(ct.InteractionScore(mu=torch.zeros(2, 2))).calibrate_scores(torch.rand(20))
    >>> len(run_model(predictor, model, torch.randn(3, 4))), model.training
    (3, True)
    """
    if not isinstance(predictor, Predictor) or not isinstance(model, nn.Module):
        raise ValueError("run_model takes a calibrated predictor, then a torch.nn.Module, then the model's inputs")
    if problem := staleness(predictor, lambda: recent_fingerprint(model)):
        raise StaleCalibrationError(f"{problem}. Calibrate these weights, or load those that were calibrated")
    if (parameter := next(model.parameters(), None)) is not None:
        inputs = tuple(_moved(each, parameter) for each in inputs)
    modes = {part: part.training for part in model.modules()}
    try:
        with torch.no_grad(), refusing_changed_outputs(predictor, model) as served:
            as_keywords = len(inputs) == 1 and isinstance(inputs[0], Mapping) and _takes(model, inputs[0])
            outputs = model.eval()(**inputs[0]) if as_keywords else model.eval()(*inputs)
            served.append(outputs)
    finally:
        for part, training in modes.items():
            part.training = training
    if features is None and isinstance(outputs, Mapping):
        features = outputs.get("features")
    with trusting_outputs():
        return predictor.predict(outputs, alpha=alpha, features=features, groups=groups, non_empty=non_empty)


def _moved(value: Any, like: Tensor) -> Any:
    if isinstance(value, Mapping):
        return {key: _moved(item, like) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        value = torch.tensor(value, dtype=like.dtype if value.dtype.kind == "f" else None, device=like.device)
    return value.to(like.device) if isinstance(value, Tensor) else value


def _takes(model: nn.Module, keywords: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(**keywords)
    except (TypeError, ValueError):
        return False
    return True
