"""Writes a file so that readers see the old one or the whole new one."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def refuse_to_replace(path: str | os.PathLike[str], is_own: Callable[[Path], bool], kind: str) -> None:
    """Raises if `path` holds something other than a file of our own `kind`, such as the user's data or weights."""
    if Path(path).is_file() and Path(path).stat().st_size and not is_own(Path(path)):
        raise ValueError(
            f"{path} is not {kind}, and was left alone. Choose another name, or replace it with --force (force=True "
            "in Python)"
        )


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a temporary path beside `path`, which takes its place only if the block ends without an error."""
    destination = Path(path).resolve()  # Through a link, so that the link survives.
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {destination.parent} does not exist")
    if destination.exists() and not destination.is_file():
        raise OSError(f"cannot write {path}: it exists and is not an ordinary file")
    # The name is cut, so that the longest legal one still has room for the suffix.
    temporary = destination.with_name(f".{destination.name[:50]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        if destination.exists():
            shutil.copymode(destination, temporary)  # A private file stays private.
        temporary.replace(destination)
    finally:
        temporary.unlink(missing_ok=True)
