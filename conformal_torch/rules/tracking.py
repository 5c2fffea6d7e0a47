"""One group's threshold, which follows the recent scores and pays back the misses that it owes."""

import math
from dataclasses import dataclass
from operator import sub
from typing import Self

import numpy as np
import torch

from conformal_torch.core.score import BEYOND_REACH
from conformal_torch.core.state import State, Storable

# Lengths are in expected misses, and steps in spreads of the latest scores, so they suit any α and any score.
_WINDOW, _LATEST, _RECENT = 100, 10, 5
_STEP_PER_OWED_MISS, _STEP_PER_RECENT_MISS = 0.02, 0.07
_LEADING_ROWS, _LEADING_LEVEL = 10, 0.7
_FORGIVEN_FOR = 30
_MISSES_IN_HAND = 6  # Misses come in bursts, so a moving threshold aims at this many fewer than it may have.
# The split threshold stands while chance explains the excess: 4.5 deviations of the recent one, 12% of α overall.
_RECENT_CHANCE = 7
_FIRST_TOLERATED, _DRIFT_TOLERATED, _MOST_TOLERATED = 12, 0.12, 60
_GUARD, _GUARD_STRIDE = 100, 10
_FULL_SPEED_DELAY = 50  # In labels. Later ones need smaller steps, or the threshold swings ever wider.
_EXCESS_PER_SLOWDOWN, _LARGE_SLOWDOWN = 16, 4
_LONGEST_WINDOW = 50_000
_LARGEST_SCORE, _LARGEST_THRESHOLD, _LARGEST_EXPONENT = 1e150, 1e299, 700


