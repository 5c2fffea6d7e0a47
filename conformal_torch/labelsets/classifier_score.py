"""What every score of a classifier's outputs shares: its arguments, and the checks that follow from them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.score import Score
from conformal_torch.core.settings import true_or_false
from conformal_torch.core.state import State
from conformal_torch.labelsets.checks import Labels, checked_inputs, checked_labels, checked_names, output_values


class ClassifierScore(Score):
    """A score of one output for each label.

    Args:
        inputs: `"logits"` or `"probabilities"`. Without it they are logits, and a batch that plainly holds
            probabilities is refused. Nothing is converted by guess.
        label_names: a name for each column.
        drop_missing: Leaves rows with an unknown label (NaN, −1 or −100) out of fitting and calibration, and scores
            them NaN.
    """

    task = "labels"
    needs_features = False
    _assumes_logits = False

    def __init__(
        self, inputs: str | None = None, label_names: Sequence[str] | None = None, drop_missing: bool = False
    ) -> None:
        self._assumes_logits = inputs is None
        self.inputs = "logits" if inputs is None else checked_inputs(inputs)
        self.label_names = checked_names(label_names)
        self.drop_missing = true_or_false(drop_missing, "drop_missing")

    @property
    def stated_inputs(self) -> str | None:
        """The argument `inputs`, which is None where logits are only assumed."""
        return None if self._assumes_logits and self.inputs == "logits" else self.inputs

    @property
    def settings(self) -> State:
        settings = super().settings
        return settings | {"inputs": self.stated_inputs} if "inputs" in settings else settings

    def checked_outputs(self, given: Array, n_labels: int) -> Tensor:
        """Returns `preds` that are already matched as contiguous float32 or float64 `[B, c]` on the CPU."""
        return torch.from_numpy(output_values(as_tensor(given, "preds"), n_labels, self.stated_inputs))

    def checked_labels(self, given: Array, rows: int, n_labels: int) -> Labels:
        """Returns a matched `target` as bools, with the rows that have an unknown label if those may be left out."""
        return checked_labels(given, rows, n_labels, drop_missing=self.drop_missing)

    def shared_state(self) -> State:
        """The three arguments, for a subclass's `state`."""
        return {"inputs": self.stated_inputs, "label_names": self.label_names, "drop_missing": self.drop_missing}

    @staticmethod
    def shared_arguments(state: State) -> State:
        """The three arguments by name, for a subclass's `from_state`. Older files lack `drop_missing`."""
        return {name: state[name] for name in ("inputs", "label_names", "drop_missing") if name in state}
