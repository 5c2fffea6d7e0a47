"""The learned score's arithmetic, and its search of the catalogue. Arrays are contiguous; `outputs` are `[B, c]`."""

import numpy as np

STEPS_PER_NAT: int
MAX_ENTRY_SIZE: int
MAX_ENTRY_COST: int
FEATURES: int
CLASS_FEATURES: int
SIZE_CLASSES: int
SUMMARIES: int

class Scorer:
    def __init__(self, probabilities: bool, scale: float, shift: float, arrays: dict[str, np.ndarray], /) -> None: ...
    def features(self, outputs: np.ndarray, starts: np.ndarray, labels: np.ndarray, out: np.ndarray, /) -> None:
        """Fills float32 `[len(labels), FEATURES]`, for a list of labels in each row."""

    def summaries(self, outputs: np.ndarray, out: np.ndarray, /) -> None:
        """Fills float32 `[B, SUMMARIES]`: what the normaliser is made of."""

    def find(self, starts: np.ndarray, labels: np.ndarray, /) -> np.ndarray:
        """The catalogue entry of each combination, or −1."""

    def merge(
        self,
        entries: np.ndarray,
        scores: np.ndarray,
        base_starts: np.ndarray,
        base_labels: np.ndarray,
        base_scores: np.ndarray,
        limit: int,
        /,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One row's best members from both searches, as starts, labels and scores."""

class Pass:
    """Every method also fills `gains` and `floors`, for the pairwise search."""

    def __init__(
        self,
        scorer: Scorer,
        outputs: np.ndarray,
        gains: np.ndarray,
        floors: np.ndarray,
        empty_cost: int,
        units_per_step: int,
        workers: int,
        /,
    ) -> None: ...
    def costs(self) -> None: ...
    def score(self, target: np.ndarray, scores: np.ndarray, /) -> None:
        """Fills in each target's score in the catalogue, or inf."""

    def members(self, thresholds: np.ndarray, limit: int, /) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each row's count beyond the pairwise search's, and the starts, entries and scores of its best entries."""

    def minima(self, thresholds: np.ndarray, required: np.ndarray, on: np.ndarray, off: np.ndarray, /) -> None:
        """Fills in each label's lowest score among the entries within the threshold. −1 requires no label."""
