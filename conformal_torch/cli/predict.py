"""`conformal-torch predict`: answers each new row, a shard at a time."""

import sys
import textwrap
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from conformal_torch.cli.answerers import Answerer, answerer_for
from conformal_torch.cli.shards import rank, results_in_order, shard_folder
from conformal_torch.core.console import say
from conformal_torch.core.predictor import Predictor
from conformal_torch.io.calibration_file import load_calibrated
from conformal_torch.io.layout import remembered
from conformal_torch.io.paths import check_destination, check_source, name_of
from conformal_torch.io.row_reader import Rows, Shard, model_outputs, open_source
from conformal_torch.io.tables.cells import as_text
from conformal_torch.io.writers import format_of, write
from conformal_torch.models.text import TextModel

# A spreadsheet's cell holds 32,767 characters, and a person reads only a few lines.
_DEFAULT_LIMIT = {"jsonl": 100, "parquet": 100, "csv": 10, "text": 5}
_HEADING_WIDTH = 100


def run(arguments: Namespace) -> None:
    """Writes one answer for each row, in the order of the input."""
    _settle_output(arguments)
    check_source(arguments.data)
    if arguments.text is not None and arguments.model is None:
        raise ValueError("--text needs --model to read it")
    if arguments.group is not None and arguments.text is None:
        raise ValueError("--group is for --text: name a file's groups with --group-column")
    path, predictor, model = load_calibrated(arguments)
    if rank() == 0:
        check_destination(arguments.output, arguments.data, path)
    if not predictor.group_sizes and (arguments.group or arguments.group_column):
        raise ValueError(f"{path} was calibrated without groups: give --group-column to calibrate")
    if model is not None and arguments.text is not None:
        _answer_texts(predictor, model, arguments)
        return

    memory = remembered(predictor)
    with open_source(arguments.data, arguments, memory, model, with_truth=False) as source:
        names = source.layout.names if source else model.names if model else memory["names"] or []
        answerer = answerer_for(predictor, names, arguments, arguments.limit)
        if source is None:
            if rank() == 0:
                write([], arguments.output, arguments.format, answerer.fields, names)
                say(f"{name_of(arguments.data)} has no rows")
            return

        def work(shard: Shard) -> list[Any]:
            return _answers(answerer, source.read(shard), arguments.format)

        folder = shard_folder(arguments, arguments.output, path, model)
        counts: Counter[str] = Counter()
        on_screen = arguments.output is None and sys.stdout.isatty()
        with results_in_order(source, work, folder, "predicting", quiet=on_screen) as shards:
            if shards is not None:
                write(_counted(shards, counts), arguments.output, arguments.format, answerer.fields, names)
    if shards is not None:
        _summarise(counts, arguments)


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
    if counts["partly_listed"]:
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
    arguments.limit = arguments.limit or _DEFAULT_LIMIT[arguments.format]


def _answer_texts(predictor: Predictor, model: TextModel, arguments: Namespace) -> None:
    texts = list(map(as_text, arguments.text))
    if not all(texts):
        raise ValueError("--text is empty")
    if predictor.group_sizes and arguments.group is None:
        raise ValueError("the calibration has a threshold for each group: say which one with --group")
    ids = [str(number + 1) for number in range(len(texts))]
    preds = model_outputs(model, texts, remembered(predictor)["kind"], [f"--text {number}" for number in ids])
    groups = None if arguments.group is None else [as_text(arguments.group)] * len(texts)
    rows = Rows(ids, np.arange(len(texts)), preds, groups=groups, texts=texts)
    answerer = answerer_for(predictor, model.names, arguments, arguments.limit)
    if rank() == 0:
        answers = _answers(answerer, rows, arguments.format)
        write([answers], arguments.output, arguments.format, answerer.fields, model.names)


def _answers(answerer: Answerer, rows: Rows, file_format: str) -> list[Any]:
    region = answerer.region(rows)
    if file_format != "text":
        return answerer.records(rows, region)
    headings = rows.ids
    if rows.texts is not None:
        starts = (" ".join(text[: 2 * _HEADING_WIDTH].split()) for text in rows.texts)
        starts = (start if len(start) <= _HEADING_WIDTH else f"{start[:_HEADING_WIDTH]}..." for start in starts)
        headings = [f"{name}: {start}" for name, start in zip(rows.ids, starts, strict=True)]
    explanations = (textwrap.indent(lines, "  ") for lines in answerer.explanations(rows, region))
    return [f"{heading}\n{lines}" for heading, lines in zip(headings, explanations, strict=True)]
