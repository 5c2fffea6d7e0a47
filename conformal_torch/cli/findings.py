"""Turns the tally of a whole table into an `Evaluation`."""

import math
from argparse import Namespace
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformal_torch.cli import overlap
from conformal_torch.cli.answerers import Answerer, LabelAnswerer
from conformal_torch.cli.intervals import CoverageByChance, coverage_interval, effective_calibration_rows
from conformal_torch.evaluation.result import Evaluation, Example, Level, Sizes, Slice
from conformal_torch.evaluation.tally import Counts, Tally
from conformal_torch.io.row_reader import Rows
from conformal_torch.methods import describe

_NO_LABELS = "No row has a label. If their column is another, name it with --label-column."
_SIZE_BANDS = 5
_QUANTILES = 10_000


def evaluation_of(tally: Tally, answerer: Answerer, arguments: Namespace, data: str, warnings: list[str]) -> Evaluation:
    """`tally` has at least one row. `warnings` are what is already known to be wrong."""
    predictor, counts = answerer.predictor, tally.counts
    whole = _slice("", *counts["all"][""])
    calibration_rows: float = predictor.n_calibration
    if predictor.group_sizes:
        test_rows = {group: int(rows) for group, (rows, _) in counts["group"].items()}
        calibration_rows = effective_calibration_rows(test_rows, predictor.group_sizes)
    chance = CoverageByChance(whole.rows, calibration_rows, arguments.alpha)
    below_level = chance.rules_out(whole.coverage)
    sizes = _SizeCounts(counts["log_size"], whole_numbers=answerer.unit != "volume")
    log_mean, log_median, log_high = tally.log_total_size - math.log(whole.rows), sizes.log_at(0.5), sizes.log_at(0.9)
    size = Sizes(
        unit=answerer.unit,
        mean=_exp(log_mean),
        median=sizes.size_of(log_median),
        percentile_90=sizes.size_of(log_high),
        log_mean=log_mean,
        log_median=log_median,
        log_percentile_90=log_high,
        empty=_rows(counts["log_size"], "-inf") / whole.rows,
        whole_space=_rows(counts["whole_space"], "True") / whole.rows,
        estimated=_rows(counts["exact"], "False") / whole.rows,
    )
    return Evaluation(
        rule=answerer.rule,
        method=describe(predictor),
        data=data,
        model=arguments.model,
        names=answerer.names,
        alpha=arguments.alpha,
        rows=whole.rows,
        calibration_rows=predictor.n_calibration,
        coverage=whole.coverage,
        interval=whole.interval,
        expected=chance.range(),
        below_level=below_level,
        size=size,
        levels=[
            Level(float(alpha), covered / rows, CoverageByChance(whole.rows, calibration_rows, float(alpha)).range())
            for alpha, (rows, covered) in counts["level"].items()
        ],
        by_group=_worst_first(counts.get("group", {})),
        by_label=_worst_first(counts.get("label", {})),
        by_size=sizes.bands(),
        warnings=[
            *warnings,
            *_reuse_warnings(predictor.metadata.get("table"), tally.repeats, whole.rows),
            *([_NO_LABELS] if isinstance(answerer, LabelAnswerer) and "label" not in counts else []),
            *_warnings(whole, size, arguments.alpha, below_level),
        ],
        predictor=predictor,
        log_sizes=sizes.log_quantiles(min(whole.rows, _QUANTILES)),
        p_values=_sorted_counts(counts["p_value"])[:2] if "p_value" in counts else None,
        examples=[_example(row, answerer) for row in tally.examples],
        misses=[_example(row, answerer) for row in tally.misses],
    )


def _reuse_warnings(table: dict[str, Any] | None, repeats: int, rows: int) -> list[str]:
    if table is None or (share := overlap.used_share(repeats, rows, table["sample"])) is None:
        return []
    advice = (
        "Evaluate on other rows, or calibrate with --hold-out 0.25." if "seed" in table else "Evaluate on other rows."
    )
    if table["hold_out"]:
        advice = "If the table was sorted, or rows were inserted or deleted, calibrate on it again."
    which = "These rows were used to train, fit or calibrate"
    if share < 1:
        which = f"About {share:.0%} of these rows equal rows that were used to train, fit or calibrate"
    return [f"{which}. Such rows are covered by construction, so their coverage says nothing. {advice}"]


