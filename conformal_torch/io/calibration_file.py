"""The calibration that `calibrate` finds in its file's place: what it lends the new one, and where it is kept."""

import shutil
from contextlib import suppress
from pathlib import Path

from conformal_torch.core.atomic import refuse_to_replace, replacing
from conformal_torch.core.console import say
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.storage import FILE_NAME as FILE_NAME
from conformal_torch.core.storage import is_calibration_file, load


def previous_path(path: Path) -> Path:
    """Gives the place of the one earlier calibration."""
    return path.with_name(f"{path.stem[:200]}.previous{path.suffix[:20]}")


def refuse_other_files(path: Path) -> None:
    """Raises if calibrating would replace anything but calibrations, as `--calibration rows.jsonl` would."""
    for each in (path, previous_path(path)):
        refuse_to_replace(each, is_calibration_file, "a calibration file")


def earlier_calibration(path: Path) -> Predictor | None:
    """Loads the calibration at `path`, if there is one that the command can use."""
    if not path.is_file() or not is_calibration_file(path):
        return None
    try:
        earlier = load(path)
    except ValueError as error:
        say(f"starting over: {error}")
        return None
    return None if earlier.needs_several_models else earlier


def calibration_at(path: Path) -> Predictor | None:
    """Loads the calibration at `path`, or gives None if there is none that opens."""
    with suppress(ValueError):
        return load(path) if path.is_file() else None
    return None


def keep_previous(path: Path) -> Path | None:
    """Copies the calibration at `path`, if there is one, to `previous_path`, and gives that."""
    if not path.is_file() or not is_calibration_file(path):
        return None
    with replacing(previous_path(path)) as temporary:
        shutil.copy(path, temporary)
    return previous_path(path)
