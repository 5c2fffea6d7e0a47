"""Writes a run's files, and replaces only those that a run wrote."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from conformal_torch.core.atomic import replacing
from conformal_torch.core.storage import FILE_NAME, is_calibration_file

RESULTS = "results.json"
CALIBRATION = f"model/{FILE_NAME}"
_RECORD = ".run-files.json"
_CONFIG_HEADER = b"# pytorch_lightning=="


class RunFolder:
    """The Trainer's root folder. It keeps a digest of each file that a run wrote, so that a user's own is known."""

    def __init__(self, path: str | Path, force: bool = False) -> None:
        self.path, self.force = Path(path), force

    def check(self, names: Iterable[str], source: Path | None = None) -> None:
        """Raises if writing these files would replace the run's data `source`, or a file that no run wrote."""
        record = self._record()
        for name in names:
            if not (path := self.path / name).exists():
                continue
            if source is not None and path.samefile(source):
                raise ValueError(
                    f"this run would replace its own data, {path}: choose another --trainer.default_root_dir"
                )
            if path.is_dir() or not (self.force or self._is_own(name, record)):
                raise self._refusal(path)

    def check_config(self, path: Path) -> None:
        """Raises unless Lightning may save the run's settings as `path`."""
        if path.is_file() and not self.force and not path.read_bytes().startswith(_CONFIG_HEADER):
            raise self._refusal(path)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Gives an empty folder, whose files move into the run's once all of them are written."""
        self.path.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self.path, prefix=".export.") as temporary:
            yield Path(temporary)
            files = {
                file.relative_to(temporary).as_posix(): file for file in Path(temporary).rglob("*") if file.is_file()
            }
            self.check(files)
            record = self._record()
            # Recorded first, and beside the old digest, so that an interrupted move leaves only files that are known.
            record |= {name: [_digest(file), *record.get(name, [])[:1]] for name, file in files.items()}
            with replacing(self.path / _RECORD) as new:
                new.write_text(json.dumps(record), encoding="utf-8")
            if "model/config.json" in files:  # An earlier run's calibration and figures belong to other weights.
                self.check([CALIBRATION, RESULTS])
                for name in CALIBRATION, RESULTS:
                    (self.path / name).unlink(missing_ok=True)
            for name, file in files.items():
                (self.path / name).parent.mkdir(exist_ok=True)
                file.replace(self.path / name)

    def _is_own(self, name: str, record: dict[str, list[str]]) -> bool:
        path = self.path / name
        return is_calibration_file(path) if name == CALIBRATION else _digest(path) in record.get(name, ())

    def _record(self) -> dict[str, list[str]]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / _RECORD).read_bytes()))
        # Version 0.2 kept no record, so its results vouch for the files that are no newer.
        with suppress(OSError, ValueError, TypeError, KeyError):
            results = self.path / RESULTS
            if {"train", "calibration"} <= set(json.loads(results.read_bytes())["rows"]):
                files = [results, *self.path.glob("model/*"), *self.path.glob("splits/*")]
                older = (file for file in files if file.is_file() and file.stat().st_mtime <= results.stat().st_mtime)
                return {file.relative_to(self.path).as_posix(): [_digest(file)] for file in older}
        return {}

    def _refusal(self, path: Path) -> ValueError:
        return ValueError(
            f"{path} was not written by a run, or was changed since, and is left alone. Choose another "
            "--trainer.default_root_dir, or replace it with --force"
        )


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
