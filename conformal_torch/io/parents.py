"""Reads each label's parent from a file. It imports no torch."""

import json
from pathlib import Path
from typing import Any

from conformal_torch.io.paths import check_source
from conformal_torch.io.tables import open_table
from conformal_torch.io.tables.cells import folded

_LARGEST_JSON = 256 * 2**20
_CHILD_COLUMNS = ("label", "child")


def read_parents(path: str) -> dict[str, Any]:
    """Reads a table with the columns `label` and `parent`, or a `.json` object. An empty parent means none."""
    check_source(path)
    parents: dict[str, Any] = {}
    for label, parent in _json_pairs(Path(path)) if path.lower().endswith(".json") else _table_pairs(path):
        if parents.setdefault(label, parent) != parent:
            raise ValueError(f"{path} gives {label!r} two parents, {parents[label]!r} and {parent!r}: keep one")
    spellings: dict[str, str] = {}
    for name in (each for each in parents.values() if isinstance(each, str)):
        if (first := spellings.setdefault(folded(name), name)) != name:
            raise ValueError(f"{path} has the parents {first!r} and {name!r}: spell them alike, or tell them apart")
    return parents


def _table_pairs(path: str) -> list[tuple[str, Any]]:
    pairs = []
    with open_table(path) as table:
        child = table.first(_CHILD_COLUMNS)
        if child is None or not table.has("parent"):
            raise ValueError(f"{path} needs a header with the columns label and parent, and a row for each label")
        for batch in table.batches():
            cells = zip(batch.texts(child, missing=True), batch.texts("parent", missing=True), strict=True)
            for row, (label, parent) in enumerate(cells):
                if not label.strip():
                    raise ValueError(f"{batch.place(row)}: the label is empty")
                pairs.append((label.strip(), parent.strip() or None))
    return pairs


def _json_pairs(path: Path) -> list[tuple[str, Any]]:
    if path.stat().st_size > _LARGEST_JSON:
        raise ValueError(f"{path} is larger than {_LARGEST_JSON >> 20} MiB, which is the limit for a file of parents")
    problem = f'{path} must hold one JSON object that gives each label its parent, as in {{"cs.CV": "cs"}}'
    try:
        # Pairs, because a dict would keep only the last of a label's two parents.
        pairs = json.loads(path.read_bytes(), object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{problem}: {error}") from error
    if not isinstance(pairs, tuple):
        raise ValueError(problem)
    return [(label, None if parent == "" else parent) for label, parent in pairs]
