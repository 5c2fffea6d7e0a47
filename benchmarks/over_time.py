"""Online calibration and the drift alarm on rows in time order: `python -m benchmarks.over_time [part ...]`."""

import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.signal import lfilter

import conformal_torch as ct
from benchmarks.data import data_folder
from conformal_torch.core.dependence import depends_on_neighbors

REGRESSION = ("etth1", "rf1", "bias_correction")
SCORES: dict[str, Any] = {
    "ellipsoid": lambda: ct.EllipsoidScore(),
    "running": lambda: ct.EllipsoidScore(ct.RunningCovariance()),
    "box": lambda: ct.CopulaScore(),
}
ASRS_DELAY = 50


@dataclass(frozen=True)
class Stream:
    """The fitting, calibration and later rows of one file, end to end."""

    preds: torch.Tensor
    target: torch.Tensor
    n_fit: int
    start: int
    delay: int
    train: torch.Tensor | None = None

    @classmethod
    def read(cls, name: str) -> "Stream":
        file, labelled = np.load(data_folder() / "streams" / f"{name}.npz"), name == "asrs"
        parts = ("tune" if labelled else "fit", "calibration", "stream")
        keys = ("logits", "labels") if labelled else ("preds", "target")
        preds, target = ([torch.from_numpy(file[f"{part}_{key}"]) for part in parts] for key in keys)
        more: Any = (ASRS_DELAY, torch.from_numpy(file["train_labels"])) if labelled else (int(file["delay"]),)
        return cls(torch.cat(preds), torch.cat(target), len(preds[0]), len(preds[0]) + len(preds[1]), *more)

    def shuffled(self, seed: int) -> "Stream":
        order = torch.randperm(len(self.preds), generator=torch.Generator().manual_seed(seed))
        return replace(self, preds=self.preds[order], target=self.target[order])

    def fitted(self, score: Any) -> Any:
        if not score.learns_from_preds:
            return score.fit(target=self.train)
        return score.fit(preds=self.preds[: self.n_fit], target=self.target[: self.n_fit], train_target=self.train)

    @property
    def calibration(self) -> Any:
        return self.preds[self.n_fit : self.start], self.target[self.n_fit : self.start]

    @property
    def later(self) -> Any:
        return self.preds[self.start :], self.target[self.start :]

    def follow(self, online: Any, batch: int = 1) -> Iterator[Any]:
        """Yields each batch's regions and targets. A row's label arrives `delay` rows after the row."""
        waiting: deque[Any] = deque()
        for preds, target in zip(*(each.split(batch) for each in self.later), strict=True):
            waiting.append((online.predict(preds), target))
            yield waiting[-1]
            if len(waiting) * batch > self.delay:
                online.update(*waiting.popleft())


def cases() -> Iterator[tuple[str, str, Any]]:
    yield from ((name, kind, make()) for name in REGRESSION for kind, make in SCORES.items())
    yield "asrs", "interaction", ct.InteractionScore()
    yield "asrs", "learned", ct.LearnedInteractionScore()


def summary(pairs: list[Any], volumes: bool) -> str:
    covered = torch.cat([region.contains(target) for region, target in pairs]).double()
    assert all(region.threshold.isfinite().all() for region, _ in pairs)
    volume = f" / {torch.cat([region.log_size() for region, _ in pairs]).mean():.2f}" if volumes else ""
    return f"{covered.mean():.3f} / {covered.unfold(0, 300, 1).mean(dim=1).min():.2f}{volume}"


def compare(name: str, kind: str, stream: Stream, score: Any, volumes: bool) -> None:
    stream.fitted(score)
    split = ct.ConformalPredictor(score).calibrate(*stream.calibration).predict(stream.later[0])
    pairs = list(stream.follow(ct.OnlinePredictor(score).calibrate(*stream.calibration)))
    print(f"{name:16}{kind:12}{summary([(split, stream.later[1])], volumes):26}{summary(pairs, volumes)}")


def streams() -> None:
    print("coverage / worst 300 rows / mean log volume: split, then online")
    for name, kind, score in cases():
        compare(name, kind, Stream.read(name), score, name in REGRESSION)


def shuffled(shuffles: int = 3) -> None:
    print(f"median online size / median split size on shuffled rows, in batches of 25; {shuffles} shuffles")
    for name, kind, score in cases():
        ratios: Any = []
        for seed in range(shuffles):
            stream = Stream.read(name).shuffled(seed)
            stream.fitted(score)
            rival = stream.fitted(ct.EllipsoidScore()) if kind == "running" else score
            split = ct.ConformalPredictor(rival).calibrate(*stream.calibration)
            online = ct.OnlinePredictor(score).calibrate(*stream.calibration)
            regions = [region for region, _ in stream.follow(online, 25)]
            if name in REGRESSION:
                widths = [
                    torch.cat([each.bounds()[1] - each.bounds()[0] for each in some]).median(dim=0).values
                    for some in (regions, [split.predict(stream.later[0])])
                ]
                ratios.append(widths[0] / widths[1])
            else:  # Counting is slow, so one row in 25 is counted.
                firsts = torch.cat([region.threshold[:1] for region in regions])
                both = (score.region(stream.later[0][::25], each) for each in (firsts, split.threshold()))
                sizes = [each.quick_size().log_size.median() for each in both]
                ratios.append((sizes[0] - sizes[1]).exp()[None])
        ratios = torch.stack(ratios)
        middle = ratios.median(dim=0).values
        print(
            f"{name:16}{kind:12}median shuffle {middle.min():.2f} to {middle.max():.2f} by target, "
            f"any shuffle {ratios.min():.2f} to {ratios.max():.2f}"
        )


