"""Rows of an online calibration, with the answers that they got before it moved on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core.region import Region
from conformal_torch.core.request import Request
from conformal_torch.core.rows import Rows
from conformal_torch.rules.online import OnlinePredictor
from conformal_torch.rules.tickets import opening_of, read_tickets


@dataclass(frozen=True, kw_only=True)
class IssuedRows(Rows):
    """Rows with what their tickets say."""

    thresholds: Tensor
    running: Tensor
    """float64 `[B, k]`: the running state of the score. Most scores have none, and then k is 0."""

    def runs(self) -> Iterator["IssuedRows"]:
        """Yields the stretches of rows that one state of the score answered."""
        changes = (self.running[1:] != self.running[:-1]).any(dim=1).nonzero().flatten() + 1
        for start, end in pairwise([0, *changes.tolist(), len(self)]):
            yield self.take(torch.arange(start, end, device="cpu")).to(self.preds.device)


def with_first_tickets(request: Request, rows: Rows, tickets: np.ndarray) -> np.ndarray:
    """Fills each empty ticket with that of the calibration before its first update, whose answers had none."""
    assert isinstance(request.predictor, OnlinePredictor)
    if (early := tickets == "").any():
        first, tickets = request.predictor.as_calibrated(), tickets.copy()
        tickets[early] = first.tickets(replace(request, predictor=first).region(rows.take(torch.from_numpy(early))))
    return tickets


def as_issued(request: Request, rows: Rows, tickets: np.ndarray) -> tuple[IssuedRows, np.ndarray]:
    """Gives the rows with their answers, and marks those that this calibration gave. The others get today's."""
    online, tickets = request.predictor, with_first_tickets(request, rows, tickets).copy()
    assert isinstance(online, OnlinePredictor)
    opening = opening_of(online._run)
    own = np.array([ticket.startswith(opening) for ticket in tickets])
    if not own.all():
        tickets[~own] = online.tickets(request.region(rows.take(torch.from_numpy(~own))))
    found, running = read_tickets(list(tickets), len(online.score.running_state()), rows.preds)
    thresholds = torch.from_numpy(found["threshold"].copy())
    return IssuedRows(**vars(rows), thresholds=thresholds, running=torch.from_numpy(running)), own


def region_of(request: Request, rows: Rows) -> Region:
    """Gives the rows' region: today's, or for one of the `IssuedRows.runs` that which was issued."""
    today = request.region(rows)
    if not isinstance(rows, IssuedRows):
        return today
    score, thresholds = request.predictor.score, rows.thresholds
    if score.follows_errors:
        score = score.with_running_state(rows.running[0])
    if request.non_empty:
        thresholds = thresholds.maximum(score.lowest(rows.preds, features=rows.features).cpu())
    region = score.region(rows.preds, thresholds, features=rows.features)
    region.promise, region._p_values = today.promise, today._p_values
    return region
