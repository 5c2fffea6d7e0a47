"""How the rules that decide read a score of label combinations."""

import math
from typing import Any

from conformal_torch.core.inputs import Array
from conformal_torch.core.score import Score
from conformal_torch.labelsets.search import LabelProbabilities
from conformal_torch.rules.label_costs import PerLabelScore


def joint_score(score: Any, rule: str) -> Score:
    """Returns `score` if it scores whole combinations of labels."""
    if not isinstance(score, Score) or score.task != "labels" or isinstance(score, PerLabelScore):
        raise ValueError(f"{rule} needs a score of labels, such as LearnedInteractionScore(), got {score!r}")
    return score


def probabilities_of(score: Score, preds: Array, features: Array | None) -> LabelProbabilities:
    """Gives what `score` believes of each label, and of each row's best combination."""
    everything = score.region(preds, math.inf, features=features)
    if not hasattr(everything, "label_probabilities"):
        raise ValueError(f"this rule needs label probabilities, and the regions of {type(score).__name__} have none")
    return everything.label_probabilities()


def adaptive(score: Score) -> Score:
    """Gives the same fit on the scale that covers easy and hard rows alike, if the score has such a scale."""
    return score.with_adaptive() if hasattr(score, "with_adaptive") else score
