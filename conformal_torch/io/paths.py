"""Finds a wrong path before the model loads and the run begins, not after."""

import os
from pathlib import Path


def name_of(path: str) -> str:
    """What a message calls an input."""
    return "standard input" if path == "-" else path


def check_source(path: str | None) -> None:
    """Raises unless `path` exists, is standard input, or was not given."""
    if path not in (None, "-") and not os.path.exists(str(path)):
        raise FileNotFoundError(f"there is no file {path}")


def check_destination(path: Path | None, *inputs: str | Path | None) -> None:
    """Raises unless `path` can be written without replacing one of the run's `inputs`."""
    if path is None:
        return
    folder = path.resolve().parent
    if not folder.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {folder} does not exist")
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {folder} is read-only")
    for each in inputs:
        if each is not None and path.exists() and os.path.exists(each) and path.samefile(each):
            raise ValueError(f"cannot write {path}: it is also an input of this command")
