"""Matches callers' arrays by their names and their index, so that scores, rules and regions see plain, flat ones."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from conformal_torch.core.console import some
from conformal_torch.core.containers import Expected, Unpacked, is_row, lists_rows, unpack
from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.named_rows import has_text_labels
from conformal_torch.core.names import Names, numbered_order, places_by_difference, places_of, says_probabilities, stems
from conformal_torch.core.row_order import BY_POSITION, RowOrder

Method = Callable[..., Any]
_ARRAYS = ("preds", "target", "train_target", "features")
_NO_INDEX = RowOrder()


class MatchesInputs:
    """Sends each public method that takes `preds` or `target`, also of a user's own subclass, through `_call`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, method in list(vars(cls).items()):
            if inspect.isfunction(method) and not name.startswith("_"):
                parameters = inspect.getfullargspec(method)
                if {"preds", "target"} & {*parameters.args, *parameters.kwonlyargs} and not parameters.varargs:
                    setattr(cls, name, _through_call(method, parameters.args[1:]))

    def _call(self, method: Method, arguments: dict[str, Any]) -> Any:
        """Matches the arrays among `arguments`, and calls the unbound `method` with them."""
        raise NotImplementedError


def _through_call(method: Method, positional: list[str]) -> Method:
    @functools.wraps(method)
    def call(self: MatchesInputs, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(positional, args, strict=False), **kwargs)
        if len(arguments) < len(args) + len(kwargs):
            return method(self, *args, **kwargs)  # Python words the TypeError.
        return self._call(method, arguments)

    return call


