"""Says in words what an evaluation's numbers mean."""

from typing import TYPE_CHECKING

from conformal_torch.core import reuse
from conformal_torch.core.console import some
from conformal_torch.evaluation.sizes import size_text

if TYPE_CHECKING:
    from conformal_torch.evaluation.result import Evaluation, MeasuredShare, Slice

_WIDEST_CONVINCING = 0.1
_SLICES_SHOWN = 5
_VERDICTS = {
    "below": "significantly below it",
    "part": "broken for a part of the rows",
    "period": "broken for a period",
    "low": "low, perhaps by chance: evaluate more rows",
    "few": "too few independent rows to judge",
}


def verdict_of(result: "Evaluation") -> str:
    """Gives the first that applies of nothing, below, part, period, warned, low, few, drift, weak and holds."""
    if (finding := _finding(result)) in ("nothing", "below", "part", "period"):
        return finding
    if result.warnings or finding:
        return "warned" if result.warnings else finding
    if result.drift and result.drift.alarm_row:
        return "drift"
    return "weak" if result.usefulness and result.usefulness.weakness else "holds"


def _finding(result: "Evaluation") -> str:
    least = result.expected[0]
    if result.broken_parts and not result.below_level:
        return "part"
    if not result.rows:
        return "nothing"
    if result.below_level or result.bad_period:
        return "below" if result.below_level else "period"
    if result.coverage < least:
        return "low"
    # A test that hardly any coverage would fail is no evidence.
    return "few" if 1 - result.alpha - least > _WIDEST_CONVINCING else ""


def reuse_warnings(result: "Evaluation", repeats: int) -> list[str]:
    """Warns of rows that were used before. `repeats` is how many are in the calibration's sample of its own."""
    found, table = [], result.predictor.usage.table
    if table is not None and (share := reuse.used_share(repeats, result.all_rows, table["sample"])) is not None:
        advice = f"Evaluate on other rows{', or calibrate with --hold-out 0.25' if 'seed' in table else ''}."
        if table["hold_out"]:
            advice = "If the table was sorted, or rows were inserted or deleted, calibrate on it again."
        which = "These rows" if share == 1 else f"About {share:.0%} of these rows equal rows that"
        found.append(
            f"{which} were used to train, fit or calibrate. Such rows are covered by construction, so their coverage "
            f"says nothing. {advice}"
        )
    return found


def warnings_of(result: "Evaluation") -> list[str]:
    """Words what the numbers show to be wrong."""
    found, measure, level = [], result.measure, f"{100 * (1 - result.alpha):g}%"
    if others := result.other_labels:
        found.append(
            f"The model has no output for the true label{'s' * (len(others) > 1)} {some(list(others))}, so no answer "
            f"can hold {'them' if len(others) > 1 else 'it'}. Each such label counts as missed."
        )
    elif result.predictor.score.task == "labels" and result.rows == result.all_rows and not result.by_label:
        found.append("No row has a label. If their column is another, name it with --label-column.")
    low = sum(each.coverage < each.expected[0] for each in result.levels)
    curve = f"{low} of {len(result.levels)} levels are below their range of chance" if low > 1 else ""
    if result.below_level:
        found.append(
            f"{measure} is {result.coverage:.1%}, significantly below the level of {level}{curve and ', and '}{curve}. "
            "This usually means that the data has shifted since calibration: calibrate again on rows like these."
        )
    elif result.low_at_all_levels:
        found.append(
            f"{measure} reaches {level}, but the other levels are too low for chance, so the data has changed."
        )
    found += result.broken_parts[:_SLICES_SHOWN]
    if (period := result.bad_period) and not result.below_level:
        found.append(
            f"{measure} was only {period.coverage:.1%} in {period.name} ({period.rows:,} rows), clearly less than in "
            "the other rows."
        )
    if result.size.whole_space:
        found.append(
            f"{round(result.size.whole_space * result.all_rows):,} of {result.all_rows:,} rows got the whole space, "
            "for lack of calibration rows. They count as covered, but their answers say nothing."
        )
    return found


def summary_of(result: "Evaluation") -> str:
    """Words the result in a few lines for a terminal."""
    size, (low, high), (least, most) = result.size, result.interval, result.expected
    verdict = _VERDICTS.get(_finding(result))
    mean, high_size = size_text(size.log_mean), size_text(size.log_percentile_90)
    chance = f"{100 * (1 - result.alpha):g}%, which chance spreads from {least:.1%} to {most:.1%}"
    among = f" in the {result.rows:,} rows that count" if result.rows < result.all_rows else ""
    promised = [
        (result.measure, f"{result.coverage:.1%}{among} (95% interval {low:.1%} to {high:.1%})"),
        ("Guarantee", f"{chance}: {verdict or 'no sign that it is broken'}"),
    ]
    lines = [
        ("Rows", f"{result.all_rows:,}, after calibrating {result.method} on {result.calibration_rows:,}"),
        *(promised if result.rows else [(result.measure, "not measured, because no row counts")]),
        *(("" if place else "Also", _side_text(each)) for place, each in enumerate(result.side_shares)),
        ("Size", f"median {size.median_text}, mean {mean}, 90th percentile {high_size} ({size.unit})"),
    ]
    shares = (("Empty", size.empty), ("Estimated", size.estimated))
    lines += [(title, f"{share:.1%} of rows") for title, share in shares if share]
    lines += [(title, str(text)) for title, text in _findings(result) if text]
    lines += _worst("Worst groups", result.by_group) + _worst("Worst labels", result.by_label)
    return "\n".join(f"{title:<14}{text}" for title, text in lines)


def issued_text(result: "Evaluation") -> str | None:
    """Says which rows were judged against earlier answers, if any were."""
    if not result.issued_rows:
        return None
    rest = ", and the others against the calibration as it stands" * (result.issued_rows < result.all_rows)
    return f"{result.issued_rows:,} rows are judged against the answers that they were issued{rest}."


def _findings(result: "Evaluation") -> list[tuple[str, object]]:
    period, replay, useful = result.bad_period, result.replay, result.usefulness
    late = replay and f", with labels {replay.delay:,} rows late"
    dependent = f"{result.dependence:.1f} neighbouring rows count as one in the intervals"
    shares = [
        f"{each.share:.0%} at {each.error_limit:.0%} error" for each in (useful.automation if useful else [])[2:5]
    ]
    return [
        ("Tickets", issued_text(result)),
        ("Dependence", dependent if result.dependence > 1 else None),
        ("Bad period", period and f"{period.coverage:.1%} in {period.name}"),
        ("Drift", result.drift and result.drift.text),
        ("If updated", replay and f"{replay.coverage:.1%} at a median size of {replay.size.median_text}{late}"),
        ("Usefulness", useful and useful.text),
        ("", useful and useful.weakness and f"So {useful.weakness}."),
        ("Automation", ", ".join(shares)),
        ("Other labels", ", ".join(f"{name} ({rows:,})" for name, rows in list(result.other_labels.items())[:10])),
    ]


def _side_text(share: "MeasuredShare") -> str:
    if not share.rows:
        return f"{share.title}: no such rows"
    promised = "" if share.promised is None else f", promised {100 * share.promised:g}% on average"
    return (
        f"{share.title}: {share.value:.1%} (95% interval {share.interval[0]:.1%} to {share.interval[1]:.1%}){promised}"
    )


def _worst(title: str, slices: list["Slice"]) -> list[tuple[str, str]]:
    return [
        ("" if place else title, f"{each.coverage:.1%} of {each.rows:,} row{'s' * (each.rows != 1)}: {each.name}")
        for place, each in enumerate(slices[:_SLICES_SHOWN])
    ]
