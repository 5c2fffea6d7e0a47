"""What the command says about each row: a record for programs, or a few lines for a person."""

import gc
import math
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformal_torch.cli.methods import rule_of
from conformal_torch.cli.rows import Rows, warn_of_lookalikes
from conformal_torch.predictor import Predictor

Record = dict[str, Any]

_LARGEST_EXACT_FLOAT = 2**53
_LOG_LARGEST_FLOAT = 709.0
_SIZE = ("size", "size_exact", "log_size")
_FIELDS = {
    "sets": ("sets", "complete", *_SIZE, "certain", "possible", "cut_short"),
    "binary-relevance": (*_SIZE, "certain", "possible"),
    "recall": ("labels", "size"),
    "regression": ("center", "lower", "upper", "log_volume", "empty"),
}
_EXPLAINED = ("confidence", "credibility", "exclusions")
_ELLIPSOID = ("radius", "covariance")


class Answerer:
    """A predictor at one level. Records hold JSON values only: what is infinite is None."""

    def __init__(self, predictor: Predictor, names: list[str], arguments: Namespace, limit: int) -> None:
        self.predictor, self.names, self.rule = predictor, names, rule_of(predictor)
        self._limit = limit
        self._explain = getattr(arguments, "explain", False)
        self._options = {"alpha": arguments.alpha, **({"non_empty": True} if arguments.non_empty else {})}
        if arguments.non_empty and self.rule == "binary-relevance":
            raise ValueError("--non-empty does not apply to a binary-relevance calibration")
        if self._explain and self.rule != "sets":
            raise ValueError(f"--explain is for label sets, but this calibration is for {self.rule}")
        self.fields = ["id", *(["group"] if predictor.group_sizes else []), *_FIELDS[self.rule]]
        self.fields += _EXPLAINED if self._explain else _ELLIPSOID if hasattr(predictor.score, "covariance") else ()

    def context(self, rows: Rows) -> dict[str, Any]:
        """The keywords that the predictor needs. Groups that it was not calibrated with only label the rows."""
        return {"features": rows.features, "groups": rows.groups if self.predictor.group_sizes else None}

    def region(self, rows: Rows) -> Any:
        """The rows' region, which searches nothing yet."""
        known = self.predictor.group_sizes
        if known and (unseen := set(rows.groups or ()) - set(known)):
            warn_of_lookalikes([*known, *sorted(unseen)])
        region: Any = self.predictor.predict(rows.preds, **self.context(rows), **self._options)
        if self.rule != "regression":
            region.label_names = self.names  # A calibration that was made in Python may lack them.
        return region

    def records(self, rows: Rows, region: Any) -> list[Record]:
        """One record a row, with `fields` as its keys."""
        columns_of = {
            "sets": self._label_sets,
            "binary-relevance": self._label_boxes,
            "recall": self._label_lists,
            "regression": self._regions,
        }
        with _collector_paused():
            columns: dict[str, Any] = {"id": rows.ids, "group": rows.groups, **columns_of[self.rule](region)}
            lines = zip(*(columns[field] for field in self.fields), strict=True)
            return [dict(zip(self.fields, line, strict=True)) for line in lines]

    def explanations(self, rows: Rows, region: Any) -> list[str]:
        """A few lines a row, for a person."""
        if self.rule == "sets":
            return [str(explanation) for explanation in region.explain(self._limit)]
        lines_of = _region_lines if self.rule == "regression" else _label_lines
        return ["\n".join(lines_of(record)) for record in self.records(rows, region)]

    def _label_sets(self, sets: Any) -> dict[str, Sequence[Any]]:
        members, bounds = sets.members(self._limit), sets.label_bounds()
        log_size, exact = members.counts.double().log(), members.complete.clone()
        if not exact.all():
            size = sets[~members.complete].size()
            # An estimate may fall short of what was listed.
            log_size[~members.complete] = torch.maximum(size.log_size, log_size[~members.complete])
            exact[~members.complete] = size.exact
        columns = {
            "sets": self._listed(members),
            "complete": members.complete.tolist(),
            **_sizes(log_size, exact),
            "certain": self._named(bounds.certain),
            "possible": self._named(bounds.possible),
            "cut_short": (~(members.ranked & bounds.complete)).tolist(),
        }
        if self._explain:
            explanations = sets.explain(top=0)
            columns |= {field: [getattr(each, field) for each in explanations] for field in _EXPLAINED}
            columns["cut_short"] = [
                cut or not each.complete for cut, each in zip(columns["cut_short"], explanations, strict=True)
            ]
        return columns

    def _listed(self, members: Any) -> list[list[Record]]:
        """Names and p-values for the whole shard at once: row by row, they would take longer than the search."""
        rows = [members._listing.row(row) for row in range(len(members))]
        scores = torch.from_numpy(np.concatenate([row.scores for row in rows]))
        p_values = members._p_values(scores, torch.repeat_interleave(members.counts)).tolist()
        names = list(map(self.names.__getitem__, np.concatenate([row.labels for row in rows]).tolist()))
        lengths = np.concatenate([row.starts[1:] - row.starts[:-1] for row in rows])
        spans = pairwise([0, *lengths.cumsum().tolist()])
        listed = ({"labels": names[start:end], "p_value": p} for (start, end), p in zip(spans, p_values, strict=True))
        return [list(islice(listed, count)) for count in members.counts.tolist()]

    def _label_boxes(self, boxes: Any) -> dict[str, Sequence[Any]]:
        sizes = _sizes(boxes.log_size(), torch.ones(len(boxes), dtype=torch.bool))
        return {**sizes, "certain": self._named(boxes.certain), "possible": self._named(boxes.possible)}

    def _label_lists(self, boxes: Any) -> dict[str, Sequence[Any]]:
        return {"labels": self._named(boxes.possible), "size": boxes.possible.sum(dim=1).tolist()}

    def _regions(self, region: Any) -> dict[str, Sequence[Any]]:
        def by_target(values: Tensor) -> list[Record]:
            return [dict(zip(self.names, map(_finite, row), strict=True)) for row in values.tolist()]

        (lower, upper), log_volume = region.bounds(), region.log_size()
        columns = {
            "center": by_target(region.center),
            "lower": by_target(lower),
            "upper": by_target(upper),
            "log_volume": list(map(_finite, log_volume.tolist())),
            "empty": (lower > upper).any(dim=1).tolist(),
        }
        if "radius" in self.fields:
            columns |= {"radius": list(map(_finite, region.radius.tolist())), "covariance": region.covariance.tolist()}
        return columns

    def _named(self, labels: Tensor) -> list[list[str]]:
        names = map(self.names.__getitem__, labels.nonzero()[:, 1].tolist())
        return [list(islice(names, count)) for count in labels.sum(dim=1).tolist()]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Records are many small lists without cycles, and searching them for garbage would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _sizes(log_size: Tensor, exact: Tensor) -> dict[str, Sequence[Any]]:
    logs = log_size.tolist()
    return {
        "size": list(map(_count, logs)),
        "size_exact": exact.tolist(),
        "log_size": list(map(_finite, logs)),
    }


