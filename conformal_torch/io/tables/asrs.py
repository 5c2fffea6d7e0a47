"""Exports from NASA's ASRS Database Online: two header rows, and commas written as semicolons."""

import re
from collections.abc import Sequence

from conformal_torch.io.tables.cells import folded

ID = "ACN"
TEXTS = ["Report 1 / Narrative", "Report 2 / Narrative"]
LABELS = "Events / Anomaly"

# No label is called just "Critical" or "Less Severe", so a semicolon before them was a comma.
_LOST_COMMA = re.compile(r";\s*(?=(?:Critical|Less Severe)\s*(?:;|$))")


def is_header(upper: Sequence[str], lower: Sequence[str]) -> bool:
    return "acn" in map(folded, lower) and not {"events", "report_1"}.isdisjoint(map(folded, upper))


def column_names(upper: Sequence[str], lower: Sequence[str]) -> list[str]:
    """Joins both rows into names such as `Report 1 / Narrative`, since the lower row alone repeats its names."""
    sections = [*upper, *[""] * (len(lower) - len(upper))]
    return [f"{section} / {name}" if section and name else name for section, name in zip(sections, lower, strict=False)]


def split_labels(cell: str) -> list[str]:
    return _LOST_COMMA.sub(", ", cell).split(";")
