"""Split conformal prediction, which promises coverage."""

from fractions import Fraction
from typing import Protocol, TypeVar, cast

from torch import Tensor

from conformal_torch.core.inputs import Array
from conformal_torch.core.level import conformal_rank
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.region import Region
from conformal_torch.core.score import Score
from conformal_torch.core.settings import Configured

_RegionT = TypeVar("_RegionT", bound=Region, covariant=True)


class _ScoreOf(Protocol[_RegionT]):
    """Lets editors and type checkers see which kind of region a predictor gives."""

    def region(self, preds: Array, threshold: float | Array, *, features: Array | None = None) -> _RegionT: ...


class ConformalPredictor(Predictor[_RegionT], kind="conformal_predictor"):
    """Split conformal prediction: the threshold is the ⌈(n+1)(1−α)⌉-th smallest of `n` calibration scores.

    A new row's region holds its target with probability at least 1 − α, if the calibration rows and the new row are
    exchangeable and neither the model nor the score has learned from them.

    >>> import torch
    >>> import conformal_torch as ct
    >>> predictor = ct.ConformalPredictor(ct.InteractionScore(mu=torch.zeros(2, 2)))
    >>> predictor.calibrate_scores(torch.arange(1.0, 20.0)).threshold(alpha=0.1)
    18.0
    """

    covers_by_p_value = True

    def __init__(self, score: _ScoreOf[_RegionT]) -> None:
        super().__init__(cast(Score, score))

    @property
    def description(self) -> str:
        """The score's class, with its parts and switches."""
        changed = self.score.changed_settings()
        details = [type(part).__name__ for part in changed.values() if isinstance(part, Configured) and part.settings]
        details += [f"{name}=True" for name, value in changed.items() if value is True]
        return type(self.score).__name__ + (f"({', '.join(details)})" if details else "")

    def _threshold_of(self, arranged: Tensor, alpha: Fraction) -> Tensor:
        return arranged[conformal_rank(len(arranged), alpha) - 1]
