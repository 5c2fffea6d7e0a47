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
from conformal_torch.core.columns import AnswerOptions
from conformal_torch.core.console import say
from conformal_torch.core.request import Request
from conformal_torch.core.rows import Rows, strings
from conformal_torch.io.layout import Layout
from conformal_torch.io.options import TableOptions
from conformal_torch.io.paths import check_destination, check_source, name_of
from conformal_torch.io.row_reader import Shard, open_rows
from conformal_torch.io.tables.cells import as_text
from conformal_torch.io.writers import format_of, write
from conformal_torch.models.calibrated import Calibrated, ModelOptions, load_calibrated
from conformal_torch.models.text import TextModel

_HEADING_WIDTH = 100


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
    if rank() == 0:
        check_destination(arguments.output, arguments.data, loaded.path)
    if not loaded.predictor.has_groups and (arguments.group or arguments.group_column):
        raise ValueError(f"{loaded.path} was calibrated without groups: give --group-column to calibrate")
    if model is not None and arguments.text is not None:
        request, rows = _request(loaded, model.names, arguments), _text_rows(model, known, arguments)
        _write([_answers(request, rows, arguments.format)], request, None, arguments)
        return

    with open_rows(arguments.data, from_flags(TableOptions, arguments), known, model, with_truth=False) as reader:
        request = _request(loaded, reader.layout.names if reader else model.names if model else known.names, arguments)
        if reader is None:
            _write([], request, torch.empty(0), arguments)
            say(f"{name_of(arguments.data)} has no rows")
            return

        def work(shard: Shard) -> list[Any]:
            return _answers(request, reader.read(shard), arguments.format)

        columns = reader.layout.feature_columns
        features = None if columns is None else torch.from_numpy(reader.first.numbers(columns)[:0])
        folder = shard_folder(arguments, arguments.output, loaded)
        counts: Counter[str] = Counter()
        on_screen = arguments.output is None and sys.stdout.isatty()
        with results_in_order(reader, work, folder, "predicting", quiet=on_screen) as shards:
            if shards is not None:
                _write(_counted(shards, counts), request, features, arguments)
    if shards is not None:
        _summarise(counts, arguments)


def _request(loaded: Calibrated, names: list[str], arguments: Namespace) -> Request:
    options = AnswerOptions(names, arguments.limit, arguments.explain, arguments.format in ("jsonl", "parquet"))
    return Request(loaded.predictor, arguments.alpha, arguments.non_empty, options)


def _write(shards: Iterable[list[Any]], request: Request, features: torch.Tensor | None, arguments: Namespace) -> None:
    types = request.field_types(features)
    if arguments.explain and types == replace(request, options=replace(request.options, explain=False)).field_types(
        features
    ):
        raise ValueError("--explain is for label sets, and adds nothing to the answers of this calibration")
    if rank() == 0:
        write(shards, arguments.output, arguments.format, types, request.options.names)


def _counted(shards: Iterable[list[Any]], counts: Counter[str]) -> Iterator[list[Any]]:
    for answers in shards:
        records = [answer for answer in answers if isinstance(answer, dict)]
        counts["rows"] += len(answers)
        counts["partly_listed"] += sum(not record.get("complete", True) for record in records)
        counts["cut_short"] += sum(record.get("cut_short", False) for record in records)
        yield answers


def _summarise(counts: Counter[str], arguments: Namespace) -> None:
    where = f" in {arguments.output}" if arguments.output else ""
    say(f"answered {counts['rows']:,} row{'s' * (counts['rows'] != 1)} at alpha {arguments.alpha:g}{where}")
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
        arguments.format = "text" if arguments.text and sys.stdout.isatty() else "jsonl"


def _text_rows(model: TextModel, known: Layout, arguments: Namespace) -> Rows:
    texts = list(map(as_text, arguments.text))
    if not all(texts):
        raise ValueError("--text is empty")
    if known.group_column and arguments.group is None:
        raise ValueError("the calibration has a threshold for each group: say which one with --group")
    ids = [str(number + 1) for number in range(len(texts))]
    preds = model.outputs(texts, known.kind, [f"--text {number}" for number in ids])
    groups = None if arguments.group is None else strings([as_text(arguments.group)] * len(texts))
    return Rows(keys=torch.arange(len(texts)), ids=strings(ids), preds=preds, groups=groups, texts=strings(texts))


def _answers(request: Request, rows: Rows, file_format: str) -> list[Any]:
    region = request.region(rows)
    if file_format != "text":
        return request.records(rows, region)
    headings: Any = rows.ids
    if rows.texts is not None:
        starts = (" ".join(text[: 2 * _HEADING_WIDTH].split()) for text in rows.texts)
        starts = (start if len(start) <= _HEADING_WIDTH else f"{start[:_HEADING_WIDTH]}..." for start in starts)
        headings = [f"{name}: {start}" for name, start in zip(headings, starts, strict=True)]
    explanations = (textwrap.indent(lines, "  ") for lines in region.describe(request.options))
    return [f"{heading}\n{lines}" for heading, lines in zip(headings, explanations, strict=True)]
