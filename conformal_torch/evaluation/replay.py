"""Replays rows in their order, to show what updating the calibration would have given."""

import copy
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from conformal_torch.core.request import Request
from conformal_torch.core.rows import Rows
from conformal_torch.evaluation.other_labels import counting_other_labels, has_other_labels
from conformal_torch.evaluation.sizes import SizeDistribution, SizeSummary
from conformal_torch.evaluation.timeline import Timeline
from conformal_torch.rules.online import OnlinePredictor

LONGEST_DELAY = 40_000
_MOST_UPDATES = 500


@dataclass(frozen=True)
class Replay:
    """What an `OnlinePredictor` would have given, had it started from this calibration."""

    delay: int
    """How many rows were answered before a row's label arrived."""
    batch: int
    """How many rows were answered between two updates."""
    coverage: float
    size: SizeSummary
    timeline: Timeline = field(repr=False)


def starting_point(request: Request) -> OnlinePredictor:
    """Gives a predictor that may be updated without changing the request's. Raises if its rule cannot be."""
    predictor = copy.copy(request.predictor)
    predictor.metadata = predictor.metadata | {"alpha": request.alpha}
    return OnlinePredictor.continuing(predictor)


def replay(request: Request, rows: Rows, places: np.ndarray, delay: int) -> Replay:
    """Answers `rows` in the order of their `places`, and hands each batch its labels `delay` rows later."""
    online, order = starting_point(request), torch.from_numpy(places.argsort(kind="stable"))
    request, batch = replace(request, predictor=online), -(-len(rows) // _MOST_UPDATES)
    timeline, waiting, sizes = Timeline(), [], []
    for index in order.split(batch):
        region = request.region(part := rows.take(index))
        timeline.update(
            places[index.numpy()], counting_other_labels(region.promise.outcomes(region, part.target), part)
        )
        sizes.append(region.promise.size(region))
        waiting.append((online.tickets(region), part))
        while (len(waiting) - 1) * batch >= delay:
            tickets, labelled = waiting.pop(0)
            _update(online, np.array(tickets), labelled, request)
    log_size, exact = torch.cat([each.log_size for each in sizes]), torch.cat([each.exact for each in sizes])
    summary = SizeDistribution.of_rows(log_size, exact).summary(online.promise.size_unit(online.score.task))
    return Replay(delay, batch, timeline.periods(1)[0].coverage, summary, timeline)


def _update(online: OnlinePredictor, tickets: np.ndarray, rows: Rows, request: Request) -> None:
    answerable = ~has_other_labels(rows)
    rows, kept = rows.take(torch.from_numpy(answerable)), tickets[answerable].tolist()
    online.update_from_tickets(kept, rows.preds, rows.target, features=rows.features, groups=request.groups(rows))
