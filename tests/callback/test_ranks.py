"""Any number of ranks, started in any way, gives what a single process gives."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.callback.launch import LOOPBACK, free_port
from tests.callback.scenarios import AGREEING, FAILING, run_all

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")

_HANG_SECONDS = 900


def launched(folder, *commands):
    """Runs the commands side by side, and returns what each rank of each launch wrote."""
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(paths)}
    with (folder / "log").open("w") as log:
        options = {"cwd": folder, "env": environment, "stdout": log, "stderr": log, "start_new_session": True}
        processes = [subprocess.Popen([sys.executable, *command], **options) for command in commands]
    try:
        statuses = [process.wait(_HANG_SECONDS) for process in processes]
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
    assert not any(statuses), (folder / "log").read_text()[-5000:]
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


def flat(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, item in items for name, leaf in flat(item, f"{path}/{key}").items()}


def assert_agrees(name, found, alone):
    if name in FAILING:
        assert re.match(FAILING[name][1], str(found), re.DOTALL), (name, found)
    else:
        assert not isinstance(alone[name], str), alone[name]
        assert flat(found, name) == flat(alone[name], name)


# One test for each launch, because parallel test workers would each repeat a shared fixture.
def test_ranks_on_one_machine(tmp_path):
    alone = run_all({}, AGREEING)
    assert alone["labels"]["rows"] == alone["local ellipsoids"]["rows"] == alone["uneven stream"]["rows"] == 499
    assert alone["mu"] == [[0, 3], [1, 4], [2, 4]]

    (tmp_path / "ranks").mkdir()
    results = launched(tmp_path / "ranks", ["-m", "tests.callback.launch"])
    for rank in ("two-0", "two-1", "three-0", "three-1", "three-2"):
        for name in (*FAILING, *AGREEING):
            assert_agrees(name, results[rank][name], alone)

    tested = alone["labels"]["test"]
    trained = {key: value for key, value in alone["labels"].items() if key not in ("test", "predicted")}
    assert results["ddp_spawn-0"] == {**trained, "alone": tested}
    assert results["ddp_notebook-0"] == {**trained, "alone": tested, "test": tested}


def test_two_nodes_under_torchrun(tmp_path):
    alone, port = run_all({}, ["labels"]), free_port()
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    nodes = [[*torchrun, f"--master-port={port}", f"--node-rank={at}", "-m", "tests.callback.launch"] for at in (0, 1)]
    (tmp_path / "ranks").mkdir()
    results = launched(tmp_path / "ranks", *nodes)
    for rank in ("two nodes-0", "two nodes-1"):
        assert results[rank]["labels"]["rows"] == 499
        for name in ("one bad row", "labels"):
            assert_agrees(name, results[rank][name], alone)


@pytest.mark.gpu
def test_gathering_through_nccl_changes_nothing(tmp_path):
    results = launched(tmp_path, ["-m", "tests.callback.launch", "cuda"])
    assert results["ddp-0"]["labels"]["rows"] == 499
    for name in results["auto-0"]:
        assert_agrees(name, results["ddp-0"][name], results["auto-0"])
