"""Brings the callback's state back from the processes of `ddp_spawn` and `ddp_fork`."""

import shutil
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch

from conformal_torch.core.atomic import replacing


class SpawnedState:
    """A private file through which spawned or forked ranks return state. Lightning sends back only the weights."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir(), f"conformal_torch-{uuid.uuid4().hex}", "state.pt")
        self._seen: tuple[int, int] | None = None
        weakref.finalize(self, shutil.rmtree, self._path.parent, ignore_errors=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SpawnedState":
        return SpawnedState()  # A copied callback runs its own trainings.

    def write(self, state: dict[str, Any]) -> None:
        """Leaves `state` for the parent, or for the ranks of its next run."""
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        with replacing(self._path) as temporary, temporary.open("wb") as file:
            torch.save(state, file)

    def news(self) -> dict[str, Any] | None:
        """The state that was left, unless this process has seen it. The file stays, as other ranks may need it."""
        if not self._path.exists() or self._stamp() == self._seen:
            return None
        self._seen = self._stamp()
        return torch.load(self._path, weights_only=True)

    def _stamp(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_ino, status.st_mtime_ns
