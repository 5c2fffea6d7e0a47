"""`conformal-torch calibrate`: fits the score, calibrates it on other rows, and saves the result."""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformal_torch.cli import methods, overlap
from conformal_torch.cli.arguments import DEFAULT_ALPHA
from conformal_torch.cli.shards import world_size
from conformal_torch.core.console import progress, say, some
from conformal_torch.core.devices import choose_device, scoring_device
from conformal_torch.core.errors import warn
from conformal_torch.core.names import warn_of_lookalikes
from conformal_torch.core.predictor import Predictor
from conformal_torch.io.calibration_file import calibration_path, refuse_to_replace_another_file
from conformal_torch.io.layout import Layout, label_columns, remember
from conformal_torch.io.paths import check_destination, check_source, name_of
from conformal_torch.io.row_reader import (
    Rows,
    Source,
    account_for_missing_targets,
    open_source,
    table_at,
)
from conformal_torch.io.tables import TableError
from conformal_torch.models.text import TextModel
from conformal_torch.splitting import Split
from conformal_torch.weights import record_weights

_FIT_SHARE = 0.5
_VOIDS = "voids the coverage guarantee: calibration needs rows that nothing has learned from"


@dataclass
class _Seen:
    """What reading a table leaves behind."""

    rows: int = 0
    held_out: int = 0
    digests: list[np.ndarray] = field(default_factory=list)
    """Of the rows that were used, which the held-out ones are not."""


def run(arguments: Namespace) -> None:
    """The old calibration stays in place until the new one is whole."""
    if world_size() > 1:
        raise ValueError("calibrate runs in one process: only predict and evaluate are sharded by torchrun")
    _check_inputs(arguments)
    path = calibration_path(arguments)
    refuse_to_replace_another_file(path)
    check_destination(path)
    device = choose_device(arguments.device)
    model = None
    if arguments.model is not None:
        model = TextModel(arguments.model, device, arguments.batch_size, arguments.max_length)

    with open_source(arguments.data, arguments, {}, model, with_truth=True) as source:
        if source is None:
            raise ValueError(f"{name_of(arguments.data)} has no rows to calibrate on")
        name, method = methods.choose(arguments, source.layout)
        if not method.needs_features:
            source.layout = replace(source.layout, feature_columns=None)
        if name == "interaction" and arguments.train is None:
            _switch_interactions_off(arguments)
        predictor = methods.build(method, arguments, source.layout)
        predictor.to(scoring_device(arguments.device))
        _fit_and_calibrate(predictor, source, arguments, model)

    remember(predictor, source.layout)
    if model is not None:
        record_weights(predictor, model.module)
        predictor.metadata["max_length"] = model.max_length
    if arguments.alpha is not None:
        predictor.metadata["alpha"] = arguments.alpha
    predictor.save(path)
    _summarise(predictor, name, source.layout, path, arguments)


def _check_inputs(arguments: Namespace) -> None:
    """Before the model loads, which takes seconds."""
    paths = [path for path in (arguments.data, arguments.train, arguments.fit) if path is not None]
    if paths.count("-") > 1:
        raise ValueError("only one of --data, --train and --fit can be standard input")
    for path in paths:
        check_source(path)
    if arguments.fit is not None and arguments.fit_share is not None:
        raise ValueError("give --fit or --fit-share, not both")
    for flag, path in (("--train", arguments.train), ("--fit", arguments.fit)):
        if path not in (None, "-") and arguments.data != "-" and Path(path).samefile(arguments.data):
            warn(f"{flag} and --data are one file, which {_VOIDS}. Leave {flag} out, or give it other rows")


def _switch_interactions_off(arguments: Namespace) -> None:
    """Learning them from a part of `--data` would cost more calibration rows than it gains."""
    if arguments.weight:
        raise ValueError("--weight needs --train, whose labels show which labels go together")
    arguments.weight = 0.0
    say("without --train, no combination of labels is penalised; the training rows' labels give smaller sets")


def _fit_and_calibrate(predictor: Predictor, source: Source, arguments: Namespace, model: TextModel | None) -> None:
    layout, score = source.layout, predictor.score
    learns = score.learns_from_preds and not score.is_fitted
    # A regression score has no use for training labels, so there --train can only mean the rows to fit on.
    fit_path = arguments.fit or (arguments.train if layout.is_regression else None)
    splits = learns and fit_path is None
    split = Split(arguments.hold_out or 0.0, (arguments.fit_share or _FIT_SHARE) if splits else 0.0, arguments.seed)
    if not learns and (arguments.fit or arguments.fit_share):
        warn(f"{methods.describe(predictor)} learns nothing from outputs, so --fit and --fit-share are not used")

    opening, seen, learned = source.opening(), _Seen(), _Seen()
    train_labels, trained = None, _Seen()
    if not layout.is_regression and not score.is_fitted and arguments.train is not None:
        train_labels = _train_labels(arguments, layout, trained)
    parts: Iterable[Rows] = _read(source, split, arguments, "calibrating", seen)
    if splits:
        parts = list(parts)  # The fit must end before the first row is scored, and standard input is read only once.
        _fit(predictor, [_select(rows, split.fits(rows.positions)) for rows in parts], train_labels)
        parts = [_select(rows, ~split.fits(rows.positions)) for rows in parts]
    elif learns and fit_path is not None:
        _fit(predictor, _fitting_rows(fit_path, arguments, layout, model, learned), train_labels)
    elif not score.is_fitted:
        score.fit(target=torch.zeros(1, len(layout.names)) if train_labels is None else train_labels)

    scores, groups, any_label = [], [], False
    for rows in filter(None, parts):
        scores.append(predictor.scores(rows.preds, rows.target, features=rows.features).cpu())
        groups.append(rows.groups)
        any_label = any_label or bool(rows.target is not None and rows.target.any())
    if not scores:
        raise ValueError(f"{source.name} has too few rows: none is left to calibrate on")
    if split.hold_out and not seen.held_out:
        raise ValueError(f"--hold-out {split.hold_out:g} holds out none of the {seen.rows:,} rows of {source.name}")
    if split.hold_out:
        say(f"held out {seen.held_out:,} of {seen.rows:,} rows: evaluate uses those alone when given the same table")
    if not any_label and not layout.is_regression:
        warn(f"no row of {source.name} has a label: if their column is another, name it with --label-column")
    predictor.calibrate_scores(predictor.join_scores(scores), groups=_joined(groups))
    used, fitted = overlap.distinctive(seen.digests), overlap.distinctive(learned.digests)
    for path, others in ((arguments.train, overlap.distinctive(trained.digests)), (fit_path, fitted)):
        if overlap.used_share(repeated := len(np.intersect1d(used, others)), seen.rows):
            warn(f"{repeated:,} rows of {source.name} are also in {path}. If they are copies, that {_VOIDS}")
    predictor.metadata["table"] = {
        "opening": opening,
        "rows": seen.rows,
        "hold_out": split.hold_out,
        "seed": split.seed,
        "sample": overlap.sample_of(np.union1d(used, fitted)),
    }


