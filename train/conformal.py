"""The `conformal` section of a config: what a run calibrates."""

from typing import Any

from conformal_torch import methods
from conformal_torch.auto.score import AutoScore
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.score import Score, Task
from train.data import SplitData


def build_predictor(
    data: SplitData, score: Score | None, rule: str, settings: dict[str, Any], alpha: float
) -> Predictor:
    """Makes the predictor, which is neither fitted nor calibrated. Raises for what would fail after the training."""
    task: Task = "regression" if data.task == "regression" else "labels"
    method = methods.RULES[rule]
    if rule not in methods.names_for(task, methods.RULES):
        raise ValueError(
            f"the rule {rule} is not for {data.task}: choose {', '.join(methods.names_for(task, methods.RULES))}"
        )
    known: dict[str, Any] = {"alpha": alpha}
    if method.takes("score") and (score is not None or not method.optional_score):
        known["score"] = score = score or AutoScore(task)
        if score.task != task:
            other = "multi-label" if score.task == "labels" else "regression"
            raise ValueError(f"{type(score).__name__} is for {other}, but {type(data).__name__} is for {data.task}")
        if task == "labels":
            score.label_names = data.target_names
    elif score is not None:
        raise ValueError(
            f"the rule {rule} judges each label on its own, and takes no score: give --conformal.score null"
        )
    else:
        known["label_names"] = data.target_names
    for setting in settings:
        if setting in ("score", "alpha", "label_names") or not method.takes(setting):
            raise ValueError(f"conformal.settings has {setting!r}, which the rule {rule} does not take from there")
    predictor: Predictor = method.cls(
        **{name: value for name, value in known.items() if method.takes(name)}, **settings
    )
    if predictor.score.inputs != "logits":
        gives = "logits, so the score's inputs must be logits" if task == "labels" else "no quantiles"
        raise ValueError(f"the model gives {gives}")
    predictor.alpha = alpha
    return predictor
