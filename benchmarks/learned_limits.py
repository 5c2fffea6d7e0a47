"""What limits the learned score's sets: `python -m benchmarks.learned_limits [--embeddings FOLDER] [NAME ...]`.

Each line changes one thing. Scores are fitted on the tune rows and measured on the calibration rows, at the threshold
that covers 90% of them. The test rows are only ever added to the fitting rows. `--embeddings` names a folder that keeps
MiniLM's embeddings of the texts between runs; they take about five minutes to make.
"""

import argparse
import gzip
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import conformal_torch as ct
from benchmarks.data import data_folder
from benchmarks.label_data import Task, load_task
from benchmarks.printing import print_header

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_TOKENS = {"arxiv": 64, "asrs": 128}
_FOLDS = 4


def mean_size(score: ct.Score, logits: Tensor, labels: Tensor, shifts: Tensor | float = 0.0) -> float:
    """Gives the mean size at 90% coverage, with `shifts` added to each row's scores."""
    threshold = (score.score(logits, labels) + shifts).quantile(0.9)
    return float(score.region(logits, threshold - shifts).log_size().exp().mean())


def learned(logits: Tensor, labels: Tensor, train: Tensor) -> ct.LearnedInteractionScore:
    return ct.LearnedInteractionScore().fit(preds=logits, target=labels, train_target=train)


def embeddings(name: str, rows: int, folder: Path) -> Tensor:
    """Embeds the texts of the tune and calibration rows, which come first in the permutation that made the splits."""
    if not (path := folder / f"{name}.npy").exists():
        from transformers import AutoModel, AutoTokenizer

        with gzip.open(data_folder() / "text" / f"{name}.jsonl.gz") as lines:
            texts = [json.loads(line)["text"] for line in lines]
        texts = [texts[row] for row in np.random.default_rng(0).permutation(len(texts))[:rows]]
        tokenizer, model, parts = AutoTokenizer.from_pretrained(_ENCODER), AutoModel.from_pretrained(_ENCODER), []
        for start in range(0, rows, 16):
            options = {"truncation": True, "max_length": _TOKENS[name], "padding": True, "return_tensors": "pt"}
            tokens = tokenizer(texts[start : start + 16], **options)
            with torch.inference_mode():
                parts.append((model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(dim=1))
        np.save(path, nn.functional.normalize(torch.cat(parts)).numpy())
    return torch.from_numpy(np.load(path))


def corrected(task: Task, inputs: Tensor, hidden: int) -> tuple[Tensor, Tensor]:
    """Adds a function of `inputs` to the tune and calibration logits, with a hidden layer or without one.

    Each tune row's correction comes from the other folds. The number of steps is the one that does best on them.
    """
    (logits, labels), n = task.tune, len(task.tune.labels)
    inputs, fold_of = (inputs - inputs[:n].mean(dim=0)) / inputs[:n].std(), torch.arange(n) % _FOLDS
    both, loss = torch.cat([logits, task.calibration.logits]).float(), nn.BCEWithLogitsLoss(reduction="sum")
    torch.manual_seed(0)
    steps = []
    for fold in range(_FOLDS):
        first = [nn.Linear(inputs.shape[1], hidden), nn.GELU(), nn.Dropout(0.3)] if hidden else []
        model = nn.Sequential(*first, last := nn.Linear(hidden or inputs.shape[1], logits.shape[1], bias=False))
        nn.init.zeros_(last.weight)
        kept, line = (fold_of != fold).nonzero().flatten(), torch.tensor([1.0, 0.0], requires_grad=True)
        groups = [{"params": model.parameters(), "lr": 3e-3 if hidden else 5e-4}, {"params": [line], "lr": 0.02}]
        optimiser, seen = torch.optim.Adam(groups, eps=3.0), []
        for step in range(100):
            optimiser.zero_grad()
            loss(line[0] * both[kept] + line[1] + model.train()(inputs[kept]), labels[kept].float()).backward()
            optimiser.step()
            if step % 5 == 4:
                seen.append((line[0] * both + line[1] + model.eval()(inputs)).detach())
        steps.append(torch.stack(seen))
    found = torch.stack(steps)
    held_out = found[fold_of, :, torch.arange(n)].transpose(0, 1)
    best = int(torch.stack([loss(each, labels.float()) for each in held_out]).argmin())
    return held_out[best], found[:, best, n:].mean(dim=0)


def trials(name: str, folder: Path | None) -> Iterator[tuple[str, float]]:
    task = load_task(name)
    (logits, labels), train, new = task.tune, task.train_labels, task.calibration
    yield "the paper's score", mean_size(ct.InteractionScore(2.0, 1.0).fit(target=train), *new)
    yield "the learned score", mean_size(score := learned(logits, labels, train), *new)
    half = len(labels) // 2
    yield "half the fitting rows", mean_size(learned(logits[:half], labels[:half], train), *new)
    twice = torch.cat([logits, task.test.logits]), torch.cat([labels, task.test.labels])
    yield "twice the fitting rows", mean_size(learned(*twice, train), *new)
    yield "a quarter of the training labels", mean_size(learned(logits, labels, train[::4]), *new)
    log_totals = -score.lowest(new.logits) - score.label_probabilities(new.logits, 2048).best_probability.log()
    yield "a normaliser summed over the best 2,048", mean_size(score, *new, log_totals)
    more = {"a network on all the logits": (torch.cat([logits, new.logits]).float().clamp(min=-8), 128)}
    if folder is not None:
        embedded = embeddings(name, len(labels) + len(new.labels), folder)
        more |= {"a linear map of the embedding": (embedded, 0), "a network on the embedding": (embedded, 128)}
    for title, (inputs, hidden) in more.items():
        tune, calibration = corrected(task, inputs, hidden)
        yield title, mean_size(learned(tune, labels, train), calibration, new.labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["arxiv", "asrs"])
    parser.add_argument("--embeddings", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print_header("Data", "With", "Mean size")
    for name in arguments.names:
        for title, size in trials(name, arguments.embeddings):
            print(f"| {name} | {title} | {size:,.1f} |", flush=True)


if __name__ == "__main__":
    main()
