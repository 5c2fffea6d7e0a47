"""One cell as text, the same from every format."""

import datetime
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from uuid import UUID

from conformal_torch.io.tables.errors import CellError, shown
from conformal_torch.io.tables.raw_table import ABSENT

_GAPS = re.compile(r"[\s_]+")
# Marks of zero width, which come along when a name is pasted from a web page or a chat.
_INVISIBLE = "\u200b\u200e\u200f\u202a\u202b\u202c\u2060\ufeff"
_UNSEEN = _INVISIBLE + "".join(filter(str.isspace, map(chr, range(0x3001))))
# Undoes what autocorrection does to quotes and hyphens.
_AS_TYPED = str.maketrans("‘’“”‐–—", "''\"\"---", _INVISIBLE)
_HALF_CHARACTERS = re.compile("[\ud800-\udfff]")
_UNKNOWN = re.compile(r"#?n/a|na|<na>|nan|null|\?|\\n|[-−]1(?:00)?(?:[.,]0*)?(?:e\+00)?", re.IGNORECASE)


@dataclass(frozen=True)
class Unreadable:
    """A cell that has no value to give, such as a spreadsheet's `#N/A`."""

    cause: str


NOT_AVAILABLE = Unreadable("the spreadsheet error #N/A")


class PaddedNumber(float):
    """A spreadsheet number that is shown with zeros it does not store, as the id `0704.0010` is."""

    text: str


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_unknown(value: object) -> bool:
    """Whether a value that should be a label says that nobody knows it, as null, `NA`, -1 and -100 do."""
    if isinstance(value, str):
        return bool(_UNKNOWN.fullmatch(value))
    return is_null(value) or value in (-1, -100, ABSENT, NOT_AVAILABLE)


def filled(cells: Sequence[object]) -> int:
    return len(cells) - sum(map(is_blank, cells))


def extent(cells: Sequence[object]) -> int:
    """The length without empty cells at the end."""
    return next((index + 1 for index in reversed(range(len(cells))) if not is_blank(cells[index])), 0)


def as_text(value: object) -> str:
    """The cell's text, stripped, with `\\n` for line ends and with composed accents. An empty cell gives `""`."""
    if isinstance(value, str):
        if not value.isascii():
            # JSON can hold half an emoji, which no tokenizer or output file accepts.
            value = unicodedata.normalize("NFC", _HALF_CHARACTERS.sub("\ufffd", value)).strip(_UNSEEN)
        if "\r" in value:
            value = value.replace("\r\n", "\n").replace("\r", "\n")
        return value.strip()
    if value is None:
        return ""
    if isinstance(value, PaddedNumber):
        return value.text
    if isinstance(value, float):
        # Spreadsheets store whole numbers as floats, and pandas writes NaN for an empty cell.
        return "" if math.isnan(value) else str(int(value)) if value.is_integer() else repr(value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, int | Decimal | UUID | datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    if isinstance(value, bytes):
        try:
            return as_text(value.decode())
        except UnicodeDecodeError:
            raise CellError("holds bytes that are not UTF-8 text") from None
    raise unexpected(value, "text")


def has_clock(value: object) -> bool:
    """Whether a cell is a time of some day, and not only its date."""
    return isinstance(value, datetime.datetime) and (value.time() != datetime.time() or value.tzinfo is not None)


def with_clock(value: object) -> str:
    """The cell's text, in a column whose midnights are times like the others."""
    return str(value) if isinstance(value, datetime.datetime) else as_text(value)


def unexpected(value: object, wanted: str) -> CellError:
    if value is ABSENT:
        return CellError("is missing from this row")
    if isinstance(value, Unreadable):
        return CellError(f"holds {value.cause}")
    if isinstance(value, datetime.date):
        return CellError(f"holds the date {as_text(value)}, which is not {wanted}")
    return CellError(f"holds {shown(value)}, which is not {wanted}")


def folded(name: str) -> str:
    """The form in which names are compared: in any letter case, and with spaces for underscores."""
    if not name.isascii():
        name = unicodedata.normalize("NFKC", name).translate(_AS_TYPED)
    elif name.isprintable() and " " not in name and "__" not in name:  # As most are, and three times as fast.
        return name.removesuffix(":").lower()
    return _GAPS.sub("_", name.strip().removesuffix(":").casefold())
