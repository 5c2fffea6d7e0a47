"""Decides which columns of a table hold what. Only names decide, never values."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from conformal_torch.core.console import say, some
from conformal_torch.core.errors import warn
from conformal_torch.core.names import refuse_other_names
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.usage import Usage
from conformal_torch.io.options import TableOptions, TextReader
from conformal_torch.io.tables import Batch, Table
from conformal_torch.io.tables.cells import folded

# For each kind of saved output, which is also its flag: the columns that are found unasked.
_OUTPUTS = {
    "logits": ("logit_*", "logits_*", "*_logit", "logits", "logit"),
    "probabilities": ("prob_*", "proba_*", "probability_*", "*_prob", "*_probability", "probabilities", "probs"),
    "predictions": (
        *("pred_*", "prediction_*", "predicted_*", "y_pred_*", "*_pred", "*_prediction", "*_predicted"),
        *("preds", "predictions", "pred", "prediction", "predicted"),
    ),
}
_TRUTH_PATTERNS = ("target_*", "true_*", "actual_*", "y_true_*", "*_target", "*_true", "*_actual")
_TRUTH_IN_ONE_COLUMN = ("target", "targets", "true", "actual")
_FEATURES = ("feature_*", "features")


@dataclass(frozen=True)
class Layout(Usage):
    """The columns of a table, or what a calibration knows of them. A column that is None is left to the defaults."""

    kind: str = ""
    """What the outputs are: `logits`, `probabilities` or `predictions`."""
    names: list[str] = field(default_factory=list)
    """The names of the labels or the targets."""
    output_columns: list[str] | None = None
    """The saved outputs in the order of `names`, or one column of lists. None when a model makes the outputs."""
    needs_features: bool = True

    @classmethod
    def of(cls, predictor: Predictor) -> "Layout":
        """Gives what a calibration knows, so that a table needs no flags and its columns may come in any order."""
        score, usage = predictor.score, predictor.usage
        return cls(
            **vars(replace(usage, group_column=usage.group_column or ("group" if predictor.has_groups else None))),
            kind=score.inputs if score.task == "labels" else "predictions",
            names=predictor.output_names or [],
            needs_features=score.needs_features is not False,
        )

    @property
    def is_regression(self) -> bool:
        return self.kind == "predictions"

    @property
    def task(self) -> str:
        return "regression" if self.is_regression else "labels"

    def usage(self) -> Usage:
        """Gives what a calibration stores of the columns. The kind and the label names are the score's own."""
        usage = Usage(**{each.name: getattr(self, each.name) for each in fields(Usage)})
        return replace(usage, target_names=self.names if self.is_regression else None)


def find_layout(
    table: Table, first: Batch, options: TableOptions, known: Layout, model: TextReader | None, *, with_truth: bool
) -> Layout:
    """Finds the columns. Flags come first, then the columns that are `known`, then the usual names."""

    def chosen(flag: str | None, stored: Any) -> Any:
        return flag or (stored if stored and table.has(stored) else None)

    if model is None:
        kind, spec = _output_spec(table, options, known)
        names, outputs = _saved_outputs(table, first, options, known, kind, spec)
    else:
        for flag in (*_OUTPUTS, "label_names"):
            if getattr(options, flag, None):
                raise ValueError(f"--{flag.replace('_', '-')} is for saved outputs, and does not go with --model")
        kind, names, spec, outputs = known.kind or _kind_of_model(model, options), model.names, None, None
    texts = chosen(options.text_column, known.text_columns)
    if model is not None and texts is None and not table.has("text"):
        texts = known.text_columns  # Named in the error, rather than silently replaced by other columns.
    labels = targets = features = None
    if kind == "predictions":
        features = _features(table, options, known)
        if with_truth:
            targets = _targets(table, names, options.targets) or chosen(None, known.target_columns)
            targets = targets or _usual_targets(table, names, outputs)
    elif with_truth:
        labels = label_columns(table, options, known, names)
    return Layout(
        kind=kind,
        names=names,
        id_column=chosen(options.id_column, known.id_column),
        group_column=options.group_column or known.group_column,
        text_columns=texts,
        label_columns=labels,
        label_separator=options.label_separator or known.label_separator,
        outputs=spec,
        output_columns=outputs,
        target_columns=targets,
        feature_columns=features,
    )


def label_columns(table: Table, options: TableOptions, known: Layout, names: list[str]) -> Any:
    """Gives the columns of the labels, or None where the reader finds them itself."""
    if options.label_column:
        return options.label_column
    if known.label_columns and table.has(known.label_columns):
        return known.label_columns
    return None if table.has_labels(names) else _first_of(table, _TRUTH_PATTERNS + _TRUTH_IN_ONE_COLUMN)


def _kind_of_model(model: TextReader, options: TableOptions) -> str:
    return "predictions" if model.is_regressor or options.task == "regression" else "logits"


def _saved_outputs(
    table: Table, first: Batch, options: TableOptions, known: Layout, kind: str, spec: str
) -> tuple[list[str], list[str]]:
    """The names of the labels or targets, and the columns in that order."""
    given = known.names or _given_names(options.label_names, options.encoding)
    column_of = _columns_by_name(table, spec, _OUTPUTS[kind])
    names, columns = list(column_of), list(column_of.values())
    width = first.numbers(columns).shape[1]
    if len(columns) == 1 and (width > 1 or (given and names == columns)):
        if given and len(given) != width:
            raise ValueError(
                f"{first.place(0)}: {columns[0]!r} holds {width} numbers, but needs {len(given)}, for {some(given)}"
            )
        if not given:
            say(f"nothing names the numbers in {columns[0]!r}, so they are called 0 to {width - 1}: see --label-names")
        return given or [str(position) for position in range(width)], columns
    if given is None:
        return names, columns
    if names == [str(position) for position in range(len(given))] and set(names) != set(given):
        return given, columns  # Numbered, as in logit_0, logit_1.
    column_of = _respelled(column_of, given)
    refuse_other_names(given, list(column_of), f"{table.name} (columns {spec})", in_order=False)
    return given, [column_of[name] for name in given]


