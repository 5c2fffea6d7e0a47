"""What an online predictor has counted."""

from typing import NamedTuple


class Progress(NamedTuple):
    """How many labels were counted, and how their rows fared."""

    labelled: int
    missed: int
    """The labelled rows whose truth lay outside the region that was issued for them."""
    repeated: int = 0
    """The labels that an update left out, because they had been counted before."""

    @property
    def coverage(self) -> float:
        """The share of the labelled rows that were covered. It is NaN when there are none."""
        return 1 - self.missed / self.labelled if self.labelled else float("nan")