def _warnings(whole: Slice, size: Sizes, alpha: float, below_level: bool) -> list[str]:
    found = []
    if below_level:
        found.append(
            f"Coverage is {whole.coverage:.1%}, significantly below the level of {100 * (1 - alpha):g}%. This usually "
            "means that the data has shifted since calibration: calibrate again on rows like these."
        )
    if size.whole_space:
        found.append(
            f"{round(size.whole_space * whole.rows):,} of {whole.rows:,} rows got the whole space, for lack of "
            "calibration rows. They count as covered, but their answers say nothing."
        )
    return found


class _SizeCounts:
    """The rows at each log size, which is kept to three decimals: a size is known to 0.05%."""

    def __init__(self, counts: Counts, *, whole_numbers: bool) -> None:
        self._logs, rows, covered = _sorted_counts(counts)
        self._rows, self._covered = rows.cumsum(0), covered.cumsum(0)
        self._whole_numbers = whole_numbers

    def log_at(self, share: float) -> float:
        return float(self._logs[self._places(torch.tensor(share, dtype=torch.float64))])

    def size_of(self, log: float) -> float:
        size = _exp(log)
        return float(round(size)) if self._whole_numbers and math.isfinite(size) else size

    def log_quantiles(self, count: int) -> Tensor:
        return self._logs[self._places((torch.arange(count, dtype=torch.float64) + 0.5) / count)]

    def bands(self) -> list[Slice]:
        """Rows of one size stay together, so ties give fewer bands."""
        ends = self._places(torch.arange(1, _SIZE_BANDS + 1, dtype=torch.float64) / _SIZE_BANDS).unique().tolist()
        bands, start, rows_before, covered_before = [], 0, 0.0, 0.0
        for end in ends:
            rows, covered = float(self._rows[end]), float(self._covered[end])
            name = " to ".join(dict.fromkeys(size_text(float(self._logs[place])) for place in (start, end)))
            bands.append(_slice(name, rows - rows_before, covered - covered_before))
            start, rows_before, covered_before = end + 1, rows, covered
        return bands

    def _places(self, shares: Tensor) -> Tensor:
        return torch.searchsorted(self._rows, shares * self._rows[-1] - 1e-9)


def size_text(log_size: float) -> str:
    """A count or a volume, to three digits: the tally knows no more.

    >>> [size_text(log) for log in (-math.inf, math.log(1234), 1000, -1000, math.inf)]
    ['0', '1,230', '1.97e+434', '5.08e-435', 'unbounded']
    """
    if log_size == math.inf:
        return "unbounded"
    size = Context(prec=3, Emin=MIN_EMIN, Emax=MAX_EMAX).exp(Decimal(log_size))
    if not -300 < size.adjusted() < 300:
        return f"{size:e}"
    return f"{size:,.0f}" if 100 <= size < 1e6 else f"{float(size):g}"


def _exp(log: float) -> float:
    return float(torch.tensor(log, dtype=torch.float64).exp())  # Gives inf where `math.exp` raises.


def _sorted_counts(counts: Counts) -> tuple[Tensor, Tensor, Tensor]:
    table = torch.tensor(sorted([float(key), *value] for key, value in counts.items()), dtype=torch.float64)
    keys, rows, covered = table.T.contiguous()
    return keys, rows, covered


def _rows(counts: Counts, key: str) -> float:
    return counts[key][0] if key in counts else 0


def _slice(name: str, rows: float, covered: float) -> Slice:
    return Slice(name, int(rows), covered / rows, coverage_interval(covered, int(rows)))


def _worst_first(counts: Counts) -> list[Slice]:
    """By the top of the interval, or one unlucky row would outrank a label that is missed all the time."""
    slices = [_slice(name, *value) for name, value in counts.items()]
    return sorted(slices, key=lambda each: (each.interval[1], each.coverage, each.name))


def _example(row: dict[str, Any], answerer: Answerer) -> Example:
    preds, target, features = (
        None if row[part] is None else torch.from_numpy(np.array([row[part]]))
        for part in ("preds", "target", "features")
    )
    assert preds is not None and target is not None
    groups = None if row["group"] is None else [row["group"]]
    rows = Rows([row["id"]], np.zeros(1), preds, target, features, groups)
    region = answerer.region(rows)
    p_value = getattr(answerer.predictor, "p_value", None)
    return Example(
        id=row["id"],
        text=row["text"],
        group=row["group"],
        truth=answerer.truth(row["target"]),
        answer=answerer.records(rows, region)[0],
        p_value=None if p_value is None else float(p_value(preds, target, **answerer.context(rows))),
        region=region,
        target=target,
    )
