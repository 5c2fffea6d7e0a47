"""Decides which columns of a table hold what. Only names decide, never values."""

import os
from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from conformal_torch.cli.arguments import REGRESSION_SCORES
from conformal_torch.cli.calibration_file import calibrated_names, refuse_other_names
from conformal_torch.cli.console import say, some
from conformal_torch.cli.model import TextModel
from conformal_torch.predictor import Predictor
from conformal_torch.tables import Batch, Table

Columns = str | list[str]
Memory = Mapping[str, Any]
"""What an earlier table settled: some of `Layout`'s fields."""

# For each kind of saved output, which is also its flag: the columns that are found unasked.
_OUTPUTS = {
    "logits": ("logit_*", "logits_*", "*_logit", "logits", "logit"),
    "probabilities": ("prob_*", "proba_*", "probability_*", "*_prob", "*_probability", "probabilities", "probs"),
    "predictions": (
        *("pred_*", "prediction_*", "predicted_*", "*_pred", "*_prediction", "*_predicted"),
        *("preds", "predictions", "pred", "prediction", "predicted"),
    ),
}
_TRUTH_OF_A_TARGET = ("target_{}", "true_{}", "actual_{}", "{}_target", "{}_true", "{}_actual", "{}")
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
    columns = {key: value for key, value in layout.memory().items() if key not in ("kind", "names")}
    predictor.metadata.update(columns, **({"target_names": layout.names} if layout.is_regression else {}))


def recall(predictor: Predictor) -> Memory:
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
        kind, names, outputs = _saved_outputs(table, first, arguments, memory)
    else:
        kind, names, outputs = memory.get("kind") or _kind_of_model(model, arguments), model.names, None
    texts = chosen(arguments.text_column, "text_columns")
    if model is not None and texts is None and not table.has("text"):
        texts = memory.get("text_columns")  # Named in the error, rather than silently replaced by other columns.
    targets = features = None
    if kind == "predictions":
        features = _features(table, arguments, memory)
        if with_truth:
            targets = _targets(table, names, arguments.targets) or chosen(None, "target_columns")
            targets = targets or _usual_targets(table, names, outputs)
    return Layout(
        kind,
        names,
        id_column=chosen(arguments.id_column, "id_column"),
        group_column=arguments.group_column or memory.get("group_column"),
        text_columns=texts,
        label_columns=chosen(arguments.label_column, "label_columns"),
        label_separator=arguments.label_separator or memory.get("label_separator"),
        output_columns=outputs,
        target_columns=targets,
        feature_columns=features,
    )


def _kind_of_model(model: TextModel, arguments: Namespace) -> str:
    return "predictions" if model.is_regressor or arguments.score in REGRESSION_SCORES else "logits"


def _saved_outputs(
    table: Table, first: Batch, arguments: Namespace, memory: Memory
) -> tuple[str, list[str], list[str]]:
    """The kind of output, the names of the labels or targets, and the columns in that order."""
    known = memory.get("names") or _given_names(getattr(arguments, "label_names", None), arguments.encoding)
    kind, spec = _output_spec(table, arguments, memory)
    if spec is memory.get("output_columns"):
        return kind, memory["names"], table.select(spec)
    columns, names = table.select(spec), table.suffixes(spec)
    width = first.numbers(columns).shape[1]
    if len(columns) == 1 and (width > 1 or known):
        if known and len(known) != width:
            raise ValueError(
                f"{first.place(0)}: {columns[0]!r} holds {width} numbers, but needs {len(known)}, for {some(known)}"
            )
        if not known:
            say(f"nothing names the numbers in {columns[0]!r}, so they are called 0 to {width - 1}: see --label-names")
        return kind, known or [str(position) for position in range(width)], columns
    if known is None:
        return kind, names, columns
    if names == [str(position) for position in range(len(known))] and set(names) != set(known):
        return kind, known, columns  # Numbered, as in logit_0, logit_1.
    if set(names) != set(known):
        spelling = {name.casefold(): name for name in known}
        names = [spelling.get(name.casefold(), name) for name in names]
    refuse_other_names(known, names, table.name, in_order=False)
    column_of = dict(zip(names, columns, strict=True))
    return kind, known, [column_of[name] for name in known]


def _output_spec(table: Table, arguments: Namespace, memory: Memory) -> tuple[str, Columns]:
    flagged = [(kind, getattr(arguments, kind)) for kind in _OUTPUTS if getattr(arguments, kind)]
    if len(flagged) > 1:
        raise ValueError(f"give only one of --{flagged[0][0]} and --{flagged[1][0]}")
    if not flagged and memory.get("output_columns") and table.has(memory["output_columns"]):
        return memory["kind"], memory["output_columns"]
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
    column_of = dict(zip(table.suffixes(flag), table.select(flag), strict=True))
    return [column_of[name] for name in names] if set(column_of) == set(names) else table.select(flag)


def _usual_targets(table: Table, names: list[str], outputs: list[str] | None) -> list[str]:
    for pattern in _TRUTH_OF_A_TARGET:
        columns = [pattern.format(name) for name in names]
        if table.has(columns) and table.select(columns) != outputs:
            return table.select(columns)
    if column := _first_of(table, _TRUTH_IN_ONE_COLUMN):
        return table.select(column)
    lacking = [f"target_{name}" for name in names if not table.has([f"target_{name}"])]
    raise ValueError(f"{table.name} has no column {some(lacking)}: name the true values' columns with --targets")


def _features(table: Table, arguments: Namespace, memory: Memory) -> list[str] | None:
    remembered = memory.get("feature_columns")
    if arguments.features is None and remembered:
        return table.select(remembered)
    spec = arguments.features or (_first_of(table, _FEATURES) if memory.get("needs_features", True) else None)
    columns = None if spec is None else table.select(spec)
    return remembered if remembered and set(remembered) == set(columns or ()) else columns


def _first_of(table: Table, specs: Iterable[str]) -> str | None:
    return next((spec for spec in specs if table.has(spec)), None)
