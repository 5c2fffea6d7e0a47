"""What the rules that decide achieve on real outputs, over repeated halvings of the calibration and test rows.

Run `python -m benchmarks.decisions`. It takes about a minute.
"""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

import conformal_torch as ct
from benchmarks.label_data import load_task
from benchmarks.printing import print_table

HALVINGS = 100
_RARE = 0.01


class Halvings:
    """The learned score, fitted on a task's tune rows, and the other held-out rows."""

    def __init__(self, name: str) -> None:
        task = load_task(name)
        self.name, self.names = name, list(map(str, range(task.train_labels.shape[1])))
        self.score = ct.LearnedInteractionScore(label_names=self.names)
        self.score.fit(preds=task.tune.logits, target=task.tune.labels, train_target=task.train_labels)
        self.logits, self.labels = (torch.cat(pair) for pair in zip(task.calibration, task.test, strict=True))
        self.rare = [self.names[label] for label in (task.train_labels.double().mean(dim=0) < _RARE).nonzero()]

    def calibrations(self, predictor: ct.Predictor, scores: Tensor) -> Iterator[Tensor]:
        """Calibrates on each random half in turn, and yields the numbers of the other rows."""
        for seed in range(HALVINGS):
            calibration, test = torch.from_numpy(np.random.default_rng(seed).permutation(len(scores))).chunk(2)
            predictor.calibrate_scores(scores[calibration])
            yield test

    def shares(self, predictor: ct.Predictor, alphas: list[float]) -> Iterator[tuple[float, dict[str, str]]]:
        """Yields, for each level, the mean of the promised share and of each side share."""
        scores = predictor.scores(self.logits, self.labels)
        for alpha in alphas:
            found: dict[str, list[float]] = {}
            for test in self.calibrations(predictor, scores):
                sides = {name: each.outcomes for name, each in predictor.side_shares(scores[test], alpha=alpha).items()}
                for name, (value, weight) in {"main": predictor.outcomes(scores[test], alpha=alpha), **sides}.items():
                    found.setdefault(name, []).extend([float(value @ weight / weight.sum())] if weight.any() else [])
            yield alpha, {name: f"{np.mean(values):.1%}" if values else "–" for name, values in found.items()}

    def listed(self, predictor: ct.Predictor, field: str) -> str:
        """Gives the mean number of labels in a field of the answers, after the last halving's calibration."""
        return f"{getattr(predictor.predict(self.logits, alpha=0.1), field).sum(dim=1).double().mean():.1f}"


def _selective(tasks: list[Halvings]) -> Iterator[list[str]]:
    for task in tasks:
        for alpha, found in task.shares(ct.SelectivePredictor(task.score), [0.05, 0.1, 0.3]):
            yield [task.name, f"{alpha:.0%}", found["accepted"], found["main"], found["deferred_coverage"]]


def _precision(tasks: list[Halvings]) -> Iterator[list[str]]:
    for task in tasks:
        predictor = ct.PrecisionPredictor(task.score)
        ((_, found),) = task.shares(predictor, [0.1])
        yield [task.name, found["main"], found["asserted"], found["recall"], task.listed(predictor, "undecided")]


def _recall(tasks: list[Halvings]) -> Iterator[list[str]]:
    for task in tasks:
        for ranking, given in (("logits", {"label_names": task.names}), ("learned score", {"score": task.score})):
            for groups in ("no", "yes"):
                # At a level of almost 1 the group lists nothing of its own, and its recall is only measured.
                alphas = None if groups == "yes" else {"rare": 0.999999}
                predictor = ct.RecallPredictor(**given, label_groups={"rare": task.rare}, label_alphas=alphas)
                ((_, found),) = task.shares(predictor, [0.1])
                shares = found["main"], found["recall_of_rare"]
                yield [task.name, ranking, groups, *shares, task.listed(predictor, "possible")]


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ct.ConformalWarning)
    tasks = [Halvings(name) for name in ("reuters", "arxiv", "asrs")]
    header = ["Data", "Error limit", "Accepted", "Right", "Deferred rows covered"]
    print_table("Selective prediction", header, _selective(tasks))
    header = ["Data", "Precision", "True labels asserted", "Recall of yes and check", "Labels to check"]
    print_table("Precision control at 90%", header, _precision(tasks))
    header = ["Data", "Ranked by", "Rare group", "Recall", "Recall of rare labels", "Labels listed"]
    print_table("Recall control at 90%", header, _recall(tasks))


if __name__ == "__main__":
    main()
