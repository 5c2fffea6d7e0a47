"""Several ranks, and resuming."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from conformal_torch.io.row_reader import RowReader

ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
PREDICT = "predict --data test.csv --shard-rows 32"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(module, line):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    command = [*launcher, "--master-port", free_port(), "-m", module, *line.split()]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)


def test_a_killed_rank_fails_the_job_and_a_rerun_finishes_it(run, logits):
    run("calibrate --train train.csv --data calibration.csv")
    killed = torchrun("tests.cli.dying_rank", f"{PREDICT} --output out.jsonl")
    assert killed.returncode != 0
    assert not Path("out.jsonl").exists()

    rerun = torchrun("conformal_torch.cli", f"{PREDICT} --output out.jsonl")
    assert (rerun.returncode, rerun.stdout) == (0, ""), rerun.stderr
    assert "rank 1 kept 2 finished shards" in rerun.stderr
    assert Path("out.jsonl").read_text() == run(PREDICT).out
    assert not Path("out.jsonl.shards").exists()


def test_nodes_need_no_shared_disk_and_may_have_nothing_to_do(run, logits):
    run("calibrate --train train.csv --data calibration.csv --group-column site")
    line = "evaluate --data test.csv --json --shard-rows 160"
    job = {**ENVIRONMENT, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "3", "LOCAL_RANK": "0"}
    nodes = [
        subprocess.Popen(
            [sys.executable, "-m", "conformal_torch.cli", *line.split(), "--shards", f"disk{rank}"],
            env={**job, "RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(3)
    ]
    try:
        outputs = [node.communicate(timeout=600)[0] for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    assert [node.returncode for node in nodes] == [0, 0, 0]
    assert outputs == [run(line).out, "", ""]


@pytest.fixture
def shards_read(run, logits, monkeypatch):
    """The shards that were read since a job was interrupted after four."""
    run("calibrate --train train.csv --data calibration.csv")
    read, seen = RowReader.read, []

    def counting(self, shard, *rest):
        seen.append(shard)
        if len(seen) == 5 and not Path("interrupted").exists():
            Path("interrupted").touch()
            raise KeyboardInterrupt
        return read(self, shard, *rest)

    monkeypatch.setattr(RowReader, "read", counting)
    assert run(f"{PREDICT} --shards kept", status=130).out == ""
    seen.clear()
    return seen


def test_one_process_resumes_too(run, shards_read):
    resumed = run(f"{PREDICT} --shards kept").out
    assert len(shards_read) == 6
    assert resumed == run(PREDICT).out
    assert not Path("kept").exists()


@pytest.mark.parametrize("change", ["flag", "data", "calibration"])
def test_shards_of_another_job_are_not_reused(run, shards_read, change):
    if change == "data":
        Path("test.csv").write_text(Path("test.csv").read_text().replace("r0,", "first,"))
    if change == "calibration":
        run("calibrate --data calibration.csv")
    line = PREDICT + " --alpha 0.3" * (change == "flag")
    assert run(f"{line} --shards kept").out == run(line).out


def test_standard_input_cannot_be_sharded(run, logits, monkeypatch):
    run("calibrate --data calibration.csv")
    with open("test.csv") as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert "ordinary file" in run("predict --data - --shards kept", status=1).err
