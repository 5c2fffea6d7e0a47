"""What an online predictor needs to know of a row when its label arrives."""

import base64
import secrets
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from conformal_torch.core.groups import group_names
from conformal_torch.core.inputs import Array, as_tensor
from conformal_torch.core.rows import strings
from conformal_torch.core.score import Score

TICKET = np.dtype([("run", "<i8"), ("key", "<i8"), ("seen", "<i8"), ("seen_in_group", "<i8"), ("threshold", "<f8")])
"""Which calibration answered a row, the row's own number, the labels counted until then, and the threshold issued."""

_PREFIX = "t1_"  # A spreadsheet leaves text that starts with a letter alone.


@dataclass(eq=False)  # Not frozen, because Lightning refuses to collect a prediction that holds a frozen dataclass.
class Issued:
    """Rows as they were answered. It travels with their regions, so the predictor keeps nothing for open rows."""

    tickets: np.ndarray
    score: Score
    """The score as it stood then."""
    preds: Tensor
    features: Tensor | None
    groups: np.ndarray | None

    @classmethod
    def of(cls, tickets: np.ndarray, score: Score, preds: Array, features: Array | None, groups: Array | None) -> Self:
        """Copies the rows, because the caller may reuse its buffers before the labels arrive."""
        kept = None if features is None or score.needs_features is False else as_tensor(features, "features").clone()
        names = None if groups is None else strings(group_names(groups, len(tickets)))
        return cls(tickets, score, as_tensor(preds, "preds").clone(), kept, names)

    @classmethod
    def held_by(cls, region: object) -> Self:
        """Gives what a region carries, or raises if no online predictor made it."""
        if not isinstance(issued := getattr(region, "_issued", None), cls):
            raise ValueError(
                "region must be what this OnlinePredictor's predict returned, or some rows of it, but is a "
                f"{type(region).__name__} from elsewhere"
            )
        return issued

    def __getitem__(self, index: Tensor) -> Self:
        index = index.cpu()
        return replace(
            self,
            tickets=self.tickets[index.numpy()],
            preds=self.preds[index],
            features=None if self.features is None else self.features[index],
            groups=None if self.groups is None else self.groups[index.numpy()],
        )

    def texts(self) -> list[str]:
        """Gives each row's ticket as text, with the running state of the score if it has one."""
        shape = self.score.running_state().numpy().astype("<f8").tobytes()
        rows = zip(self.tickets, _mean_outputs(self.preds), strict=True)
        return [
            _PREFIX + base64.urlsafe_b64encode(row.tobytes() + mean.tobytes() + shape).decode() for row, mean in rows
        ]


def new_keys(rows: int) -> np.ndarray:
    """Gives numbers that no other rows have, even in another process that loaded the same file."""
    first = secrets.randbits(62)
    return np.arange(first, first + rows)


def is_ticket(text: str) -> bool:
    """Says whether some online calibration wrote this text. A table of support tickets has other ones."""
    return text.startswith(_PREFIX)


def opening_of(run: int) -> str:
    """Gives the text that all tickets of one calibration start with."""
    return _PREFIX + base64.urlsafe_b64encode(struct.pack("<q", run)).decode()[:10]


def read_tickets(texts: Sequence[str], running_values: int, preds: Array) -> tuple[np.ndarray, np.ndarray]:
    """Gives the tickets that `Issued.texts` wrote, and each one's running state of `running_values` numbers."""
    layout = np.dtype([("ticket", TICKET), ("mean", "<f8"), ("running", "<f8", (running_values,))])
    packed = []
    for row, text in enumerate(texts):
        try:
            packed.append(base64.b64decode(text.strip().removeprefix(_PREFIX), b"-_", validate=True))
            struct.unpack(f"{layout.itemsize}x", packed[-1])
        except (AttributeError, ValueError, struct.error) as error:
            raise ValueError(
                f"the ticket of row {row} is not one that this calibration issued: {str(text)[:40]!r}. "
                "Copy each row's ticket whole from its answer"
            ) from error
    found = np.frombuffer(b"".join(packed), layout)
    means = _mean_outputs(as_tensor(preds, "preds"))
    # Loosely, because a table may have been rounded since.
    tolerance = 0.1 * means.std() + 1e-4 * abs(means) if len(means) > 4 else 0.05 * abs(means) + 0.01
    if 2 * np.count_nonzero(abs(means - found["mean"]) > tolerance) > len(means):
        raise ValueError("these tickets were issued for other outputs: give each row the ticket of its own answer")
    return found["ticket"].copy(), found["running"].copy()


def _mean_outputs(preds: Tensor) -> np.ndarray:
    return preds[..., None].flatten(1).cpu().double().clamp(-1e30, 1e30).mean(dim=1).numpy().astype("<f8")