def _columns_by_name(table: Table, spec: str, usual: Iterable[str]) -> dict[str, str]:
    """Gives each name its column: `logit_a` is for `a`, whether a pattern finds it or a flag lists it."""
    columns, names = table.select(spec), table.suffixes(spec)
    for pattern in filter(table.has, usual) if "*" not in spec else ():
        name_of = dict(zip(table.select(pattern), table.suffixes(pattern), strict=True))
        if set(columns) <= set(name_of):
            names = [name_of[column] for column in columns]
            break
    if len(set(names)) < len(names):
        raise ValueError(f"several of the columns {some(columns)} of {table.name} are for the same label or target")
    pairs = list(zip(names, columns, strict=True))
    if "*" in spec and all(map(str.isdecimal, names)):
        pairs.sort(key=lambda pair: int(pair[0]))  # A table that is sorted by name has 10 before 2.
    return dict(pairs)


def _respelled(column_of: dict[str, str], known: list[str]) -> dict[str, str]:
    """Puts the `known` names in place of those that differ only in letter case or spacing."""
    spelling = {folded(name): name for name in known}
    respelled = {spelling.get(folded(name), name): column for name, column in column_of.items()}
    return respelled if len(respelled) == len(column_of) else column_of


def _output_spec(table: Table, options: TableOptions, known: Layout) -> tuple[str, str]:
    flagged = [(kind, getattr(options, kind)) for kind in _OUTPUTS if getattr(options, kind)]
    if len(flagged) > 1:
        raise ValueError(f"give only one of --{flagged[0][0]} and --{flagged[1][0]}")
    if not flagged and known.outputs and table.has(known.outputs):
        return known.kind, known.outputs
    found = flagged or [(kind, spec) for kind, specs in _OUTPUTS.items() if (spec := _first_of(table, specs))]
    if not found:
        raise ValueError(
            f"{table.name} has no saved outputs among its columns {some(table.columns)}. Give --model to read its "
            "texts, or name the columns with --logits, --probabilities or --predictions"
        )
    if not known.kind:
        # A table may hold both probabilities and the 0/1 decisions that were made from them.
        wants_regression = options.task == "regression"
        return next((each for each in found if (each[0] == "predictions") == wants_regression), found[0])
    kind = known.kind
    if kind not in dict(found):
        raise ValueError(
            f"the calibration is for {kind}, but {table.name} holds {found[0][0]} ({found[0][1]}). "
            f"Name its {kind} with --{kind}, or calibrate on {found[0][0]}"
        )
    return kind, dict(found)[kind]


def _given_names(flag: str | None, encoding: str | None) -> list[str] | None:
    if flag is None:
        return None
    if os.path.exists(flag):
        try:
            parts = Path(flag).read_text(encoding=encoding or "utf-8-sig").splitlines()
        except UnicodeError:
            raise ValueError(f"{flag} is not {encoding or 'utf-8'} text: save it so, or give --encoding") from None
    elif len(parts := flag.split(",")) == 1:
        raise FileNotFoundError(f"there is no file {flag}: --label-names takes a file, or names joined by commas")
    names = [part.strip() for part in parts if part.strip()]
    if not names:
        raise ValueError(f"--label-names {flag} holds no names")
    return names


def _targets(table: Table, names: list[str], flag: str | None) -> list[str] | None:
    """Pairs the named columns with the predictions: by name where the names agree, and else in order."""
    if flag is None:
        return None
    column_of = _respelled(_columns_by_name(table, flag, _TRUTH_PATTERNS), names)
    if set(column_of) == set(names):
        return [column_of[name] for name in names]
    if any(name in names and name != other for name, other in zip(column_of, names, strict=False)):
        raise ValueError(
            f"cannot pair the predictions for {some(names)} with the columns {some(table.select(flag))} of "
            f"{table.name}: list one for each with --targets, in that order"
        )
    return list(column_of.values())


def _usual_targets(table: Table, names: list[str], outputs: list[str] | None) -> list[str]:
    for pattern in _TRUTH_PATTERNS:
        if not table.has(pattern):
            continue
        column_of = _respelled(_columns_by_name(table, pattern, ()), names)
        if set(names) <= set(column_of):
            targets = [column_of.pop(name) for name in names]
            if others := list(column_of.values()):
                warn(f"{table.name} has no predictions for {some(others)}, so regions and their coverage leave it out")
            return targets
    if table.has(names) and table.select(names) != outputs:
        return table.select(names)
    if column := _first_of(table, _TRUTH_IN_ONE_COLUMN):
        return table.select(column)
    lacking = [f"target_{name}" for name in names if not table.has([f"target_{name}"])]
    advice = ", or choose among the predictions with --predictions" if len(lacking) < len(names) else ""
    raise ValueError(
        f"{table.name} has no column {some(lacking)}: name the true values' columns with --targets{advice}"
    )


def _features(table: Table, options: TableOptions, known: Layout) -> list[str] | None:
    stored = known.feature_columns
    if options.features is None and stored:
        return table.select(stored)
    spec = options.features or (_first_of(table, _FEATURES) if known.needs_features else None)
    columns = None if spec is None else table.select(spec)
    return stored if stored and set(stored) == set(columns or ()) else columns


def _first_of(table: Table, specs: Iterable[str]) -> str | None:
    return next((spec for spec in specs if table.has(spec)), None)
