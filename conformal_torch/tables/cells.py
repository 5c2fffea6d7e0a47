"""One cell as text, the same from every format."""

import datetime
import math
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal

from conformal_torch.tables.errors import CellError, shown
from conformal_torch.tables.source import ABSENT

_GAPS = re.compile(r"[\s_]+")
_HALF_CHARACTERS = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, repr=False)
class FormulaError:
    """A spreadsheet cell that shows an error such as `#N/A`."""

    code: str

    def __repr__(self) -> str:
        return self.code


class PaddedNumber(float):
    """A spreadsheet number that is shown with zeros it does not store, as the id `0704.0010` is."""

    text: str


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def as_text(value: object) -> str:
    """Without outer spaces, with `\\n` for line ends and with composed accents. An empty cell gives `""`."""
    if isinstance(value, str):
        if not value.isascii():
            # JSON can hold half an emoji, which no tokenizer or output file accepts.
            value = unicodedata.normalize("NFC", _HALF_CHARACTERS.sub("\ufffd", value))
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
    if isinstance(value, int | Decimal | datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    if isinstance(value, bytes):
        try:
            return as_text(value.decode())
        except UnicodeDecodeError:
            raise CellError("holds bytes that are not UTF-8 text") from None
    raise unexpected(value, "text")


def unexpected(value: object, wanted: str) -> CellError:
    if value is ABSENT:
        return CellError("is missing from this row")
    if isinstance(value, FormulaError):
        return CellError(f"holds the spreadsheet error {value.code}")
    return CellError(f"holds {shown(value)}, which is not {wanted}")


def folded(name: str) -> str:
    """The form in which names are compared: in any letter case, and with spaces for underscores."""
    return _GAPS.sub("_", unicodedata.normalize("NFKC", name).strip().casefold())
