"""The values of an output field, held in flat arrays. Arrow takes them without a Python object for each.

They are sequences of JSON values too, which are made on first use.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np


class Packed(Sequence[Any]):
    """A sequence that `pyarrow.array` converts through `__arrow_array__`."""

    def __init__(self, length: int) -> None:
        self._length = length

    @abstractmethod
    def tolist(self) -> list[Any]:
        """Makes the JSON values."""

    @abstractmethod
    def _arrow(self, pa: Any) -> Any:
        """Makes the array, given the module `pyarrow`."""

    def __arrow_array__(self, type: Any = None) -> Any:
        import pyarrow  # Only those who write Arrow pay for this import.

        return self._arrow(pyarrow)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._values[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Packed | list) and self._values == list(other)

    @cached_property
    def _values(self) -> list[Any]:
        return self.tolist()


class Numbers(Packed):
    """Finite float64 values."""

    def __init__(self, values: np.ndarray) -> None:
        super().__init__(len(values))
        self._numbers = values

    def tolist(self) -> list[Any]:
        return self._numbers.tolist()

    def _arrow(self, pa: Any) -> Any:
        return pa.array(self._numbers)


class Names(Packed):
    """Strings, each given by its number in `names`. Arrow gets them as a dictionary array."""

    def __init__(self, numbers: np.ndarray, names: Sequence[str]) -> None:
        super().__init__(len(numbers))
        self._numbers, self._names = numbers, names

    def tolist(self) -> list[Any]:
        return list(map(self._names.__getitem__, self._numbers.tolist()))

    def _arrow(self, pa: Any) -> Any:
        numbers, names = pa.array(self._numbers.astype(np.int32, copy=False)), pa.array(self._names, pa.string())
        if len(numbers) < 16 * len(names):  # Parquet stores the whole dictionary with each shard, used or not.
            return names.take(numbers).dictionary_encode()
        return pa.DictionaryArray.from_arrays(numbers, names)


class Lists(Packed):
    """List `k` is `items[starts[k] : starts[k + 1]]`, or None where `absent[k]` is set."""

    def __init__(self, starts: np.ndarray, items: Packed, absent: np.ndarray | None = None) -> None:
        super().__init__(len(starts) - 1)
        self._starts, self._items, self._absent = starts, items, absent

    def tolist(self) -> list[Any]:
        items = self._items.tolist()
        lists: list[Any] = [items[start:end] for start, end in pairwise(self._starts.tolist())]
        for index in () if self._absent is None else self._absent.nonzero()[0].tolist():
            lists[index] = None
        return lists

    def _arrow(self, pa: Any) -> Any:
        mask = None if self._absent is None else pa.array(self._absent)
        return pa.ListArray.from_arrays(pa.array(self._starts).cast(pa.int32()), self._items._arrow(pa), mask=mask)


class Structs(Packed):
    """Dicts with the same keys, given as one sequence for each key."""

    def __init__(self, **fields: Packed) -> None:
        super().__init__(len(next(iter(fields.values()))))
        self._fields: Mapping[str, Packed] = fields

    def tolist(self) -> list[Any]:
        structs: list[Any] = [{} for _ in range(len(self))]
        for key, field in self._fields.items():
            for struct, value in zip(structs, field.tolist(), strict=True):
                struct[key] = value
        return structs

    def _arrow(self, pa: Any) -> Any:
        return pa.StructArray.from_arrays([field._arrow(pa) for field in self._fields.values()], list(self._fields))


def starts_of(counts: np.ndarray) -> np.ndarray:
    """Gives the `starts` of lists with these lengths."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts
