"""Shares a table's shards among torchrun's ranks, and keeps the finished ones until the whole job has succeeded.

Shard `k` goes to rank `k % ranks`, which stores its result on its own disk. When all ranks are done they send their
results to rank 0 in order, so nodes need no shared file system and nothing is written before everything is known.
"""

import contextlib
import hashlib
import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from conformal_torch.core.atomic import replacing
from conformal_torch.core.console import progress, say
from conformal_torch.io.row_reader import RowReader, Shard
from conformal_torch.models.calibrated import Calibrated
from conformal_torch.weights import fingerprint

# A rank with little to do waits this long for the others. One that dies is noticed at once, by its closed sockets.
_PATIENCE = timedelta(days=7)
# These say where things are or how they are shown. Any other argument may change a shard's result.
_SAME_RESULT = {"data", "model", "calibration", "output", "json", "shards", "device", "force"}


def world_size() -> int:
    """The number of ranks that torchrun started; 1 without it."""
    return int(os.environ.get("WORLD_SIZE", 1)) if _under_torchrun() else 1


def rank() -> int:
    """Gives this process's rank. Only rank 0 writes results."""
    return int(os.environ.get("RANK", 0)) if _under_torchrun() else 0


def _under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ


def shard_folder(arguments: Namespace, result: Path | None, loaded: Calibrated) -> Path | None:
    """Where this job keeps its shards; None for a plain run, which streams.

    The folder is named after all that decides the results, so a rerun never takes over those of another job.
    """
    if arguments.shards is None and not _under_torchrun():
        return None
    if not os.path.isfile(arguments.data):
        raise ValueError(f"a sharded run needs --data to be an ordinary file, and {arguments.data} is not")
    settings = {name: bool(value) if name == "report" else value for name, value in vars(arguments).items()}
    digest = hashlib.sha256(repr(sorted(item for item in settings.items() if item[0] not in _SAME_RESULT)).encode())
    for path in (arguments.data, loaded.path):
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    digest.update(repr(loaded.model and fingerprint(loaded.model.module, loaded.model.tokenizer)).encode())
    parent = arguments.shards or Path(f"{result or 'conformal'}.shards")
    return parent / digest.hexdigest()[:16]


@contextlib.contextmanager
def results_in_order(
    reader: RowReader, work: Callable[[Shard], Any], folder: Path | None, task: str, *, quiet: bool = False
) -> Iterator[Iterator[Any] | None]:
    """`work`'s JSON value for each shard on rank 0, and None on the others.

    The stored shards are removed only if rank 0 leaves the block without an error.
    """
    if folder is None:
        yield _streamed(reader, work, task, quiet)
        return
    with _connected():
        if len(set(_from_every_rank(folder.name))) > 1:
            raise ValueError("the ranks see different data, calibrations, weights or flags: give every node the same")
        count = _store_own_shards(reader, work, folder, task)
        _from_every_rank("done")
        results = _collected(folder, count)
        yield results if rank() == 0 else None
        for _ in results:  # This is where the other ranks send theirs.
            pass
        _from_every_rank("written")
        _remove(folder)


def _streamed(reader: RowReader, work: Callable[[Shard], Any], task: str, quiet: bool) -> Iterator[Any]:
    with progress(task, hidden=quiet) as bar:
        for shard in reader.shards():
            yield work(shard)
            bar.update(len(shard.ids))


def _store_own_shards(reader: RowReader, work: Callable[[Shard], Any], folder: Path, task: str) -> int:
    """Returns the number of shards of all ranks."""
    folder.mkdir(parents=True, exist_ok=True)
    count = kept = 0
    with progress(task, hidden=rank() != 0) as bar:
        for count, shard in enumerate(reader.shards(), start=1):
            path = _path(folder, count - 1)
            if (count - 1) % world_size() == rank():
                if path.is_file():
                    kept += 1
                else:
                    result = json.dumps(work(shard))
                    with replacing(path) as temporary:
                        temporary.write_text(result, encoding="ascii")
            bar.update(len(shard.ids))
    if kept:
        say(f"rank {rank()} kept {kept:,} finished shards of an earlier run, from {folder}")
    return count


def _collected(folder: Path, count: int) -> Iterator[Any]:
    for number in range(count):
        owner = number % world_size()
        stored = [_path(folder, number).read_text(encoding="ascii") if owner == rank() else ""]
        if owner != 0 and rank() in (0, owner):
            with _peer_failures():
                if rank() == 0:
                    dist.recv_object_list(stored, src=owner)
                else:
                    dist.send_object_list(stored, dst=0)
        if rank() == 0:
            yield json.loads(stored[0])


def _path(folder: Path, number: int) -> Path:
    return folder / f"{number:08d}.shard"


def _remove(folder: Path) -> None:
    for path in (*folder.glob("*.shard"), *folder.glob(".*.partial")):
        path.unlink(missing_ok=True)
    for empty in (folder, folder.parent):
        with contextlib.suppress(OSError):  # Another rank was first, or other jobs keep shards there too.
            empty.rmdir()


@contextlib.contextmanager
def _connected() -> Iterator[None]:
    if world_size() == 1:
        yield
        return
    # Some releases of gloo greet on standard output, which is for results alone.
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with _peer_failures():
            dist.init_process_group("gloo", timeout=_PATIENCE)
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _peer_failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = re.sub(r"^\[.*?\] ", "", re.split(r"\. |\n", str(error))[0])  # Without gloo's source file.
        raise ConnectionError(
            f"rank {rank()} lost another rank ({cause}), so the job has no result. Run it again to resume from the "
            "finished shards"
        ) from error


def _from_every_rank(word: str) -> list[str]:
    """Waits for all ranks, and gives the word of each."""
    words = [word] * world_size()
    if world_size() > 1:
        with _peer_failures():
            dist.all_gather_object(words, word)
    return words
