"""Tables 1 and 2, Figure 3 and the 1,000-label run of Najjar, Berthou and Vorobieva.

Run: python -m benchmarks.paper_experiments
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

import conformal_torch as ct
from benchmarks.label_data import load_task
from benchmarks.printing import print_header
from benchmarks.timing import seconds
from conformal_torch.plots.canvas import BLUE, GREEN, ORANGE, RED

COLOURS = {"ecp": RED, "caecp": ORANGE, "pbecp": GREEN, "auto": BLUE}
FIGURE = Path(__file__).parents[1] / "docs" / "images" / "paper-figure-3.png"
# Table 2 of the paper: members, and PBECP's seconds. It gives no thresholds, so ours are those that give these sizes.
PUBLISHED = {
    "dummy": {3683: 7.45, 1562: 3.44, 407: 0.807, 29: 0.093, 5: 0.020, 1: 0.008},
    "arxiv": {16748: 2.55, 7358: 2.21, 2280: 0.482, 388: 0.099, 70: 0.049, 1: 0.013},
    "asrs": {21254: 1.945, 4903: 0.519, 851: 0.256, 501: 0.096, 315: 0.089, 1: 0.019},
}
LARGEST = {"dummy": 4320, "arxiv": 16712, "asrs": 39254}


@dataclass
class Experiment:
    """The paper's hard row: it rounds to the training row with the most labels, so that l1 = l0."""

    name: str
    score: ct.InteractionScore
    probabilities: Tensor

    @classmethod
    def of(cls, name: str, train: Tensor) -> "Experiment":
        score = ct.InteractionScore(phi=2.0, weight=1.0, inputs="probabilities").fit(target=train)
        # The paper does not give its row. Errors are uniform, with the score of 0.35 that its q_min of 0.4 suggests.
        errors = torch.from_numpy(np.random.default_rng(0).random(train.shape[1]))
        errors *= (0.35 / errors.square().sum()).sqrt()
        return cls(name, score, (train[train.sum(dim=1).argmax()].double() - errors).abs()[None])

    def threshold(self, members: int) -> float:
        return float(self.score.region(self.probabilities, torch.inf).members(members).scores(0)[-1])

    def run(self, threshold: float, algorithm: str) -> ct.Members:
        members = self.score.region(self.probabilities, threshold).members(100_000, algorithm, workers=1)
        assert members.complete.all()
        return members

    def milliseconds(self, threshold: float) -> str:
        return " | ".join(f"{seconds(lambda a=a: self.run(threshold, a), 3) * 1e3:.2f}" for a in COLOURS)  # type: ignore[misc]


def dummy(name: str, labels: int) -> Experiment:
    """65 random training rows of 1 to 28 labels."""
    rng = np.random.default_rng(0)
    sizes = np.r_[28, rng.integers(1, 29, 64)]
    return Experiment.of(name, torch.from_numpy(rng.random((65, labels)).argsort() < sizes[:, None]))


def table_1(experiments: list[Experiment]) -> None:
    print_header("Set", "c", "l0", "Density of μ", "Thresholds", "Members at the largest")
    for each in experiments:
        mu, largest = each.score.mu, each.threshold(LARGEST[each.name])
        density = mu.triu().sum() / (len(mu) * (len(mu) + 1) / 2)
        print(
            f"| {each.name} | {len(mu)} | {(each.probabilities > 0.5).sum()} | {density:.0%} "
            f"| {each.threshold(1):.2f} to {largest:.2f} | {each.run(largest, 'auto').counts.item():,} |"
        )


def table_2(experiments: list[Experiment], wide: Experiment) -> None:
    print_header("Set", "Members", "Paper's PBECP, ms", "ECP", "CAECP", "PBECP", "auto")
    for each in experiments:
        for members, published in PUBLISHED[each.name].items():
            print(
                f"| {each.name} | {members:,} | {published * 1e3:,.0f} | {each.milliseconds(each.threshold(members))} |"
            )
    print(f"| {wide.name} | 36 | a few seconds | {wide.milliseconds(wide.threshold(36))} |")


def figure_3(experiments: list[Experiment]) -> None:
    figure = Figure(figsize=(9, 8), layout="constrained")
    for each, (left, right) in zip(experiments, figure.subplots(len(experiments), 2), strict=True):
        thresholds = np.linspace(each.threshold(1), each.threshold(LARGEST[each.name]), 40)
        sizes = np.array([each.run(q, "auto").counts.item() for q in thresholds])
        for algorithm, colour in COLOURS.items():
            generated = np.array([each.run(q, algorithm).generated.item() for q in thresholds])
            left.semilogy(thresholds, sizes / generated, color=colour)
            right.semilogy(thresholds, generated, color=colour, label=algorithm)
        right.semilogy(thresholds, sizes, "k:", label="members")
        left.set(title=each.name, xlabel="threshold q", ylabel="usefulness ratio")
        right.set(title=each.name, xlabel="threshold q", ylabel="vectors generated")
    figure.legend(*right.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(FIGURE, dpi=90)


def main() -> None:
    experiments = [
        dummy("dummy", 150),
        *(Experiment.of(name, load_task(name).train_labels) for name in ("arxiv", "asrs")),
    ]
    table_1(experiments)
    table_2(experiments, dummy("dummy, c = 1,000", 1000))
    figure_3(experiments)


if __name__ == "__main__":
    main()
