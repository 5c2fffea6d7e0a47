"""Decides which columns of a table hold what. Only names decide, never values."""

import os
from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from conformal_torch.cli.arguments import REGRESSION_SCORES
from conformal_torch.core.console import say, some
from conformal_torch.core.errors import warn
from conformal_torch.core.names import calibrated_names, refuse_other_names
from conformal_torch.core.predictor import Predictor
from conformal_torch.io.tables import Batch, Table
from conformal_torch.io.tables.cells import folded
from conformal_torch.models.text import TextModel

Columns = str | list[str]
Memory = Mapping[str, Any]
"""What an earlier table settled: some of `Layout`'s fields."""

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
class Layout:
    """A column that is None is not read, or is left to the reader's defaults."""

    kind: str
    """Of the outputs: `logits`, `probabilities` or `predictions`."""
    names: list[str]
    """Of the labels or the targets."""
    id_column: str | None = None
    group_column: str | None = None
    text_columns: Columns | None = None
    label_columns: Columns | None = None
    label_separator: str | None = None
    outputs: str | None = None
    """The saved outputs, as a flag names them. A later table with more such columns comes from another model."""
    output_columns: list[str] | None = None
    """In the order of `names`, or one column of lists. None when a model makes the outputs."""
    target_columns: list[str] | None = None
    feature_columns: list[str] | None = None

    @property
    def is_regression(self) -> bool:
        return self.kind == "predictions"

    def memory(self) -> dict[str, Any]:
        """For the next table, so that it needs no flags and its columns may come in any order."""
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}


def remember(predictor: Predictor, layout: Layout) -> None:
    """Stores the columns with the calibration. The kind and the label names are the score's own."""
    columns = {key: value for key, value in layout.memory().items() if key not in ("kind", "names", "output_columns")}
    predictor.metadata.update(columns, **({"target_names": layout.names} if layout.is_regression else {}))


def remembered(predictor: Predictor) -> Memory:
    """The inverse of `remember`, also for a calibration that was made in Python."""
    group_column = {"group_column": "group"} if predictor.group_sizes else {}
    of_score = {
        "kind": getattr(predictor.score, "inputs", "predictions"),
        "names": calibrated_names(predictor),
        "needs_features": getattr(predictor.score, "needs_features", True),
    }
    return {**group_column, **predictor.metadata, **of_score}


def find_layout(
    table: Table, first: Batch, arguments: Namespace, memory: Memory, model: TextModel | None, *, with_truth: bool
) -> Layout:
    """Flags come first, then the columns in `memory`, then the usual names."""

    def chosen(flag: str | None, key: str) -> Any:
        return flag or (memory[key] if memory.get(key) and table.has(memory[key]) else None)

    if model is None:
        kind, spec = _output_spec(table, arguments, memory)
        names, outputs = _saved_outputs(table, first, arguments, memory, kind, spec)
    else:
        for flag in (*_OUTPUTS, "label_names"):
            if getattr(arguments, flag, None):
                raise ValueError(f"--{flag.replace('_', '-')} is for saved outputs, and does not go with --model")
        kind, names, spec, outputs = memory.get("kind") or _kind_of_model(model, arguments), model.names, None, None
    texts = chosen(arguments.text_column, "text_columns")
    if model is not None and texts is None and not table.has("text"):
        texts = memory.get("text_columns")  # Named in the error, rather than silently replaced by other columns.
    labels = targets = features = None
    if kind == "predictions":
        features = _features(table, arguments, memory)
        if with_truth:
            targets = _targets(table, names, arguments.targets) or chosen(None, "target_columns")
            targets = targets or _usual_targets(table, names, outputs)
    elif with_truth:
        labels = label_columns(table, arguments, memory, names)
    return Layout(
        kind,
        names,
        id_column=chosen(arguments.id_column, "id_column"),
        group_column=arguments.group_column or memory.get("group_column"),
        text_columns=texts,
        label_columns=labels,
        label_separator=arguments.label_separator or memory.get("label_separator"),
        outputs=spec,
        output_columns=outputs,
        target_columns=targets,
        feature_columns=features,
    )


def label_columns(table: Table, arguments: Namespace, memory: Memory, names: list[str]) -> Any:
    """None where the reader finds them itself."""
    if arguments.label_column:
        return arguments.label_column
    if memory.get("label_columns") and table.has(memory["label_columns"]):
        return memory["label_columns"]
    return None if table.has_labels(names) else _first_of(table, _TRUTH_PATTERNS + _TRUTH_IN_ONE_COLUMN)


