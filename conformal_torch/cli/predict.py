"""`conformal-torch predict`: answers each new row, a shard at a time."""

import sys
import textwrap
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from conformal_torch.cli.arguments import from_flags
from conformal_torch.cli.shards import rank, results_in_order, shard_folder
from conformal_torch.core.atomic import refuse_to_replace
from conformal_torch.core.columns import AnswerOptions, Column
from conformal_torch.core.console import printable, say
from conformal_torch.core.region import Region
from conformal_torch.core.request import Request
from conformal_torch.core.rows import Rows, strings
from conformal_torch.io.layout import Layout
from conformal_torch.io.options import TableOptions, TextReader
from conformal_torch.io.own_output import is_own_output
from conformal_torch.io.paths import check_destination, check_source, name_of
from conformal_torch.io.review_queue import QueueRequest
from conformal_torch.io.row_reader import Shard, open_rows
from conformal_torch.io.spreadsheet_cells import header
from conformal_torch.io.tables.cells import as_text
from conformal_torch.io.tables.group_names import GroupNames
from conformal_torch.io.writers import check_format, encode, format_of, write
from conformal_torch.models.calibrated import Calibrated, ModelOptions, load_calibrated
from conformal_torch.rules.stored_alarm import StoredAlarm

_HEADING_WIDTH = 100
_SPREADSHEETS = ("csv", "xlsx")

Answers = tuple[Any, dict[str, int]]
"""One shard's piece of the output, and how many of its rows the summary speaks of."""


def run(arguments: Namespace) -> None:
    """Writes one answer for each row, in the order of the input."""
    _settle_output(arguments)
    check_source(arguments.data)
    if arguments.text is not None and arguments.model is None:
        raise ValueError("--text needs --model to read it")
    if arguments.group is not None and arguments.text is None:
        raise ValueError("--group is for --text: name a file's groups with --group-column")
    loaded = load_calibrated(from_flags(ModelOptions, arguments))
    known, model = Layout.of(loaded.predictor), loaded.model
    arguments.alpha = arguments.alpha or loaded.predictor.alpha
    if arguments.format == "csv" and not (arguments.limit or arguments.explain):
        arguments.queue |= getattr(loaded.predictor, "decides", False)
    if rank() == 0:
        check_destination(arguments.output, arguments.data, loaded.path)
        if arguments.output is not None and not arguments.force:
            refuse_to_replace(arguments.output, is_own_output, "an untouched output of predict")
    if not loaded.predictor.has_groups and (arguments.group or arguments.group_column):
        raise ValueError(f"{loaded.path} was calibrated without groups: give --group-column to calibrate")
    if model is not None and arguments.text is not None:
        request, rows = _request(loaded, model.names, arguments), _text_rows(model, known, arguments)
        types = _field_types(request, None)
        _write([_answers(request, rows, {}, arguments.format, as_json=False)], types, arguments)
        return

    with open_rows(arguments.data, from_flags(TableOptions, arguments), known, model, with_truth=False) as reader:
        request = _request(loaded, reader.layout.names if reader else model.names if model else known.names, arguments)
        if reader is None:
            _write([], _field_types(request, torch.empty(0, device="cpu")), arguments)
            say(f"{name_of(arguments.data)} has no rows")
            return

        folder = shard_folder(arguments, arguments.output, loaded)
        types = _field_types(request, reader.no_features())
        kept_names = [] if arguments.keep is None else _kept_names(reader.table.select(arguments.keep), types)

        alarm = StoredAlarm(loaded.predictor, with_labels=False)

        def work(shard: Shard) -> tuple[Answers, list[Any]]:
            rows = reader.read(shard)
            cells = reader.input_columns(shard, rows, arguments.keep) if kept_names else {}
            kept = {name: Column(str, values) for name, values in zip(kept_names, cells.values(), strict=True)}
            return _answers(request, rows, kept, arguments.format, as_json=folder is not None), alarm.read(rows)

        on_screen = arguments.output is None and sys.stdout.isatty()
        with results_in_order(reader, work, folder, "predicting", quiet=on_screen) as shards:
            if shards is not None:
                watched = alarm.watching(shards, reader.layout.names, say)
                counts = _write(watched, types | dict.fromkeys(kept_names, str), arguments)
    if shards is not None:
        _summarise(counts, request, arguments)


def _request(loaded: Calibrated, names: list[str], arguments: Namespace) -> Request:
    options = AnswerOptions(names, arguments.limit, arguments.explain, arguments.format in ("jsonl", "parquet"))
    kind = QueueRequest if arguments.queue else Request
    return kind(loaded.predictor, arguments.alpha, arguments.non_empty, options)


def _field_types(request: Request, features: torch.Tensor | None) -> dict[str, Any]:
    types, plain = request.field_types(features), replace(request, options=replace(request.options, explain=False))
    if request.options.explain and types == plain.field_types(features):
        raise ValueError("--explain is for label sets, and adds nothing to the answers of this calibration")
    return types


