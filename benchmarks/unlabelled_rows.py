"""How often the checks for unlabelled rows and for stray outputs refuse a sound table, and what they notice.

python -m benchmarks.unlabelled_rows
"""

from collections.abc import Iterator

import numpy as np

from benchmarks.data import data_folder
from benchmarks.printing import print_table
from conformal_torch.core.unlabelled import LabelCounts, never_occurring

_TABLES = 100_000
_SHARES = (0, 0.1, 0.15, 0.2, 0.3, 0.5)
_DRAWS = 20


def false_refusals(rows: int, random: np.random.Generator) -> list[str]:
    """The model gives 90% to each row's one likely label, and is wrong 25% of the time: the most that is allowed."""
    by_model = by_training = 0
    for empty, trained in random.binomial(rows, 0.25, (_TABLES, 2)).tolist():
        counts = LabelCounts(rows, empty, [[rows, empty, 0.1 * rows, rows - empty, 0]] * 3 + [[0] * 5])
        by_model += counts.looks_unlabelled() is not None
        by_training += counts.looks_unlabelled(LabelCounts(rows, trained)) is not None
    # Twenty labels that are each expected from once to as often as a label may be without ever occurring.
    expected = np.minimum(np.linspace(1, 16, 20), rows)
    strays = sum(
        never_occurring(expected, each).any() for each in random.binomial(rows, expected / rows, (_TABLES, 20))
    )
    return [f"{rows:,}", str(by_model), str(by_training), str(strays)]


def noticed(name: str, random: np.random.Generator) -> Iterator[list[str]]:
    data = np.load(data_folder() / "logits" / f"{name}.npz")
    logits, target, train = data["test_logits"], data["test_labels"] > 0, data["train_labels"]
    for test, training in ("model", None), ("training", LabelCounts(len(train), int((~train.any(axis=1)).sum()))):
        blanked = ((target & (random.random((len(target), 1)) >= share) for _ in range(_DRAWS)) for share in _SHARES)
        asked = [
            sum(bool(LabelCounts.of(logits, each, "logits").looks_unlabelled(training)) for each in draws)
            for draws in blanked
        ]
        yield [name, test, *map(str, asked)]


def main() -> None:
    random = np.random.default_rng(0)
    header = ["Rows", "Against the model", "Against the training rows", "An output that never occurs"]
    print_table(f"False refusals in {_TABLES:,} tables", header, (false_refusals(n, random) for n in (30, 300, 3000)))
    header = ["Data", "Test", *(f"{share:.0%} blanked" for share in _SHARES)]
    rows = (row for name in ("arxiv", "asrs") for row in noticed(name, random))
    print_table(f"Refusals in {_DRAWS} tables", header, rows)


if __name__ == "__main__":
    main()
