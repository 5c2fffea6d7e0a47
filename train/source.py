"""Opens a data file or a hub data set with the command's reader."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from tempfile import TemporaryDirectory

from conformal_torch.io.tables import Table, TableError, open_table

_COLUMN_OPTIONS = ("id_column", "text_column", "label_column", "label_separator")


@dataclass
class FileFormat:
    """Needed only where a file is ambiguous, and the error then names the option. See docs/formats.md."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    header_row: int | None = None


@contextmanager
def open_file(path: str, file_format: FileFormat | None) -> Iterator[Table]:
    """Expands `~` and environment variables in `path`, so that a config need not know where the data is."""
    found = Path(os.path.expandvars(path)).expanduser()
    if not found.is_file():
        advice = ": set the environment variable in that path, or pass --data.path FILE" if "$" in str(found) else ""
        raise ValueError(f"there is no data file at {found}{advice}")
    try:
        with open_table(found, **asdict(file_format or FileFormat())) as table:
            yield table
    except TableError as error:
        raise TableError(_with_our_flags(str(error))) from error


@contextmanager
def open_hub(name: str) -> Iterator[Table]:
    """All splits of a `datasets` hub name or folder as one table, since the rows are dealt afresh."""
    import datasets  # Slow to import, and only needed here.

    with TemporaryDirectory() as folder:
        path = Path(folder, f"{Path(name).name}.parquet")
        datasets.concatenate_datasets(list(datasets.load_dataset(name).values())).to_parquet(path)
        with open_file(str(path), None) as table:
            yield table


def _with_our_flags(message: str) -> str:
    """The reader's advice names the command's flags, which are spelt differently here."""
    flags = {field.name: f"--data.format.{field.name}" for field in fields(FileFormat)}
    flags |= {name: f"--data.{name}" for name in _COLUMN_OPTIONS}
    return re.sub(r"--([a-z-]+)", lambda flag: flags.get(flag[1].replace("-", "_"), flag[0]), message)
