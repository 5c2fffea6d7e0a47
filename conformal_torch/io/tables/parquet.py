"""Reads Parquet, a few pages at a time."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from conformal_torch.io.tables.cells import Unreadable, as_text
from conformal_torch.io.tables.errors import refusing
from conformal_torch.io.tables.limits import (
    BATCH_CHARACTERS,
    HEAD_ROWS,
    MAX_ROW_CHARACTERS,
    check_columns,
    row_too_long,
)
from conformal_torch.io.tables.raw_table import Block, RawTable


def _values(array: pa.Array) -> list[Any]:
    """A value that Python cannot hold, such as a date beyond the year 9999, is refused only where it is used."""
    try:
        return list(array.to_pylist())
    except (OverflowError, ValueError) as error:
        if len(array) == 1:
            return [Unreadable(f"a {array.type} value that cannot be read ({error})")]
        return [value for row in range(len(array)) for value in _values(array.slice(row, 1))]


class _ArrowBlock(Block):
    def __init__(self, batch: pa.RecordBatch, first: int) -> None:
        self.numbers = range(first, first + batch.num_rows)
        self._batch = batch

    def cells(self, columns: Sequence[int]) -> list[Any]:
        values = [_values(self._batch.column(column)) for column in columns]
        return list(chain.from_iterable(zip(*values, strict=True)))

    def matrix(self, columns: Sequence[int]) -> np.ndarray | None:
        arrays = [self._batch.column(column) for column in columns]
        if all(_is_numeric(array.type) for array in arrays):
            return np.stack([array.to_numpy(zero_copy_only=False) for array in arrays], axis=1, dtype=np.float64)
        lists = arrays[0]
        is_list = isinstance(lists, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
        if len(arrays) > 1 or not is_list or lists.null_count or not _is_numeric(lists.type.value_type):
            return None
        lengths = lists.value_lengths().to_numpy()
        if lengths.min() != lengths.max():
            return None
        return lists.flatten().to_numpy(zero_copy_only=False).astype(np.float64).reshape(len(lists), lengths[0])


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))


def _row_bytes(file: pq.ParquetFile) -> int:
    """Estimates the size of a row in memory. Not from the columns' metadata: if that is damaged, pyarrow aborts."""
    first = next(file.iter_batches(1, use_threads=False), None)
    if first is None:
        return 1
    group = file.metadata.row_group(0)
    decoded = sum(column.nbytes for column in first.columns if not pa.types.is_dictionary(column.type))
    return max(decoded, group.total_byte_size // max(group.num_rows, 1)) + 1


class ParquetTable(RawTable):
    def __init__(self, stream: BinaryIO, name: str) -> None:
        super().__init__(name, "row")
        self._damage = f"{name}: the Parquet file is damaged or cut short"
        with refusing(self._damage, pa.ArrowException, OSError):
            # Without a buffer size a whole row group is read at once, and that is often the whole file.
            self._file = pq.ParquetFile(stream, buffer_size=1 << 14, pre_buffer=False)
            self.columns = [as_text(column) for column in self._file.schema_arrow.names]
            check_columns(len(self.columns), name)
            self._most_rows = max(4 * BATCH_CHARACTERS // _row_bytes(self._file), 1)
        self.head = next(self.blocks(HEAD_ROWS), self.head)

    def blocks(self, rows: int) -> Iterator[Block]:
        first = 1
        with refusing(self._damage, pa.ArrowException, OSError):
            for batch in self._file.iter_batches(min(rows, self._most_rows), use_threads=False):
                _check_rows(batch, first, self.name)
                if batch.num_rows:
                    yield _ArrowBlock(batch, first)
                first += batch.num_rows


def _check_rows(batch: pa.RecordBatch, first: int, name: str) -> None:
    """Halves a large batch until the parts are within the limit, or one row is not."""
    if batch.nbytes <= MAX_ROW_CHARACTERS or any(map(pa.types.is_dictionary, batch.schema.types)):
        return  # Every slice of a dictionary column counts the whole dictionary.
    if batch.num_rows == 1:
        raise row_too_long(f"{name}, row {first}")
    half = batch.num_rows // 2
    _check_rows(batch.slice(0, half), first, name)
    _check_rows(batch.slice(half), first + half, name)