def _read(source: Source, split: Split, arguments: Namespace, task: str, seen: _Seen) -> Iterator[Rows]:
    """The rows that are not held out."""
    missing, first_missing = 0, None
    with progress(task) as advance:
        for shard in source.shards():
            wanted = ~split.held_out(shard.positions) if split.hold_out else None
            rows = source.read(shard, wanted)
            seen.held_out += 0 if wanted is None else int((~wanted).sum())
            missing += len(rows.without_target)
            first_missing = first_missing or next(iter(rows.without_target), None)
            seen.rows += len(shard.ids)
            seen.digests.append(overlap.digests(rows))
            advance(len(shard.ids))
            yield rows
    account_for_missing_targets(missing, first_missing, arguments)


def _select(rows: Rows, keep: np.ndarray) -> Rows:
    index = torch.from_numpy(keep)
    return Rows(
        ids=list(compress(rows.ids, keep)),
        positions=rows.positions[keep],
        preds=rows.preds[index],
        target=None if rows.target is None else rows.target[index],
        features=None if rows.features is None else rows.features[index],
        groups=None if rows.groups is None else list(compress(rows.groups, keep)),
    )


def _joined(parts: Sequence[Any]) -> Any:
    """One field of several `Rows` as one value."""
    if parts[0] is None:
        return None
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else list(chain.from_iterable(parts))


def _fitting_rows(path: str, arguments: Namespace, layout: Layout, model: TextModel | None, seen: _Seen) -> list[Rows]:
    memory = {**layout.memory(), "needs_features": layout.feature_columns is not None}
    with open_source(path, arguments, memory, model, with_truth=True) as source:
        if source is None:
            raise ValueError(f"{name_of(path)} has no rows to fit on")
        source.layout = replace(source.layout, group_column=None)
        return list(_read(source, Split(), arguments, "fitting", seen))


def _train_labels(arguments: Namespace, layout: Layout, seen: _Seen) -> Tensor:
    """Sparse `[n, c]`. The model does not run on these rows."""
    places, rows = [torch.empty(2, 0, dtype=torch.int64)], 0
    index = {name: position for position, name in enumerate(layout.names)}
    with table_at(arguments.train, arguments) as table:
        columns = label_columns(table, arguments, layout.memory(), layout.names)
        for batch in table.batches():
            labels = batch.labels(columns, layout.names, layout.label_separator)
            pairs = [(rows + row, index[name]) for row, names in enumerate(labels) for name in names]
            places.append(torch.tensor(pairs, dtype=torch.int64).reshape(-1, 2).T)
            rows += len(batch)
            if layout.output_columns is None:
                with suppress(TableError):  # Training rows may come without their texts.
                    seen.digests.append(overlap.text_digests(batch.texts(layout.text_columns)))
    if not rows:
        raise ValueError(f"{table.name} has no training rows")
    indices = torch.cat(places, dim=1)
    if not indices.numel():
        raise ValueError(f"no row of {table.name} has a label: if their column is another, name it with --label-column")
    ones = torch.ones(indices.shape[1], dtype=torch.uint8)
    return torch.sparse_coo_tensor(indices, ones, (rows, len(index)), check_invariants=True).coalesce()


def _fit(predictor: Predictor, parts: list[Rows], train_labels: Tensor | None) -> None:
    preds, target, features = (
        _joined([getattr(rows, name) for rows in parts]) for name in ("preds", "target", "features")
    )
    if not len(preds):
        raise ValueError("there are too few rows: none is left to fit the score on")
    say(f"fitting on {len(preds):,} rows")
    more = {"train_target": train_labels} if predictor.score.takes_train_target else {}
    predictor.score.fit(preds=preds, target=target, features=features, **more)


def _summarise(predictor: Predictor, name: str, layout: Layout, path: Path, arguments: Namespace) -> None:
    warn_of_lookalikes(predictor.group_sizes)
    # Each call warns if there are too few rows for --alpha.
    for group in predictor.group_sizes or [None]:
        predictor.threshold(arguments.alpha or DEFAULT_ALPHA, group=group)
    what = f"{len(layout.names):,} {'target' if layout.is_regression else 'label'}{'s' * (len(layout.names) != 1)}"
    groups = f" in {len(predictor.group_sizes):,} groups" if predictor.group_sizes else ""
    say(
        f"calibrated {name} on {predictor.n_calibration:,} rows{groups}: {layout.kind} for {what}, {some(layout.names)}"
    )
    say(f"wrote {path}")
