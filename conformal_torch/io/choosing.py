"""Chooses the method of `calibrate`: from the flags, then from the earlier calibration, then from the table."""

import copy
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from conformal_torch import methods
from conformal_torch.core.console import say
from conformal_torch.core.level import exact_alpha, rows_needed
from conformal_torch.core.predictor import Predictor
from conformal_torch.io.row_reader import RowReader
from conformal_torch.io.table_split import FIT_SHARE, OtherRows

_PEEKED_ROWS, _PEEKED_VALUES = 20_000, 1 << 23
_FEWEST_FITTING_ROWS = 100
_FEWEST_SINGLE_ROWS = 50
_MOST_COMPARED_OUTPUTS = 10_000  # Comparing scores holds all outputs in memory.
_SPARE = 3  # After the split, each group keeps this many times the rows that the level needs.


def method_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Selects the flags that were given, and that name a method or one of its settings."""
    names = {"rule", "score", *(flag.name for flag in methods.flag_takers())}
    return {name: value for name, value in flags.items() if name in names and value is not None}


def choose_predictor(
    given: Mapping[str, Any],
    reader: RowReader,
    others: OtherRows,
    alpha: float,
    earlier: Predictor | None,
    *,
    refit: bool,
) -> tuple[str, Predictor]:
    """Gives the method's name and a predictor, whose score is `earlier`'s if nothing asks for a new fit."""
    layout = reader.layout
    kept = {} if earlier is None else _still_applying(methods.flags_of(earlier), given)
    flags = kept | dict(given)
    rule = methods.RULES[flags.get("rule", next(iter(methods.RULES)))]
    takes_score = rule.takes("score") and (not rule.optional_score or bool(flags.keys() & {"score", *methods.WRAPPERS}))
    if earlier is not None and not (refit or others.train or others.fit or others.fit_share):
        before = methods.flags_of(earlier)
        of_rules = {"rule", *(flag.name for each in methods.RULES.values() for flag in each.flags)}
        changed = {name for name in flags.keys() | before.keys() if flags.get(name) != before.get(name)}
        if not changed or (changed <= of_rules and takes_score and "score" in before):
            methods.choose(flags, layout.task, layout.kind)
            say("kept the earlier calibration's score and settings: --start-over forgets them")
            predictor = rule.make(flags, score=earlier.score) if changed else copy.copy(earlier)
            predictor.metadata = earlier.metadata
            return flags.get("score") or flags.get("rule") or predictor.description, predictor
    known: dict[str, Any] = {"task": layout.task}
    if takes_score and "score" not in flags:
        flags["score"] = _default_score(flags, reader, others, alpha)
    if "score" not in given:
        known["strict"] = False  # Nobody promised that every row has one label.
    chosen = methods.choose(flags, layout.task, layout.kind)
    name = list(chosen)[-1]
    for flag in (flag for flag in chosen[name].all_flags() if flag.needs_train):
        if others.train is None:
            # Learning which labels go together from a part of --data would cost more calibration rows than it gains.
            if given.get(flag.name):
                raise ValueError(f"{flag.option} needs --train, whose labels show which labels go together")
            flags[flag.name] = 0.0
            say("without --train, no combination of labels is penalised; the training rows' labels give smaller sets")
        elif flag.name not in given and not flags.get(flag.name):
            flags.pop(flag.name, None)
    if not layout.is_regression:
        # A column's name may be a slip, so logits are still checked unless a flag or the model vouches for them.
        stated = layout.kind != "logits" or reader.options.logits is not None or reader.model is not None
        known |= {"label_names": layout.names} | ({"inputs": layout.kind} if stated else {})
    predictor = methods.build(chosen, flags, **known)
    reader.layout = layout = replace(layout, stand_ins=predictor.score.label_stand_ins())
    if predictor.score.needs_features and layout.feature_columns is None:
        raise ValueError(f"--score {name} adapts to each row's features: name their columns with --features")
    if predictor.score.needs_features is False:
        if reader.options.features is not None:
            raise ValueError(f"{name} does not use --features: for regression, --score auto does")
        reader.layout = replace(layout, feature_columns=None)
    elif predictor.score.fills_features:
        columns = layout.feature_columns
        if columns and reader.options.features is None and not layout.input_columns:
            columns = list(filter(reader.first.has_numbers, columns)) or None  # Nobody asked for columns of words.
        reader.layout = replace(layout, feature_columns=columns, fills_features=True)
    return name, predictor


def _still_applying(kept: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the earlier flags of a method that `given` replaces, or whose flag it would contradict."""
    rule = methods.RULES.get(given.get("rule", ""))
    if rule is not None and given["rule"] != kept.get("rule"):
        wrappers = [methods.WRAPPERS[name].flags[0].option for name in methods.WRAPPERS.keys() & kept.keys()]
        if not rule.takes("score") and wrappers:
            say(f"--rule {given['rule']} judges the model's own labels, so the earlier {wrappers[0]} is not kept")
        if not rule.takes("score") or (rule.optional_score and not wrappers):
            kept.pop("score", None)
    for flag in methods.flag_takers():
        if flag.name in kept and flag.keys_from in given:
            kept[flag.name] = {name: each for name, each in kept[flag.name].items() if name in given[flag.keys_from]}
    takers = {flag.name: names for flag, names in methods.flag_takers().items()}
    names = {(kept | dict(given)).get(kind) for kind in ("rule", "score")}
    if "score" not in given and any(not names & set(takers[name]) for name in given.keys() & takers.keys()):
        names.discard(kept.pop("score", None))
    if given.keys() & methods.WRAPPERS.keys():
        kept = {name: value for name, value in kept.items() if name not in methods.WRAPPERS}
    return {name: value for name, value in kept.items() if name not in takers or names & set(takers[name])}


