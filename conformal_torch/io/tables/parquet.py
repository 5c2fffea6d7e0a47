"""Reads Parquet, a few pages at a time."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from conformal_torch.io.tables.arrow import numbers_of
from conformal_torch.io.tables.cells import Unreadable, as_text
from conformal_torch.io.tables.errors import TableError, listed, refusing
from conformal_torch.io.tables.limits import (
    BATCH_CHARACTERS,
    HEAD_ROWS,
    MAX_ROW_CHARACTERS,
    check_columns,
    row_too_long,
)
from conformal_torch.io.tables.parquet_metadata import class_names, pandas_index
from conformal_torch.io.tables.raw_table import Block, RawTable

_SUFFIXES = (".parquet", ".parq", ".pq")
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


def _values(array: pa.Array) -> list[Any]:
    """A value that Python cannot hold, such as a date beyond the year 9999, is refused only where it is used."""
    try:
        values = list(array.to_pylist())
        return [pairs and dict(pairs) for pairs in values] if pa.types.is_map(array.type) else values
    except (OverflowError, ValueError, TypeError, LookupError) as error:
        if len(array) == 1:
            return [Unreadable(f"a {array.type} value that cannot be read ({error})")]
        return [value for row in range(len(array)) for value in _values(array.slice(row, 1))]


class _ArrowBlock(Block):
    """Rows of one part. A column that the part does not store is a Python sequence."""

    def __init__(self, columns: list[Any], rows: int, first: int) -> None:
        self.numbers = range(first, first + rows)
        self._columns = columns

    def cells(self, columns: Sequence[int]) -> list[Any]:
        arrays = [self._columns[column] for column in columns]
        values = [_values(array) if isinstance(array, pa.Array) else array for array in arrays]
        return list(values[0] if len(values) == 1 else chain.from_iterable(zip(*values, strict=True)))

    def matrix(self, columns: Sequence[int], decimal_point: bool) -> np.ndarray | None:
        arrays = [self._columns[column] for column in columns]
        return numbers_of(arrays) if all(isinstance(array, pa.Array) for array in arrays) else None


def _row_bytes(file: pq.ParquetFile) -> int:
    """Estimates the size of a row in memory. Not from the columns' metadata: if that is damaged, pyarrow aborts."""
    first = next(file.iter_batches(1, use_threads=False), None)
    if first is None:
        return 1
    group = file.metadata.row_group(0)
    decoded = sum(column.nbytes for column in first.columns if not pa.types.is_dictionary(column.type))
    return max(decoded, group.total_byte_size // max(group.num_rows, 1)) + 1


def _reporting_damage(name: str) -> AbstractContextManager[None]:
    return refusing(f"{name}: the Parquet file is damaged or cut short", pa.ArrowException, OSError, UnicodeError)


class _Part(NamedTuple):
    """One file of a table. `partition` has the values that its folders give, such as `year=2024`."""

    file: BinaryIO | Path
    name: str
    partition: dict[str, str | None]

    def open(self) -> tuple[pq.ParquetFile, list[str], dict[str, range | None]]:
        """The file, the names of all its columns, and its index."""
        # Without a buffer size a whole row group is read at once, and that is often the whole file.
        file = pq.ParquetFile(self.file, buffer_size=1 << 14, pre_buffer=False)
        stored = file.schema_arrow.names
        check_columns(len(stored), self.name)
        index = pandas_index(file.schema_arrow, file.metadata.num_rows)
        return file, stored + [name for name in index | self.partition if name not in stored], index


class _ParquetTable(RawTable):
    has_nulls = True

    def __init__(self, name: str, parts: list[_Part]) -> None:
        super().__init__(name, "row")
        self._parts = parts
        self._most_rows: dict[str, int] = {}  # In a batch of each part.
        with _reporting_damage(parts[0].name):
            file, self._names, index = parts[0].open()
            with file:
                self._schema = file.schema_arrow
        self.columns = ["" if _UNNAMED_INDEX.fullmatch(name) else as_text(name) for name in self._names]
        self.index = tuple(map(self._names.index, index))
        self.head = next(self.blocks(HEAD_ROWS), self.head)

    def class_names(self, position: int) -> list[str] | None:
        return class_names(self._schema, self._names[position])

    def blocks(self, rows: int) -> Iterator[Block]:
        first = 1
        for part in self._parts:
            with _reporting_damage(part.name):
                for block in self._blocks_of(part, rows, first):
                    yield block
                    first += len(block.numbers)

    def _blocks_of(self, part: _Part, rows: int, first: int) -> Iterator[Block]:
        file, names, index = part.open()
        order = self._order(part, names)
        with file:
            if part.name not in self._most_rows:
                self._most_rows[part.name] = max(4 * BATCH_CHARACTERS // _row_bytes(file), 1)
            start, most_rows = 0, self._most_rows[part.name]
            for batch in file.iter_batches(min(rows, most_rows), use_threads=False):
                _check_rows(batch, first + start, self.name)
                columns, end = batch.columns, start + batch.num_rows
                for name in names[len(columns) :]:
                    numbers = index.get(name)
                    columns.append(
                        [part.partition.get(name)] * batch.num_rows if numbers is None else numbers[start:end]
                    )
                # Where the first part has an unnamed index and this one has none, the rows are counted.
                columns.append(range(first + start, first + end))
                if batch.num_rows:
                    yield _ArrowBlock([columns[position] for position in order], batch.num_rows, first + start)
                start = end

    def _order(self, part: _Part, names: list[str]) -> Sequence[int]:
        """Where the table's columns stand among a part's."""
        if names == self._names:
            return range(len(names))
        if differing := sorted(
            name for name in set(names) ^ set(self._names) if name and not _UNNAMED_INDEX.match(name)
        ):
            raise TableError(f"{part.name}: differs from {self._parts[0].name} in the columns {listed(differing)}")
        position_of = {_UNNAMED_INDEX.sub("", name): position for position, name in enumerate(names)}
        return [position_of.get(_UNNAMED_INDEX.sub("", name), -1) for name in self._names]


def read_parquet(stream: BinaryIO, name: str) -> RawTable:
    return _ParquetTable(name, [_Part(stream, name, {})])


def read_parquet_folder(name: str) -> RawTable:
    """Reads the parts that Spark, Dask or pyarrow write, in the order of their names, with part 2 before part 10."""
    folder = Path(name)
    if (folder / "_delta_log").exists() or any(folder.glob("metadata/*.metadata.json")):
        raise TableError(f"{name}: is a Delta or Iceberg table, whose parts include deleted rows. Export it as Parquet")
    parts = []
    for path in folder.rglob("*"):
        steps = path.relative_to(folder).parts
        if path.suffix.lower() in _SUFFIXES and path.is_file() and not any(step[0] in "._" for step in steps):
            pairs = (unquote(step).split("=", 1) for step in steps[:-1] if "=" in step)
            partition = {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}
            parts.append(_Part(path, str(path), partition))
    if not parts:
        raise TableError(f"{name}: cannot be read: it is a folder with no Parquet files. Name one file in it")
    parts.sort(key=lambda part: re.sub(r"\d+", lambda digits: digits[0].zfill(20), part.name))
    return _ParquetTable(name, parts)


def _check_rows(batch: pa.RecordBatch, first: int, name: str) -> None:
    """Halves a large batch until the parts are within the limit, or one row is not."""
    # The buffers' size is an upper bound, and far quicker to get.
    if batch.get_total_buffer_size() <= MAX_ROW_CHARACTERS or batch.nbytes <= MAX_ROW_CHARACTERS:
        return
    if any(map(pa.types.is_dictionary, batch.schema.types)):
        return  # Every slice of a dictionary column counts the whole dictionary.
    if batch.num_rows == 1:
        raise row_too_long(f"{name}, row {first}")
    half = batch.num_rows // 2
    _check_rows(batch.slice(0, half), first, name)
    _check_rows(batch.slice(half), first + half, name)
