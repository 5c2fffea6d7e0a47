"""Decides which columns of a table hold what."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from conformal_torch.core.console import some
from conformal_torch.core.predictor import Predictor
from conformal_torch.core.usage import Usage
from conformal_torch.io.column_names import FEATURES, are_numbered, columns_by_name, respelled
from conformal_torch.io.options import TableOptions, TextReader
from conformal_torch.io.output_columns import FLAGS, REGRESSION_KINDS, Calibrated, OutputFinder, upper_columns
from conformal_torch.io.tables import Batch, Table
from conformal_torch.io.truth_columns import flagged_targets, has_labels, usual_label_columns, usual_targets


@runtime_checkable
class NumberReader(Protocol):
    """A model that makes the outputs, and the score's features, from a table's numbers."""

    input_names: list[str]
    feature_names: list[str]

    def outputs_and_features(self, inputs: Tensor, places: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Runs the model on float64 `[B, d]`, with NaN for a gap. `places` name the rows in an error."""


# `Predictor.metadata` is open to callers, so these fields of `Usage` may hold anything.
_TEXTS = ("id_column", "group_column", "label_separator", "outputs", "upper_outputs")
_LISTS = ("target_names", "target_columns", "feature_columns")
_EITHER = ("text_columns", "label_columns")


@dataclass(frozen=True)
class Layout(Usage):
    """The columns of a table, or what a calibration knows of them. A column that is None is left to the defaults."""

    kind: str = ""
    """What the outputs are: `logits`, `probabilities`, `predictions` or `quantiles`."""
    names: list[str] = field(default_factory=list)
    """The names of the labels or the targets."""
    output_columns: list[str] | None = None
    """The saved outputs in the order of `names`, or one column of lists. None when a model makes the outputs."""
    upper_columns: list[str] | None = None
    """The upper quantiles, where `output_columns` are the lower ones."""
    input_columns: list[str] | None = None
    """What a `NumberReader` reads. It makes the features too, which `feature_columns` then only name."""
    needs_features: bool | None = None
    """As in `Score.needs_features`."""
    fills_features: bool = False
    """As in `Score.fills_features`."""
    groups: Sequence[str] = ()
    """The calibration's groups, whose spelling the table's groups get."""
    stand_ins: dict[str, str] = field(default_factory=dict)
    """As in `Score.label_stand_ins`."""

    @classmethod
    def of(cls, predictor: Predictor) -> "Layout":
        """Gives what a calibration knows, so that a table needs no flags and its columns may come in any order."""
        score, usage = predictor.score, predictor.usage
        for name, value in vars(usage).items():
            is_text = isinstance(value, str | None)
            is_list = value is None or (isinstance(value, list) and all(isinstance(each, str) for each in value))
            if (
                (name in _TEXTS and not is_text)
                or (name in _LISTS and not is_list)
                or (name in _EITHER and not (is_text or is_list))
            ):
                raise ValueError(f"the calibration's metadata holds {name}={value!r:.80}, which names no columns")
        return cls(
            **vars(replace(usage, group_column=usage.group_column or ("group" if predictor.has_groups else None))),
            kind=score.inputs if score.task == "labels" or score.inputs == "quantiles" else "predictions",
            names=predictor.output_names or [],
            needs_features=score.needs_features,
            fills_features=score.fills_features,
            groups=list(predictor.group_sizes),
            stand_ins=score.label_stand_ins(),
        )

    @property
    def is_regression(self) -> bool:
        return self.kind in REGRESSION_KINDS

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

    def labels_for(names: list[str]) -> Any:
        return options.label_column or usual_label_columns(table, names, options.label_separator)

    layout = Layout(
        id_column=chosen(options.id_column, known.id_column),
        group_column=options.group_column or known.group_column,
        groups=known.groups,
        stand_ins=known.stand_ins,
        fills_features=known.fills_features,
        text_columns=chosen(options.text_column, known.text_columns),
        label_separator=options.label_separator or known.label_separator,
    )
    if model is None:
        found = OutputFinder(
            table, first, options, Calibrated(known.kind, known.names, known.outputs), labels_for
        ).find()
        layout = replace(layout, kind=found.kind, names=found.names, outputs=found.spec, output_columns=found.columns)
        stems = found.stems
        if found.kind == "quantiles":
            spec, columns = upper_columns(table, found, chosen(options.upper, known.upper_outputs))
            layout = replace(layout, upper_outputs=spec, upper_columns=columns)
    else:
        layout, stems = _with_model(layout, table, options, known, model), model.names
    if not layout.is_regression:
        return replace(layout, label_columns=label_columns(table, options, known, layout.names) if with_truth else None)
    targets = None
    if with_truth:
        targets = flagged_targets(table, stems, options.targets) if options.targets else None
        outputs = layout.output_columns or []
        targets = targets or chosen(None, known.target_columns) or usual_targets(table, first, stems, outputs)
    features = layout.feature_columns if layout.input_columns else _features(table, options, known, stems)
    return replace(layout, target_columns=targets, feature_columns=features)