def _count(log: float) -> int | float | None:
    if log >= _LOG_LARGEST_FLOAT:
        return None
    count = round(math.exp(log))
    # The only large sizes that are exact are powers of two, whose last digits a log has lost.
    if count and math.isclose(count, power := 2 ** round(math.log2(count)), rel_tol=1e-12):
        count = power
    return count if count < _LARGEST_EXACT_FLOAT else float(count)  # Many JSON readers refuse a longer integer.


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _label_lines(record: Record) -> list[str]:
    if "labels" in record:
        lists = {"Labels": record["labels"]}
    elif record["size"] == 0:
        return [f"{'Set':<12}empty: no combination is plausible at this level"]
    else:
        undecided = [name for name in record["possible"] if name not in record["certain"]]
        lists = {"Certain": record["certain"], "Possible": undecided}
    return [f"{title:<12}{'; '.join(names) or 'none'}" for title, names in lists.items()]


def _region_lines(record: Record) -> list[str]:
    if record["empty"]:
        return ["empty: no value is plausible at this level"]
    width = max(map(len, record["center"])) + 2
    lines = []
    for name, center in record["center"].items():
        lower, upper = record["lower"][name], record["upper"][name]
        extent = "unbounded" if lower is None or upper is None else f"from {lower:.6g} to {upper:.6g}"
        lines.append(f"{name:<{width}}{center:.6g}, {extent}")
    return lines
