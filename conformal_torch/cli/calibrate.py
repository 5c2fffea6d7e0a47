"""`conformal-torch calibrate`: fits the score, calibrates it on other rows, and saves the result."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from conformal_torch import methods
from conformal_torch.cli.arguments import from_flags
from conformal_torch.cli.shards import world_size
from conformal_torch.core.console import say, some
from conformal_torch.core.devices import choose_device, scoring_device
from conformal_torch.core.errors import warn
from conformal_torch.core.names import warn_of_lookalikes
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.usage import Usage
from conformal_torch.io.calibrating import VOIDS, OtherRows, calibrate_on
from conformal_torch.io.calibration_file import refuse_to_replace_another_file
from conformal_torch.io.layout import Layout
from conformal_torch.io.options import TableOptions
from conformal_torch.io.paths import check_destination, check_source, name_of
from conformal_torch.io.row_reader import open_rows
from conformal_torch.models.calibrated import calibration_path, load_model
from conformal_torch.weights import record_weights


def run(arguments: Namespace) -> None:
    """Calibrates and saves. The old calibration stays in place until the new one is whole."""
    if world_size() > 1:
        raise ValueError("calibrate runs in one process: only predict and evaluate are sharded by torchrun")
    _check_inputs(arguments)
    path = calibration_path(arguments.calibration, arguments.model)
    refuse_to_replace_another_file(path)
    check_destination(path)
    device, model = choose_device(arguments.device), None
    if arguments.model is not None:
        model = load_model(arguments.model, device, arguments.batch_size, arguments.max_length)

    asked = methods.SCORES.get(arguments.score)
    options = from_flags(TableOptions, arguments, task=asked and asked.task, inputs=asked and asked.cls.inputs)
    with open_rows(arguments.data, options, Layout(), model, with_truth=True) as reader:
        if reader is None:
            raise ValueError(f"{name_of(arguments.data)} has no rows to calibrate on")
        name, predictor = _build(arguments, reader.layout)
        if predictor.score.needs_features is False:
            reader.layout = replace(reader.layout, feature_columns=None)
        calibrate_on(predictor.to(scoring_device(arguments.device)), reader, from_flags(OtherRows, arguments))

    predictor.remember(Usage(alpha=arguments.alpha, max_length=model.max_length if model else None))
    if model is not None:
        record_weights(predictor, model.module, model.tokenizer)
    predictor.save(path)
    _summarise(predictor, name, reader.layout, path)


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
            warn(f"{flag} and --data are one file, which {VOIDS}. Leave {flag} out, or give it other rows")


def _build(arguments: Namespace, layout: Layout) -> tuple[str, Predictor]:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    chosen = methods.choose(given, layout.task, layout.kind)
    name = list(chosen)[-1]
    for flag in chosen[name].all_flags():
        if flag.needs_train and arguments.train is None:
            # Learning which labels go together from a part of --data would cost more calibration rows than it gains.
            if given.get(flag.name):
                raise ValueError(f"{flag.option} needs --train, whose labels show which labels go together")
            given[flag.name] = 0.0
            say("without --train, no combination of labels is penalised; the training rows' labels give smaller sets")
    of_labels = {} if layout.is_regression else {"inputs": layout.kind, "label_names": layout.names}
    predictor = methods.build(chosen, given, task=layout.task, **of_labels)
    if predictor.score.needs_features and layout.feature_columns is None:
        raise ValueError(f"--score {name} adapts to each row's features: name their columns with --features")
    if arguments.features is not None and predictor.score.needs_features is False:
        raise ValueError(f"{name} does not use --features: for regression, --score learned-ellipsoid does")
    return name, predictor


def _summarise(predictor: Predictor, name: str, layout: Layout, path: Path) -> None:
    warn_of_lookalikes(predictor.group_sizes)
    for group in predictor.group_sizes or [None]:
        predictor.threshold(group=group)  # This warns if there are too few rows for --alpha.
    what = f"{len(layout.names):,} {'target' if layout.is_regression else 'label'}{'s' * (len(layout.names) != 1)}"
    groups = f" in {len(predictor.group_sizes):,} groups" if predictor.group_sizes else ""
    say(
        f"calibrated {name} on {predictor.n_calibration:,} rows{groups}: {layout.kind} for {what}, {some(layout.names)}"
    )
    say(f"wrote {path}")
