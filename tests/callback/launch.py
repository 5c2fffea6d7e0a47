"""Starts ranks in each of Lightning's ways, on the loopback interface. Each rank writes its results to a file."""

import json
import multiprocessing
import os
import socket
import sys
import warnings
from pathlib import Path

import torch
from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry

import conformal_torch as ct
from conformal_torch.callback import ConformalCallback
from tests.callback.models import label_data, loader, logged, trainer
from tests.callback.scenarios import AGREEING, Still, run_all

_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": _INTERFACE, "NCCL_SOCKET_IFNAME": _INTERFACE}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def write(launch, rank, results):
    Path(f"{launch}-{rank}.json").write_text(json.dumps(results))


def as_rank_of_three(rank):
    os.environ["LOCAL_RANK"] = str(rank)
    # Under any name but "gloo", Lightning validates in inference mode, as it does with NCCL.
    StrategyRegistry.register("ddp_inference", DDPStrategy, process_group_backend="cpu:gloo")
    write("three", rank, run_all({"strategy": "ddp_inference", "devices": 3}))


def in_the_parent(options, test):
    """What the process that started the ranks knows afterwards."""
    model, conformal = Still(), ConformalCallback(ct.InteractionScore(), size_rows=300)
    run = trainer(conformal, **options)
    run.fit(model, loader(label_data(205, 0)), loader(label_data(499, 499)))
    result = logged(run)
    if test:
        result["test"] = run.test(model, loader(label_data(151, 3)), verbose=False)[0]
    # A new Trainer on one device is how people test after training on several.
    result["alone"] = trainer(conformal).test(model, loader(label_data(151, 3)), verbose=False)[0]
    return result | {"rows": conformal.predictor.n_calibration, "threshold": conformal.predictor.threshold(0.1)}


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if sys.argv[1:] == ["cuda"]:
        os.environ["MASTER_PORT"] = free_port()
        names = [name for name in AGREEING if name != "sharded weights"]
        for strategy in ("auto", "ddp"):
            write(strategy, 0, run_all({"accelerator": "cuda", "strategy": strategy, "devices": 1}, names))
        return
    if "TORCHELASTIC_RUN_ID" in os.environ:
        write("two nodes", os.environ["RANK"], run_all({"strategy": "ddp", "num_nodes": 2}, ["one bad row", "labels"]))
        return
    if "LOCAL_RANK" not in os.environ:  # Otherwise this is the copy that `ddp` starts below.
        os.environ["MASTER_PORT"] = free_port()
        ranks = [multiprocessing.get_context("fork").Process(target=as_rank_of_three, args=[at]) for at in range(3)]
        for step in ("start", "join"):
            for rank in ranks:
                getattr(rank, step)()
        for strategy in ("ddp_notebook", "ddp_spawn"):
            os.environ["MASTER_PORT"] = free_port()
            write(strategy, 0, in_the_parent({"strategy": strategy, "devices": 2}, test=strategy == "ddp_notebook"))
        os.environ["MASTER_PORT"] = free_port()
    write("two", os.environ.get("LOCAL_RANK", 0), run_all({"strategy": "ddp", "devices": 2}))


if __name__ == "__main__":
    main()
