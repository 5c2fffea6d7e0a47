"""The answer of selective prediction, and its promise."""

import re
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from conformal_torch.core.columns import AnswerOptions, Column
from conformal_torch.core.inputs import Array
from conformal_torch.core.promise import Outcomes
from conformal_torch.core.region import Region, Size, text_line
from conformal_torch.labelsets.search import LabelProbabilities
from conformal_torch.labelsets.sets import LabelSets
from conformal_torch.rules.error_limit import ErrorLimitPromise
from conformal_torch.rules.label_boxes import row_index, true_labels

_CONFIDENCE_LINE = re.compile(r"\nConfidence .*")


@dataclass(frozen=True)
class SelectivePromise(ErrorLimitPromise):
    """The promise that most accepted rows are right in every label."""

    @classmethod
    def at(cls, confidence: float) -> Self:
        """Words the promise for one confidence."""
        return cls("accuracy", f"with {100 * confidence:g}% confidence, at least {{level}} of accepted rows are right")

    def outcomes(self, region: Any, target: Array) -> Outcomes:
        return Outcomes(region.right(target).double(), (region.accepted & region.known(target)).double())


class Decisions(Region):
    """For each row, its best guess and whether that is accepted. A deferred row has a set of label combinations.

    `contains`, `size` and `bounds` are those of `sets`. `answer[rows]` is the decisions of some rows.
    """

    def __init__(self, accepted: Tensor, found: LabelProbabilities, sets: LabelSets) -> None:
        self.accepted = accepted
        """bool `[B]`: the rows that need no review."""
        self.best = found.best
        """bool `[B, c]`: each row's likeliest combination, accepted or not."""
        self.probability = found.best_probability
        """float64 `[B]`: the score's own estimate that `best` is right. It ranks the rows, and is not a promise."""
        self.sets = sets
        """Each deferred row's set. That of an accepted row is `best`, with any combination that ties with it."""
        self.threshold, self.label_names, self.drop_missing = sets.threshold, sets.label_names, sets.drop_missing
        self._found = found

    def __repr__(self) -> str:
        return f"Decisions(rows={len(self)}, accepted={int(self.accepted.sum())})"

    def __getitem__(self, rows: int | slice | Array) -> "Decisions":
        index = row_index(rows, len(self))
        found = LabelProbabilities(*(field[index] for field in self._found))
        return self._as_part(Decisions(self.accepted[index], found, self.sets[index]), index)

    def names(self, row: int) -> list[str]:
        """The labels of one row's best guess. Without `label_names`, a label's name is its number."""
        name = str if self.label_names is None else self.label_names.__getitem__
        return list(map(name, self.best[row].nonzero().flatten().tolist()))

    def right(self, target: Array) -> Tensor:
        """bool `[B]`: whether each row's best guess is its whole 0/1 `target`."""
        labels = true_labels(self, target, self.best)
        return labels.mask((self.best == labels.on).all(dim=1), False)

    def label_probabilities(self) -> LabelProbabilities:
        """The score's beliefs, from which the decisions were made."""
        return self._found

    def answer_target(self, target: Array, n_outputs: int) -> Array:
        return self.sets.answer_target(target, n_outputs)

    def contains(self, target: Array) -> Tensor:
        return self.sets.contains(target)

    def known(self, target: Array) -> Tensor:
        return self.sets.known(target)

    def log_size(self) -> Tensor:
        return self.sets.log_size()

    def size(self) -> Size:
        return self.sets.size()

    def quick_size(self) -> Size:
        return self.sets.quick_size()

    def bounds(self) -> tuple[Tensor, Tensor]:
        return self.sets.bounds()

    def columns(self, options: AnswerOptions) -> dict[str, Column]:
        """The decision and the best guess, and then the fields of the row's set."""
        return {
            "accepted": Column.of(self.accepted),
            "best_guess": Column.labels(self.best, options.names),
            "probability": Column.of(self.probability),
            **self.sets.columns(options),
        }

    def describe(self, options: AnswerOptions) -> list[str]:
        guesses = Column.labels(self.best, options.names).values
        # On the adaptive scale every best guess has a credibility of 1, which would read as praise.
        deferred = (_CONFIDENCE_LINE.sub("", text) for text in self.sets[~self.accepted].describe(options))
        return [
            f"{text_line('Decision', ['accept' if accepted else 'review'])}\n{text_line('Best guess', guess)}"
            + ("" if accepted else f"\n{next(deferred)}")
            for accepted, guess in zip(self.accepted.tolist(), guesses, strict=True)
        ]
