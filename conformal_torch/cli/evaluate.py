"""`conformal-torch evaluate`: measures coverage and size on labelled rows, a shard at a time."""

import json
import math
from argparse import Namespace
from dataclasses import asdict, fields, is_dataclass
from typing import Any

from conformal_torch.cli.answerers import answerer_for
from conformal_torch.cli.findings import evaluation_of, size_text
from conformal_torch.cli.shards import rank, results_in_order, shard_folder
from conformal_torch.core.console import printable, say
from conformal_torch.evaluation.result import Evaluation, Slice
from conformal_torch.evaluation.tally import Tally, tally_of
from conformal_torch.io.calibration_file import load_calibrated, stale_because
from conformal_torch.io.layout import remembered
from conformal_torch.io.paths import check_destination, check_source, name_of
from conformal_torch.io.row_reader import Shard, Source, account_for_missing_targets, open_source
from conformal_torch.splitting import Split

_SETS_IN_AN_EXAMPLE = 5
_SLICES_SHOWN = 5


def run(arguments: Namespace) -> None:
    """Low coverage is a finding and not a failure: the exit status is 0, and `below_level` says so."""
    check_source(arguments.data)
    path, predictor, model = load_calibrated(arguments)
    if rank() == 0:
        check_destination(arguments.report, arguments.data, path)
    warnings = []
    if arguments.allow_stale and stale_because(predictor, model):
        warnings.append("The calibration was made with other weights, so the coverage guarantee does not hold.")

    with open_source(arguments.data, arguments, remembered(predictor), model, with_truth=True) as source:
        if source is None:
            raise ValueError(f"{name_of(arguments.data)} has no rows to evaluate")
        answerer = answerer_for(predictor, source.layout.names, arguments, _SETS_IN_AN_EXAMPLE)
        used = _split_table(predictor.metadata.get("table"), source)

        def work(shard: Shard) -> dict[str, Any]:
            wanted = None
            if used is not None:
                held_out = Split(used["hold_out"], seed=used["seed"]).held_out(shard.positions)
                wanted = held_out | (shard.positions >= used["rows"])
            rows = source.read(shard, wanted)
            return vars(tally_of(rows, answerer, with_examples=arguments.report is not None))

        folder = shard_folder(arguments, arguments.report, path, model)
        with results_in_order(source, work, folder, "evaluating") as shards:
            if shards is not None:
                tally = Tally()
                for shard in shards:
                    tally.add(Tally(**shard))
                account_for_missing_targets(tally.without_target, tally.first_without_target, arguments)
                if not tally.counts:
                    raise ValueError(f"none of the rows of {source.name} is left to evaluate")
                _present(evaluation_of(tally, answerer, arguments, source.name, warnings), arguments)


def _split_table(table: dict[str, Any] | None, source: Source) -> dict[str, Any] | None:
    """The calibration's record of this very table, if it held out some of its rows."""
    if table is None or not table["hold_out"]:
        return None
    same = table["opening"] == source.opening()
    if rank() == 0:
        say(
            f"{source.name} is the table that was calibrated on: only its held-out rows are evaluated"
            if same
            else f"{source.name} does not begin like the table that was calibrated on: all of its rows are evaluated"
        )
    return table if same else None


def _present(evaluation: Evaluation, arguments: Namespace) -> None:
    if arguments.report is not None:
        from conformal_torch.evaluation.report import write_report  # Drawing needs matplotlib, which is slow to import.

        write_report(arguments.report, evaluation)
        say(f"wrote {arguments.report}")
    for warning in evaluation.warnings:
        say(f"warning: {warning}")
    if arguments.json:
        shown = {each.name: getattr(evaluation, each.name) for each in fields(evaluation) if each.repr}
        print(json.dumps(_plain(shown), allow_nan=False))
    else:
        print(printable(_summary(evaluation)))


def _plain(value: Any) -> Any:
    """JSON has no infinity."""
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _summary(evaluation: Evaluation) -> str:
    size, (low, high), (least, most) = evaluation.size, evaluation.interval, evaluation.expected
    verdict = "no sign that it is broken"
    if evaluation.coverage < least:
        verdict = "significantly below it" if evaluation.below_level else "low, perhaps by chance: evaluate more rows"
    sizes = [size_text(each) for each in (size.log_median, size.log_mean, size.log_percentile_90)]
    lines = [
        ("Rows", f"{evaluation.rows:,}, after calibrating {evaluation.method} on {evaluation.calibration_rows:,}"),
        (
            "Recall" if evaluation.rule == "recall" else "Coverage",
            f"{evaluation.coverage:.1%} (95% interval {low:.1%} to {high:.1%})",
        ),
        (
            "Guarantee",
            f"{100 * (1 - evaluation.alpha):g}%, which chance spreads from {least:.1%} to {most:.1%}: {verdict}",
        ),
        ("Size", f"median {sizes[0]}, mean {sizes[1]}, 90th percentile {sizes[2]} ({size.unit})"),
    ]
    lines += [
        (title, f"{share:.1%} of rows")
        for title, share in (("Empty", size.empty), ("Estimated", size.estimated))
        if share
    ]
    lines += _worst("Worst groups", evaluation.by_group) + _worst("Worst labels", evaluation.by_label)
    return "\n".join(f"{title:<14}{text}" for title, text in lines)


def _worst(title: str, slices: list[Slice]) -> list[tuple[str, str]]:
    return [
        ("" if place else title, f"{each.coverage:.1%} of {each.rows:,} row{'s' * (each.rows != 1)}: {each.name}")
        for place, each in enumerate(slices[:_SLICES_SHOWN])
    ]
