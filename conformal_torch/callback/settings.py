"""The callback's arguments, checked before any training is spent on them."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from conformal_torch.callback.roles import LoaderName
from conformal_torch.callback.step_outputs import Extract
from conformal_torch.core.inputs import as_tensor
from conformal_torch.core.level import exact_alpha
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.region import Region
from conformal_torch.core.score import Score
from conformal_torch.core.settings import whole_number
from conformal_torch.core.trust import trusting_outputs
from conformal_torch.rules.split_conformal import ConformalPredictor


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments that passes need. `ConformalCallback` describes each."""

    rule: Predictor
    alphas: tuple[float, ...]
    """Empty where the calibration's own level serves."""
    extract: Extract | None
    calibration_loader: LoaderName | None
    evaluation_loader: LoaderName | None
    fit_loader: LoaderName | None
    non_empty: bool
    size_rows: int
    fit_rows: int

    def __post_init__(self) -> None:
        loaders = [self.calibration_loader, self.evaluation_loader, self.fit_loader]
        named = [loader for loader in loaders if loader is not None]
        if not all(isinstance(loader, int | str) for loader in named):
            raise ValueError(
                "calibration_loader, evaluation_loader and fit_loader take the position or the key of one of the "
                "Trainer's validation loaders, not the loader itself"
            )
        if len(set(named)) < len(named):
            raise ValueError("fit_loader, calibration_loader and evaluation_loader must be different loaders")
        if self.extract is not None and not callable(self.extract):
            raise ValueError(f"extract must be a function of a step's output and its batch, got {self.extract!r}")
        whole_number(self.size_rows, "size_rows", 0)
        whole_number(self.fit_rows, "fit_rows", 1)

    def region(self, predictor: Predictor, preds: Any, features: Any, groups: Any, alpha: float) -> Region:
        """Predicts with the callback's `non_empty`."""
        with trusting_outputs():
            return predictor.predict(preds, alpha=alpha, features=features, groups=groups, non_empty=self.non_empty)

    def regions(self, predictor: Predictor, step: Mapping[str, Any]) -> Iterator[tuple[str, Region]]:
        """Yields the region of a step's dict at each level, with each suffix of its key."""
        # On the CPU, because the Trainer keeps every batch's result.
        preds, features = as_tensor(step["preds"], "preds").cpu(), step.get("features")
        features = None if features is None else as_tensor(features, "features").cpu()
        for alpha in self.levels(predictor):
            region = self.region(predictor, preds, features, step.get("groups"), alpha)
            yield from ((suffix, region) for suffix in self.suffixes(alpha))

    def levels(self, predictor: Predictor) -> tuple[float, ...]:
        """Gives the levels to measure `predictor` at."""
        return self.alphas or (predictor.alpha,)

    def suffixes(self, alpha: float) -> list[str]:
        """What ends the keys of a level: nothing for the first, and with several levels, each one's α."""
        return [""] * (alpha not in self.alphas[1:]) + [f"_{alpha}"] * (len(self.alphas) > 1)


def checked_rule(score: Score | Predictor, **names: Sequence[str] | None) -> Predictor:
    """Gives the rule, which is split conformal prediction unless a predictor is given, with the `names` set."""
    if isinstance(score, Predictor) and score.needs_several_models:
        raise ValueError("cross-conformal prediction needs the outputs of several models, and a Trainer runs one")
    rule = score if isinstance(score, Predictor) else ConformalPredictor(score)
    for attribute, given in names.items():
        if given is not None:
            rule = copy.copy(rule)
            setattr(rule, attribute, given)
    return rule


def checked_alphas(alpha: Any) -> tuple[float, ...]:
    """Gives the distinct levels, which are none for None."""
    if alpha is None:
        return ()
    several = isinstance(alpha, Iterable) and not isinstance(alpha, str) and getattr(alpha, "ndim", 1) > 0
    alphas = tuple(dict.fromkeys(float(exact_alpha(each)) for each in (alpha if several else [alpha])))
    if not alphas:
        raise ValueError("alpha must be a number strictly between 0 and 1, or several, but is empty")
    return alphas
