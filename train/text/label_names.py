"""Checks that what a table's cells gave are labels, since no model names them before training."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from conformal_torch.core.console import some
from conformal_torch.io.tables.cells import is_unknown
from conformal_torch.io.tables.vocabulary import CLASS_NUMBER

Labels = tuple[str, ...] | None
"""A row's labels, or None where they are unknown."""

_JOINT = re.compile(r"\s+(?:and|AND)\s+|\s*(?:[^\w\s]+|_+)\s*|\s+")


def without_unknown_words(rows: Sequence[Labels]) -> list[Labels]:
    """Takes a word such as `NA` for unknown, unless some row has it beside another label."""
    beside = {name for row in rows if row and len(row) > 1 for name in row}
    return [None if row and row[0] not in beside and is_unknown(row[0]) else row for row in rows]


def refuse_joined_names(names: Collection[str]) -> None:
    """Raises if names such as `bill#login` are made of other labels, and so were joined by an unknown separator."""
    holders: dict[str, list[str]] = defaultdict(list)
    for name in names:
        for joint in set(_JOINT.findall(name)):
            holders[joint if joint.strip().isalpha() else joint.strip() or " "].append(name)
    # The longest first, since " and " and " / " hold spaces too.
    for separator in sorted(holders, key=lambda each: (each == " ", -len(each), each)):
        parts = {name: [part.strip() for part in name.split(separator)] for name in holders[separator]}
        # In a hierarchy such as cs.LG, a part keeps its place. A label stands alone, or in several places.
        later = {part for each in parts.values() for part in each[1:]}
        labels = {*names} | ({each[0] for each in parts.values()} & later) - {""}
        joined = [name for name, each in parts.items() if all(part in labels for part in each)]
        if 2 * len(joined) >= len(parts):
            raise ValueError(
                f"{some(joined)} looks like several labels in one. If so, give --data.label_separator {separator!r}; "
                "if it is one label, give any separator that no name holds"
            )


def refuse_class_numbers(names: Collection[str]) -> None:
    """Raises if the names only count the classes. Codes such as 404 and 8471 are names."""
    numbers = [int(match[1]) for name in names if (match := CLASS_NUMBER.fullmatch(name))]
    if numbers and len(numbers) == len(names) and min(numbers) <= 1 and max(numbers) <= 2 * len(numbers):
        raise ValueError(
            f"the labels are the class numbers {min(numbers)} to {max(numbers)}. Name them, from number 0 on, with "
            "--data.label_names '[a,b]', or keep the numbers as their names with --data.keep_class_numbers true"
        )