def alarm(shuffles: int = 300) -> None:
    stream = Stream.read("asrs")
    score = stream.fitted(ct.InteractionScore())
    for kept, title in ((2, "with labels"), (1, "without")):
        monitor = ct.DriftMonitor(score).calibrate(*stream.calibration[:kept]).update(*stream.later[:kept])
        false = 0
        for seed in range(shuffles):
            mixed = stream.shuffled(seed)
            false += ct.DriftMonitor(score).calibrate(*mixed.calibration[:kept]).update(*mixed.later[:kept]).alarm
        print(f"{title:12} alarm at row {monitor.alarm_row}; {false} false alarms in {shuffles} shuffles")


def speed(rows: int = 1000) -> None:
    print("CPU time of one row: plain predict, online predict and update, ratio")
    for name, kind, score in cases():
        stream = Stream.read(name)
        stream.fitted(score)
        split = ct.ConformalPredictor(score).calibrate(*stream.calibration)
        online = ct.OnlinePredictor(score).calibrate(*stream.calibration)
        single = list(zip(*(each[:rows].split(1) for each in stream.later), strict=True))
        plain = both = 0.0
        for first in range(0, rows, 50):  # In turns, so that both meet the same load on the machine.
            began = time.process_time()
            for preds, _ in single[first : first + 50]:
                split.predict(preds)
            middle = time.process_time()
            for preds, target in single[first : first + 50]:
                online.update(online.predict(preds), target)
            plain, both = plain + middle - began, both + time.process_time() - middle
        print(f"{name:16}{kind:12}{1e6 * plain / rows:5.0f} µs {1e6 * both / rows:5.0f} µs {both / plain:5.1f}")


def autoregression(rows: int, memory: float, random: np.random.Generator, columns: int = 2) -> np.ndarray:
    return lfilter([(1 - memory**2) ** 0.5], [1, -memory], random.normal(size=(rows + 500, columns)), axis=0)[500:]


def unseen() -> None:
    print("streams that played no part in choosing the steps: split, then online")
    file = np.load(data_folder() / "logits" / "reuters.npz")
    parts: Any = [
        torch.cat([torch.from_numpy(file[f"{part}_{key}"]) for part in ("tune", "calibration", "later")])
        for key in ("logits", "labels")
    ]
    found: list[Any] = [
        (
            "reuters",
            ct.InteractionScore(),
            Stream(parts[0], parts[1], 675, 1350, ASRS_DELAY, torch.from_numpy(file["train_labels"])),
        )
    ]
    random, later = np.random.default_rng(2024), np.arange(-2000, 3000).clip(0)[:, None]
    for name, errors in {
        "jump": autoregression(5000, 0.5, random, 4) * np.where(later > 1000, 3, 1),
        "trend": autoregression(5000, 0.8, random, 4) + later / 500,
        "heavy, seasonal": random.standard_t(3, (5000, 4)) * np.exp(0.7 * np.sin(later / 200)),
    }.items():
        found.append(
            (name, SCORES["running"](), Stream(torch.zeros(5000, 4), torch.from_numpy(errors), 1000, 2000, 24))
        )
    for name, score, stream in found:
        compare(name, "", stream, score, volumes=False)


def steady(runs: int = 100) -> None:
    print(f"stationary AR(1) errors, 1,000 calibration and 2,000 later rows; findings in {runs} runs")
    preds = torch.zeros(2000, 2)
    for memory in 0, 0.5, 0.9, 0.97:
        found = np.zeros(3, int)
        for seed in range(runs):
            fit, calibration, later = np.split(autoregression(4000, memory, np.random.default_rng(seed)), [1000, 2000])
            score = ct.EllipsoidScore().fit(preds=preds[:1000], target=fit)
            result = ct.evaluate(ct.ConformalPredictor(score).calibrate(preds[:1000], calibration), preds, later)
            monitor = ct.DriftMonitor(score).calibrate(preds[:1000], calibration).update(preds, later)
            found += [result.below_level, result.broken and not result.below_level, monitor.alarm]
        print(f"lag-1 correlation {memory:<5} below level {found[0]}, else a bad period {found[1]}, alarm {found[2]}")


def dependence(tables: int = 10_000) -> None:
    print(f"exchangeable tables that are called dependent, of {tables:,} in each line")
    random = np.random.default_rng(0)
    draws: dict[str, Any] = {
        "normal": random.standard_normal,
        "Cauchy": random.standard_cauchy,
        "rare labels": lambda shape: random.random(shape) < 0.02,
    }
    for name, draw in draws.items():
        for shape in (40, 1), (130, 3), (300, 1), (700, 2):
            print(f"{name:12}{shape!s:10}{sum(depends_on_neighbors(draw(shape)) for _ in range(tables))}")


if __name__ == "__main__":
    parts: dict[str, Any] = {
        each.__name__: each for each in (streams, unseen, shuffled, alarm, speed, steady, dependence)
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
