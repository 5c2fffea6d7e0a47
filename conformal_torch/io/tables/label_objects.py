"""Labels inside the objects that labelling tools write, such as Label Studio's choices and spaCy's categories."""

from collections.abc import Sequence
from typing import Any

from conformal_torch.io.tables.cells import folded, unexpected
from conformal_torch.io.tables.errors import CellError
from conformal_torch.io.tables.marks import NULL, OFF, ON, OTHER, TICK, mark_of

_HOLDERS = ("choices", "labels", "cats", "result", "value")
_NAMES = ("name", "label")
_DEEPEST = 8


def flattened(value: Any, known: Sequence[str], depth: int = 0) -> list[Any]:
    """The labels in an object or a list of objects. An entry is None where a label is unknown."""
    if depth > _DEEPEST:
        raise CellError("holds lists or objects that are nested too deeply to be labels")
    if isinstance(value, dict):
        return _of_object(value, known, depth + 1)
    if not isinstance(value, list):
        return [value]
    if value and all(isinstance(entry, dict) and "result" in entry for entry in value):
        return _agreed([flattened(entry, known, depth + 1) for entry in value if not entry.get("was_cancelled")])
    return [
        name for entry in value for name in (_of_object(entry, known, depth + 1) if type(entry) is dict else [entry])
    ]


def _of_object(value: dict[Any, Any], known: Sequence[str], depth: int) -> list[Any]:
    for key in _HOLDERS:
        if key in value and mark_of(value[key]) in (OTHER, NULL):
            return flattened(value[key], known, depth)
    for key in _NAMES:
        # With a score it is a model's output, which lists the labels that are off too.
        if isinstance(value.get(key), str) and key not in known and "score" not in value:
            return [value[key]]
    marks = {name: mark_of(mark) for name, mark in value.items()}
    if OTHER in marks.values():
        raise unexpected(value, "a known form of labels")
    # As in a 0/1 column: where the zeros are written, a label that is left out was not judged.
    left_out = OFF in marks.values() and not set(map(folded, known)) <= {folded(str(name)) for name in value}
    if left_out or set(marks.values()) - {OFF, ON, TICK}:
        return [None]
    return [name for name, mark in marks.items() if mark != OFF]


def _agreed(annotations: list[list[Any]]) -> list[Any]:
    """The labels of a task that Label Studio may have given to several people."""
    if len({frozenset(map(repr, labels)) for labels in annotations}) > 1:
        raise CellError(f"holds {len(annotations)} annotations that disagree. Keep one for each row")
    return annotations[0] if annotations else [None]
