"""Conformal prediction for PyTorch: label sets and regression regions that hold the truth with a chosen probability."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conformal_torch.core.errors import ConformalWarning as ConformalWarning
    from conformal_torch.core.errors import StaleCalibrationError as StaleCalibrationError
    from conformal_torch.core.region import Region as Region
    from conformal_torch.core.score import Score as Score
    from conformal_torch.core.storage import load as load
    from conformal_torch.labelsets.interaction import InteractionScore as InteractionScore
    from conformal_torch.labelsets.learned.score import LearnedInteractionScore as LearnedInteractionScore
    from conformal_torch.labelsets.members import Members as Members
    from conformal_torch.labelsets.sets import LabelSets as LabelSets
    from conformal_torch.regression.boxes import Boxes as Boxes
    from conformal_torch.regression.copula_comparison import UnguaranteedCopula as UnguaranteedCopula
    from conformal_torch.regression.copula_score import CopulaScore as CopulaScore
    from conformal_torch.regression.ellipsoid_score import EllipsoidScore as EllipsoidScore
    from conformal_torch.regression.ellipsoids import Ellipsoids as Ellipsoids
    from conformal_torch.regression.learned_covariance import LearnedCovariance as LearnedCovariance
    from conformal_torch.regression.local_covariance import LocalCovariance as LocalCovariance
    from conformal_torch.regression.predicted_covariance import PredictedCovariance as PredictedCovariance
    from conformal_torch.rules.binary_relevance import BinaryRelevancePredictor as BinaryRelevancePredictor
    from conformal_torch.rules.cross_conformal import CrossConformalPredictor as CrossConformalPredictor
    from conformal_torch.rules.recall import RecallPredictor as RecallPredictor
    from conformal_torch.rules.split_conformal import ConformalPredictor as ConformalPredictor

# Names load on first use, so that `conformal-torch --help` need not wait for torch.
_MODULE_OF = {
    "BinaryRelevancePredictor": "rules.binary_relevance",
    "Boxes": "regression.boxes",
    "ConformalPredictor": "rules.split_conformal",
    "ConformalWarning": "core.errors",
    "CopulaScore": "regression.copula_score",
    "CrossConformalPredictor": "rules.cross_conformal",
    "EllipsoidScore": "regression.ellipsoid_score",
    "Ellipsoids": "regression.ellipsoids",
    "InteractionScore": "labelsets.interaction",
    "LabelSets": "labelsets.sets",
    "LearnedCovariance": "regression.learned_covariance",
    "LearnedInteractionScore": "labelsets.learned.score",
    "LocalCovariance": "regression.local_covariance",
    "Members": "labelsets.members",
    "PredictedCovariance": "regression.predicted_covariance",
    "RecallPredictor": "rules.recall",
    "Region": "core.region",
    "Score": "core.score",
    "StaleCalibrationError": "core.errors",
    "UnguaranteedCopula": "regression.copula_comparison",
    "load": "core.storage",
}
_SUBMODULES = ("callback", "metrics", "plots", "weights")
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
