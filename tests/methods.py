"""Every score and rule, behind one interface. A line in `METHODS` holds a new method to the contract."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np
import torch

import conformal_torch as ct

LABELS = ["a", "b", "c", "d", "e"]
PARENTS = {"d": "c", "e": "c"}
FOLDS = 3


@dataclass(frozen=True)
class Rows:
    preds: torch.Tensor
    target: torch.Tensor
    features: torch.Tensor

    def __len__(self):
        return len(self.preds)

    def __getitem__(self, rows):
        return self.map(lambda values: values[rows])

    def map(self, change):
        return Rows(*(change(getattr(self, field.name)) for field in fields(self)))


def label_rows(n, seed):
    """Logits in quarters, so that scores tie, for labels of which two exclude each other."""
    random = np.random.default_rng(seed)
    logits = np.round(4 * random.normal(-0.7, 2, (n, len(LABELS)))) / 4
    target = random.logistic(logits) > 0
    target[:, 1] &= ~target[:, 0]
    return Rows(torch.tensor(logits).float(), torch.tensor(target), torch.zeros(n, 1))


def class_rows(n, seed):
    """Rows with exactly one label."""
    rows = label_rows(n, seed)
    classes = (rows.preds + torch.tensor(np.random.default_rng(seed).gumbel(size=rows.preds.shape))).argmax(dim=1)
    return Rows(rows.preds, classes[:, None] == torch.arange(len(LABELS)), rows.features)


def tree_rows(n, seed):
    """Rows in which the labels d and e always come with their parent c."""
    rows = label_rows(n, seed)
    rows.target[:, 2] = rows.target[:, 2:].any(dim=1)
    return rows


def regression_rows(n, seed):
    """Three correlated targets, whose standard deviations are the features."""
    random = np.random.default_rng(seed)
    features, preds = random.uniform(0.3, 2, (n, 3)), random.normal(size=(n, 3))
    noise = 0.6 * random.normal(size=(n, 3)) + 0.8 * random.normal(size=(n, 1))
    return Rows(*(torch.tensor(values).float() for values in (preds, preds + features * noise, features)))


@dataclass(frozen=True)
class Method:
    rows: Callable[[int, int], Rows]
    make_score: Callable[[], ct.Score] | None
    rule: str = "ConformalPredictor"
    trains_on_labels: bool = False

    @property
    def is_cross(self):
        return self.rule == "CrossConformalPredictor"

    @property
    def of_labels(self):
        return self.rows in (label_rows, class_rows, tree_rows)

    @property
    def fitting_rows(self):
        return self.rows(80, 0)

    def fit(self, score, rows):
        more = {"train_target": self.rows(200, 1).target} if self.trains_on_labels else {}
        return score.fit(preds=rows.preds, target=rows.target, features=rows.features, **more)

    @functools.cached_property
    def score(self):
        """Fitted once, and shared by all tests."""
        return self.fit(self.make_score(), self.fitting_rows)

    def calibrated(self, rows, score=None, **options):
        rule = getattr(ct, self.rule)
        predictor = rule(label_names=LABELS) if self.make_score is None else rule(score or self.score)
        if self.is_cross:
            options.setdefault("folds", torch.arange(len(rows)) % FOLDS)
        return predictor.calibrate(rows.preds, rows.target, features=rows.features, **options)

    def preds(self, rows):
        """What `predict` takes: for cross-conformal prediction, the outputs of models that differ a little."""
        return [rows.preds + fold / 4 for fold in range(FOLDS)] if self.is_cross else rows.preds

    def predict(self, predictor, rows, **options):
        return predictor.predict(self.preds(rows), features=rows.features, **options)

    def results(self, predictor, rows, alpha=0.2, **options):
        """All that a caller can learn about these rows, by name."""
        region = self.predict(predictor, rows, alpha=alpha, **options)
        results = {
            "scores": predictor.scores(self.preds(rows), rows.target, features=rows.features),
            "threshold": region.threshold,
            "contains": region.contains(rows.target),
            "log_size": region.log_size(),
        }
        results["covered"] = predictor.covered(results["scores"], alpha=alpha, **options)
        if results["scores"].ndim == 2:  # Recall control pads to the batch's longest row.
            del results["scores"]
        if predictor.covers_by_p_value:
            results["p_value"] = predictor.p_value(self.preds(rows), rows.target, features=rows.features, **options)
        results["lower"], results["upper"] = region.bounds()
        return results


METHODS = {
    "interaction": Method(label_rows, lambda: ct.InteractionScore(label_names=LABELS)),
    "interaction_given_mu": Method(label_rows, lambda: ct.InteractionScore(2.0, 1.0, mu=0.1 * (1 - torch.eye(5)))),
    "learned_interaction": Method(label_rows, lambda: ct.LearnedInteractionScore(), trains_on_labels=True),
    "adaptive": Method(label_rows, lambda: ct.LearnedInteractionScore(adaptive=True)),
    "single_label": Method(class_rows, lambda: ct.SingleLabelScore(label_names=LABELS)),
    "parents": Method(label_rows, lambda: ct.ParentScore(ct.InteractionScore(label_names=LABELS), PARENTS)),
    "hierarchy": Method(tree_rows, lambda: ct.HierarchyScore(ct.InteractionScore(label_names=LABELS), PARENTS)),
    "ellipsoid": Method(regression_rows, lambda: ct.EllipsoidScore()),
    "local_ellipsoid": Method(regression_rows, lambda: ct.EllipsoidScore(ct.LocalCovariance(neighbors=12))),
    "tuned_local_density": Method(regression_rows, lambda: ct.EllipsoidScore(ct.LocalCovariance("auto"), density=True)),
    "learned_density": Method(regression_rows, lambda: ct.EllipsoidScore(ct.LearnedCovariance(hidden=8), density=True)),
    "predicted_ellipsoid": Method(regression_rows, lambda: ct.EllipsoidScore(ct.PredictedCovariance("std"))),
    "running_ellipsoid": Method(regression_rows, lambda: ct.EllipsoidScore(ct.RunningCovariance())),
    "auto_labels": Method(label_rows, lambda: ct.AutoScore("labels"), trains_on_labels=True),
    "box": Method(regression_rows, lambda: ct.CopulaScore()),
    "normalized_box": Method(regression_rows, lambda: ct.CopulaScore(normalized=True)),
    "recall": Method(label_rows, None, "RecallPredictor"),
    "recall_of_a_score": Method(label_rows, lambda: ct.InteractionScore(), "RecallPredictor"),
    "selective": Method(label_rows, lambda: ct.LearnedInteractionScore(), "SelectivePredictor", trains_on_labels=True),
    "precision": Method(label_rows, lambda: ct.InteractionScore(), "PrecisionPredictor"),
    "binary_relevance": Method(label_rows, None, "BinaryRelevancePredictor"),
    "cross_interaction": Method(label_rows, lambda: ct.InteractionScore(), "CrossConformalPredictor"),
    "cross_local_ellipsoid": Method(
        regression_rows, lambda: ct.EllipsoidScore(ct.LocalCovariance(neighbors=12)), "CrossConformalPredictor"
    ),
}
