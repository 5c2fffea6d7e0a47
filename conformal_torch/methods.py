"""The methods that the command offers, by name."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import conformal_torch as ct
from conformal_torch.cli.arguments import LABEL_SCORES, REGRESSION_SCORES
from conformal_torch.core.predictor import Predictor
from conformal_torch.evaluation.result import Rule
from conformal_torch.io.layout import Layout


@dataclass(frozen=True)
class Method:
    """`build` takes the layout, and those of `options` that were given, by name."""

    build: Callable[..., Any]
    options: tuple[str, ...] = ()
    needs_features: bool = False


def _labels(layout: Layout) -> dict[str, Any]:
    return {"inputs": layout.kind, "label_names": layout.names}


def _local_ellipsoid(_: Layout, density: bool = False, **options: Any) -> Any:
    return ct.EllipsoidScore(ct.LocalCovariance(**options), density)


def _predicted_ellipsoid(_: Layout, density: bool = False, covariance_form: str = "covariance") -> Any:
    return ct.EllipsoidScore(ct.PredictedCovariance(covariance_form), density)


_METHODS = {
    "interaction": Method(lambda layout, **given: ct.InteractionScore(**given, **_labels(layout)), ("phi", "weight")),
    "learned": Method(lambda layout: ct.LearnedInteractionScore(**_labels(layout))),
    "recall": Method(lambda layout: ct.RecallPredictor(**_labels(layout))),
    "binary-relevance": Method(lambda layout: ct.BinaryRelevancePredictor(**_labels(layout))),
    "ellipsoid": Method(lambda _, **given: ct.EllipsoidScore(**given), ("density",)),
    "local-ellipsoid": Method(_local_ellipsoid, ("density", "neighbors", "local_weight"), needs_features=True),
    "learned-ellipsoid": Method(
        lambda _, **given: ct.EllipsoidScore(ct.LearnedCovariance(), **given), ("density",), needs_features=True
    ),
    "predicted-ellipsoid": Method(_predicted_ellipsoid, ("density", "covariance_form"), needs_features=True),
    "box": Method(lambda _: ct.CopulaScore()),
    "normalized-box": Method(lambda _: ct.CopulaScore(normalized=True), needs_features=True),
}
_OPTIONS = sorted({option for method in _METHODS.values() for option in method.options})


def choose(arguments: Namespace, layout: Layout) -> tuple[str, Method]:
    """The method that the flags name, or the default for this kind of output."""
    scores = REGRESSION_SCORES if layout.is_regression else LABEL_SCORES
    if arguments.score not in (None, *scores):
        raise ValueError(f"--score {arguments.score} does not apply to {layout.kind}: choose from {', '.join(scores)}")
    if layout.is_regression and arguments.rule is not None:
        raise ValueError("--rule is for labels, but these outputs are regression predictions")
    if arguments.rule not in (None, "sets") and arguments.score is not None:
        raise ValueError(f"--rule {arguments.rule} judges each label on its own, and takes no --score")
    name = (arguments.score or scores[0]) if arguments.rule in (None, "sets") else arguments.rule
    method = _METHODS[name]
    for option in _OPTIONS:
        if getattr(arguments, option) is not None and option not in method.options:
            takers = " or ".join(other for other, each in _METHODS.items() if option in each.options)
            raise ValueError(f"--{option.replace('_', '-')} does not apply to {name}: it needs --score {takers}")
    if method.needs_features and layout.feature_columns is None:
        raise ValueError(f"--score {name} adapts to each row's features: name their columns with --features")
    if arguments.features is not None and not method.needs_features:
        raise ValueError(f"{name} does not use --features: for regression, --score learned-ellipsoid does")
    return name, method


def build(method: Method, arguments: Namespace, layout: Layout) -> Predictor:
    """Neither fitted nor calibrated."""
    given = {option: value for option in method.options if (value := getattr(arguments, option)) is not None}
    built = method.build(layout, **given)
    return built if isinstance(built, Predictor) else ct.ConformalPredictor(built)


def describe(predictor: Predictor) -> str:
    """By the names of its classes, which the manual explains."""
    if not isinstance(predictor, ct.ConformalPredictor):
        return type(predictor).__name__
    score = predictor.score
    covariance = type(getattr(score, "covariance", None)).__name__
    details = [covariance] if covariance in ct.__all__ else []
    details += [f"{option}=True" for option in ("density", "normalized") if getattr(score, option, False)]
    return type(score).__name__ + (f"({', '.join(details)})" if details else "")


def flags_of(predictor: Predictor) -> list[str]:
    """What a text model's calibration must be given again to keep its kind of guarantee and its small sets."""
    rule = rule_of(predictor)
    flags: list[str] = ["--rule", rule] if rule in ("recall", "binary-relevance") else []
    if isinstance(predictor.score, ct.LearnedInteractionScore):
        flags += ["--score", "learned"]
    if predictor.group_sizes:
        flags += ["--group-column", predictor.metadata.get("group_column", "group")]
    return flags


def rule_of(predictor: Predictor) -> Rule:
    """What a row's answer looks like."""
    if isinstance(predictor, ct.RecallPredictor):
        return "recall"
    if isinstance(predictor, ct.BinaryRelevancePredictor):
        return "binary-relevance"
    return "sets" if hasattr(predictor.score, "inputs") else "regression"
