"""Marks outputs that are known to come from the calibrated model, so that the callback's predictor need not check."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_trusting = ContextVar("trusting", default=False)


@contextmanager
def trusting_outputs() -> Iterator[None]:
    """Spares the calls in this block the check of the module that made their outputs."""
    token = _trusting.set(True)
    try:
        yield
    finally:
        _trusting.reset(token)


def outputs_are_trusted() -> bool:
    """Says whether this thread is within `trusting_outputs`."""
    return _trusting.get()
