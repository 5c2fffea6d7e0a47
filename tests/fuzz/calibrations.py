"""Fuzzes `load` with damaged files, and with files whose contents are wrong but match their checksum.

python -m tests.fuzz.calibrations [--seconds 600] [--seed 0]
"""

import json
from pathlib import Path

import safetensors
import safetensors.torch
import torch

import conformal_torch as ct
from conformal_torch.core.storage import _checksum
from conformal_torch.core.usage import Usage
from conformal_torch.io.layout import Layout
from tests.fuzz.fuzzing import fuzz, mutated
from tests.methods import regression_rows
from tests.stored.others import OTHERS
from tests.stored.write import GROUPS

FILES = [path for path in sorted(Path(__file__).parents[1].glob("stored/*/*.safetensors")) if "." not in path.stem]
TOKENS = [b'"', b"\\", b"{", b"]", b",", b"0", b"-1", b"9" * 20, b"F16", b"null", b"\0", b"\xff" * 8]
VALUES = [None, True, -1, 0, 1, 2, 0.5, 10**12, 10**400, float("nan"), "", "a", [], [[]], [None], ["a", "a"], {}]
CHANGES = [
    lambda tensor: tensor[:0],
    lambda tensor: tensor[1:],
    lambda tensor: tensor[None],
    lambda tensor: tensor.flatten(),
    lambda tensor: tensor.flip(0),
    lambda tensor: tensor.sum(),
    lambda tensor: tensor.long(),
    lambda tensor: tensor.half(),
    lambda tensor: tensor.bool(),
    lambda tensor: (tensor * -1).to(tensor.dtype),
    lambda tensor: (tensor * 10**9).to(tensor.dtype),
    lambda tensor: tensor * float("nan"),
]


def places(node):
    """Every container in a JSON tree with each of its first keys."""
    for key in list(node)[:30] if isinstance(node, dict) else range(min(len(node), 3)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def resealed(rng, file):
    with safetensors.safe_open(file, framework="pt") as stored:
        header, tensors = stored.metadata(), {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    tree, choice = json.loads(header["predictor"]), rng.random()
    if choice > 0.95 and "metadata" in tree["state"]:
        tree["state"]["metadata"]["dict"][rng.choice(list(vars(Usage())))] = rng.choice(VALUES)
    (node, key), (other, other_key) = rng.choices(list(places(tree)), k=2)
    if choice < 0.3 and tensors:
        name = rng.choice(sorted(tensors))
        tensors[name] = rng.choice(CHANGES)(torch.atleast_1d(tensors[name])).contiguous()
    elif choice < 0.4:
        del node[key]
    else:
        node[key] = json.loads(json.dumps(other[other_key] if choice < 0.55 else rng.choice(VALUES)))
    header["predictor"] = json.dumps(tree) if rng.random() < 0.998 else "[" * 100_000
    return safetensors.torch.save(tensors, header | {"sha256": _checksum(header["predictor"], tensors)})


def trial(rng, path):
    file = rng.choice(FILES)
    path.write_bytes(mutated(rng, file.read_bytes(), TOKENS) if rng.random() < 0.25 else resealed(rng, file))
    _, load, use = OTHERS.get(file.stem, (None, ct.load, None))
    loaded = load(path)
    if isinstance(loaded, ct.Predictor):  # What every front end asks of a calibration before it reads a row.
        repr(loaded), loaded.description, loaded.threshold(), Layout.of(loaded)
    rows = regression_rows(20, 2) if use else safetensors.torch.load_file(file.with_suffix(".results.safetensors"))
    # Parts that do not fit each other may raise anything in use, but must not crash, hang or fill the memory.
    try:
        if use:
            use(loaded, rows)
        else:
            region = loaded.predict(rows["preds"], features=rows["features"], groups=GROUPS)
            region.contains(rows["target"]), region.bounds(), region.size()
    except Exception as error:
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise


if __name__ == "__main__":
    fuzz(trial, __doc__)
