"""The base class of regions: for each row, everything that scores at most a threshold."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from conformal_torch.core.columns import AnswerOptions, Column, Record, records, size_columns
from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.matching import Matcher, MatchesInputs, Method, is_plain
from conformal_torch.core.projection import Ends, project
from conformal_torch.core.promise import Promise

PValues = Callable[[Tensor, Tensor], Tensor]
"""Maps scores, and the row that each belongs to (int64, of the same shape), to p-values."""


@dataclass(frozen=True)
class Size:
    """The size of each row's region, and how well it is known. All fields are `[B]`."""

    log_size: Tensor
    """The natural log of the count or the volume; −inf when empty."""
    exact: Tensor
    """False where `log_size` is an estimate or a bound."""
    standard_error: Tensor
    """The error of `log_size`, so 0.05 means about 5% of the size. 0 where exact, inf where only a bound is known."""

    @classmethod
    def exactly(cls, log_size: Tensor) -> "Size":
        """Makes sizes that are known exactly."""
        return cls(log_size, torch.ones_like(log_size, dtype=torch.bool), torch.zeros_like(log_size))


class Region(MatchesInputs, ABC):
    """For each of `B` rows, the outputs whose score is at most that row's threshold.

    A region of your own sets `threshold`, and defines `contains`, `log_size` and `bounds`.
    """

    threshold: Tensor
    """float64 `[B]`. Where it is +inf, the region is everything."""

    drop_missing: bool = False
    """Whether a target may be missing (NaN). `contains` is False for such a row, and metrics leave it out."""

    promise: Promise = Promise()
    """What the predictor that made the region promises of it."""

    _p_values: PValues | None = None  # Set by the predictor that made the region.
    _issued: Any = None  # What an online predictor needs when the labels arrive. It takes an index, as tensors do.
    _matcher: Matcher | None = None  # The names and the index of the rows that were predicted.

    def __len__(self) -> int:
        return len(self.threshold)

    @abstractmethod
    def contains(self, target: Array) -> Tensor:
        """bool `[B]`: whether each row's region holds its target. Decided from the score, without a search."""

    @abstractmethod
    def log_size(self) -> Tensor:
        """float64 `[B]`: natural log of the count or the volume; −inf when empty. `size` says how well it is known."""

    @abstractmethod
    def bounds(self) -> tuple[Tensor, Tensor]:
        """`(lower, upper)`: a box around each row's region. For labels, these are the certain and the possible ones."""

    def project(self, weights: Array) -> Ends:
        """`(lower, upper)`: an interval for a weighted sum of a regressor's targets, for all weights at once."""
        lower, upper = (end[..., None].flatten(1) for end in self.bounds())
        return project((lower, upper), self._flat_weights(weights))

    def known(self, target: Array) -> Tensor:
        """bool `[B]`: whether nothing is missing from each row's target."""
        return ~as_tensor(target, "target").isnan()[..., None].flatten(1).any(dim=1)

    def answer_target(self, target: Array, n_outputs: int) -> Array:
        """Gives `target` in the form that the region answers in, as its score's method of this name does."""
        return target

    def size(self) -> Size:
        """`log_size`, with whether it is exact and its standard error."""
        return Size.exactly(self.log_size())

    def quick_size(self) -> Size:
        """`size` for statistics over many rows, where the errors of estimates average out and time matters more."""
        return self.size()

    def columns(self, options: AnswerOptions) -> dict[str, Column]:
        """The fields that the command writes for each row. By default they come from `bounds` and `size`."""
        (lower, upper), size, names = self.bounds(), self.size(), options.names
        if not lower.is_floating_point():
            sizes = size_columns(size.log_size, size.exact)
            return {**sizes, "certain": Column.labels(lower, names), "possible": Column.labels(upper, names)}
        return {
            "center": Column.by_name(getattr(self, "center", (lower + upper) / 2), names),
            "lower": Column.by_name(lower, names),
            "upper": Column.by_name(upper, names),
            "log_volume": Column.of(size.log_size),
            "empty": Column.of((lower > upper)[..., None].flatten(1).any(dim=1)),
        }

    def describe(self, options: AnswerOptions) -> list[str]:
        """A few lines about each row, for a person to read."""
        answers = records(Region.columns(self, options))
        return [_ranges_text(answer) if "lower" in answer else _labels_text(answer) for answer in answers]

    def _as_part(self, part: Self, index: Tensor) -> Self:
        """Hands `part`, which holds the rows at `index`, what the predictor attached. `__getitem__` ends with it."""
        part.promise, part._issued = self.promise, None if self._issued is None else self._issued[index]
        if (matcher := self._matcher) is not None and matcher.order.row_index is not None:
            matcher = replace(matcher, order=matcher.order[index.cpu().numpy()])
        part._matcher = matcher
        return part

    def _shaped(self, values: Tensor) -> Tensor:
        """Gives `[B, m]` values the axes that the rows' `preds` had."""
        shape = self._matcher and self._matcher.shape
        return values.reshape(len(values), *shape) if shape else values

    def _flat_weights(self, weights: Array) -> Array:
        return weights if self._matcher is None else replace(self._matcher).weights(weights)

    def _call(self, method: Method, arguments: dict[str, Any]) -> Any:
        if self._matcher is not None and not is_plain(arguments.get("target")):
            replace(self._matcher).match(arguments, len(self))
        return method(self, **arguments)


def text_line(title: str, names: list[str]) -> str:
    """Words one line of `Region.describe`."""
    return f"{title:<12}{'; '.join(names) or 'none'}"


def _labels_text(answer: Record) -> str:
    if answer["size"] == 0:
        return text_line("Set", ["empty: no combination is plausible at this level"])
    undecided = [name for name in answer["possible"] if name not in answer["certain"]]
    return f"{text_line('Certain', answer['certain'])}\n{text_line('Possible', undecided)}"


def _ranges_text(answer: Record) -> str:
    if answer["empty"]:
        return "empty: no value is plausible at this level"
    width = max(map(len, answer["center"])) + 2
    lines = []
    for name, center in answer["center"].items():
        lower, upper = answer["lower"][name], answer["upper"][name]
        extent = "unbounded" if lower is None or upper is None else f"from {lower:.6g} to {upper:.6g}"
        lines.append(f"{name:<{width}}{'' if center is None else f'{center:.6g}, '}{extent}")
    return "\n".join(lines)
