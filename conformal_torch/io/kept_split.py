"""Carries the way in which a table was split from one calibration to the next."""

from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from conformal_torch.core.predictor import Predictor
from conformal_torch.core.usage import SplitSettings
from conformal_torch.io.held_out import ChangedTableError, held_out_rows
from conformal_torch.io.options import TableOptions
from conformal_torch.io.row_reader import RowReader
from conformal_torch.io.table_split import OtherRows

_Options = TypeVar("_Options", TableOptions, OtherRows)


def split_settings(reader: RowReader, others: OtherRows, earlier: Predictor | None) -> SplitSettings:
    """Gives the flags that say how rows are split, and those of the `earlier` calibration that they leave standing."""
    options, kept = reader.options, (earlier and earlier.usage.split) or {}
    given = {"order": others.order, "time_column": options.time_column, "gap": others.gap, "split_by": options.split_by}
    given["date_format"] = options.date_format
    replaced = {"order", "time_column"} if others.order or options.time_column else set()
    if others.order == "random":
        replaced.add("gap")
    if replaced and options.time_column != kept.get("time_column"):
        replaced.add("date_format")
    standing = {name: value for name, value in kept.items() if name not in replaced}
    return standing | {name: value for name, value in given.items() if value is not None}


def with_kept_hold_out(
    others: OtherRows, reader: RowReader, path: str, earlier: Predictor | None
) -> tuple[OtherRows, bool]:
    """Holds out the `earlier` share again, if the table is the one that was split, also after it has grown.

    It also says whether the rows that fitted the score are now in other places, so that they would calibrate.
    """
    table = earlier and earlier.usage.table
    if earlier is None or not table or not table["hold_out"] or others.hold_out is not None:
        return others, False
    has_moved = table.get("opening") != reader.first_rows_digest()
    with suppress(ChangedTableError):
        if has_moved and held_out_rows(earlier, reader, path) is None:
            return others, False
    return replace(others, hold_out=table["hold_out"], seed=table["seed"]), has_moved and bool(table.get("fit_share"))


def kept_settings(settings: SplitSettings, reader: RowReader, others: OtherRows, *, splits: bool) -> SplitSettings:
    """Selects the `settings` that no flag gave. A column that is missing matters only if the table `splits`."""
    given = vars(reader.options) | vars(others)
    kept = {name: value for name, value in settings.items() if given[name] is None}
    for name, flags in (("time_column", "--time-column, give --order"), ("split_by", "--split-by")):
        if name in kept and not reader.table.has(kept[name]):
            if splits:
                raise ValueError(
                    f"the earlier calibration was split by {kept[name]!r}, which {reader.name} lacks. Name another "
                    f"column with {flags}, or give --start-over"
                )
            return {}
    return kept


def with_settings(options: _Options, settings: SplitSettings) -> _Options:
    """Sets those of the `settings` that are fields of `options`."""
    return replace(options, **{name: value for name, value in settings.items() if hasattr(options, name)})
