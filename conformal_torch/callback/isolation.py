"""Runs extra validation steps and leaves no trace of them."""

import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType, ModuleType
from typing import Any, TypeGuard

import numpy as np
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor, nn

_NESTING = 3
_LARGEST_COPIED = 1 << 20
_SEARCH_DEPTH = 10
_LARGEST_SEARCHED = 128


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


@contextmanager
def random_state_restored() -> Iterator[None]:
    """Afterwards rewinds the global random state, also after an error, which `isolate_rng` alone does not."""
    isolation = isolate_rng()
    isolation.__enter__()
    try:
        yield
    finally:
        isolation.__exit__(None, None, None)


@contextmanager
def generators_restored(*owners: Any) -> Iterator[None]:
    """Afterwards rewinds the random generators among the attributes of `owners`, such as an augmentation's own."""
    saved: list[tuple[Any, Any]] = []
    for value in _reachable(owners):
        if type(value) in (torch.Generator, np.random.RandomState):  # `isinstance` would wake proxies.
            saved.append((value.set_state, value.get_state()))
        elif type(value) is np.random.Generator:
            saved.append((partial(setattr, value.bit_generator, "state"), value.bit_generator.state))
        elif type(value) is random.Random:
            saved.append((value.setstate, value.getstate()))
    try:
        yield
    finally:
        for restore, state in saved:
            restore(state)


def _reachable(owners: tuple[Any, ...]) -> list[Any]:
    found, level = {id(owner): owner for owner in owners}, list(owners)
    for _ in range(_SEARCH_DEPTH):
        new = {id(part): part for value in level for part in _parts(value) if id(part) not in found}
        found |= new
        level = list(new.values())
    return list(found.values())


def _parts(value: Any) -> list[Any]:
    if type(value) in (dict, list, tuple):  # A long one holds the data.
        return [] if len(value) > _LARGEST_SEARCHED else list(value.values() if type(value) is dict else value)
    if type(value) is MethodType:
        return [value.__self__]
    has_attributes = type(value).__dictoffset__ and not issubclass(type(value), type | ModuleType)
    return list(vars(value).values()) if has_attributes else []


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
