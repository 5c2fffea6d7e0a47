"""Opens a data file or a hub data set with the command's reader."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from itertools import accumulate, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from conformal_torch.io.tables import Batch, Table, TableError, open_table

_DATA_OPTIONS = (
    "id_column",
    "text_column",
    "label_column",
    "label_separator",
    "skip_empty_texts",
    "drop_missing_targets",
)


@dataclass
class FileFormat:
    """Needed only where a file is ambiguous, and the error then names the option. See docs/tables.md."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    columns: str | list[str] | None = None


def expanded(path: str) -> Path:
    """Expands `~` and environment variables, so that a config need not know where the data is."""
    return Path(os.path.expandvars(path)).expanduser()


class OtherColumns:
    """Collects as text, batch by batch, all columns of a table but those that are `used`."""

    def __init__(self, table: Table, used: Iterable[str]) -> None:
        # A name that stands twice cannot be asked for, and so belongs to no column that anything reads.
        counts, taken = Counter(table.columns), set(used)
        self._cells: dict[str, list[str]] = {name: [] for name in counts if counts[name] == 1 and name not in taken}

    def add(self, batch: Batch) -> None:
        for name, cells in batch.written(list(self._cells)).items() if self._cells else ():
            self._cells[name] += cells

    def take(self, rows: Sequence[int]) -> dict[str, Sequence[Any]]:
        return {name: [cells[row] for row in rows] for name, cells in self._cells.items()}


@contextmanager
def open_file(path: str, file_format: FileFormat | None) -> Iterator[Table]:
    """Opens a table, whose errors then name the flags of a training."""
    found = expanded(path)
    if not found.exists():
        advice = ": set the environment variable in that path, or pass --data.path FILE" if "$" in str(found) else ""
        raise ValueError(f"there is no data file at {found}{advice}")
    try:
        with open_table(found, **asdict(file_format or FileFormat())) as table:
            yield table
    except TableError as error:
        raise TableError(_with_our_flags(str(error))) from error


@contextmanager
def open_hub(name: str, config: str | None = None) -> Iterator[tuple[Table, dict[str, range]]]:
    """Gives all splits of a `datasets` hub name or folder as one table, and the rows of each split."""
    import datasets  # Slow to import, and only needed here.

    try:
        splits = datasets.load_dataset(name, config)
    except ValueError as error:
        if "config" not in str(error).lower():
            raise
        raise ValueError(f"{name}: {error}\nName the config with --data.hub_config") from None
    ends = list(accumulate(map(len, splits.values()), initial=0))
    with TemporaryDirectory() as folder:
        # The file's metadata keeps the names of a `ClassLabel`.
        path = Path(folder, f"{Path(name).name}.parquet")
        datasets.concatenate_datasets(list(splits.values())).to_parquet(path)
        with open_file(str(path), None) as table:
            yield table, {split: range(*bounds) for split, bounds in zip(splits, pairwise(ends), strict=True)}


def _with_our_flags(message: str) -> str:
    """The reader's advice names the command's flags, which are spelt differently here."""
    flags = {field.name: f"--data.format.{field.name}" for field in fields(FileFormat)}
    flags |= {name: f"--data.{name}" for name in _DATA_OPTIONS}
    return re.sub(r"--([a-z-]+)", lambda flag: flags.get(flag[1].replace("-", "_"), flag[0]), message)
