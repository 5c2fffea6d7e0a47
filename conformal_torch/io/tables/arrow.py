"""Moves numbers from Arrow to NumPy without a Python object for each."""

import numpy as np
import pyarrow as pa


def as_floats(array: pa.Array) -> np.ndarray:
    """The array as float64, with NaN for null. The result may be read-only."""
    floats = array.cast(pa.float64(), safe=False)
    if floats.null_count or not len(floats):
        return np.asarray(floats.to_numpy(zero_copy_only=False))
    # Through the buffer, because `to_numpy` imports pandas.
    return np.frombuffer(floats.buffers()[1], np.float64, len(floats), 8 * floats.offset)
