"""What the callback adds to a validation, per row: `python -m benchmarks.callback_cost [logits.npz]`."""

import sys
import time

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import conformal_torch as ct
from benchmarks.label_data import load_task
from benchmarks.printing import print_header
from benchmarks.replay import Replay, quiet_trainer
from benchmarks.timing import cpu_seconds
from conformal_torch.callback import ConformalCallback
from conformal_torch.weights import fingerprint

BATCH_SIZE = 64
UNTRAINED_ROWS, UNTRAINED_LABELS = 500, 130


def validation(logits: Tensor, labels: Tensor, *callbacks: ConformalCallback) -> tuple[float, dict[str, float]]:
    """The CPU seconds of one `trainer.validate`, and what it logged."""
    trainer, loader = quiet_trainer(*callbacks), DataLoader(TensorDataset(logits, labels), BATCH_SIZE)
    start = time.process_time()
    (logged,) = trainer.validate(Replay(), loader, verbose=False)
    return time.process_time() - start, dict(logged)


def measure(name: str, score: ct.Score, logits: Tensor, labels: Tensor, repeats: int = 3) -> str:
    without = min(validation(logits, labels)[0] for _ in range(3))
    runs = [validation(logits, labels, ConformalCallback(score)) for _ in range(repeats)]
    added, logged = min(seconds for seconds, _ in runs) - without, runs[0][1]
    sizes = f"{logged['conformal/median_size']:.3g} | {logged['conformal/cut_short']:.1%}"
    shape = f"{len(logits):,} × {logits.shape[1]}"
    return f"| {name} | `{type(score).__name__}` | {shape} | {sizes} | {1000 * added / len(logits):.3f} |"


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    arxiv = load_task(sys.argv[1] if len(sys.argv) > 1 else "arxiv")
    train, (logits, labels) = arxiv.train_labels, arxiv.calibration
    print_header("Model", "Score", "Rows × labels", "Median set", "Sizes estimated", "Added ms a row")
    print(measure("trained, arXiv", ct.InteractionScore().fit(target=train), logits, labels), flush=True)
    learned = ct.LearnedInteractionScore()
    learned.fit(preds=arxiv.tune.logits, target=arxiv.tune.labels, train_target=train)
    print(measure("trained, arXiv", learned, logits, labels), flush=True)

    commonest = train.sum(dim=0).argsort(descending=True, stable=True)[:UNTRAINED_LABELS]
    with torch.no_grad():
        untrained = nn.Linear(384, UNTRAINED_LABELS)(torch.randn(UNTRAINED_ROWS, 384))
    for name, score in (
        ("untrained", ct.InteractionScore().fit(target=train[:, commonest])),
        ("untrained, μ = 0", ct.InteractionScore(mu=torch.zeros(UNTRAINED_LABELS, UNTRAINED_LABELS))),
    ):
        print(measure(name, score, untrained, labels[:UNTRAINED_ROWS, commonest], repeats=1), flush=True)

    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(105)))
    seconds = cpu_seconds(lambda: fingerprint(model), 3)
    print(f"\nThe fingerprint of 110 million parameters, once a validation: {1000 * seconds:.0f} ms")


if __name__ == "__main__":
    main()
