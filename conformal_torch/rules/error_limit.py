"""What the rules share that keep an error rate under a limit, at a stated confidence."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import ClassVar

from torch import Tensor

from conformal_torch.core.chance import Chance, range_of_chance
from conformal_torch.core.level import exact_alpha
from conformal_torch.core.predictor import RegionT
from conformal_torch.core.promise import Promise
from conformal_torch.core.score import Score
from conformal_torch.rules.joint_model import joint_score
from conformal_torch.rules.several_thresholds import SeveralThresholds

_HIGHEST_CONFIDENCE = 0.999999  # The p-values are exact to about a thousandth of what this leaves.


@dataclass(frozen=True)
class ErrorLimitPromise(Promise):
    """A promise that holds for a stated share of calibrations, and not only on average over them."""

    without_rows: str | None = "nothing is decided"

    def chance(self, rows: int, calibration_rows: float, alpha: float) -> Chance:
        # The rule pays for its confidence by deciding less, so any higher share is as promised.
        return range_of_chance(rows, float(calibration_rows), alpha)._replace(high=1.0)


class ErrorLimitPredictor(SeveralThresholds[RegionT]):
    """A rule that decides above a cutoff, and whose decisions are wrong at a rate of at most α with some confidence.

    Its first threshold is that of the answers for people, and its second is the cutoff.
    """

    decides = True
    """The answers are meant for people, so the command's CSV is a review queue."""

    _nothing_decided: ClassVar[str]
    _confidence: float

    def __init__(self, score: Score, confidence: float) -> None:
        super().__init__(joint_score(score, type(self).__name__))
        if not isinstance(confidence, Real) or not 0 < confidence <= _HIGHEST_CONFIDENCE:
            allowed = f"above 0 and at most {_HIGHEST_CONFIDENCE}"
            raise ValueError(f"confidence must be a number {allowed}, such as 0.9, got {confidence!r}")
        self._confidence = float(confidence)

    @property
    def confidence(self) -> float:
        """The share of calibrations for which the error limit holds."""
        return self._confidence

    @property
    def description(self) -> str:
        """The rule's class, with its score's."""
        return f"{type(self).__name__}({type(self.score).__name__})"

    def cutoff(self, alpha: float | None = None, *, group: str | int | None = None) -> float:
        """The probability above which the rule decides; inf when it decides nothing."""
        return float(self._thresholds_of_group(alpha, group)[1])

    def reachable_alpha(self, *, group: str | int | None = None) -> float | None:
        """The lowest error limit, in whole percent, at which the rule decides anything; None if there is none.

        It is advice. The confidence is that of a limit which was chosen without looking at the calibration rows.
        """
        return self._reachable_alpha(self._rows_of_group(group)[1])

    @abstractmethod
    def _cutoff_of(self, arranged: Tensor, alpha: Fraction) -> float:
        """Gives one group's cutoff."""

    @property
    def _risk(self) -> float:
        return 1 - self._confidence

    def _reachable_alpha(self, arranged: Tensor) -> float | None:
        limits = (Fraction(percent, 100) for percent in range(1, 100))
        usable = (limit for limit in limits if len(arranged) >= self._rows_needed(limit))
        return next((float(limit) for limit in usable if self._cutoff_of(arranged, limit) < math.inf), None)

    def _shortfalls(self, arranged: Tensor, thresholds: Tensor, alpha: Fraction) -> list[str]:
        if thresholds[1] < math.inf:
            return []
        reachable = self._reachable_alpha(arranged)
        advice = "no limit is within reach" if reachable is None else f"alpha={reachable:g} is within reach"
        return [
            f"{self._nothing_decided}: {len(arranged):,} calibration rows do not show an error of at most "
            f"alpha={float(alpha):g} at {100 * self.confidence:g}% confidence. With this model and these rows, {advice}"
        ]


def second_level(alpha: float | None, name: str) -> float | None:
    """Returns the level of a rule's second promise, if it is None or between 0 and 1."""
    try:
        return None if alpha is None else float(exact_alpha(alpha))
    except ValueError:
        raise ValueError(f"{name} must be a number strictly between 0 and 1, or None, got {alpha!r}") from None
