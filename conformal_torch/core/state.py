"""Takes objects apart into JSON and tensors, and builds them again, without pickle."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

State = dict[str, Any]
"""Values are JSON scalars, tensors, `Storable` objects, functions, and lists and string-keyed dicts of these."""


class Storable:
    """Something that files and checkpoints can hold.

    A subclass names itself for good, as in `class MyScore(Score, kind="my_score")`. Loading builds only classes that
    were named this way and are already imported, so a file cannot make it run other code.
    """

    _classes: ClassVar[dict[str, type["Storable"]]] = {}
    _kind: ClassVar[str | None] = None
    _rows_were_stored = False  # It was read from a file, so its rows may go into one again.

    @property
    def stores_rows(self) -> bool:
        """Whether the state holds values of single rows, which are then saved only with the user's consent."""
        return False

    def __init_subclass__(cls, kind: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._kind = kind  # Not inherited: a subclass must not come back as its parent.
        if kind is not None:
            Storable._classes[kind] = cls

    def state(self) -> State:
        """Everything that `from_state` needs. Its keys are part of the file format."""
        raise ValueError(f"{type(self).__name__} cannot be stored: it defines no state() and from_state()")

    @classmethod
    def from_state(cls, state: State) -> Self:
        """The object that gave `state`."""
        raise NotImplementedError


@dataclass
class Encoded:
    """An object taken apart. `tree` is plain JSON that names the entries of `tensors` and `functions`."""

    tree: Any = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    holder_of_rows: str | None = None
    """The class of a part that holds raw rows, which no file has held yet."""


def encode(root: Storable) -> Encoded:
    """Takes `root` apart. Tensors are named by their dotted path and copied to the CPU."""
    encoded = Encoded()

    def visit(value: Any, path: tuple[str, ...]) -> Any:
        name = ".".join(path)
        if isinstance(value, np.generic):  # NumPy's scalars are neither JSON nor allowed in a weights-only checkpoint.
            value = value.item()
        if isinstance(value, Storable):
            if value._kind is None:
                raise ValueError(f'{type(value).__name__} cannot be stored: its class statement has no kind="..."')
            if value.stores_rows and not value._rows_were_stored:
                encoded.holder_of_rows = type(value).__name__
            return {"kind": value._kind, "state": visit(value.state(), path)["dict"]}
        if isinstance(value, Tensor):
            if name in encoded.tensors:
                raise ValueError(f"cannot store two tensors as {name}: take the dot out of one's key")
            with torch.inference_mode(False):  # Tensors made in inference mode break whoever updates them later.
                encoded.tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
            return {"tensor": name}
        if isinstance(value, dict):
            if not all(isinstance(key, str) for key in value):
                raise ValueError(f"cannot store {name}: its keys must be strings, but are {list(value)!r}")
            return {"dict": {key: visit(item, (*path, key)) for key, item in value.items()}}
        if isinstance(value, list | tuple):
            return [visit(item, (*path, str(position))) for position, item in enumerate(value)]
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if callable(value):
            encoded.functions[name] = value
            return {"function": name}
        if not isinstance(value, str | int | float | None):
            raise ValueError(f"cannot store {name}: it is a {type(value).__name__}, not a JSON value or a tensor")
        return value

    encoded.tree = visit(root, ())
    return encoded


def decode(encoded: Encoded, *, from_file: bool = False) -> Any:
    """Builds the object that `encode` took apart."""

    def visit(node: Any) -> Any:
        match node:
            case {"kind": kind, "state": state}:
                built = _class_of(kind).from_state(visit({"dict": state}))
                if from_file and built.stores_rows:
                    built._rows_were_stored = True
                return built
            case {"tensor": name}:
                return encoded.tensors[name]
            case {"function": name}:
                return encoded.functions[name]
            case {"float": text}:
                return float(text)
            case {"dict": items}:
                return {key: visit(item) for key, item in items.items()}
            case list():
                return [visit(item) for item in node]
        return node

    return visit(encoded.tree)


def _class_of(kind: str) -> type[Storable]:
    # The package's own classes load on first use, and name their kind only then.
    package = import_module("conformal_torch")
    for name in package.__all__:
        if kind not in Storable._classes:
            getattr(package, name)
    if kind not in Storable._classes:
        raise ValueError(f"it holds a {kind!r}: import the class of that kind, or upgrade conformal_torch")
    return Storable._classes[kind]
