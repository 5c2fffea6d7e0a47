"""Compares the names of labels, targets, features and groups with those that a calibration knows."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from conformal_torch.core.console import some
from conformal_torch.core.errors import warn

_ROLE = "(?:y_)?(?:preds?|predictions?|predicted|logits?|probs?|proba|probability|targets?|true|actual|labels?)"
_AFFIXES = (re.compile(rf"{_ROLE}[_ .-](.+)", re.IGNORECASE), re.compile(rf"(.+?)[_ .-]{_ROLE}", re.IGNORECASE))
_PROBABILITY = re.compile(r"^prob(a|s|ability)?[_ .-]|[_ .-]prob(a|s|ability)?$", re.IGNORECASE)


class Names(NamedTuple):
    """What a score or a calibration knows of the columns that it was given."""

    outputs: list[str] | None = None
    targets: list[str] | None = None
    """The columns of the true values, where they have other names than the outputs."""
    features: list[str] | None = None
    shape: tuple[int, ...] | None = None
    """The shape of one row's outputs, where it has several axes."""


def stems(columns: list[str]) -> list[str]:
    """Takes off a word such as `pred_` or `_true` that all the columns have, which leaves what each is about."""
    for affix in _AFFIXES:
        found = [match[1] for column in columns if (match := affix.fullmatch(column))]
        if len(set(found)) == len(columns):
            return found
    return columns


def places_of(known: list[str], columns: list[str]) -> list[int | None]:
    """Gives the column that has each known name. Exact names come before stems and other letter case."""
    found = []
    for spelled in (str, _folded):
        for names in (columns, stems(columns)):
            place = {spelled(name): at for at, name in enumerate(names)}
            if len(place) == len(columns) and len(set(map(spelled, known))) == len(known):
                found.append([place.get(spelled(name)) for name in known])
    return min(found, key=lambda places: places.count(None), default=[None] * len(known))


def places_by_difference(known: list[str], columns: list[str]) -> list[int] | None:
    """Pairs two sets of names by what tells each set's own apart, as `forecast_price` with `price`, if that works."""
    wanted, place = _differences(known), {part: at for at, part in enumerate(_differences(columns))}
    matches = len(known) == len(columns) == len(place) > 1 and place.keys() == set(wanted)
    return [place[part] for part in wanted] if matches else None


def says_probabilities(columns: list[str]) -> bool:
    """Says whether all the columns are named as probabilities, such as `prob_spam`."""
    return all(_PROBABILITY.search(column) for column in columns)


def _differences(names: list[str]) -> list[str]:
    """Takes off what all the names begin or end with."""
    rests = list(map(_folded, names))
    for _ in range(2):
        shared = sum(1 for _ in takewhile(lambda letters: len(set(letters)) == 1, zip(*rests, strict=False)))
        rests = [rest[shared:][::-1] for rest in rests]
    return rests


def numbered_order(columns: list[str]) -> list[int] | None:
    """Gives the order of columns that are only numbered from 0, such as `logit_0`, and None for any others."""
    place = {stem: at for at, stem in enumerate(stems(columns))}
    numbers = list(map(str, range(len(columns))))
    return [place[number] for number in numbers] if place.keys() == set(numbers) else None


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


def checked_names(names: Iterable[str], what: str) -> list[str]:
    """Returns `names` as a list, if they are distinct strings."""
    listed = [] if isinstance(names, str) else list(names)
    if not listed or not all(isinstance(name, str) for name in listed) or len(set(listed)) < len(listed):
        raise ValueError(f"{what} must be a list of distinct strings, got {names!r}")
    return list(map(str, listed))


def warn_of_lookalikes(groups: Iterable[str]) -> None:
    """Warns of groups such as `North` and `north.`, which may be one group or two and so stay two."""
    spellings: dict[str, str] = {}
    for group in groups:
        if (first := spellings.setdefault(_folded(group).rstrip(" .,;:"), group)) != group:
            warn(f"the groups {first!r} and {group!r} are kept apart: if they are one, spell them the same")


def _folded(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
