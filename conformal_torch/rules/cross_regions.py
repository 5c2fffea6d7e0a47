"""The regions of cross-conformal prediction: a vote among the regions of all calibration rows."""

import copy
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import torch
from torch import Tensor

from conformal_torch.core.groups import Group
from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.region import Region, Size
from conformal_torch.core.score import Score
from conformal_torch.labelsets.classifier_score import ClassifierScore

_VALUES_PER_CHUNK = 1 << 22


@dataclass(frozen=True)
class FoldOutputs:
    """What each fold's model says of the same `B` rows, with each fold's score."""

    fold_scores: list[Score]
    preds: list[Tensor]
    features: list[Tensor | None]

    @classmethod
    def of(cls, scores: list[Score], preds: Array, features: Array | None) -> Self:
        """From the arguments of `predict`."""
        k = len(scores)
        if isinstance(preds, list | tuple):  # Never rows: with as many rows as models, nothing would show the swap.
            by_fold = [as_tensor(each, "preds") for each in preds]
            found = f"is a list of {len(by_fold)} arrays of shapes {sorted({tuple(each.shape) for each in by_fold})}"
        else:
            stacked = as_tensor(preds, "preds")
            by_fold = list(stacked.unbind(dim=1)) if stacked.ndim > 1 else []
            found = f"has shape {tuple(stacked.shape)}"
        if len(by_fold) != k or any(each.ndim == 0 or each.shape != by_fold[0].shape for each in by_fold):
            raise ValueError(
                f"preds {found}, but must be a list of the {k} models' outputs, or one array [rows, {k}, ...]"
            )
        features_by_fold: list[Tensor | None] = [None] * k
        if features is not None and _is_list_of_arrays(features):
            features_by_fold = [as_tensor(each, "features").clone() for each in features]
        elif features is not None:
            features_by_fold = [as_tensor(features, "features").clone()] * k
        if len(features_by_fold) != k:
            raise ValueError(f"features is a list of {len(features_by_fold)} arrays, but there are {k} folds")
        # Copies, because the caller may refit a score or reuse a buffer before asking the region.
        return cls([copy.copy(score) for score in scores], [each.clone() for each in by_fold], features_by_fold)

    def __len__(self) -> int:
        return len(self.preds[0])

    def scores(self, target: Array) -> Tensor:
        """float64 `[B, K]`."""
        folds = zip(self.fold_scores, self.preds, self.features, strict=True)
        return torch.stack([score.score(preds, target, features=features) for score, preds, features in folds], dim=1)

    def whole_space(self, fold: int) -> Region:
        """One fold's regions at an infinite threshold."""
        return self.fold_scores[fold].region(self.preds[fold], math.inf, features=self.features[fold])

    def region(self, fold: int, rows: Tensor, thresholds: Tensor) -> Region:
        """One fold's regions for `rows`, which may repeat."""
        features = self.features[fold]
        chosen = None if features is None else features[rows]
        score = copy.copy(self.fold_scores[fold])
        if isinstance(score, ClassifierScore):
            score._assumes_logits = False  # These outputs were checked, and repeats would look like more evidence.
        return score.region(self.preds[fold][rows], thresholds, features=chosen)


