"""The name of the calibration file, and what it may replace."""

from pathlib import Path

import safetensors

from conformal_torch.core.storage import FILE_NAME as FILE_NAME
from conformal_torch.core.storage import FORMAT


def refuse_to_replace_another_file(path: Path) -> None:
    """Raises if `path` holds something else. `--calibration calibration.jsonl` is an easy slip."""
    if not path.is_file() or not path.stat().st_size:
        return
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            replaceable = (file.metadata() or {}).get("format") == FORMAT
    except safetensors.SafetensorError:
        replaceable = path.suffix == ".safetensors"  # Damaged, and so what calibrating again is for.
    if not replaceable:
        raise ValueError(f"{path} is not a calibration file and was left alone: --calibration names the file to write")
