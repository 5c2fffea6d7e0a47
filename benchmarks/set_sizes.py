"""Set sizes of each score: `python -m benchmarks.set_sizes [--rows N] [--few | --even] [NAME or FILE.npz ...]`."""

import argparse
import math

import torch

import conformal_torch as ct
from benchmarks.label_data import Task, load_task
from benchmarks.printing import print_header
from conformal_torch.labelsets.score import LabelScore

ALPHAS = (0.05, 0.1, 0.2)
FITTING_ROWS = (0, 3, 10, 30, 100, 300, 1000)
_COUNT_LIMIT = 10**7


def fitted_scores(task: Task) -> dict[str, LabelScore]:
    """The paper's score, the default and the learned one, in that order."""
    tune, train = task.tune, task.train_labels
    return {
        "paper": ct.InteractionScore(phi=2.0, weight=1.0).fit(target=train),
        "default": ct.InteractionScore().fit(target=train),
        "learned": ct.LearnedInteractionScore().fit(preds=tune.logits, target=tune.labels, train_target=train),
    }


def log_sizes(sets: ct.LabelSets) -> tuple[torch.Tensor, bool]:
    """Each row's log size, and whether all were counted."""
    size = sets.size()
    doubtful = (~size.exact & (size.log_size < math.log(_COUNT_LIMIT / 2))).nonzero().flatten()
    count = sets[doubtful].count(_COUNT_LIMIT)
    logs, exact = size.log_size.clone(), size.exact.clone()
    logs[doubtful[count.complete]], exact[doubtful] = count.value[count.complete].double().log(), count.complete
    return logs, bool(exact.all())


def number(log: float) -> str:
    if log > math.log(3e4):
        return f"10^{log / math.log(10):.1f}"
    return f"{math.exp(log):,.{int(log < math.log(100))}f}"


def report(name: str, rows: int | None) -> None:
    task = load_task(name)
    predictors = [ct.ConformalPredictor(score).calibrate(*task.calibration) for score in fitted_scores(task).values()]
    for alpha in ALPHAS:
        means, cells, coverage = [], [], []
        for predictor in predictors:
            sets = predictor.predict(task.test.logits, alpha=alpha)
            logs, exact = log_sizes(sets[:rows])
            means.append(float(logs.logsumexp(dim=0)) - math.log(len(logs)))
            cells.append(f"{'' if exact else '≈ '}{number(means[-1])} ({number(float(logs.median()))})")
            coverage.append(f"{sets.contains(task.test.labels).double().mean():.3f}")
        gains = [f"{number(means[0] - mean)}×" for mean in means[1:]]
        print("|", " | ".join([name, str(alpha), *cells, *gains, " / ".join(coverage)]), "|", flush=True)


def report_few_rows(name: str, rows: int | None) -> None:
    """The learned score's mean size over the default's, at α = 0.1, when it is fitted on the first tune rows only."""
    task = load_task(name)
    (logits, labels), train = task.tune, task.train_labels

    def log_total(score: LabelScore) -> float:
        sets = ct.ConformalPredictor(score).calibrate(*task.calibration).predict(task.test.logits[:rows], alpha=0.1)
        return float(log_sizes(sets)[0].logsumexp(dim=0))

    default, cells = log_total(ct.InteractionScore().fit(target=train)), []
    for n in FITTING_ROWS:
        score = ct.LearnedInteractionScore().fit(preds=logits[:n], target=labels[:n], train_target=train)
        cells.append(f"{math.exp(log_total(score) - default):.2f}" if n <= len(labels) else "")
    print("|", " | ".join([name, *cells]), "|", flush=True)


def report_evenness(name: str, rows: int | None) -> None:
    """Coverage at α = 0.1 in each fifth of the rows, by the score of their best combination, and the sizes."""
    task = load_task(name)
    (logits, labels), plain = task.test, fitted_scores(task)["learned"]
    assert isinstance(plain, ct.LearnedInteractionScore)
    for title, score in (("plain", plain), ("adaptive", plain.with_adaptive())):
        sets = ct.ConformalPredictor(score).calibrate(*task.calibration).predict(logits, alpha=0.1)
        fifths = sets.contains(labels)[plain.lowest(logits).argsort()].double().tensor_split(5)
        sizes = log_sizes(sets[:rows])[0].exp().round()
        cells = [f"{sizes.median():,.0f}", f"{sizes.mean():,.1f}", f"{(sizes <= 5).double().mean():.0%}"]
        print("|", " | ".join([name, title, ", ".join(f"{each.mean():.2f}" for each in fifths), *cells]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["arxiv", "asrs", "yeast"])
    parser.add_argument("--rows", type=int, help="measure the sizes of the first test rows only")
    parser.add_argument("--few", action="store_true", help="vary the number of fitting rows, in place of α")
    parser.add_argument("--even", action="store_true", help="compare the plain and the adaptive learned score")
    arguments = parser.parse_args()
    measure = report
    columns = ["α", "Paper: mean (median)", "Default", "Learned", "Default's gain", "Learned's gain", "Coverage"]
    if arguments.few:
        measure, columns = report_few_rows, list(map(str, FITTING_ROWS))
    elif arguments.even:
        measure, columns = report_evenness, ["Score", "Coverage, easy to hard", "Median", "Mean", "At most 5"]
    print_header("Data", *columns)
    for name in arguments.names:
        measure(name, arguments.rows)


if __name__ == "__main__":
    main()