@dataclass(slots=True)
class Matcher:
    """Matches the arrays of one call. A region keeps it for the targets that come later."""

    names: Names
    learns: bool
    """Whether names that are not known yet are taken over. Otherwise they are refused, as nothing can check them."""
    score: Any
    several_models: bool = False
    fitting: bool = False
    order: RowOrder = _NO_INDEX
    shape: tuple[int, ...] | None = None
    """The shape of one row of this call's `preds`, where it has several axes."""

    def match(self, arguments: dict[str, Any], rows: int | None = None) -> None:
        """Replaces the arrays among `arguments` by plain ones, with their rows and columns in the known order."""
        for name in _ARRAYS:
            values = arguments.get(name)
            if values is None or (name == "features" and self.score.needs_features is False and not self.fitting):
                continue
            if self.several_models and name in ("preds", "features") and self._lists_models(values, name):
                arguments[name] = [self._plain(each, name, None) if _is_table(each) else each for each in values]
            elif not is_plain(values) and not (self.several_models and isinstance(values, Tensor | np.ndarray)):
                preds: Any = None if name in ("preds", "train_target") else arguments.get("preds")
                known_rows = len(preds) if getattr(preds, "shape", ()) else rows
                arguments[name] = self._plain(values, name, known_rows)
        for name in ("groups", "folds"):
            if (series := arguments.get(name)) is not None and hasattr(series, "iloc"):
                arguments[name] = self._by_index(Unpacked(series, None, series.index), name)

    def weights(self, weights: Array) -> Array:
        """Gives one weight for each flat target, from weights that are named or shaped like the outputs."""
        if is_row(weights) or has_text_labels(weights):
            return self._by_name(unpack([weights], "weights", Expected()), "weights")[0]
        found = unpack(weights, "target", Expected()) if _is_table(weights) else Unpacked(weights)
        return self._flat(self._by_name(found, "weights"), "weights")

    def _lists_models(self, values: Any, name: str) -> bool:
        """Says whether `values` has one entry for each model, and not one for each row."""
        if not isinstance(values, list | tuple) or is_row(values):
            return False
        return not any(is_row(first) or self._is_series_row(first, name) for first in values[:1])

    def _is_series_row(self, values: Any, name: str) -> bool:
        """Says whether `values` is a pandas Series whose index has the known names, so that it is no column."""
        if not has_text_labels(values):
            return False
        for known in filter(None, [self.names.features] if name == "features" else self.names[:2]):
            fits = len(values) == len(known) or (name == "features" and len(known) > 1)
            if fits and any(place is not None for place in places_of(known, values.index.tolist())):
                return True
        return False

    def _plain(self, values: Any, name: str, rows: int | None) -> Array:
        if self._is_series_row(values, name):
            values = [values.rename(None)]
        names, quantiles = self.names, name == "preds" and self.score.inputs == "quantiles"
        width = len(names.outputs) if names.outputs else getattr(self.score, "n_labels", None)
        row_shape = names.shape and (*names.shape, *[2] * quantiles)
        are_labels, are_classes = self.score.task == "labels", self.score.one_label_a_row
        found = unpack(values, name, Expected(are_labels, rows, width, row_shape, 1 + quantiles, are_classes))
        if not quantiles:
            found = found._replace(values=self._by_name(found, name))
        return self._flat(found.values if name == "train_target" else self._by_index(found, name), name)

    def _by_name(self, found: Unpacked, name: str) -> Array:
        columns, field = found.columns, "features" if name == "features" else "outputs"
        if columns is None:
            return found.values
        if len(set(columns)) < len(columns):
            raise ValueError(f"{name} has several columns of the same name, among {some(columns)}")
        assumes_logits = self.score.task == "labels" and getattr(self.score, "stated_inputs", "") is None
        if name == "preds" and assumes_logits and says_probabilities(columns):
            raise ValueError(f'the columns {some(columns)} hold probabilities: give the score inputs="probabilities"')
        known, is_truth = getattr(self.names, field), name.endswith("target")
        for candidate in filter(None, (known, self.names.targets if is_truth else None)):
            places = places_of(candidate, columns)
            if None not in places and (field == "features" or len(columns) == len(candidate)):
                return found.values[..., places]
        if is_truth and known and (paired := places_by_difference(known, columns)) is not None:
            return found.values[..., paired]
        if (order := numbered_order(columns)) is not None:
            return found.values[..., order]
        if known is None and self.learns:
            learned: dict[str, Any] = {field: columns if field == "features" else stems(columns)}
            self.names = self.names._replace(**learned)
        elif len(columns) == 1 and (
            known is None or (len(known) == 1 and name != "features" and stems(columns) == columns)
        ):
            pass  # One column has no order to get wrong, and this one does not say what it is about.
        elif known is None:
            raise ValueError(
                f"{name} has the named columns {some(columns)}, but the calibration has no names to match them with. "
                f"Calibrate on named columns, or set predictor.{field[:-1]}_names to the order that was calibrated; "
                + BY_POSITION.format(name=name)
            )
        elif is_truth and self.learns and self.names.targets is None and _pair_in_order(known, columns):
            self.names = self.names._replace(targets=columns)
        else:
            places = places_of(known, columns)
            lacking = [each for each, place in zip(known, places, strict=True) if place is None]
            extra = [] if field == "features" else [columns[at] for at in sorted({*range(len(columns))} - {*places})]
            problems = [f"{verb} {some(each)}" for verb, each in (("lacks", lacking), ("adds", extra)) if each]
            raise ValueError(
                f"the columns of {name} do not match the known names: it {' and '.join(problems)}. Select or rename "
                f"them; {BY_POSITION.format(name=name)}"
            )
        return found.values

    def _by_index(self, found: Unpacked, name: str) -> Array:
        values, self.order = self.order.follow(found.values, found.row_index, name)
        return values

    def _flat(self, values: Array, name: str) -> Array:
        shape = self.shape or self.names.shape or ()
        if self.score.task == "labels" or self.several_models or not (shape or name == "preds"):
            return values
        values = as_tensor(values, name)
        if name == "preds":
            last = values.ndim - (self.score.inputs == "quantiles")
            if last <= 2:
                return values
            self.shape = tuple(values.shape[1:last])
            if self.names.shape not in (None, self.shape):
                raise ValueError(f"each row of preds has shape {self.shape}, but those before had {self.names.shape}")
            self.names = self.names._replace(shape=self.shape) if self.learns else self.names
            return values.flatten(1, last - 1)
        if values.ndim >= len(shape) + (name != "weights") and values.shape[-len(shape) :] == shape:
            return values.flatten(-len(shape))
        if name == "target" and values.shape[-1:] != (math.prod(shape),):
            raise ValueError(f"target has shape {tuple(values.shape)}, but each row of preds has shape {shape}")
        return values


def is_plain(values: Any) -> bool:
    """Says whether `values` is an array that has nothing to match or to flatten."""
    if isinstance(values, Tensor):
        return values.ndim < 3
    return (type(values) is np.ndarray and values.ndim < 3 and values.dtype.kind not in "OV") or hasattr(
        values, "toarray"
    )


def _is_table(values: Any) -> bool:
    return hasattr(values, "columns") or lists_rows(values)


def _pair_in_order(known: list[str], columns: list[str]) -> bool:
    """Says whether no column has the name of an output that stands elsewhere."""
    places = places_of(known, columns)
    return len(known) == len(columns) and all(place in (None, at) for at, place in enumerate(places))
