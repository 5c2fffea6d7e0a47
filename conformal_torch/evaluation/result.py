"""What `evaluate` found: the numbers that it prints and that the report draws."""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from conformal_torch.core.predictor import Predictor
from conformal_torch.core.region import Region

Rule = Literal["sets", "binary-relevance", "recall", "regression"]
Unit = Literal["label combinations", "labels", "volume"]


@dataclass(frozen=True)
class Slice:
    """Coverage on some of the rows, with its 95% interval."""

    name: str
    rows: int
    coverage: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Level:
    """Coverage at another α, and the range that holds 95% of such measurements when the guarantee applies."""

    alpha: float
    coverage: float
    expected: tuple[float, float]


@dataclass(frozen=True)
class Sizes:
    """Members of a label set, labels in a list (recall control), or volume."""

    unit: Unit
    mean: float
    median: float
    percentile_90: float
    log_mean: float
    """A size may be too large or too small for a float. Its natural log is inf only where regions are unbounded."""
    log_median: float
    log_percentile_90: float
    empty: float
    """The share of rows with an empty region."""
    whole_space: float
    """The share of rows that got the whole space, for lack of calibration rows."""
    estimated: float
    """The share of rows whose size is an estimate or a bound."""


@dataclass(frozen=True)
class Example:
    """One row, with its truth and its answer."""

    id: str
    text: str | None
    group: str | None
    truth: list[str] | dict[str, float]
    answer: dict[str, Any]
    """The record that `predict` writes for this row."""
    p_value: float | None
    """Of the truth. None for rules that have none."""
    region: Region
    """Of this row alone."""
    target: Tensor
    """`[1, c]` or `[1, m]`."""


@dataclass(frozen=True)
class Evaluation:
    """Its size does not grow with the number of rows. Under recall control, coverage is the mean recall."""

    rule: Rule
    method: str
    """The score, in words."""
    data: str
    model: str | None
    names: list[str]
    """Of the labels or the targets."""
    alpha: float
    rows: int
    calibration_rows: int
    coverage: float
    interval: tuple[float, float]
    """95% interval of the coverage."""
    expected: tuple[float, float]
    """Holds 95% of measured coverages when the guarantee applies, given both numbers of rows."""
    below_level: bool
    """Whether chance explains so low a coverage less than once in 100 times."""
    size: Sizes
    levels: list[Level]
    by_group: list[Slice]
    """Worst first; empty without a group column."""
    by_label: list[Slice]
    """Over the rows that truly have each label, worst first; empty for regression."""
    by_size: list[Slice]
    """Up to five bands of region size, smallest first."""
    warnings: list[str]
    """Whole sentences, the one for `below_level` among them."""
    predictor: Predictor = field(repr=False)
    log_sizes: Tensor = field(repr=False)
    """Up to 10,000 evenly spaced quantiles of the rows' log sizes, for a histogram; may hold ±inf."""
    p_values: tuple[Tensor, Tensor] | None = field(repr=False)
    """The truths' p-values, rounded up to thousandths, and the rows with each. None for rules that have none."""
    examples: list[Example] = field(repr=False)
    """Up to 10 covered rows, drawn at random."""
    misses: list[Example] = field(repr=False)
    """Up to 10 rows that were not covered, drawn at random."""
