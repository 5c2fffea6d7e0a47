"""One warm text through `ct.pipeline`, against the bare model: `python -m benchmarks.pipeline_speed runs/demo`.

The folder is that of a text run, such as the one that `make demo` leaves.
"""

import argparse
import json
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import conformal_torch as ct
from benchmarks.printing import print_header

TEXTS, ROUNDS = 60, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    torch.set_num_threads(1)
    with (run / "splits" / "test.jsonl").open(encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in islice(file, TEXTS)]
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    model = AutoModelForSequenceClassification.from_pretrained(run / "model")
    answer = ct.pipeline(run / "model", device="cpu")

    @torch.inference_mode()
    def bare(text: str) -> object:
        return model(**tokenizer(text, truncation=True, return_tensors="pt")).logits

    jobs: list[Callable[[str], object]] = [bare, answer]
    seconds = np.empty((ROUNDS, len(texts), len(jobs)))
    # The two take turns, so that whatever else the machine does weighs on both.
    for attempt, row, job in np.ndindex(seconds.shape):
        start = time.process_time()
        jobs[job](texts[row])
        seconds[attempt, row, job] = time.process_time() - start
    alone, whole = 1000 * seconds.min(axis=0).mean(axis=0)
    tokens = np.mean([len(ids) for ids in tokenizer(texts, truncation=True)["input_ids"]])
    listed = np.mean([len(each.get("sets") or ()) for each in answer(texts)])
    print_header("Run", "Tokens a text", "Combinations listed", "Tokenizer and model, ms", "Pipeline, ms", "Ratio")
    print(f"| {run.name} | {tokens:.0f} | {listed:,.0f} | {alone:.2f} | {whole:.2f} | {whole / alone:.2f} |")


if __name__ == "__main__":
    main()
