"""What the fuzzers share: mutations of bytes, and a loop that keeps each input that gave no clear error."""

import argparse
import collections
import contextlib
import faulthandler
import io
import random
import resource
import tempfile
import time
import traceback
import warnings
from pathlib import Path

SLOW_SECONDS = 5
MOST_BYTES = 3 << 30
"""An input that asks for more memory is a finding, and must not take the machine down."""


def mutated(rng, data, tokens):
    """`data` with a few bytes changed, dropped, repeated or replaced by one of the `tokens`."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 1, 1, 2, 4, 30])
        data[start:end] = rng.choice(
            [rng.randbytes(end - start), b"", data[start:end] * rng.choice([2, 500]), *[rng.choice(tokens)] * 3]
        )
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.03 else data)


def is_clear(error):
    """Whether the package worded this error itself."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = "conformal_torch" in Path(place.filename).parts and place.line.startswith("raise")
    return is_ours and isinstance(error, ValueError | OSError)


def fuzz(trial, description):
    """Calls `trial(rng, path)` with seed after seed. A crash leaves its input in the folder that is printed."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0, help="the first one; a finding is repeated from its seed")
    arguments, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="fuzz-"))
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    warnings.simplefilter("ignore")
    print(f"inputs go to {folder}", flush=True)
    counts, seen, seed, end = collections.Counter(), set(), arguments.seed, time.process_time() + arguments.seconds
    while (started := time.process_time()) < end:
        outcome, finding = "read", None
        (folder / "seed").write_text(str(seed))
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                trial(random.Random(seed), folder / "input")
        except Exception as error:
            outcome, frames = "refused", traceback.extract_tb(error.__traceback__)
            if not is_clear(error):
                place = [frame for frame in frames if "conformal_torch" in frame.filename] or frames
                finding = f"{type(error).__name__} at {place[-1].filename}:{place[-1].lineno}", str(error)[:200]
        if time.process_time() - started > SLOW_SECONDS:
            finding = f"slow {seed}", ""
        if finding and finding[0] not in seen:
            seen.add(finding[0])
            (folder / "input").replace(folder / f"finding-{seed}")
            print(f"seed {seed}: {finding[0]}: {finding[1]}", flush=True)
        counts["findings" if finding else outcome] += 1
        seed += 1
    print(dict(counts))
    raise SystemExit(bool(seen))
