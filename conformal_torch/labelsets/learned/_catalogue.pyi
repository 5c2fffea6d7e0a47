"""The learned score's arithmetic, and its search of the catalogue. Arrays are contiguous; `outputs` are `[B, c]`."""

import numpy as np

from conformal_torch.labelsets.learned.combinations import Combinations
from conformal_torch.labelsets.search import Row

STEPS_PER_NAT: int
MAX_ENTRY_SIZE: int
MAX_ENTRY_COST: int
FEATURES: int
LOGIT: int
ONE: int
NEVER_SEEN: int
CLASS_FEATURES: int
SIZE_CLASSES: int
SUMMARIES: int

_Costs = tuple[np.ndarray, np.ndarray]

class Scorer:
    def __init__(self, probabilities: bool, scale: float, shift: float, arrays: dict[str, np.ndarray], /) -> None: ...
    def features(self, outputs: np.ndarray, wanted: Combinations, /) -> np.ndarray:
        """Returns the features of some labels in each row, as float32 `[len(wanted.labels), FEATURES]`."""

    def log_odds(self, outputs: np.ndarray, /) -> np.ndarray:
        """Returns each label's corrected log odds, as float32 `[B, c]`."""

    def summaries(self, outputs: np.ndarray, /) -> np.ndarray:
        """Returns what each row's normaliser is made of, as float32 `[B, SUMMARIES]`."""

    def find(self, combinations: Combinations, /) -> np.ndarray:
        """Returns the catalogue entry of each combination, or −1."""

    def merge(
        self, entries: np.ndarray, scores: np.ndarray, base: Row, places: np.ndarray, limit: int, /
    ) -> tuple[np.ndarray, ...]:
        """Returns some rows' best members from both searches, as starts, labels and scores.

        Each row has a line of `places`: where its entries begin and end, and how many members of `base` it has.
        """

class Pass:
    """A pass over the catalogue. Each answer begins with the gains and least scores that the pairwise search needs."""

    def __init__(self, scorer: Scorer, outputs: np.ndarray, empty_cost: int, units: int, workers: int, /) -> None: ...
    def score(self, target: np.ndarray, /) -> tuple[_Costs, np.ndarray]:
        """Returns each target's score in the catalogue, or inf."""

    def lowest(self) -> tuple[_Costs, np.ndarray]:
        """Returns the score of each row's best entry, or inf."""

    def added_mass(self) -> tuple[_Costs, np.ndarray]:
        """Returns the log of what the catalogue adds to each row's sum of exp(−base score)."""

    def members(
        self, thresholds: np.ndarray, limit: int, most: int, /
    ) -> tuple[_Costs, np.ndarray, np.ndarray, np.ndarray, np.ndarray] | None:
        """Returns each row's count beyond the pairwise search's, and its best entries' starts, numbers and scores.

        It returns None if there are more than `most` such entries in all.
        """

    def minima(
        self, thresholds: np.ndarray, required: np.ndarray, banned: np.ndarray, /
    ) -> tuple[_Costs, np.ndarray, np.ndarray]:
        """Returns each label's lowest score, on and off, among the entries within the threshold.

        An entry must hold its row's `required` label, unless that is −1, and none that the bools `banned` mark.
        """