@dataclass(eq=False)
class Tracker(Storable, kind="tracker"):
    """A threshold with what it has seen. Its size is fixed, and `after` gives a new one."""

    window: np.ndarray
    """The latest finite scores, oldest first. At the start, calibration scores stand in for them."""
    delays: list[float]
    """For each of the latest labels, how many others arrived between its row's prediction and itself."""
    alpha: float
    threshold: float
    unit: float
    """The spread of the calibration scores. It is positive."""
    labelled: int = 0
    missed: int = 0
    moving: bool = False
    """Whether the threshold has left that of split conformal prediction."""
    recent_excess: float = 0.0
    forgiven: float = 0.0
    """The part of the excess from before the threshold moved. It is paid back slowly."""
    slowdown: float = 1.0

    @classmethod
    def start(cls, scores: np.ndarray, threshold: float, alpha: float) -> Self:
        """Starts at `threshold`, from sorted calibration `scores` of which at least one is finite."""
        scores, size = _usable(scores), min(math.ceil(_rows(_WINDOW, alpha)), _LONGEST_WINDOW)
        # Steps of the golden ratio spread every stretch of the window evenly over the calibration scores.
        ranks = (np.arange(size) * (math.sqrt(5) - 1) / 2 % 1).argsort().argsort()
        window = scores[(2 * ranks + 1) * len(scores) // (2 * size)]
        spreads = (_quantile(scores, 0.9) - _quantile(scores, 0.1), scores[-1] - scores[0], abs(scores[0]), 1.0)
        unit = float(next(each for each in spreads if each > 0))
        threshold = threshold if abs(threshold) < BEYOND_REACH else _quantile(scores, 1 - alpha)
        return cls(window, [0] * _FULL_SPEED_DELAY, alpha, threshold, unit)

    @property
    def excess(self) -> float:
        """How many more rows were missed than α allows. It is negative when fewer were."""
        return self.missed - self.alpha * self.labelled

    def after(self, scores: np.ndarray, missed: int, labelled_then: np.ndarray) -> Self:
        """Gives the tracker that has also seen rows with these `scores`, of which `missed` lay outside their region.

        `labelled_then` is the number of labels that had been counted when each row was predicted.
        """
        size, arrived, fading = len(self.window), _usable(scores), len(scores) / _rows(_RECENT, self.alpha)
        if len(arrived) > size:  # The very end of a large batch need not be typical, so its later half is sampled.
            arrived = arrived[
                np.linspace(min(len(arrived) // 2, len(arrived) - size), len(arrived) - 1, size).round().astype(int)
            ]
        added = (missed - self.alpha * len(scores)) * -math.expm1(-fading) / fading
        seen = type(self)(**vars(self))
        seen.window = np.concatenate([self.window[len(arrived) :], arrived])
        seen.labelled, seen.missed = self.labelled + len(scores), self.missed + missed
        then = labelled_then[-_FULL_SPEED_DELAY:].tolist()
        seen.delays = [*self.delays[len(then) :], *map(sub, range(seen.labelled - len(then), seen.labelled), then)]
        seen.recent_excess = self.recent_excess * math.exp(-fading) + added
        seen.forgiven = self.forgiven * math.exp(-fading * _RECENT / _FORGIVEN_FOR)
        tolerated = min(_FIRST_TOLERATED + _DRIFT_TOLERATED * self.alpha * seen.labelled, _MOST_TOLERATED)
        if not self.moving and abs(seen.excess) < tolerated and abs(seen.recent_excess) < _RECENT_CHANCE:
            seen.forgiven = seen.excess - seen.recent_excess
            return seen
        delay = sorted(seen.delays)[len(seen.delays) // 2]
        # An excess that built up under long delays stays scaled down until it is paid back.
        seen.slowdown = max(1.0, delay / _FULL_SPEED_DELAY, min(self.slowdown, abs(seen.excess) / _EXCESS_PER_SLOWDOWN))
        seen.moving, seen.threshold = True, seen._next_threshold(seen.slowdown)
        return seen

    def _next_threshold(self, slowdown: float) -> float:
        level, excess, window = 1 - self.alpha, self.excess / slowdown, _sorted(self.window)
        latest, quantile = self.window[-len(window) * _LATEST // _WINDOW :], _quantile(window, level)
        low = min(_quantile(window, level / 9), _quantile(_sorted(latest), level / 9))
        spread, owed = quantile - low, self.excess - self.forgiven + _MISSES_IN_HAND
        if owed < 0:  # Misses that were saved are spent a few at a time, or an easy stretch would end in a bad one.
            owed *= min(max(1 - self.recent_excess / _RECENT_CHANCE, 0), 1)
        step = _STEP_PER_OWED_MISS * owed + _STEP_PER_RECENT_MISS * self.recent_excess
        # Where scores persist, the last few show a change before it causes misses.
        if spread > 0 and (persistence := _persistence(np.minimum(np.maximum(latest, low), quantile), spread)) > 0:
            last = _sorted(latest[-_LEADING_ROWS:])
            step += persistence * (_quantile(last, _LEADING_LEVEL) - _quantile(window, _LEADING_LEVEL)) / spread
        # After a very large batch the window alone is a good guide, so its debt is spread over about ten more.
        step /= slowdown * max(1.0, math.sqrt(slowdown / _LARGE_SLOWDOWN))
        guard = 0.0
        if abs(excess) > _GUARD:
            # The promise rests on this term: whatever the window holds, it passes any score as the excess grows.
            guard = self.unit * math.expm1(min((abs(excess) - _GUARD) / _GUARD_STRIDE, _LARGEST_EXPONENT))
            step, guard = math.copysign(step, excess), math.copysign(guard, excess)
        # Steps down shrink, so that regions do not become empty for a few hundred easy rows.
        threshold = quantile + ((spread or self.unit) * step if step > 0 else spread * math.expm1(step)) + guard
        return max(-_LARGEST_THRESHOLD, min(threshold, _LARGEST_THRESHOLD))

    def state(self) -> State:
        # As one tensor, whose size in a file does not depend on the digits.
        window, delays, *numbers = vars(self).values()
        return {"values": torch.from_numpy(np.concatenate([numbers, delays, window]))}

    @classmethod
    def from_state(cls, state: State) -> Self:
        numbers, delays, window = np.split(state["values"].numpy(), [9, 9 + _FULL_SPEED_DELAY])
        alpha, threshold, unit, labelled, missed, moving, *rest = numbers.tolist()
        return cls(window, delays.tolist(), alpha, threshold, unit, int(labelled), int(missed), bool(moving), *rest)


def _rows(misses: float, alpha: float) -> float:
    return misses / min(alpha, 0.1)


def _persistence(scores: np.ndarray, spread: float) -> float:
    """The correlation of each score with the next."""
    centred = (scores - np.add.reduce(scores) / len(scores)) / spread
    squares = float(centred.dot(centred))
    return float(centred[1:].dot(centred[:-1])) / squares if squares > 1e-20 else 0.0


def _sorted(scores: np.ndarray) -> np.ndarray:
    ordered = scores.copy()
    ordered.sort()  # For one label at a time, the wrappers of NumPy's functions cost more than their work.
    return ordered


def _usable(scores: np.ndarray) -> np.ndarray:
    if len(scores) == 1 and abs(scores.item()) < _LARGEST_SCORE:
        return scores
    return scores[abs(scores) < BEYOND_REACH].clip(-_LARGEST_SCORE, _LARGEST_SCORE)


def _quantile(ordered: np.ndarray, level: float) -> float:
    """The value that a further score stays below with probability `level`, or the nearest end of `ordered`."""
    place = min(max(level * (len(ordered) + 1) - 1, 0), len(ordered) - 1)
    below, above = ordered.item(math.floor(place)), ordered.item(math.ceil(place))
    return below + place % 1 * (above - below)
