"""What an evaluation found: the numbers that the command prints and that the report draws."""

import html
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from conformal_torch.core.atomic import refuse_to_replace, replacing
from conformal_torch.core.columns import finite
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.region import Region
from conformal_torch.evaluation.replay import Replay
from conformal_torch.evaluation.sizes import SizeDistribution, SizeSummary
from conformal_torch.evaluation.timeline import Period, Timeline
from conformal_torch.evaluation.usefulness import Usefulness
from conformal_torch.evaluation.verdict import summary_of
from conformal_torch.rules.stored_alarm import Drift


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
class MeasuredShare:
    """A share that the rule reports beside its main promise, with its 95% interval."""

    name: str
    title: str
    rows: int
    value: float
    interval: tuple[float, float]
    promised: float | None
    """What the share is promised to reach on average, if anything."""


@dataclass(frozen=True)
class Example:
    """One row, with its truth and its answer. Its region and its target are batches of one."""

    id: str
    text: str | None
    group: str | None
    truth: list[str] | dict[str, float]
    answer: dict[str, Any]
    """The record that `predict` writes for this row."""
    p_value: float | None
    """The p-value of the truth, or None for rules that have none."""
    region: Region
    target: Tensor


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The result of `evaluate`. It prints as a summary, and a notebook shows it as the report.

    `coverage` is whatever share the rule promises, such as the mean recall under recall control.
    """

    rule: str
    method: str
    """The score, in words."""
    data: str | None = None
    model: str | None = None
    names: list[str]
    """The names of the labels or the targets."""
    alpha: float
    rows: int
    """The rows that the promise speaks of, such as the accepted ones."""
    all_rows: int
    issued_rows: int = 0
    """The rows that were judged against the answers which they got earlier, as their tickets record them."""
    calibration_rows: int
    coverage: float
    interval: tuple[float, float]
    """The 95% interval of the coverage."""
    expected: tuple[float, float]
    """The range of chance, which holds 95% of measured coverages when the guarantee applies."""
    below_level: bool
    """Whether the coverage is too low for chance, alone or with the other levels. About 1 in 100 findings is chance."""
    low_at_all_levels: bool
    """Whether the whole curve of levels is lower than chance explains."""
    dependence: float
    """How many consecutive rows are worth one independent row. All intervals and ranges allow for it."""
    bad_period: Period | None
    """A stretch of rows that is clearly covered less than the others, and less than promised."""
    broken_parts: list[str]
    """The groups and side shares that have a promise of their own and clearly miss it, each in a sentence."""
    drift: Drift | None
    """What the drift alarm found, or None if the calibration holds nothing to compare with."""
    broken: bool = False
    """Whether `evaluate --check` fails: for a finding above, or for rows or weights that void the promise."""
    usefulness: Usefulness | None
    replay: Replay | None = None
    other_labels: dict[str, int]
    """The true labels that the model has no output for, with their numbers of rows. At most 100 are listed."""
    side_shares: list[MeasuredShare]
    """What else the rule promises or achieves, such as the coverage of the rows that it defers."""
    size: SizeSummary
    levels: list[Level]
    by_group: list[Slice]
    """The coverage of each group, worst first."""
    by_label: list[Slice]
    """The coverage of the rows that truly have each label, worst first."""
    by_period: list[Period]
    """The coverage in up to 20 equal periods, in the order of the rows."""
    by_size: list[Slice]
    """The coverage in up to five bands of region size, smallest first."""
    warnings: list[str] = field(default_factory=list)
    """What is wrong, in whole sentences."""
    predictor: Predictor = field(repr=False)
    effective_calibration_rows: float = field(repr=False)
    timeline: Timeline = field(repr=False)
    size_by_level: Callable[[], dict[float, SizeSummary]] = field(repr=False, default=dict)
    """Measures the sizes at each level, on a sample of up to 200 rows."""
    sizes: SizeDistribution = field(repr=False)
    p_values: np.ndarray | None = field(repr=False)  # The truths' p-values in thousandths, above their counts.
    examples: list[Example] = field(repr=False, default_factory=list)
    misses: list[Example] = field(repr=False, default_factory=list)

    @property
    def measure(self) -> str:
        """What `coverage` is called under this rule."""
        return self.predictor.promise.name.capitalize()

    def to_dict(self) -> dict[str, Any]:
        """Gives the JSON values that `conformal-torch evaluate --json` prints. What is not finite is None."""
        return _plain(self)

    def to_html(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Writes the report atomically, as one page with no script and nothing to fetch.

        A file that is not such a report is replaced only with `force`.
        """
        if not force:
            refuse_to_replace_another_page(path)
        with replacing(path) as temporary:
            temporary.write_text(self._page(), encoding="utf-8", errors="replace")

    def summary(self) -> str:
        """Gives the few lines that `conformal-torch evaluate` prints."""
        return summary_of(self)

    def __repr__(self) -> str:
        return "\n".join([self.summary(), *(f"Warning: {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        # In a frame, so that the page's styles leave the notebook's alone.
        return f'<iframe sandbox srcdoc="{html.escape(self._page())}" width="100%" height="700"></iframe>'

    def _page(self) -> str:
        from conformal_torch.evaluation.report.page import render  # Drawing needs matplotlib, which is slow to import.

        return render(self)


def refuse_to_replace_another_page(path: str | os.PathLike[str]) -> None:
    """Raises if `path` holds anything but a report of this or an earlier release."""

    def is_report(file: Path) -> bool:
        with file.open("rb") as stream:
            stream.seek(max(file.stat().st_size - 4096, 0))
            return re.search(rb"Made by conformal-torch.*</html>\s*$", stream.read(), re.DOTALL) is not None

    refuse_to_replace(path, is_report, "a report")


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name) for each in fields(value) if each.repr}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return finite(value) if isinstance(value, float) else value
