"""The `conformal-torch` command. Nothing imports torch before the arguments are parsed, so `--help` is instant."""

import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from conformal_torch.cli.arguments import parse

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status. Results go to stdout, and all else to stderr."""
    arguments = parse(argv)
    from conformal_torch.core.console import plain_warnings, say

    try:
        with _cleaning_up_when_terminated(), plain_warnings():
            run = import_module(f"{__name__}.{arguments.command}").run
            gc.freeze()  # Else each full collection searches all that torch has imported.
            try:
                status = run(arguments)
            finally:
                gc.unfreeze()
            sys.stdout.flush()
            return status or 0
    except BrokenPipeError:
        # The reader has all it wants. Python flushes stdout once more at exit, which must not complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        say("interrupted")
        return 128 + signal.SIGINT
    except (ValueError, OSError, MemoryError) as error:
        say(f"error: {str(error) or 'out of memory'}")
        return 1
    return 0


@contextmanager
def _cleaning_up_when_terminated() -> Iterator[None]:
    """Makes SIGTERM, which schedulers and torchrun send, unwind the stack so that partial files are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
