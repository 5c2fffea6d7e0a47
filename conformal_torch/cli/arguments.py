"""The command line. Imports nothing heavy."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from conformal_torch import methods
from conformal_torch.io.options import SMALLEST_SHARD

T = TypeVar("T")

_OVERVIEW = """\
Gives each row a set of label combinations, or a region, that holds the truth 90% of the time.

with a transformers model:
  conformal-torch calibrate --model DIR --train train.jsonl --data calibration.jsonl
  conformal-torch predict   --model DIR --data new.jsonl --alpha 0.1
  conformal-torch evaluate  --model DIR --data test.jsonl --report report.html
  conformal-torch update    --model DIR --data newly_labelled.jsonl

with one table of any model's outputs (columns logit_*, prob_*, or pred_* and target_*):
  conformal-torch calibrate --data table.csv --hold-out 0.25
  conformal-torch evaluate  --data table.csv --report report.html
"""
_FORMATS = "JSON Lines, CSV, TSV, Parquet, xlsx, an ASRS export, or - for standard input"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parses the command line. It exits with status 2 and a message if the arguments are wrong."""
    parser = argparse.ArgumentParser(
        prog="conformal-torch", description=_OVERVIEW, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")
    for name, add_arguments, usage, summary in (
        ("calibrate", _calibrate, "--data FILE [--train FILE]", "calibrate on labelled rows that the model never saw"),
        ("predict", _predict, "(--data FILE | --text TEXT)", "write each new row's label sets or region"),
        ("evaluate", _evaluate, "--data FILE", "measure coverage and size on labelled rows"),
        ("update", _update, "--data FILE", "move the calibration forward with newly labelled rows"),
    ):
        command = commands.add_parser(
            name,
            prog=f"conformal-torch {name}",
            usage=f"%(prog)s [--model DIR] {usage} [options]",
            help=summary,
            description=f"{summary.capitalize()}.",
            allow_abbrev=False,  # A later flag would otherwise break scripts that abbreviate.
        )
        _model_and_calibration(command)
        add_arguments(command)
        _columns(command)
        _reading(command)
        _running(command)
    words: list[str] = []
    for word in sys.argv[1:] if argv is None else argv:
        # argparse takes a list such as -inf,0 for a flag, unless = joins it to its own.
        is_value = words and words[-1].startswith("--") and "=" not in words[-1] and re.match(r"-(inf|[\d.])", word)
        words.append(f"{words.pop()}={word}" if is_value else word)
    return parser.parse_args(words)


def from_flags(options: type[T], arguments: argparse.Namespace, **more: Any) -> T:
    """Fills a dataclass of options from the flags of the same names, so that no `Namespace` leaves the command."""
    names = [each.name for each in fields(options) if hasattr(arguments, each.name)]  # type: ignore[arg-type]
    return options(**{name: getattr(arguments, name) for name in names}, **more)


def _model_and_calibration(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--model", metavar="DIR", help="transformers folder or hub name; without it, the table holds saved outputs")
    add("--calibration", type=Path, metavar="FILE", help="default: conformal.safetensors in DIR, or else here")
    add("--force", action="store_true", help="replace a file that this command did not write")
    add("--alpha", type=_share, help="the error rate allowed (default: as given to calibrate, or else 0.1)")


def _calibrate(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--data", required=True, metavar="FILE", help=f"the calibration rows: {_FORMATS}")
    add("--train", metavar="FILE", help="the model's training rows, whose labels show which labels go together")
    add("--fit", metavar="FILE", help="other held-out rows, for a score that learns from the model's outputs")
    add("--fit-share", type=_share, metavar="SHARE", help="without --fit, fit on this share of --data (default: 0.5)")
    add(
        "--hold-out",
        type=lambda text: 0.0 if text in ("0", "0.0") else _share(text),
        metavar="SHARE",
        help="keep this share of --data for evaluate on the same table (default: as before for that table, or 0)",
    )
    add(
        "--seed",
        type=_whole_number(0, 2**32 - 1),
        default=0,
        metavar="N",
        help="the seed of those two random splits (default: 0)",
    )
    add("--order", choices=("time", "random"), help="split --data by its rows' order, or at random whatever they show")
    add("--time-column", metavar="COL", help="split by this column's dates or numbers: fit, calibrate, then hold out")
    add("--gap", type=_whole_number(0), metavar="N", help="rows left out between parts in time (default: as before)")
    add("--split-by", metavar="COLS", help="keep the rows that share a value, such as a patient, in one part")
    add("--start-over", action="store_true", help="ignore the score, alpha and settings of the earlier calibration")
    add("--store-rows", action="store_true", help="allow a score that puts raw fitting rows into the calibration file")

    add = command.add_argument_group("method").add_argument
    for flag, registry, default in (
        ("--score", methods.SCORES, "as before, or auto, or with few rows the first of each"),
        ("--rule", methods.RULES, "as before, or the first"),
    ):
        choices = (f"for {task}: {', '.join(methods.names_for(task, registry))}" for task in ("labels", "regression"))
        add(flag, choices=list(registry), metavar="NAME", help=f"{'; '.join(choices)} (default: {default})")
    for each, takers in methods.flag_takers().items():
        takes: dict[str, Any] = (
            {"type": each.parse, "metavar": each.metavar, "action": _Merge} if each.parse else {"action": "store_true"}
        )
        add(each.option, default=None, help=f"{', '.join(takers)}: {each.help}", **takes)
    add("--label-names", metavar="A,B|FILE", help="the labels in the order of a list column; a file has one a line")
    add(
        "--max-length",
        type=_whole_number(1),
        metavar="N",
        help="tokens read of each text (default: the model's window)",
    )


def _predict(command: argparse.ArgumentParser) -> None:
    source = command.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", metavar="FILE", help=f"the new rows: {_FORMATS}")
    source.add_argument("--text", action="append", help="one text in place of a file; may be repeated")
    add = command.add_argument
    add("--group", metavar="NAME", help="the group of --text, after calibrating with groups")
    add("--output", "-o", type=Path, metavar="FILE", help=".jsonl, .csv, .xlsx, .parquet or .txt (default: stdout)")
    add(
        "--format",
        choices=("jsonl", "csv", "xlsx", "parquet", "text"),
        help="default: as --output is named, or else jsonl; text for --text on a terminal",
    )
    add(
        "--limit",
        type=_whole_number(1, 1_000_000),
        metavar="N",
        help="list only the best N combinations a row (default: the whole set, or none of one above 10,000)",
    )
    add("--queue", action="store_true", help="write a review queue (default for xlsx, and for a CSV of decisions)")
    add("--keep", metavar="COLS", action=_Join, help="input columns to copy beside each answer, such as text,date")
    add("--explain", action="store_true", help="add confidence, credibility and the labels that exclude each other")
    _using_a_calibration(command)


def _evaluate(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--data", required=True, metavar="FILE", help=f"the test rows: {_FORMATS}")
    add("--json", action="store_true", help="print one JSON object in place of the summary")
    add("--report", type=Path, metavar="FILE", help="also write a self-contained HTML page")
    add("--time-column", metavar="COL", help="take the rows in the order of this column's dates or numbers")
    add("--show-text", action="store_true", help="let the report hold the texts of its example rows")
    add("--check", action="store_true", help="exit with status 3 if the promise is broken, for a scheduled job")
    add(
        "--replay",
        type=_whole_number(0, 40_000),
        nargs="?",
        const=0,
        metavar="DELAY",
        help="also show what update would have given, with each label DELAY rows late (default: 0)",
    )
    _using_a_calibration(command)


def _update(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--data", required=True, metavar="FILE", help=f"the newly labelled rows: {_FORMATS}")
    add("--answers", action="append", metavar="FILE", help="what predict wrote for them; may be repeated")
    add("--new-rows", action="store_true", help="rows that only resemble earlier ones are new, and not copies")
    add("--time-column", metavar="COL", help="take the rows in the order of this column's dates or numbers")
    add("--json", action="store_true", help="print one JSON object in place of the summary")


def _using_a_calibration(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--non-empty", action="store_true", help="give a row its best output where its set would be empty")
    add("--allow-stale", action="store_true", help="use a calibration made with other weights: voids the guarantee")
    add("--shards", type=Path, metavar="DIR", help="keep finished work here until the end, so that a rerun resumes")


def _columns(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group(
        "columns", "Any letter case. COLS is a name, a list such as a,b or a pattern such as 'p_*'. "
        "The calibration remembers these."
    ).add_argument  # fmt: skip
    add("--id-column", metavar="COLS", help="default: id, or a data frame's index, or else the row's number")
    add("--text-column", metavar="COLS", help="default: text, or else title and abstract")
    add("--label-column", metavar="COLS", help="a list, a joined string or 0/1 columns (default: labels)")
    add("--label-separator", metavar="TEXT", help="what joins the labels in one cell")
    add("--group-column", metavar="COL", help="calibrate: guarantee each group; evaluate: report each group")
    add("--logits", metavar="COLS", help="saved logits (default: logit_* or logits)")
    add("--probabilities", metavar="COLS", help="saved probabilities (default: prob_* or probabilities)")
    add("--predictions", metavar="COLS", help="saved regression predictions (default: pred_* or preds)")
    add("--lower", metavar="COLS", help="saved lower quantiles, for --score quantile (default: lower_* or lower)")
    add("--upper", metavar="COLS", help="saved upper quantiles (default: upper_* or upper)")
    add("--targets", metavar="COLS", help="the true values (default: target_* or target)")
    add("--features", metavar="COLS", help="what a region adapts to (default: feature_* or features)")
    add("--drop-missing-targets", action="store_true", help="leave out, and count, rows with an unknown value or label")
    add(
        "--empty-labels",
        choices=("none", "unknown"),
        help="a row without labels truly has none, or is not labelled yet and is left out (default: asks if in doubt)",
    )
    add("--skip-empty-texts", action="store_true", help="leave out, and count, rows whose text is empty")


def _reading(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("reading files").add_argument
    add("--encoding", metavar="NAME", help="such as cp1252 or utf-16 (default: utf-8)")
    add("--delimiter", metavar="CHAR", help="between the cells of a CSV file")
    add("--decimal", choices=(".", ","), metavar="CHAR", help="the decimal mark, . or ,")
    add("--sheet", metavar="NAME", help="of an xlsx file")
    add("--header-row", type=_whole_number(1), metavar="N", help="the line that holds the column names")
    add("--columns", metavar="A,B", help="the names of the columns, for a file without a header")
    add("--date-format", metavar="FORMAT", help="day-first, month-first, number, or a pattern such as %%y%%m%%d")


def _running(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("running").add_argument
    add("--device", metavar="NAME", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add(
        "--batch-size", type=_whole_number(1), default=32, metavar="N", help="texts per call of the model (default: 32)"
    )
    add(
        "--shard-rows",
        type=_whole_number(SMALLEST_SHARD),
        metavar="N",
        help="rows held in memory, and handed to a rank, at once (default: 8 batches of text, or 2048 saved outputs)",
    )


def _share(text: str) -> float:
    try:
        if 0 < float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number strictly between 0 and 1, such as 0.1, got {text!r}")


def _whole_number(smallest: int, largest: int = 10**9) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or not smallest <= int(text) <= largest:
            raise argparse.ArgumentTypeError(f"must be a whole number from {smallest} to {largest:,}, got {text!r}")
        return int(text)

    return convert


class _Merge(argparse.Action):
    """Adds up the named entries of a flag that is repeated. Of any other values, the last one counts."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, earlier | values if isinstance(earlier, dict) else values)


class _Join(argparse.Action):
    """Joins the lists of a flag that is repeated."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, ",".join(filter(None, [getattr(namespace, self.dest), values])))


class _PrintVersion(argparse.Action):
    """Looks the version up only when asked, because `importlib.metadata` would double the time of `--help`."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"conformal-torch {version('conformal-torch')}")
        parser.exit()