def _default_score(flags: Mapping[str, Any], reader: RowReader, others: OtherRows, alpha: float) -> str:
    layout = reader.layout
    if layout.kind == "quantiles":
        return "quantile"
    plain = methods.names_for(layout.task, methods.SCORES)[0]
    takers = [
        names for flag, names in methods.flag_takers().items() if flag.name in flags and names[0] in methods.SCORES
    ]
    if not all("auto" in names for names in takers):
        return plain
    sizes, single = _peek(reader)
    if not layout.is_regression and not flags.keys() & {"objective", "require_parents"}:
        by_config = getattr(reader.model, "is_single_label", False)
        if by_config or (single and sum(sizes) >= _FEWEST_SINGLE_ROWS and len(layout.names) > 1):
            cause = "the model's config says" if by_config else "the true labels show"
            say(f"chose --score single-label, because {cause} one label a row; --score learned considers combinations")
            return "single-label"
    left, share = 1 - (others.hold_out or 0), others.fit_share or FIT_SHARE
    enough = sum(sizes) * left * share >= _FEWEST_FITTING_ROWS
    enough = enough and min(sizes) * left * (1 - share) >= _SPARE * rows_needed(exact_alpha(alpha))
    has_own_rows = others.fit or (others.train and layout.is_regression)
    if "objective" not in flags and (not (enough or has_own_rows) or len(layout.names) > _MOST_COMPARED_OUTPUTS):
        return plain
    return "learned" if "require_parents" in flags else "auto"


def _peek(reader: RowReader) -> tuple[list[int], bool]:
    """Counts each group among the table's first rows, and says whether each of those has exactly one label."""
    layout, batches, single = reader.layout, [], True
    groups: Counter[str] = Counter()
    lenient = replace(reader, other_labels=True)  # Only the score will say which other names the truth may use.
    for batch in chain([reader.first], reader.later):
        batches.append(batch)
        column = layout.group_column
        groups.update([""] * len(batch) if column is None else batch.groups(column, layout.groups))
        if single and not layout.is_regression and (truth := lenient._truth(batch)) is not None:
            counts = truth.values.sum(axis=1) + [len(truth.others.get(row, ())) for row in range(len(batch))]
            single = bool((counts[~truth.unknown] == 1).all())
        if groups.total() >= min(_PEEKED_ROWS, max(_PEEKED_VALUES // len(layout.names), 8 * _FEWEST_FITTING_ROWS)):
            break
    reader.later = chain(batches[1:], reader.later)
    return list(groups.values()), single
