"""Reads the regular stretches of JSON Lines with pyarrow, which makes no Python object for a number."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from conformal_torch.io.tables.arrow import numbers_of
from conformal_torch.io.tables.raw_table import Block

_SCALARS = {frozenset([str]): pa.string(), frozenset([int]): pa.int64()}
_SCALARS |= dict.fromkeys([frozenset([float]), frozenset([float, int])], pa.float64())


def _type_of(cells: list[Any]) -> pa.DataType | None:
    if (kinds := frozenset(map(type, cells))) != {list}:
        return _SCALARS.get(kinds)
    entry = _SCALARS.get(frozenset(map(type, chain.from_iterable(cells))))
    return None if entry is None else pa.list_(entry)


def _refused_by_python(data: bytes) -> bool:
    """Whether a value may be one of the two that only pyarrow takes for a number."""
    return b"-NaN" in data or (b"Inf" in data and re.search(rb"Inf\s*[],}]", data) is not None)


class JsonSplitter:
    """Reads the keys whose values all have one type in the `head`. `decode` reads lines the slow way."""

    def __init__(self, keys: list[str], head: Block, decode: Callable[[list[str], int], Block]) -> None:
        self.keys, self.decode = keys, decode
        self.pays = True
        """Whether no block so far had to be decoded a second time."""
        types = {key: _type_of(head.cells([place])) for place, key in enumerate(keys) if key.isprintable()}
        self._schema = pa.schema({key: kind for key, kind in types.items() if kind is not None})

    def block(self, lines: list[str], first: int) -> "JsonBlock | None":
        """The lines from number `first` on, or None unless each is one object with values of those types."""
        if not self.pays or not all(line[0] == "{" and line.endswith(("}\n", "}")) for line in lines):
            return None
        try:
            data = "".join(lines).encode()
            table = pyarrow.json.read_json(
                pa.BufferReader(data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                pyarrow.json.ParseOptions(explicit_schema=self._schema, unexpected_field_behavior="ignore"),
            )
        except (pa.ArrowException, UnicodeError):
            return None
        if table.num_rows != len(lines) or not table.num_columns or _refused_by_python(data):
            return None
        return JsonBlock(self, table.combine_chunks().to_batches()[0], lines, first)


class JsonBlock(Block):
    """Lines that are each one object. A null may stand for a key that is missing or respelled, so Python reads it."""

    def __init__(self, splitter: JsonSplitter, batch: pa.RecordBatch, lines: list[str], first: int) -> None:
        self.numbers = range(first, first + len(lines))
        self._splitter, self._lines = splitter, lines
        self._arrays = dict(zip(batch.schema.names, batch.columns, strict=True))

    def cells(self, columns: Sequence[int]) -> list[Any]:
        arrays = self._whole(columns)
        # A float may have been written as an integer, with more digits than it now has.
        if arrays is not None and all(each.type not in (pa.float64(), pa.list_(pa.float64())) for each in arrays):
            with suppress(UnicodeError):  # Half an emoji.
                return list(chain.from_iterable(zip(*(each.to_pylist() for each in arrays), strict=True)))
        return self._decoded.cells(columns)

    def matrix(self, columns: Sequence[int], decimal_point: bool) -> np.ndarray | None:
        arrays = self._whole(columns)
        return None if arrays is None else numbers_of(arrays)

    def _whole(self, columns: Sequence[int]) -> list[pa.Array] | None:
        arrays = [self._arrays.get(self._splitter.keys[column]) for column in columns]
        return None if any(each is None or each.null_count for each in arrays) else arrays

    @cached_property
    def _decoded(self) -> Block:
        self._splitter.pays = False
        return self._splitter.decode(self._lines, self.numbers[0])
