"""Finds a calibration, and checks that it belongs to the model at hand."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import torch

from conformal_torch import methods
from conformal_torch.core.devices import choose_device, scoring_device
from conformal_torch.core.errors import StaleCalibrationError, warn
from conformal_torch.core.names import refuse_other_names
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.storage import FILE_NAME, load
from conformal_torch.models.loading import is_hub_name
from conformal_torch.models.regressor import TableModel, is_regressor_folder
from conformal_torch.models.text import TextModel
from conformal_torch.weights import fingerprint, staleness


@dataclass(frozen=True)
class ModelOptions:
    """Which model and calibration to load. Each field is the command's flag of the same name."""

    model: str | None = None
    calibration: Path | None = None
    device: str | None = None
    batch_size: int = 32
    allow_stale: bool = False


@dataclass(frozen=True)
class Calibrated:
    """A calibration and, unless the outputs are saved ones, the model that it was checked against."""

    path: Path
    predictor: Predictor
    model: TextModel | TableModel | None = None
    is_stale: bool = False


def load_model(name: str, device: torch.device, batch_size: int, max_length: int | None) -> TextModel | TableModel:
    """Loads what `--model` names: a transformers model, or the regressor that `train/` exports."""
    if not is_regressor_folder(name):
        return TextModel(name, device, batch_size, max_length)
    if max_length is not None:
        raise ValueError(f"--max-length is for texts, but {name} is a regressor for tables")
    return TableModel(name, device)


def calibration_path(calibration: Path | None, model: str | None) -> Path:
    """Gives the named file, or that in the model's folder. A hub model has no folder, so its file is here."""
    if calibration is not None:
        return calibration / FILE_NAME if calibration.is_dir() else calibration
    if model is None:
        return Path(FILE_NAME)
    return Path(f"{model.replace('/', '--')}.{FILE_NAME}") if is_hub_name(model) else Path(model, FILE_NAME)


def load_calibrated(options: ModelOptions) -> Calibrated:
    """Loads the calibration and the model, and raises if they do not belong together."""
    path = calibration_path(options.calibration, options.model)
    if not path.is_file():
        path = _published(options, path)
    predictor = load(path).to(scoring_device(options.device))
    if predictor.needs_several_models:
        raise ValueError(f"{path} is cross-conformal and needs the outputs of every fold's model: use it from Python")
    if options.model is None:
        _name_exported_features(predictor, path.parent)
        if predictor.fingerprint is not None:
            warn(f"{path} belongs to one model's weights, and nothing checks that the saved outputs are that model's")
        return Calibrated(path, predictor)
    model = load_model(options.model, choose_device(options.device), options.batch_size, predictor.usage.max_length)
    refuse_other_names(predictor.output_names, model.names, f"the model {model.name}", in_order=True)
    if predictor.fingerprint is None:
        warn(f"{path} does not say which weights it was made with, so nothing checks that they are {model.name}'s")
    problem = staleness(predictor, lambda: fingerprint(model.module, model.tokenizer))
    if problem and not options.allow_stale:
        command = _calibrate_command(options, *methods.command_flags(predictor))
        raise StaleCalibrationError(
            f"{path} is stale: {problem}. Recalibrate with: {command} "
            "(or pass --allow-stale, which voids the guarantee)"
        )
    if problem:
        warn(f"{path} is stale: {problem}, so the coverage guarantee does not hold")
    return Calibrated(path, predictor, model, bool(problem))


def _name_exported_features(predictor: Predictor, folder: Path) -> None:
    """Lets a regressor that version 0.2 exported read its own splits. Only its config has the features' names."""
    if predictor.fingerprint is None or predictor.feature_names or not is_regressor_folder(str(folder)):
        return
    model = TableModel(str(folder), torch.device("cpu"))
    if predictor.score.needs_features is not False and not staleness(predictor, lambda: fingerprint(model.module)):
        # With a capital, a name matches feature_x but not the raw column x, which holds other values.
        predictor.feature_names = [f"Feature_{name}" for name in model.input_names]


def _published(options: ModelOptions, missing: Path) -> Path:
    """Fetches a hub model's own calibration, where its authors uploaded one."""
    if options.calibration is None and options.model is not None and is_hub_name(options.model):
        from transformers.utils import cached_file

        try:
            return Path(str(cached_file(options.model, FILE_NAME)))
        except OSError:
            raise FileNotFoundError(
                f"there is no folder {options.model}, no calibration file at {missing}, and none could be fetched "
                f"from the hub. If the name is right, make one with: {_calibrate_command(options)}"
            ) from None
    advice = "" if options.model or options.calibration else "give --model or --calibration, or "
    raise FileNotFoundError(
        f"there is no calibration file at {missing}: {advice}calibrate first, with: {_calibrate_command(options)}"
    )


def _calibrate_command(options: ModelOptions, *flags: str) -> str:
    words = ["conformal-torch", "calibrate"]
    if options.model:
        words += ["--model", options.model, "--train", "TRAINING_ROWS"]
    if options.calibration:
        words += ["--calibration", str(options.calibration)]
    return shlex.join([*words, "--data", "HELD_OUT_ROWS", *flags])
