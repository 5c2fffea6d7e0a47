"""`conformal-torch update`: moves a stored calibration forward with newly labelled rows."""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch

from conformal_torch.cli.arguments import from_flags
from conformal_torch.cli.shards import world_size
from conformal_torch.core.columns import AnswerOptions, finite
from conformal_torch.core.console import say, show, some
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.request import Request
from conformal_torch.core.rows import Rows, strings
from conformal_torch.core.score import BEYOND_REACH
from conformal_torch.core.storage import save
from conformal_torch.evaluation.issued import with_first_tickets
from conformal_torch.evaluation.other_labels import has_other_labels
from conformal_torch.evaluation.sizes import SizeDistribution, size_text
from conformal_torch.io.calibration_file import keep_previous, refuse_other_files
from conformal_torch.io.labelled_rows import LabelledRows, read_labelled
from conformal_torch.io.layout import Layout
from conformal_torch.io.learned_rows import refuse_used_rows
from conformal_torch.io.options import TableOptions
from conformal_torch.io.paths import check_destination, check_source, name_of
from conformal_torch.io.row_reader import open_rows
from conformal_torch.models.calibrated import Calibrated, ModelOptions, calibration_path, load_calibrated
from conformal_torch.rules.counted_rows import CountedRows
from conformal_torch.rules.online import OnlinePredictor
from conformal_torch.rules.progress import Progress

_PATIENCE = 600  # In seconds.
_MEASURED_ROWS = 100
_GROUPS_SHOWN = 10
_FEW_ROWS = 5


def run(arguments: Namespace) -> None:
    """Counts the labels and saves. The old calibration stays in place until the new one is whole."""
    if world_size() > 1:
        raise ValueError("update runs in one process: only predict and evaluate are sharded by torchrun")
    for source in (arguments.data, *(arguments.answers or ())):
        check_source(source)
    path = calibration_path(arguments.calibration, arguments.model)
    if not path.is_file():
        raise FileNotFoundError(f"there is no calibration file at {path}: calibrate first, or give --calibration")
    check_destination(path)
    with _only_update_of(path):
        version, loaded = _version(path), load_calibrated(from_flags(ModelOptions, arguments))
        if arguments.alpha is not None:
            loaded.predictor.alpha = arguments.alpha
        before = OnlinePredictor.continuing(loaded.predictor)
        labelled, after = _read(arguments, loaded), OnlinePredictor.continuing(before)
        counted = _count(after, labelled, name_of(arguments.data), new_rows=arguments.new_rows)
        changes = _changes(before, after, counted, labelled.rows)
        if counted.labelled:
            if _version(path) != version:
                raise ValueError(f"{path} was replaced during this update, and was left as it is now: run it again")
            if loaded.predictor.answers_every_level:
                if not arguments.force:
                    refuse_other_files(path)
                say(
                    f"from now on this calibration answers at alpha {after.alpha:g} alone, and gives each answer a "
                    f"ticket. The split calibration is kept as {keep_previous(path)}"
                )
            save(after, path, store_rows=True)  # Whatever rows the score keeps were in the file already.
    say(f"wrote {path}" if counted.labelled else f"no label was new, so {path} is unchanged")
    show(json.dumps(changes, allow_nan=False) if arguments.json else _summary(changes, after))


@contextmanager
def _only_update_of(path: Path) -> Iterator[None]:
    """Waits for other updates. The system ends the lock with its process, so a killed update blocks nothing."""
    target = path.resolve()
    lock = filelock.FileLock(target.with_name(f".{target.name[:200]}.lock"))
    try:
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            say(f"waiting for another update of {path}")
            lock.acquire(timeout=_PATIENCE)
    except filelock.Timeout:
        raise ValueError(f"another update of {path} is still running, so no label was counted: try again") from None
    try:
        yield
    finally:
        lock.release()


def _version(path: Path) -> tuple[int, int]:
    return path.stat().st_ino, path.stat().st_mtime_ns


def _read(arguments: Namespace, loaded: Calibrated) -> LabelledRows:
    options, known = from_flags(TableOptions, arguments), Layout.of(loaded.predictor)
    with open_rows(arguments.data, options, known, loaded.model, with_truth=True, other_labels=True) as reader:
        if reader is None:
            raise ValueError(f"{arguments.data} has no rows to update with")
        labelled = read_labelled(reader, arguments.answers or [])
    rows = labelled.rows
    refuse_used_rows(loaded.predictor, rows, labelled.marks.outlines, reader.name, rounded=not arguments.new_rows)
    if (lacking := has_other_labels(rows)).any():
        # No threshold covers such a row, so its miss would widen all sets for nothing.
        names = some(sorted({name for names in rows.other_labels[lacking] for name in names}))  # type: ignore[index]
        say(f"left out {lacking.sum():,} rows with a label that the model lacks ({names}): evaluate counts them missed")
        labelled = labelled.take(~lacking)
    if not len(labelled.rows):
        raise ValueError(f"none of the rows of {arguments.data} is left to update with")
    _check_reach(loaded.predictor, labelled.rows, reader.name)
    return labelled


