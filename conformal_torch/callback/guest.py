"""Runs extra validation steps and leaves no trace of them."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

from pytorch_lightning import LightningModule
from torch import Tensor, nn

_NESTING = 3
_LARGEST_COPIED = 1 << 20


@contextmanager
def undisturbed(module: LightningModule) -> Iterator[None]:
    """Silences `self.log`, and afterwards puts back the attributes, lists, buffers and metric states of `module`.

    Otherwise training rows would enter the user's validation loss, and through it early stopping and the schedule.
    """
    saved: list[tuple[Any, Any]] = []
    for part in module.modules():
        _remember(vars(part), saved, _NESTING)
    try:
        for part in module.modules():
            for attributes in (vars(part), part._buffers):
                # Counters and metric states are often updated in place.
                attributes.update({name: value.clone() for name, value in attributes.items() if _is_small(value)})
        vars(module).update(log=_ignore, log_dict=_ignore)
        yield
    finally:
        for container, contents in saved:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(contents)


def _remember(value: Any, saved: list[tuple[Any, Any]], depth: int) -> None:
    # By module, not by `isinstance`: other subclasses, such as frozen configs, may refuse to be refilled.
    if isinstance(value, dict | list | set | deque) and type(value).__module__ in ("builtins", "collections"):
        saved.append((value, value.copy()))
        if depth > 1:
            for item in value.values() if isinstance(value, dict) else value:
                _remember(item, saved, depth - 1)


def _is_small(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and value.numel() <= _LARGEST_COPIED


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
