"""What pandas and Hugging Face's `datasets` keep in a Parquet file's metadata instead of its columns."""

import json
from typing import Any

import pyarrow as pa


def _entry(schema: pa.Schema, key: bytes, *path: str | int) -> Any:
    """The JSON value at `path`, or None. Any program can write metadata, so it may have any shape."""
    try:
        value = json.loads((schema.metadata or {})[key])
        for step in path:
            value = value[step]
    except (LookupError, TypeError, ValueError, RecursionError):
        return None
    return value


def pandas_index(schema: pa.Schema, rows: int) -> dict[str, range | None]:
    """The columns of a data frame's index. One that is evenly spaced is no column of the file, and has its range."""
    levels = _entry(schema, b"pandas", "index_columns")
    index: dict[str, range | None] = {}
    for level in levels if isinstance(levels, list) else ():
        if isinstance(level, str) and level in schema.names:
            index[level] = None
        elif isinstance(level, dict):
            name, bounds = str(level.get("name") or ""), [level.get(key, 0) for key in ("start", "stop", "step")]
            is_range = all(isinstance(bound, int) and abs(bound) < 2**62 for bound in bounds) and bounds[2]
            # The metadata outlives a filter in Arrow, and then describes other rows.
            if is_range and len(range(*bounds)) == rows and name not in schema.names:
                index[name] = range(*bounds)
    return index


def class_names(schema: pa.Schema, column: str) -> list[str] | None:
    """What the numbers in a `ClassLabel` column, or in a list of them, stand for."""
    for path in ("names",), ("feature", "names"), (0, "names"):
        names = _entry(schema, b"huggingface", "info", "features", column, *path)
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return names
    return None
