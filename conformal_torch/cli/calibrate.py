"""`conformal-torch calibrate`: fits the score, calibrates it on other rows, and saves the result."""

import os
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from conformal_torch import methods
from conformal_torch.cli.arguments import from_flags
from conformal_torch.cli.shards import world_size
from conformal_torch.core.console import say, some
from conformal_torch.core.devices import choose_device, scoring_device
from conformal_torch.core.fitted_rows import ReusedRowsError, TrainingRowsError
from conformal_torch.core.level import DEFAULT_ALPHA
from conformal_torch.core.names import warn_of_lookalikes
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.storage import rows_need_consent
from conformal_torch.core.usage import Usage
from conformal_torch.io.calibrating import TableCalibration
from conformal_torch.io.calibration_file import calibration_at, earlier_calibration, keep_previous, refuse_other_files
from conformal_torch.io.choosing import choose_predictor, method_flags
from conformal_torch.io.kept_split import with_kept_hold_out
from conformal_torch.io.layout import Layout
from conformal_torch.io.learned_rows import LearnedRows
from conformal_torch.io.options import TableOptions
from conformal_torch.io.paths import check_destination, check_source, name_of
from conformal_torch.io.row_reader import RowReader, open_rows
from conformal_torch.io.table_split import OtherRows
from conformal_torch.models.calibrated import calibration_path, load_model
from conformal_torch.weights import fingerprint, record_weights, staleness


def run(arguments: Namespace) -> None:
    """Calibrates and saves. The old calibration stays in place until the new one is whole."""
    if world_size() > 1:
        raise ValueError("calibrate runs in one process: only predict and evaluate are sharded by torchrun")
    _check_inputs(arguments)
    path = calibration_path(arguments.calibration, arguments.model)
    check_destination(path, arguments.data, arguments.train, arguments.fit)
    if not arguments.force:
        refuse_other_files(path)
    stored = earlier_calibration(path)
    earlier, model = None if arguments.start_over else stored, None
    if arguments.model is not None:
        model = load_model(arguments.model, choose_device(arguments.device), arguments.batch_size, arguments.max_length)
        if arguments.max_length is None and earlier is not None and (kept := earlier.usage.max_length):
            model.max_length = min(kept, model.max_length or kept)
    try:
        name, predictor, layout = _calibrate(arguments, model, stored, earlier, refit=False)
    except _KeptScoreError as error:
        if not os.path.isfile(arguments.data) and not os.path.isdir(arguments.data):
            raise ValueError(f"{error}. To fit the score again on a part of these rows, give --fit-share 0.5") from None
        say("the earlier score has learned from some of these rows, so it is fitted again")
        name, predictor, layout = _calibrate(arguments, model, stored, earlier, refit=True)

    predictor.remember(Usage(max_length=model.max_length if model else None))
    if model is not None:
        record_weights(predictor, model.module, model.tokenizer)
    previous = keep_previous(path)
    predictor.save(path, store_rows=True, force=True)  # Both were checked before the work.
    _summarise(predictor, name, layout)
    say(f"wrote {path}" + (f", and kept the earlier calibration as {previous}" if previous else ""))


class _KeptScoreError(ValueError):
    """The earlier score was fitted on a part of the table that is now to calibrate it."""


def _calibrate(
    arguments: Namespace, model: Any, stored: Predictor | None, earlier: Predictor | None, *, refit: bool
) -> tuple[str, Predictor, Layout]:
    alpha = arguments.alpha or (earlier.alpha if earlier else DEFAULT_ALPHA)
    others, had_rows = from_flags(OtherRows, arguments), earlier is not None and earlier.score.stores_rows
    with ExitStack() as stack:
        reader, earlier = _open(stack, arguments, model, earlier)
        others, rows_have_moved = with_kept_hold_out(others, reader, arguments.data, earlier)
        if rows_have_moved and not refit:
            say("the rows that fitted the earlier score are now in other places, so it is fitted again")
            refit = True
        name, predictor = choose_predictor(method_flags(vars(arguments)), reader, others, alpha, earlier, refit=refit)
        keeps_score = earlier is not None and predictor.score is earlier.score
        if predictor.score.stores_rows and not (arguments.store_rows or (keeps_score and had_rows)):
            raise ValueError(rows_need_consent(f"--score {name}"))
        learned = LearnedRows()
        if earlier and keeps_score and (fitted := LearnedRows.of(earlier).exact.get("fitted")):
            learned.exact["fitted"] = fitted
        for each in [earlier] if model is None else _calibrations_of(model, arguments, stored):
            if each is not None:
                learned.add_training_rows(each)
        table = earlier.usage.table if earlier and keeps_score and predictor.score.learns_from_preds else None
        predictor.alpha = alpha
        calibration = TableCalibration(predictor.to(scoring_device(arguments.device)), reader, others, learned, earlier)
        try:
            calibration.run()
        except ReusedRowsError as error:
            if keeps_score and predictor.usage.score_fitted_on == "half" and not isinstance(error, TrainingRowsError):
                raise _KeptScoreError(error) from error
            raise
        if table and not predictor.score._fitted_rows and calibration.repeats(table["sample"]):
            # A file of format 1 does not say which rows of its table fitted the score.
            raise _KeptScoreError(f"{reader.name} holds rows that the earlier calibration used")
    return name, predictor, reader.layout