def label_columns(table: Table, options: TableOptions, known: Layout, names: list[str]) -> Any:
    """Gives the columns of the labels, or None where the reader finds them itself."""
    if options.label_column:
        return options.label_column
    spec = known.label_columns
    if not spec or not table.has(spec):
        spec = usual_label_columns(table, names, options.label_separator or known.label_separator)
    if len(table.head) and (lacking := table.head.labels_without_column(names, spec)):
        raise ValueError(
            f"{table.name} has no 0/1 column for {some(lacking)}, so that label is unknown. Add the column or, if no "
            "row has the label, say so by naming the other columns with --label-column"
        )
    return spec


def _with_model(layout: Layout, table: Table, options: TableOptions, known: Layout, model: TextReader) -> Layout:
    for flag in (*FLAGS.values(), "upper", "label_names"):
        if getattr(options, flag):
            raise ValueError(f"--{flag.replace('_', '-')} is for saved outputs, and does not go with --model")
    if "quantiles" in (known.kind, options.inputs):
        raise ValueError("quantiles are read from a table's saved outputs, and do not go with --model")
    if isinstance(model, NumberReader):
        if options.features:
            raise ValueError("this regressor gives the score its own features, so it takes no --features")
        # Where a feature has the name of a column that a training writes, its splits keep it as input_NAME.
        kept = {name: f"input_{name}" for name in model.input_names if f"input_{name}" not in model.input_names}
        inputs = table.select(
            [kept[name] if name in kept and table.has(kept[name]) else name for name in model.input_names]
        )
        features = None if known.needs_features is False else model.feature_names
        return replace(layout, kind="predictions", names=model.names, input_columns=inputs, feature_columns=features)
    kind = known.kind or ("predictions" if _is_regressor(table, options, model) else "logits")
    # Stored columns that are missing are named in the error, rather than silently replaced by others.
    texts = layout.text_columns or (None if table.has("text") else known.text_columns)
    return replace(layout, kind=kind, names=model.names, text_columns=texts)


def _is_regressor(table: Table, options: TableOptions, model: TextReader) -> bool:
    """Where a model's one output may be either, the flags decide, and then whether the table holds its label."""
    if model.is_regressor is not None or options.task is not None:
        return model.is_regressor or options.task == "regression"
    if options.targets or options.label_column:
        return bool(options.targets)
    return not has_labels(table, model.names, options.label_separator)


def _features(table: Table, options: TableOptions, known: Layout, targets: list[str]) -> list[str] | None:
    stored, flag = known.feature_columns, options.features
    if stored and flag is None:
        # A data frame's features have bare names, and a table's have a prefix.
        forms = stored, [f"feature_{name}" for name in stored], [name.removeprefix("feature_") for name in stored]
        return table.select(table.first(forms) or stored)
    spec = flag or (None if known.needs_features is False else table.first((*FEATURES.exact, *FEATURES.patterns)))
    if spec is None:
        return None
    column_of = columns_by_name(table, str(spec))
    columns, is_listed = list(column_of.values()), "*" not in spec
    # Features such as std_price and std_weight belong to one target each, so they take the targets' order.
    order = stored or (targets if not is_listed else [])
    for by_name in ({column: column for column in columns}, column_of):
        if (renamed := respelled(by_name, order)).keys() == set(order):
            return [renamed[name] for name in order]
    if (stored or known.needs_features) and len(columns) > 1 and not is_listed and not are_numbered(list(column_of)):
        has = f"the features {some(stored)}" if stored else "no names for its features"
        raise ValueError(
            f"the calibration has {has}, so nothing says whether {some(columns)} of {table.name} are in its order. "
            "List them in that order, as in --features a,b, or calibrate on a table or a data frame with these names"
        )
    return columns