@dataclass(frozen=True)
class FoldRanking:
    """For each group of new rows: which rows they are, and the group's sorted calibration scores in each fold."""

    groups: list[tuple[Tensor, list[Tensor]]]
    n_folds: int

    @classmethod
    def of(cls, calibration: dict[Group, Tensor], members: dict[Group, Tensor], n_folds: int) -> Self:
        """From sorted `(score, fold)` pairs."""
        groups = []
        for group, rows in members.items():
            scores, folds = calibration.get(group, torch.empty(0, 2, dtype=torch.float64, device="cpu")).unbind(dim=1)
            by_fold = scores[folds.argsort(stable=True)].split(folds.long().bincount(minlength=n_folds).tolist())
            groups.append((rows, list(by_fold)))
        return cls(groups, n_folds)

    def p_values(self, scores: Tensor) -> Tensor:
        """float64 `[B]`, from `[B, K]` scores."""
        votes, sizes = self._votes(scores)
        return ((1 + votes).double() / (sizes + 1)).to(scores.device).masked_fill(scores.isnan().any(dim=1), math.nan)

    def accepts(self, scores: Tensor, alpha: Fraction) -> Tensor:
        """bool `[B]`: whether the p-value is above `alpha`, decided in integers."""
        votes, _ = self._votes(scores)
        for rows, by_fold in self.groups:
            votes[rows] -= _votes_needed(by_fold, alpha)
        return (votes >= 0).to(scores.device) & ~scores.isnan().any(dim=1)

    def _votes(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        if scores.ndim != 2 or scores.shape[1] != self.n_folds:
            raise ValueError(f"scores has shape {tuple(scores.shape)}, but must be [rows, {self.n_folds}]")
        scores = scores.to("cpu", torch.float64)
        votes, sizes = torch.zeros(2, len(scores), dtype=torch.int64, device="cpu")
        for rows, by_fold in self.groups:
            columns = scores[rows].T.contiguous()
            sizes[rows] = sum(map(len, by_fold))
            votes[rows] = sizes[rows] - torch.stack(list(map(torch.searchsorted, by_fold, columns))).sum(dim=0)
        return votes, sizes


class CrossRegions(Region):
    """The candidates whose cross-conformal p-value is above α.

    Each calibration row draws one region, with its fold's model and its own score as the threshold. A candidate is in
    if ⌊α(n + 1)⌋ of these hold it. That is no ellipsoid or box, so `contains` is exact, `bounds` is a box around it,
    and `log_size` is only the size of that box. `threshold` is where it would be cut if all the models agreed.
    """

    def __init__(self, outputs: FoldOutputs, ranking: FoldRanking, alpha: Fraction, threshold: Tensor) -> None:
        self._outputs, self._ranking, self._alpha = outputs, ranking, alpha
        self.threshold = threshold.to(outputs.preds[0].device)
        self.drop_missing = outputs.fold_scores[0].drop_missing
        self._box: tuple[Tensor, Tensor] | None = None
        # Making each fold's region checks its inputs now. The first is where `bounds` starts from.
        self._everything, *_ = (outputs.whole_space(fold) for fold in range(ranking.n_folds))

    def __repr__(self) -> str:
        return f"CrossRegions(rows={len(self)}, folds={self._ranking.n_folds})"

    def contains(self, target: Array) -> Tensor:
        """bool `[B]`: whether each row's region holds its target."""
        return self._ranking.accepts(self._outputs.scores(target), self._alpha)

    def known(self, target: Array) -> Tensor:
        return ~self._outputs.scores(target).isnan().any(dim=1)

    def bounds(self) -> tuple[Tensor, Tensor]:
        """`(lower, upper)`: a box around each region. With one target it is the CV+ interval.

        Where a lower end is above its upper end, the region is empty.
        """
        if self._box is None:
            lower, upper = (end.clone() for end in self._everything.bounds())
            for rows, by_fold in self._ranking.groups:
                needed = _votes_needed(by_fold, self._alpha)
                if needed == 0 or len(rows) == 0:
                    continue
                features = self._outputs.features[0]
                m, d = self._outputs.preds[0][0].numel(), 0 if features is None else features[0].numel()
                per_row = (m + d) * sum(map(len, by_fold)) + m * m * needed  # An ellipsoid has an m × m factor.
                for chunk in rows.split(max(1, _VALUES_PER_CHUNK // per_row)):
                    ends = self._voted_box(chunk, by_fold, needed)
                    lower[chunk], upper[chunk] = (end.to(lower.dtype) for end in ends)
            self._box = lower, upper
        return self._box[0].clone(), self._box[1].clone()

    def log_size(self) -> Tensor:
        """float64 `[B]`: natural log of the count or the volume of `bounds`, so an upper bound."""
        lower, upper = self.bounds()
        sides = upper.double() - lower.double() + (0 if lower.is_floating_point() else 1)
        sides = sides if sides.ndim == 2 else sides[:, None]
        return sides.log().sum(dim=1).masked_fill((sides <= 0).any(dim=1), -math.inf)

    def size(self) -> Size:
        """`log_size`, marked as a bound except where the region is known to be empty or everything."""
        log_size = self.log_size()
        exact = log_size.isneginf() | self.threshold.isposinf()
        return Size(log_size, exact, torch.zeros_like(log_size).masked_fill(~exact, math.inf))

    def _voted_box(self, rows: Tensor, by_fold: list[Tensor], needed: int) -> tuple[Tensor, Tensor]:
        # A member lies in `needed` regions, so in as many of their boxes: it cannot pass the `needed`-th outermost end.
        lowers, uppers = [], []
        for fold, scores in enumerate(by_fold):
            widest = scores[-needed:]  # A fold's regions are nested, so no others can be among the outermost.
            if len(widest):
                region = self._outputs.region(fold, rows.repeat_interleave(len(widest)), widest.repeat(len(rows)))
                lower, upper = (end.double().unflatten(0, (len(rows), -1)) for end in region.bounds())
                lowers.append(lower)
                uppers.append(upper)
        lower = torch.cat(lowers, dim=1).kthvalue(needed, dim=1).values
        return lower, -torch.cat(uppers, dim=1).neg().kthvalue(needed, dim=1).values


def _votes_needed(by_fold: list[Tensor], alpha: Fraction) -> int:
    return math.floor(alpha * (sum(map(len, by_fold)) + 1))


def _is_list_of_arrays(values: Array) -> bool:
    return isinstance(values, list | tuple) and all(getattr(each, "ndim", 0) for each in values)
