"""Which rows' labels an online predictor has counted, in a fixed amount of memory."""

from typing import Self

import numpy as np
import torch

from conformal_torch.core.state import State, Storable

_OLDER_KEYS, _OLDER_STRIDE = 8192, 128


class Ledger(Storable, kind="ledger"):
    """The keys of the latest `memory` rows, and of one in 128 of a million rows before those."""

    def __init__(self, memory: int) -> None:
        self.memory, self.count = memory, 0
        self._latest, self._older = np.zeros(memory, np.int64), np.zeros(_OLDER_KEYS, np.int64)

    def new_among(self, keys: np.ndarray) -> np.ndarray:
        """Lists the first place of each key that was not counted. Raises where that can no longer be told."""
        if len(keys) == 1:
            new = np.arange(0 if np.count_nonzero(self._latest[: self.count] == keys) else 1)
        else:
            first = np.sort(np.unique(keys, return_index=True)[1])
            new = first[~self.holds(keys[first])]
        if self.count > self.memory and self._holds_older(keys[new]):
            raise ValueError(
                f"some of these labels were counted more than {self.memory:,} labels ago, which is too long ago to "
                "tell which: leave out the rows that were sent before"
            )
        return new

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """Marks the keys that are among the latest."""
        return np.isin(keys, self._latest[: self.count])

    def add(self, keys: np.ndarray) -> None:
        """Records `keys` in place of the oldest ones."""
        if len(keys) == 1:
            self._latest[self.count % self.memory] = keys[0]
        else:
            self._latest[(self.count + np.arange(len(keys)))[-self.memory :] % self.memory] = keys[-self.memory :]
        for place in range(-self.count % _OLDER_STRIDE, len(keys), _OLDER_STRIDE):
            self._older[(self.count + place) // _OLDER_STRIDE % _OLDER_KEYS] = keys[place]
        self.count += len(keys)

    def _holds_older(self, keys: np.ndarray) -> bool:
        older = self._older[: -(-self.count // _OLDER_STRIDE)]
        return bool(np.count_nonzero(older == keys[0] if len(keys) == 1 else np.isin(older, keys)))

    def state(self) -> State:
        # The count is a tensor, whose size in a file does not depend on its digits.
        arrays = {"latest": self._latest, "older": self._older, "count": np.array([self.count])}
        return {name: torch.from_numpy(each) for name, each in arrays.items()}

    @classmethod
    def from_state(cls, state: State) -> Self:
        ledger = cls(len(state["latest"]))
        ledger._latest[:], ledger._older[:], ledger.count = (
            state["latest"].numpy(),
            state["older"].numpy(),
            int(state["count"]),
        )
        return ledger
