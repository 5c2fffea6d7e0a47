"""Where a calibration is kept, and whether it belongs to the model at hand."""

import shlex
from argparse import Namespace
from pathlib import Path

import safetensors

from conformal_torch.cli.arguments import DEFAULT_ALPHA
from conformal_torch.core.devices import choose_device, scoring_device
from conformal_torch.core.errors import StaleCalibrationError, warn
from conformal_torch.core.names import calibrated_names, refuse_other_names
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.storage import FORMAT, load
from conformal_torch.methods import flags_of
from conformal_torch.models.text import TextModel, is_hub_name
from conformal_torch.rules.cross_conformal import CrossConformalPredictor
from conformal_torch.weights import fingerprint, staleness

FILE_NAME = "conformal.safetensors"


def calibration_path(arguments: Namespace) -> Path:
    """`--calibration`, or the model's folder. A hub name has no folder, so its file is here and named after it."""
    if arguments.calibration is not None:
        return arguments.calibration / FILE_NAME if arguments.calibration.is_dir() else arguments.calibration
    if arguments.model is None:
        return Path(FILE_NAME)
    if is_hub_name(arguments.model):
        return Path(f"{arguments.model.replace('/', '--')}.{FILE_NAME}")
    return Path(arguments.model, FILE_NAME)


def refuse_to_replace_another_file(path: Path) -> None:
    """`--calibration calibration.jsonl` is an easy slip, and must not cost the rows."""
    if not path.is_file() or not path.stat().st_size:
        return
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            replaceable = (file.metadata() or {}).get("format") == FORMAT
    except safetensors.SafetensorError:
        replaceable = path.suffix == ".safetensors"  # Damaged, and so what calibrating again is for.
    if not replaceable:
        raise ValueError(f"{path} is not a calibration file and was left alone: --calibration names the file to write")


def load_calibrated(arguments: Namespace) -> tuple[Path, Predictor, TextModel | None]:
    """The calibration and, with `--model`, the model that it was checked to belong to. Settles `--alpha`."""
    path = calibration_path(arguments)
    if not path.is_file():
        path = _published(arguments, path)
    predictor = load(path)
    if isinstance(predictor, CrossConformalPredictor):
        raise ValueError(f"{path} is cross-conformal and needs the outputs of every fold's model: use it from Python")
    arguments.alpha = arguments.alpha or predictor.metadata.get("alpha", DEFAULT_ALPHA)
    predictor.to(scoring_device(arguments.device))
    if arguments.model is None:
        if predictor.fingerprint is not None:
            warn(f"{path} belongs to one model's weights, and nothing checks that the saved outputs are that model's")
        return path, predictor, None
    device = choose_device(arguments.device)
    model = TextModel(arguments.model, device, arguments.batch_size, predictor.metadata.get("max_length"))
    refuse_other_names(calibrated_names(predictor), model.names, f"the model {model.name}", in_order=True)
    _check_weights(predictor, model, path, arguments)
    return path, predictor, model


def stale_because(predictor: Predictor, model: TextModel | None) -> str | None:
    """How the weights of `model` are known to differ from those that were calibrated; None if they are not."""
    return None if model is None else staleness(predictor, lambda: fingerprint(model.module))


def _published(arguments: Namespace, missing: Path) -> Path:
    """A hub model's own calibration, where its authors uploaded one."""
    if arguments.calibration is None and arguments.model is not None and is_hub_name(arguments.model):
        from transformers.utils import cached_file

        try:
            return Path(str(cached_file(arguments.model, FILE_NAME)))
        except OSError:
            raise FileNotFoundError(
                f"there is no folder {arguments.model}, no calibration file at {missing}, and none could be fetched "
                f"from the hub. If the name is right, make one with: {_calibrate_command(arguments)}"
            ) from None
    advice = "" if arguments.model or arguments.calibration else "give --model or --calibration, or "
    raise FileNotFoundError(
        f"there is no calibration file at {missing}: {advice}calibrate first, with: {_calibrate_command(arguments)}"
    )


def _check_weights(predictor: Predictor, model: TextModel, path: Path, arguments: Namespace) -> None:
    if predictor.fingerprint is None:
        warn(f"{path} does not say which weights it was made with, so nothing checks that they are {model.name}'s")
    problem = stale_because(predictor, model)
    if problem and not arguments.allow_stale:
        raise StaleCalibrationError(
            f"{path} is stale: {problem}. Recalibrate with: {_calibrate_command(arguments, *flags_of(predictor))} "
            "(or pass --allow-stale, which voids the guarantee)"
        )
    if problem:
        warn(f"{path} is stale: it was made with other weights, so the coverage guarantee does not hold")


def _calibrate_command(arguments: Namespace, *flags: str) -> str:
    words = ["conformal-torch", "calibrate"]
    if arguments.model:
        words += ["--model", arguments.model, "--train", "TRAINING_ROWS"]
    if arguments.calibration:
        words += ["--calibration", str(arguments.calibration)]
    return shlex.join([*words, "--data", "HELD_OUT_ROWS", *flags])
