"""Compares the names of labels, targets and groups with those that a calibration knows."""

import re
import unicodedata
from collections.abc import Iterable

from conformal_torch.core.console import some
from conformal_torch.core.errors import warn


def refuse_other_names(calibrated: list[str] | None, found: list[str], owner: str, *, in_order: bool) -> None:
    """Raises unless `owner` has the labels or targets of the calibration."""
    if calibrated is None or calibrated == found:
        return
    known, present = set(calibrated), set(found)
    lacking, extra = [name for name in calibrated if name not in present], [name for name in found if name not in known]
    problems = [f"{verb} {some(names)}" for verb, names in (("lacks", lacking), ("adds", extra)) if names]
    if problems or in_order:
        difference = " and ".join(problems) or "has them in another order"
        raise ValueError(f"the labels or targets of {owner} differ from the calibration's: it {difference}")


def warn_of_lookalikes(groups: Iterable[str]) -> None:
    """Warns of groups such as `North` and `north.`, which may be one group or two and so stay two."""
    spellings: dict[str, str] = {}
    for group in groups:
        letters = re.sub(r"\s+", " ", unicodedata.normalize("NFKC", group).casefold()).rstrip(" .,;:")
        if (first := spellings.setdefault(letters, group)) != group:
            warn(f"the groups {first!r} and {group!r} are kept apart: if they are one, spell them the same")
