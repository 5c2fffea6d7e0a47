"""`conformal-torch evaluate`: measures coverage and size on labelled rows, a shard at a time."""

import json
from argparse import Namespace
from dataclasses import replace
from typing import Any

from conformal_torch.cli.arguments import from_flags
from conformal_torch.cli.shards import rank, results_in_order, shard_folder
from conformal_torch.core.columns import AnswerOptions
from conformal_torch.core.console import say, show
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.request import Request
from conformal_torch.evaluation.measuring import SETS_IN_AN_EXAMPLE, conclude, measure, new_tally
from conformal_torch.evaluation.result import Evaluation, refuse_to_replace_another_page
from conformal_torch.evaluation.tally import Tally
from conformal_torch.io.held_out import Wanted, held_out_rows
from conformal_torch.io.labelled_rows import has_tickets, ticket_cells
from conformal_torch.io.layout import Layout
from conformal_torch.io.options import TableOptions
from conformal_torch.io.paths import check_destination, check_source, name_of
from conformal_torch.io.row_reader import MissingTargets, RowReader, Shard, open_rows
from conformal_torch.models.calibrated import ModelOptions, load_calibrated

_STALE = "The calibration was made with other weights, so the coverage guarantee does not hold."
BROKEN = 3
"""The exit status of `--check`. An error has 1, and a wrong flag 2."""


def run(arguments: Namespace) -> int:
    """Evaluates. Low coverage is a finding and not a failure, so it changes the exit status only with `--check`."""
    check_source(arguments.data)
    loaded, options = load_calibrated(from_flags(ModelOptions, arguments)), from_flags(TableOptions, arguments)
    predictor = loaded.predictor
    if rank() == 0:
        check_destination(arguments.report, arguments.data, loaded.path)
        if arguments.report is not None and not arguments.force:
            refuse_to_replace_another_page(arguments.report)

    known, delay = Layout.of(predictor), arguments.replay
    with open_rows(arguments.data, options, known, loaded.model, with_truth=True, other_labels=True) as reader:
        if reader is None:
            raise ValueError(f"{name_of(arguments.data)} has no rows to evaluate")
        shown = AnswerOptions(reader.layout.names, SETS_IN_AN_EXAMPLE)
        request = Request(predictor, arguments.alpha or predictor.alpha, arguments.non_empty, shown)
        tally, held_out = new_tally(request, delay), _held_out(predictor, reader, arguments.data)
        kept = {"with_examples": arguments.report is not None, "show_text": arguments.show_text}

        ticketed, has_ids = not predictor.answers_every_level and has_tickets(reader), reader.has_ids
        folder = shard_folder(arguments, arguments.report, loaded)

        def work(shard: Shard) -> list[Any]:
            wanted, missing = held_out and held_out(shard.positions), MissingTargets()
            rows = reader.read(shard, wanted, missing)
            tickets = ticket_cells(reader, shard, rows) if ticketed else None
            counted = measure(request, rows, **kept, to_replay=delay is not None, has_ids=has_ids, tickets=tickets)
            return [counted if folder is None else counted.to_json(), vars(missing)]

        with results_in_order(reader, work, folder, "evaluating") as shards:
            if shards is not None:
                missing = MissingTargets()
                for counted, lacking in shards:
                    tally.merge(counted if folder is None else Tally.from_json(counted))
                    missing.add(**lacking)
                missing.settle(options)
                if not tally.sums:
                    raise ValueError(f"none of the rows of {reader.name} is left to evaluate")
                if held_out is not None:
                    tally.repeats = 0  # These rows were held out, so any that equal calibration rows do so by chance.
                voiding = [_STALE] if loaded.is_stale else []
                result = conclude(tally, request, voiding, replay_delay=delay, has_dates=reader.has_dates)
                _present(replace(result, data=reader.name, model=arguments.model), arguments)
    return BROKEN if shards is not None and arguments.check and result.broken else 0


def _held_out(predictor: Predictor, reader: RowReader, path: str) -> Wanted | None:
    wanted, table = held_out_rows(predictor, reader, path), predictor.usage.table
    if rank() == 0 and table is not None and table["hold_out"]:
        say(
            f"{reader.name} is the table that was calibrated on: only its held-out rows are evaluated"
            if wanted
            else f"{reader.name} is not the table that was calibrated on: all of its rows are evaluated"
        )
    return wanted


def _present(result: Evaluation, arguments: Namespace) -> None:
    if arguments.report is not None:
        result.to_html(arguments.report, force=True)
        say(f"wrote {arguments.report}")
    for warning in result.warnings:
        say(f"warning: {warning}")
    show(json.dumps(result.to_dict(), allow_nan=False) if arguments.json else result.summary())