def _kind_of_model(model: TextModel, arguments: Namespace) -> str:
    return "predictions" if model.is_regressor or arguments.score in REGRESSION_SCORES else "logits"


def _saved_outputs(
    table: Table, first: Batch, arguments: Namespace, memory: Memory, kind: str, spec: str
) -> tuple[list[str], list[str]]:
    """The names of the labels or targets, and the columns in that order."""
    known = memory.get("names") or _given_names(getattr(arguments, "label_names", None), arguments.encoding)
    column_of = _columns_by_name(table, spec, _OUTPUTS[kind])
    names, columns = list(column_of), list(column_of.values())
    width = first.numbers(columns).shape[1]
    if len(columns) == 1 and (width > 1 or (known and names == columns)):
        if known and len(known) != width:
            raise ValueError(
                f"{first.place(0)}: {columns[0]!r} holds {width} numbers, but needs {len(known)}, for {some(known)}"
            )
        if not known:
            say(f"nothing names the numbers in {columns[0]!r}, so they are called 0 to {width - 1}: see --label-names")
        return known or [str(position) for position in range(width)], columns
    if known is None:
        return names, columns
    if names == [str(position) for position in range(len(known))] and set(names) != set(known):
        return known, columns  # Numbered, as in logit_0, logit_1.
    column_of = _respelled(column_of, known)
    refuse_other_names(known, list(column_of), f"{table.name} (columns {spec})", in_order=False)
    return known, [column_of[name] for name in known]


def _columns_by_name(table: Table, spec: str, usual: Iterable[str]) -> dict[str, str]:
    """`logit_a` is for `a`, whether a pattern finds it or a flag lists it."""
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
    """With the `known` names for those that differ only in letter case or spacing."""
    spelling = {folded(name): name for name in known}
    respelled = {spelling.get(folded(name), name): column for name, column in column_of.items()}
    return respelled if len(respelled) == len(column_of) else column_of


def _output_spec(table: Table, arguments: Namespace, memory: Memory) -> tuple[str, str]:
    flagged = [(kind, getattr(arguments, kind)) for kind in _OUTPUTS if getattr(arguments, kind)]
    if len(flagged) > 1:
        raise ValueError(f"give only one of --{flagged[0][0]} and --{flagged[1][0]}")
    if not flagged and memory.get("outputs") and table.has(memory["outputs"]):
        return memory["kind"], memory["outputs"]
    found = flagged or [(kind, spec) for kind, specs in _OUTPUTS.items() if (spec := _first_of(table, specs))]
    if not found:
        raise ValueError(
            f"{table.name} has no saved outputs among its columns {some(table.columns)}. Give --model to read its "
            "texts, or name the columns with --logits, --probabilities or --predictions"
        )
    if "kind" not in memory:
        # A table may hold both probabilities and the 0/1 decisions that were made from them.
        wants_regression = arguments.score in REGRESSION_SCORES
        return next((each for each in found if (each[0] == "predictions") == wants_regression), found[0])
    kind = memory["kind"]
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
            parts = Path(flag).read_text(encoding=encoding or "utf-8").removeprefix("\ufeff").splitlines()
        except UnicodeError:
            raise ValueError(f"{flag} is not {encoding or 'utf-8'} text: save it so, or give --encoding") from None
    elif len(parts := flag.split(",")) == 1:
        raise FileNotFoundError(f"there is no file {flag}: --label-names takes a file, or names joined by commas")
    names = [part.strip() for part in parts if part.strip()]
    if not names:
        raise ValueError(f"--label-names {flag} holds no names")
    return names


def _targets(table: Table, names: list[str], flag: str | None) -> list[str] | None:
    """Paired with the predictions by name where the names agree, and else in order."""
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


def _features(table: Table, arguments: Namespace, memory: Memory) -> list[str] | None:
    known = memory.get("feature_columns")
    if arguments.features is None and known:
        return table.select(known)
    spec = arguments.features or (_first_of(table, _FEATURES) if memory.get("needs_features", True) else None)
    columns = None if spec is None else table.select(spec)
    return known if known and set(known) == set(columns or ()) else columns


def _first_of(table: Table, specs: Iterable[str]) -> str | None:
    return next((spec for spec in specs if table.has(spec)), None)
