"""Fits a score in the one way that the command, the callback and a training share."""

from torch import Tensor

from conformal_torch.core.rows import Rows
from conformal_torch.core.score import Score


def fit_score(score: Score, rows: Rows | None, train_target: Tensor | None) -> Score:
    """Fits `score` on held-out `rows`, on the targets of the model's training rows, or on both.

    A score that learns from outputs gets held-out rows, because a model errs less on its training rows than it ever
    will again. One that learns from targets alone prefers the training rows, which are many more.
    """
    if train_target is not None and not score.learns_from_preds:
        return score.fit(target=train_target)
    if rows is None or not len(rows):
        raise ValueError("there are too few rows: none is left to fit the score on")
    more = {"train_target": train_target} if score.takes_train_target else {}
    return score.fit(preds=rows.preds, target=rows.target, features=rows.features, **more)
