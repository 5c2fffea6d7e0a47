"""Moves numbers from Arrow to NumPy without a Python object for each."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa


def _as_floats(array: pa.Array) -> np.ndarray:
    """The array as float64, with NaN for null. The result may be read-only."""
    floats = array.cast(pa.float64(), safe=False)
    if floats.null_count or not len(floats):
        return np.asarray(floats.to_numpy(zero_copy_only=False))
    # Through the buffer, because `to_numpy` imports pandas.
    return np.frombuffer(floats.buffers()[1], np.float64, len(floats), 8 * floats.offset)


def as_matrix(arrays: Sequence[pa.Array]) -> np.ndarray:
    """Columns of numbers, or of their texts, as float64 `[rows, k]` with NaN for null."""
    floats = [each if pa.types.is_floating(each.type) else each.cast(pa.float64(), safe=False) for each in arrays]
    if any(pa.types.is_float16(each.type) for each in floats):
        return np.stack(list(map(_as_floats, floats)), axis=1)
    batch = pa.RecordBatch.from_arrays(floats, [""] * len(floats))
    return np.array(batch.to_tensor(null_to_nan=True, row_major=False).to_numpy(), dtype=np.float64, order="C")


def numbers_of(arrays: Sequence[pa.Array]) -> np.ndarray | None:
    """Gives `as_matrix` of columns of numbers, or of one column of equally long lists of them, and else None."""
    if all(_is_numeric(array.type) for array in arrays):
        return as_matrix(arrays)
    lists = arrays[0]
    is_list = isinstance(lists, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
    if len(arrays) > 1 or not is_list or lists.null_count or not _is_numeric(lists.type.value_type):
        return None
    lengths = _as_floats(lists.value_lengths())
    if lengths.min() != lengths.max():
        return None
    return _as_floats(lists.flatten()).reshape(len(lists), int(lengths[0])).copy()


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind))