def _calibrations_of(model: Any, arguments: Namespace, stored: Predictor | None) -> list[Predictor]:
    """Lists the calibrations of these weights that may know their training rows: that to replace, and the model's."""
    own = calibration_path(None, arguments.model)
    found = [stored, None if own == calibration_path(arguments.calibration, arguments.model) else calibration_at(own)]
    weights = cache(lambda: fingerprint(model.module))
    return [each for each in found if each and not staleness(each, weights)]


def _open(
    stack: ExitStack, arguments: Namespace, model: Any, earlier: Predictor | None
) -> tuple[RowReader, Predictor | None]:
    """Opens the table with the columns of the `earlier` calibration, which is dropped if it is for other outputs."""
    asked = methods.SCORES.get(arguments.score)
    options = from_flags(TableOptions, arguments, task=asked and asked.task, inputs=asked and asked.cls.inputs)
    known = Layout() if earlier is None else Layout.of(earlier)
    if earlier is not None and (asked or arguments.features or arguments.fit or arguments.fit_share):
        known = replace(known, needs_features=None)
    fits = earlier is None or asked is None or (
        asked.task in (None, known.task) and (asked.cls.inputs == "quantiles") == (known.kind == "quantiles")
    )  # fmt: skip
    if earlier is not None and model is not None:
        same_task = known.is_regression or not model.is_regressor
        fits = fits and same_task and known.names in ([], model.names)
    if fits:
        try:
            reader = stack.enter_context(open_rows(arguments.data, options, known, model, with_truth=True))
        except ValueError as error:
            if earlier is None:
                raise
            if not os.path.isfile(arguments.data) and not os.path.isdir(arguments.data):
                raise ValueError(f"{error}. To ignore the earlier calibration, give --start-over") from error
        else:
            if reader is None:
                raise ValueError(f"{name_of(arguments.data)} has no rows to calibrate on")
            return reader, earlier
    opened = _open(stack, arguments, model, None)
    say("the earlier calibration is for other outputs, so only its alpha is kept")
    return opened


def _check_inputs(arguments: Namespace) -> None:
    """Checks the paths before the model loads, which takes seconds."""
    paths = [path for path in (arguments.data, arguments.train, arguments.fit) if path is not None]
    if paths.count("-") > 1:
        raise ValueError("only one of --data, --train and --fit can be standard input")
    for path in paths:
        check_source(path)
    if arguments.fit is not None and arguments.fit_share is not None:
        raise ValueError("give --fit or --fit-share, not both")
    for flag, path in (("--train", arguments.train), ("--fit", arguments.fit)):
        if path not in (None, "-") and arguments.data != "-" and Path(path).samefile(arguments.data):
            raise ValueError(
                f"{flag} and --data are one file, but calibration needs rows that nothing has learned from. Leave "
                f"{flag} out, or give it other rows"
            )


def _summarise(predictor: Predictor, name: str, layout: Layout) -> None:
    warn_of_lookalikes(predictor.group_sizes)
    for group in predictor.group_sizes or [None]:
        predictor.threshold(group=group)  # This warns if there are too few rows for --alpha.
    what = f"{len(layout.names):,} {'target' if layout.is_regression else 'label'}{'s' * (len(layout.names) != 1)}"
    groups = f" in {len(predictor.group_sizes):,} groups" if predictor.group_sizes else ""
    rows = f"{predictor.n_calibration:,} rows{groups} at alpha {predictor.alpha:g}"
    flags = methods.flags_of(predictor)
    others = [f"--{flag.replace('_', '-')}" for flag in methods.WRAPPERS if flag in flags]
    others += [f"--rule {rule}" for rule in list(methods.RULES)[1:] if flags.get("rule") == rule != name]
    say(f"calibrated {' with '.join([name, *others])} on {rows}: {layout.kind} for {what}, {some(layout.names)}")
