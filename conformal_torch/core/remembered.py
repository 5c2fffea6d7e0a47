"""The part of a predictor that remembers how it is used: its level, and the names of its columns."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from conformal_torch.core.level import DEFAULT_ALPHA, exact_alpha
from conformal_torch.core.names import Names, checked_names
from conformal_torch.core.score import Score
from conformal_torch.core.usage import Usage

_NAMES_OF_A_FIT = ("target_names", "target_columns", "feature_columns", "output_shape")


class RemembersUsage:
    """Keeps the fields of `Usage` among a predictor's `metadata`."""

    score: Score
    metadata: dict[str, Any]

    @property
    def alpha(self) -> float:
        """The level of calls that name none. It is saved with the calibration, and is 0.1 until it is set."""
        return self.metadata.get("alpha", DEFAULT_ALPHA)

    @alpha.setter
    def alpha(self, alpha: float) -> None:
        self.remember(Usage(alpha=float(exact_alpha(alpha))))

    @property
    def usage(self) -> Usage:
        """What the command, the callback or a training remembered with the calibration."""
        return Usage(**{each.name: self.metadata.get(each.name) for each in fields(Usage)})

    def remember(self, usage: Usage) -> None:
        """Stores those fields of `usage` that are set."""
        self.metadata = self.metadata | {name: value for name, value in vars(usage).items() if value is not None}

    @property
    def output_names(self) -> list[str] | None:
        """The names of the labels or the targets, by which named columns are matched. Set them if there are none."""
        return self._known_names().outputs

    @output_names.setter
    def output_names(self, names: Sequence[str]) -> None:
        if (own := self.score._known_names().outputs) not in (None, listed := checked_names(names, "output_names")):
            raise ValueError(f"output_names must be those of the score, which are {own}")
        self.remember(Usage(target_names=listed))

    @property
    def feature_names(self) -> list[str] | None:
        """The names of the features, by which named columns are matched. Set them if there are none."""
        return self._known_names().features

    @feature_names.setter
    def feature_names(self, names: Sequence[str]) -> None:
        if (own := self.score._known_names().features) not in (None, listed := checked_names(names, "feature_names")):
            raise ValueError(f"feature_names must be those of the score, which are {own}")
        self.remember(Usage(feature_columns=listed))

    def _known_names(self) -> Names:
        stored, of_score = self.metadata, self.score._known_names()
        shape = stored.get("output_shape")
        return Names(
            of_score.outputs or stored.get("target_names"),
            stored.get("target_columns") or of_score.targets,
            stored.get("feature_columns") or of_score.features,
            of_score.shape or (shape and tuple(shape)),
        )

    def _remember_names(self, names: Names) -> None:
        outputs = None if self.score.label_names else names.outputs
        features = None if self.score.needs_features is False else names.features
        shape = None if names.shape is None else list(names.shape)
        self.remember(
            Usage(target_names=outputs, target_columns=names.targets, feature_columns=features, output_shape=shape)
        )

    def _forget_names(self) -> None:
        self.metadata = {key: value for key, value in self.metadata.items() if key not in _NAMES_OF_A_FIT}
