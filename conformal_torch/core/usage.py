"""The one typed record of what a calibration stores about its use."""

from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict

ColumnNames = str | list[str]
"""A name, names joined by commas, a pattern such as `p_*`, or a list of names."""

FitSource = Literal["given", "training loader", "fit loader", "half"]

SplitSettings = dict[str, Any]
"""Those of the flags `order`, `time_column`, `date_format`, `gap` and `split_by` that were given, by name."""


class DigestSample(TypedDict):
    """The lowest `digests` among those `of` so many rows. It recognises the rows, and its size is constant."""

    digests: list[int]
    of: int
    by_chance: NotRequired[float]
    """How often a new row has the values of one of those rows."""


class UsedTable(TypedDict):
    """The table whose rows trained, fitted or calibrated."""

    hold_out: float
    sample: DigestSample
    opening: NotRequired[str]
    """A digest of the table's first rows."""
    rows: NotRequired[int]
    seed: NotRequired[int]
    fit_share: NotRequired[float]


@dataclass(frozen=True)
class Usage:
    """What front ends remember with a calibration. Each field is a key of `Predictor.metadata` in stored files."""

    alpha: float | None = None
    max_length: int | None = None
    """How many tokens of each text the model read."""
    target_names: list[str] | None = None
    output_shape: list[int] | None = None
    """The shape of one row's outputs, where it has several axes."""
    id_column: str | None = None
    group_column: str | None = None
    text_columns: ColumnNames | None = None
    label_columns: ColumnNames | None = None
    label_separator: str | None = None
    outputs: str | None = None
    """The saved outputs, as a flag names them. A later table with more such columns comes from another model."""
    upper_outputs: str | None = None
    """The upper quantiles, where `outputs` are the lower ones."""
    target_columns: list[str] | None = None
    feature_columns: list[str] | None = None
    table: UsedTable | None = None
    split: SplitSettings | None = None
    score_fitted_on: FitSource | None = None
    """Where the score was fitted, which decides whether a later calibration may use that fit again."""
    score_settings: str | None = None
    """A digest of the settings that the callback's score was created with."""
    forward_matches: dict[str, bool] | None = None
    """Whether the outputs of each module that the callback saw run were calibrated unchanged."""
