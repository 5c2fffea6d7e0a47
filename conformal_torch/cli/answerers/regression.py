"""Answers that are ellipsoids or boxes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from conformal_torch.cli.answerers.base import Answerer, Columns, Record, finite
from conformal_torch.io.row_reader import Rows


class RegionAnswerer(Answerer):
    rule, unit = "regression", "volume"

    def explanations(self, rows: Rows, region: Any) -> list[str]:
        return [_text(record) for record in self.records(rows, region)]

    def truth(self, target: list[Any]) -> dict[str, float]:
        return dict(zip(self.names, target, strict=True))

    def _own_fields(self) -> Sequence[str]:
        shape = ("radius", "covariance") if hasattr(self.predictor.score, "covariance") else ()
        return "center", "lower", "upper", "log_volume", "empty", *shape

    def _columns(self, region: Any) -> Columns:
        (lower, upper), log_volume = region.bounds(), region.log_size()
        columns: Columns = {
            "center": self._by_target(region.center),
            "lower": self._by_target(lower),
            "upper": self._by_target(upper),
            "log_volume": list(map(finite, log_volume.tolist())),
            "empty": (lower > upper).any(dim=1).tolist(),
        }
        if "radius" in self.fields:
            columns |= {"radius": list(map(finite, region.radius.tolist())), "covariance": region.covariance.tolist()}
        return columns

    def _by_target(self, values: Tensor) -> list[Record]:
        return [dict(zip(self.names, map(finite, row), strict=True)) for row in values.tolist()]


def _text(record: Record) -> str:
    if record["empty"]:
        return "empty: no value is plausible at this level"
    width = max(map(len, record["center"])) + 2
    lines = []
    for name, center in record["center"].items():
        lower, upper = record["lower"][name], record["upper"][name]
        extent = "unbounded" if lower is None or upper is None else f"from {lower:.6g} to {upper:.6g}"
        lines.append(f"{name:<{width}}{center:.6g}, {extent}")
    return "\n".join(lines)
