"""`python -m train.demo`: trains, calibrates, predicts and evaluates on generated text, then on generated numbers.

It ends with a review queue. Each step prints the command that it runs. They run in this process, so that torch is
imported once.
"""

import argparse
import logging
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import transformers

from conformal_torch import cli as command
from train import cli as training

_CONFIGS = Path(__file__).resolve().parent.parent / "configs"
_TICKETS = (
    "The lamp arrived in pieces. Please give me my money back.",
    "It has been two weeks and I still have no printer.",
    "I can't get into my account, and you charged me again.",
)


def text_demo(folder: Path, overrides: Sequence[str] = ()) -> None:
    """Label sets for support tickets. `overrides` are further flags for the training."""
    model, splits = folder / "model", folder / "splits"
    _heading("1. Train a head on frozen MiniLM, on generated support tickets")
    _train("demo.yaml", folder, overrides)
    _heading("2. Calibrate. Training has done so already; this is how, for any transformers classifier")
    _command(
        *("calibrate", "--model", model, "--score", "learned", "--train", splits / "train.jsonl"),
        *("--fit", splits / "validation.jsonl", "--data", splits / "calibration.jsonl"),
    )
    _heading("3. Predict: for 90% of tickets, the true combination of labels is among those listed")
    _command("predict", "--model", model, "--format", "text", *(word for text in _TICKETS for word in ("--text", text)))
    _heading("4. Evaluate on tickets that no step has seen")
    _command("evaluate", "--model", model, "--data", splits / "test.jsonl", "--report", folder / "report.html")


def regression_demo(folder: Path, overrides: Sequence[str] = ()) -> None:
    """Ellipses for two targets, and the boxes that they beat. `overrides` are further flags for the training."""
    splits = folder / "splits"
    _heading("5. Train a regressor for two targets with correlated errors, and calibrate local ellipsoids")
    _train("synthetic.yaml", folder, overrides)
    _heading("6. Boxes and ellipsoids from the saved predictions: the same coverage, in different volumes")
    for score in ("box", "local-ellipsoid"):
        calibration = ("--calibration", folder / f"{score}.safetensors")
        rows = ("--fit", splits / "validation.parquet", "--data", splits / "calibration.parquet")
        _command("calibrate", "--score", score, "--store-rows", *rows, *calibration)
        _command("evaluate", *calibration, "--data", splits / "test.parquet", "--report", folder / f"{score}.html")


def review_demo(folder: Path) -> None:
    """A review queue of tickets, from the model that `text_demo` left in `folder`."""
    splits, use = folder / "splits", ("--model", folder / "model", "--calibration", folder / "selective.safetensors")
    _heading("7. Decide: accept the tickets that can be trusted, with at most 5% of them wrong, and queue the others")
    _command(
        *("calibrate", *use, "--rule", "selective", "--alpha", "0.05", "--score", "learned"),
        *("--train", splits / "train.jsonl", "--fit", splits / "validation.jsonl"),
        *("--data", splits / "calibration.jsonl"),
    )
    _command("predict", *use, "--data", splits / "test.jsonl", "--keep", "text", "--output", folder / "queue.xlsx")
    _command("predict", *use, "--queue", *(word for text in _TICKETS for word in ("--text", text)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m train.demo", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="where the results go (default: runs)")
    folder = parser.parse_args().folder
    del sys.argv[1:]  # LightningCLI warns when it gets arguments both ways.
    logging.disable(logging.INFO)
    transformers.logging.disable_progress_bar()
    text_demo(folder / "demo")
    regression_demo(folder / "synthetic")
    review_demo(folder / "demo")
    results = " and ".join(str(folder / "demo" / name) for name in ("queue.xlsx", "report.html"))
    _heading(f"Done. Open {results}, and see docs/training.md for your own data.")


def _train(config: str, folder: Path, overrides: Sequence[str]) -> None:
    arguments = ["fit", "--config", os.path.relpath(_CONFIGS / config), "--trainer.default_root_dir", str(folder)]
    _run("python -m train", training.main, [*arguments, *overrides])


def _command(*arguments: str | Path) -> None:
    _run("conformal-torch", command.main, [str(argument) for argument in arguments])


def _run(program: str, entry_point: Callable[[list[str]], int], arguments: list[str]) -> None:
    print(f"\n$ {program} {shlex.join(arguments)}", flush=True)
    if status := entry_point(arguments):
        raise SystemExit(status)


def _heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


if __name__ == "__main__":
    main()
