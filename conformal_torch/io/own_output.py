"""Tells the files that `predict` wrote, which it may replace, from the user's own."""

import gzip
import os
import re
import zlib
from pathlib import Path

_HEAD_BYTES = 1 << 20
_MARK_NS = 314_100  # Windows keeps hundreds of nanoseconds.
# Fields that stand together in answers, and hardly in anyone's data.
_SIGNATURES = (
    {"sets", "p_value"},
    {"sets", "complete"},
    {"size_exact", "log_size"},
    {"log_volume", "empty"},
    {"accepted", "best_guess"},
    {"best_guess", "check"},
)
_WHOLE_SIGNATURES = (["labels", "size"], ["yes", "check"])
_TEXT = re.compile(
    r".*\n  (?:(?:Set|Certain|Labels|Decision|Yes) {4,9}\S|empty: no value|.*(?:from \S+ to \S+|unbounded)\n)"
)


def is_own_output(path: Path) -> bool:
    """Says whether `path` is empty or holds answers as `predict` writes them.

    A queue that was saved again holds a person's work, and so is not.
    """
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(b"PK"):
        from conformal_torch.io.xlsx_writer import is_untouched_xlsx

        return is_untouched_xlsx(path)
    if head.startswith(b"PAR1"):
        return _are_answers(_parquet_fields(path))
    if head.startswith(b"\x1f\x8b"):
        try:
            with gzip.open(path) as unzipped:
                head = unzipped.read(_HEAD_BYTES)
        except (OSError, EOFError, zlib.error):
            return False
    text = head.decode("utf-8-sig", errors="replace")
    first_line = text.partition("\n")[0]
    if text.startswith('{"id": "'):
        return _are_answers(re.findall(r'"(\w+)": ', first_line))
    if text.startswith('"id","') and first_line.endswith('"'):  # Other programs save these names without quotes.
        fields = first_line[1:-1].split('","')
        return _are_answers(fields) and ("decision" not in fields or _has_mark(path))
    return not head or bool(_TEXT.match(text))


def mark_as_untouched(path: Path) -> None:
    """Sets the microseconds of a CSV queue's time, which any edit replaces. Its text has no room for a checksum."""
    status = path.stat()
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns - status.st_mtime_ns % 10**6 + _MARK_NS))


def _has_mark(path: Path) -> bool:
    # A file system that keeps only whole seconds cannot tell, and then the queue counts as edited.
    return path.stat().st_mtime_ns % 10**6 == _MARK_NS


def _are_answers(fields: list[str]) -> bool:
    answer = [field for field in fields if field not in ("id", "group")]
    is_queue_of_ranges = "empty" in answer and answer[0].startswith("center")
    has_signature = any(signature <= set(answer) for signature in _SIGNATURES) or answer[:2] in _WHOLE_SIGNATURES
    return fields[:1] == ["id"] and (has_signature or is_queue_of_ranges)


def _parquet_fields(path: Path) -> list[str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        schema = pq.read_schema(path)
    except (pa.ArrowException, OSError):
        return []
    return [] if b"pandas" in (schema.metadata or {}) else schema.names
