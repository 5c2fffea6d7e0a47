"""Size limits. They leave room for 100,000 labels, with a logit and a 0/1 column for each."""

from conformal_torch.io.tables.errors import TableError

MAX_ROW_CHARACTERS = 16_000_000
MAX_COLUMNS = 250_000
MAX_JSON_ARRAY_CHARACTERS = 256_000_000
MAX_SHEET_ROWS = 1_048_576
MAX_WORKBOOK_BYTES = 2_000_000_000
"""A workbook's size is counted after unpacking."""

HEAD_ROWS = 100
"""The rows that are read ahead, to find the header, the delimiter, the decimal mark and the label separator."""

BATCH_CHARACTERS = 16_000_000
"""A batch ends early at about this size, so that wide rows do not multiply its memory."""


def check_columns(count: int, place: str) -> None:
    if count > MAX_COLUMNS:
        raise TableError(f"{place}: has {count:,} columns, and the limit is {MAX_COLUMNS:,}")


def row_too_long(place: str) -> TableError:
    return TableError(f"{place}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")