def _kept_names(names: list[str], types: dict[str, Any]) -> list[str]:
    """Gives the output's name for each input column. One that an answer has too gets `input_` before it."""
    taken, kept = {name.casefold() for name in (*types, *header(types))}, []
    for name in names:
        while name.casefold() in taken:
            name = f"input_{name}"
        taken.add(name.casefold())
        kept.append(name)
    return kept


def _write(shards: Iterable[Answers], types: dict[str, Any], arguments: Namespace) -> Counter[str]:
    """Writes on the first rank, and gives the sums of the shards' counts."""
    counts: Counter[str] = Counter()

    def pieces() -> Iterator[Any]:
        for piece, of_shard in shards:
            counts.update(of_shard)
            yield piece

    if rank() == 0:
        for_people = arguments.queue and arguments.format in _SPREADSHEETS
        write(pieces(), arguments.output, arguments.format, types, for_people=for_people)
    return counts


def _summarise(counts: Counter[str], request: Request, arguments: Namespace) -> None:
    where = f" in {arguments.output}" if arguments.output else ""
    say(f"answered {counts['rows']:,} row{'s' * (counts['rows'] != 1)} at alpha {arguments.alpha:g}{where}")
    if "accepted" in counts:
        say(f"accepted {counts['accepted']:,}, and left {counts['rows'] - counts['accepted']:,} for review")
    elif arguments.queue and request.predictor.score.task == "labels":
        say("every row is for review: to accept those that can be trusted, calibrate with --rule selective")
    if counts["partly_listed"] and arguments.limit is None:
        say(
            f'{counts["partly_listed"]:,} of them have a set too large to list here ("complete": false). "best_sets" '
            "holds only their best few, and the guarantee is about the whole set: --limit N lists the best N"
        )
    elif counts["partly_listed"]:
        say(
            f"{counts['partly_listed']:,} of them had more combinations than the {arguments.limit:,} listed "
            '("complete": false). The guarantee is about the whole set: raise --limit to list more'
        )
    if counts["cut_short"]:
        say(f'the search ran out of work for {counts["cut_short"]:,} of them ("cut_short": true)')


def _settle_output(arguments: Namespace) -> None:
    if str(arguments.output) == "-":
        arguments.output = None
    if arguments.format is None and arguments.output is not None:
        arguments.format = format_of(arguments.output)
    if arguments.format is None:
        on_terminal = arguments.text and sys.stdout.isatty()
        arguments.format = "csv" if arguments.queue else "text" if on_terminal else "jsonl"
    check_format(arguments.output, arguments.format)
    if arguments.keep is not None and arguments.data is None:
        raise ValueError("--keep copies columns of --data, and --text has none")
    if arguments.format == "text" and (arguments.queue or arguments.keep is not None):
        raise ValueError("--queue and --keep need a format with columns, such as --output queue.xlsx")
    arguments.queue = arguments.queue or arguments.format == "xlsx"
    if arguments.queue and (arguments.limit or arguments.explain):
        raise ValueError("a review queue lists no combinations, so it takes neither --limit nor --explain")


def _text_rows(model: TextReader, known: Layout, arguments: Namespace) -> Rows:
    texts = list(map(as_text, arguments.text))
    if not all(texts):
        raise ValueError("--text is empty")
    if known.group_column and arguments.group is None:
        raise ValueError("the calibration has a threshold for each group: say which one with --group")
    ids = [str(number + 1) for number in range(len(texts))]
    preds = model.outputs(texts, known.kind, [f"--text {number}" for number in ids])
    groups = (
        None if arguments.group is None else strings([GroupNames(known.groups)[as_text(arguments.group)]] * len(texts))
    )
    return Rows(
        keys=torch.arange(len(texts), device="cpu"), ids=strings(ids), preds=preds, groups=groups, texts=strings(texts)
    )


def _answers(request: Request, rows: Rows, kept: dict[str, Column], file_format: str, as_json: bool) -> Answers:
    region, counts = request.region(rows), {"rows": len(rows)}
    if hasattr(region, "accepted"):
        counts["accepted"] = int(region.accepted.sum())
    if file_format == "text":
        return _described(request, rows, region), counts
    columns = request.columns(rows, region)
    for count, field, flag in (("partly_listed", "complete", False), ("cut_short", "cut_short", True)):
        counts[count] = columns[field].values.count(flag) if field in columns else 0
    return encode(columns | kept, file_format, as_json=as_json), counts


def _described(request: Request, rows: Rows, region: Region) -> str:
    headings: Any = rows.ids
    if rows.texts is not None:
        starts = (" ".join(text[: 2 * _HEADING_WIDTH].split()) for text in rows.texts)
        starts = (start if len(start) <= _HEADING_WIDTH else f"{start[:_HEADING_WIDTH]}..." for start in starts)
        headings = [f"{name}: {start}" for name, start in zip(headings, starts, strict=True)]
    explanations = (textwrap.indent(lines, "  ") for lines in region.describe(request.options))
    return printable("".join(f"{heading}\n{lines}\n\n" for heading, lines in zip(headings, explanations, strict=True)))
