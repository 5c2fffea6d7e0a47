"""Conformal prediction for PyTorch: label sets and regression regions that hold the truth with a chosen probability."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from conformal_torch import methods

if TYPE_CHECKING:
    from conformal_torch.auto.score import AutoScore as AutoScore
    from conformal_torch.core.columns import Column as Column
    from conformal_torch.core.errors import ConformalWarning as ConformalWarning
    from conformal_torch.core.errors import StaleCalibrationError as StaleCalibrationError
    from conformal_torch.core.predictor import Predictor as Predictor
    from conformal_torch.core.promise import Outcomes as Outcomes
    from conformal_torch.core.promise import Promise as Promise
    from conformal_torch.core.region import Region as Region
    from conformal_torch.core.region import Size as Size
    from conformal_torch.core.score import Score as Score
    from conformal_torch.core.storage import load as load
    from conformal_torch.evaluation.measuring import evaluate as evaluate
    from conformal_torch.evaluation.result import Evaluation as Evaluation
    from conformal_torch.labelsets.hierarchy.scores import HierarchyScore as HierarchyScore
    from conformal_torch.labelsets.hierarchy.scores import ParentScore as ParentScore
    from conformal_torch.labelsets.interaction import InteractionScore as InteractionScore
    from conformal_torch.labelsets.learned.score import LearnedInteractionScore as LearnedInteractionScore
    from conformal_torch.labelsets.members import Members as Members
    from conformal_torch.labelsets.sets import LabelSets as LabelSets
    from conformal_torch.labelsets.single_label import SingleLabelScore as SingleLabelScore
    from conformal_torch.models.pipeline import pipeline as pipeline
    from conformal_torch.models.running import run_model as run_model
    from conformal_torch.regression.boxes import Boxes as Boxes
    from conformal_torch.regression.copula_comparison import UnguaranteedCopula as UnguaranteedCopula
    from conformal_torch.regression.copula_score import CopulaScore as CopulaScore
    from conformal_torch.regression.ellipsoid_score import EllipsoidScore as EllipsoidScore
    from conformal_torch.regression.ellipsoids import Ellipsoids as Ellipsoids
    from conformal_torch.regression.learned_covariance import LearnedCovariance as LearnedCovariance
    from conformal_torch.regression.local_covariance import LocalCovariance as LocalCovariance
    from conformal_torch.regression.predicted_covariance import PredictedCovariance as PredictedCovariance
    from conformal_torch.regression.quantile_score import QuantileScore as QuantileScore
    from conformal_torch.regression.running_covariance import RunningCovariance as RunningCovariance
    from conformal_torch.rules.binary_relevance import BinaryRelevancePredictor as BinaryRelevancePredictor
    from conformal_torch.rules.cross_conformal import CrossConformalPredictor as CrossConformalPredictor
    from conformal_torch.rules.decisions import Decisions as Decisions
    from conformal_torch.rules.drift import DriftMonitor as DriftMonitor
    from conformal_torch.rules.online import OnlinePredictor as OnlinePredictor
    from conformal_torch.rules.precision import LabelDecisions as LabelDecisions
    from conformal_torch.rules.precision import PrecisionPredictor as PrecisionPredictor
    from conformal_torch.rules.recall import RecallPredictor as RecallPredictor
    from conformal_torch.rules.selective import SelectivePredictor as SelectivePredictor
    from conformal_torch.rules.split_conformal import ConformalPredictor as ConformalPredictor

# Names load on first use, so that `conformal-torch --help` need not wait for torch.
_PLACES = [
    *(
        part.factory
        for method in (methods.SCORES | methods.WRAPPERS | methods.RULES).values()
        for part in method.parts()
    ),
    "core.columns:Column",
    "core.errors:ConformalWarning",
    "core.errors:StaleCalibrationError",
    "core.predictor:Predictor",
    "core.promise:Outcomes",
    "core.promise:Promise",
    "core.region:Region",
    "core.region:Size",
    "core.score:Score",
    "core.storage:load",
    "evaluation.measuring:evaluate",
    "evaluation.result:Evaluation",
    "labelsets.members:Members",
    "labelsets.sets:LabelSets",
    "models.pipeline:pipeline",
    "models.running:run_model",
    "regression.boxes:Boxes",
    "regression.copula_comparison:UnguaranteedCopula",
    "regression.ellipsoids:Ellipsoids",
    "rules.cross_conformal:CrossConformalPredictor",
    "rules.decisions:Decisions",
    "rules.precision:LabelDecisions",
    "rules.drift:DriftMonitor",
]
_PLACE_OF = {str(place).partition(":")[2]: place for place in _PLACES}
_SUBMODULES = ("callback", "metrics", "plots", "weights")
__all__ = sorted(_PLACE_OF)


def __getattr__(name: str) -> Any:
    if name not in (*_SUBMODULES, *_PLACE_OF):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"{__name__}.{_PLACE_OF.get(name, name + ':')}")


def __dir__() -> list[str]:
    return __all__