def _check_reach(predictor: Predictor, rows: Rows, name: str) -> None:
    """Notes the rows whose truth no answer can hold, and raises if they alone are more than the level allows."""
    beyond = (predictor.scores(rows.preds, rows.target, features=rows.features) >= BEYOND_REACH).cpu().numpy()
    if not beyond.any():
        return
    first = "" if rows.ids is None else f", first the id {rows.ids[beyond][0]!r},"
    found = f"{beyond.sum():,} rows of {name}{first} have a truth that no answer of {predictor.description} can hold"
    if beyond.sum() >= max(predictor.alpha * len(rows), _FEW_ROWS):
        raise ValueError(
            f"{found}, so no threshold reaches alpha {predictor.alpha:g}. If they are not labelled yet, give "
            "--empty-labels unknown --drop-missing-targets. Otherwise correct them, or calibrate with another --score"
        )
    say(f"{found}, so they count as missed")


def _request(online: OnlinePredictor) -> Request:
    return Request(online, online.alpha, False, AnswerOptions([]))


def _count(online: OnlinePredictor, labelled: LabelledRows, name: str, *, new_rows: bool) -> Progress:
    """Counts the rows that are new. It raises if some are copies that cannot be told from the others."""
    tickets, earlier, marks = _tickets(online, labelled), CountedRows(online), labelled.marks
    repeated = online._has_counted(list(tickets), labelled.rows.preds)
    counted_before, are_unclear = earlier.matches(marks)
    if labelled.have_keys:
        repeated |= counted_before
    if not new_rows:
        repeated |= earlier.rounded(marks)
        # A correction would bring its row's old ticket.
        has_no_ticket = True if labelled.tickets is None else labelled.tickets == ""
        if unclear := (are_unclear & ~repeated & has_no_ticket).sum():
            raise ValueError(
                f"{unclear:,} rows of {name} have the id and the outputs of rows that were counted before, but often "
                "another truth. If they are new, name each row by more columns, as in --id-column date,store, or give "
                "--new-rows. If they correct earlier labels, leave them out: a row counts once"
            )
        if earlier.are_copied_in(marks.take(~repeated)):
            raise ValueError(
                f"{name} holds copies of rows that were counted before, with other digits or other ids, so nothing "
                "says which rows are new. Leave the earlier rows out. If they only have nearly the same values, "
                "give --new-rows"
            )
    if repeated.all():
        return Progress(0, 0, len(repeated))
    rows, _, marks, have_keys = labelled.take(~repeated)
    counted = online.update_from_tickets(
        list(tickets[~repeated]),
        rows.preds,
        rows.target,
        features=rows.features,
        groups=_request(online).groups(rows),
        ids=earlier.keys(marks) if have_keys else None,
    )
    earlier.store(marks)
    return counted._replace(repeated=counted.repeated + int(repeated.sum()))


def _tickets(online: OnlinePredictor, labelled: LabelledRows) -> np.ndarray:
    rows, tickets = labelled.rows, labelled.tickets
    if tickets is None:
        if online.progress().labelled:
            say(
                "these rows have no tickets, so they are taken as answered since the last update. For older answers, "
                "give --answers with what predict wrote"
            )
        return strings(online.tickets(_request(online).region(rows)))
    if early := (tickets == "").sum():
        say(f"{early:,} rows have no ticket, so they are taken as answered before the first update")
    return with_first_tickets(_request(online), rows, tickets)


def _changes(before: OnlinePredictor, after: OnlinePredictor, counted: Progress, rows: Rows) -> dict[str, Any]:
    groups = sorted(set(rows.groups)) if after.has_groups and rows.groups is not None else [None]
    latest, total = rows.take(torch.arange(len(rows), device="cpu")[-_MEASURED_ROWS:]), after.progress()
    return {
        "alpha": after.alpha,
        **counted._asdict(),
        "coverage": finite(counted.coverage),
        "labelled_in_all": total.labelled,
        "coverage_in_all": finite(total.coverage),
        "thresholds": [
            {"group": group, "before": before.threshold(group=group), "after": after.threshold(group=group)}
            for group in groups
        ],
        "log_median_size": {"before": _log_median_size(before, latest), "after": _log_median_size(after, latest)},
    }


def _log_median_size(online: OnlinePredictor, rows: Rows) -> float | None:
    size = online.promise.size(_request(online).region(rows))
    return finite(SizeDistribution.of_rows(size.log_size, size.exact).summary("volume").log_median)


def _summary(changes: dict[str, Any], online: OnlinePredictor) -> str:
    repeated = f", and {changes['repeated']:,} that had been counted before" if changes["repeated"] else ""
    lines = [("Labels", f"{changes['labelled']:,} new{repeated}")]
    if changes["labelled"]:
        lines.append(("Coverage", f"{changes['coverage']:.1%} of the new rows, at alpha {online.alpha:g}"))
    if changes["labelled_in_all"]:
        aim = f"the aim is {100 * (1 - online.alpha):g}%"
        lines.append(("In all", f"{changes['coverage_in_all']:.1%} of {changes['labelled_in_all']:,} rows; {aim}"))
    for place, each in enumerate(changes["thresholds"][:_GROUPS_SHOWN]):
        moved = f"from {each['before']:.4g} to {each['after']:.4g}"
        text = f"stays at {each['after']:.4g}" if each["before"] == each["after"] else moved
        lines.append(("" if place else "Threshold", text if each["group"] is None else f"{text}: {each['group']}"))
    old, new = ("0" if log is None else size_text(log) for log in changes["log_median_size"].values())
    size = f"stays at {new}" if old == new else f"from {old} to {new}"
    lines.append(("Median size", f"{size} ({online.promise.size_unit(online.score.task)})"))
    return "\n".join(f"{title:<14}{text}" for title, text in lines)
