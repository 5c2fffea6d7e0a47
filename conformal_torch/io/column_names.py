"""The usual names of columns, and what a column's name says about the label or target that it is for."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from conformal_torch.core.console import some
from conformal_torch.io.tables import Table
from conformal_torch.io.tables.cells import folded


class UsualNames(NamedTuple):
    """The columns that are found unasked."""

    exact: tuple[str, ...]
    """One column, of numbers or of lists."""
    patterns: tuple[str, ...]
    """A column for each label or target."""


OUTPUTS = {
    "logits": UsualNames(("logits", "logit"), ("logit_*", "logits_*", "*_logit")),
    "probabilities": UsualNames(
        ("probabilities", "probs"), ("prob_*", "proba_*", "probability_*", "*_prob", "*_probability")
    ),
    "predictions": UsualNames(
        ("preds", "predictions", "pred", "prediction", "predicted", "y_pred", "yhat", "y_hat"),
        ("pred_*", "prediction_*", "predicted_*", "y_pred_*", "*_pred", "*_prediction", "*_predicted"),
    ),
    # Each upper quantile has the same name with "upper".
    "quantiles": UsualNames(
        ("lower", "pred_lower", "y_pred_lower", "yhat_lower"), ("pred_lower_*", "pred_*_lower", "lower_*", "*_lower")
    ),
}
TRUTH = UsualNames(
    ("target", "targets", "true", "actual", "actuals", "y_true", "y_test", "truth", "ground_truth", "observed"),
    ("target_*", "true_*", "actual_*", "y_true_*", "y_test_*", "*_target", "*_true", "*_actual"),
)
FEATURES = UsualNames(("features",), ("feature_*",))

# Words for how sure a prediction is, and for a summary of a row's probabilities.
_SPREAD = re.compile(
    r"std|stdev|stddev|sd|se|stderr|sigma|var|variance|err|error|resid|residual|lower|upper|low|high|lo|hi|min|max"
    r"|ci\d*|[qp]\d+|quantile|interval|width|uncertainty|conf|confidence"
)
_SUMMARY = re.compile(
    r"max|min|mean|avg|average|median|sum|total|std|var|entropy|margin|confidence|threshold|top\d*|argmax|best"
)


def is_spread(name: str) -> bool:
    """Whether a prediction with this name may only say how sure another is, as `price_std` and `lower_95` do."""
    return any(map(_SPREAD.fullmatch, re.split(r"[_.-]", folded(name))))


def is_summary(name: str) -> bool:
    """Whether a probability with this name may only sum up the others, as `max` and `top_1` do."""
    return bool(_SUMMARY.fullmatch(folded(name).replace("_", "")))


def are_numbered(names: Sequence[str]) -> bool:
    """Whether the names only count, from 0 or from 1, and so state an order."""
    return any(list(names) == [str(start + place) for place in range(len(names))] for start in (0, 1))


def columns_by_name(table: Table, spec: str, usual: Iterable[str] = ()) -> dict[str, str]:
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
    return in_number_order(dict(pairs)) if "*" in spec else dict(pairs)


def in_number_order(column_of: dict[str, str]) -> dict[str, str]:
    """Sorts columns whose names are all numbers. A table that is sorted by name has 10 before 2."""
    if not all(name.isdecimal() and len(name) < 10 for name in column_of):
        return column_of
    return dict(sorted(column_of.items(), key=lambda pair: int(pair[0])))


def respelled(column_of: dict[str, str], known: Sequence[str]) -> dict[str, str]:
    """Puts the `known` names in place of those that differ only in letter case or spacing."""
    spelling = {folded(name): name for name in known}
    renamed = {spelling.get(folded(name), name): column for name, column in column_of.items()}
    return renamed if len(renamed) == len(column_of) else column_of


def two_candidates(table: Table, columns: Sequence[str], role: str, flag: str) -> ValueError:
    """The refusal of a table in which several columns could have one `role`."""
    return ValueError(f"in {table.name}, each of {some(columns)} could be {role}: say which with {flag}")
