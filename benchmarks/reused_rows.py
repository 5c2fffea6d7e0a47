"""How often rows that are only equal by chance are taken for copies, and what the checks add to a batched predict."""

from unittest import mock

import numpy as np
import torch

import conformal_torch as ct
from benchmarks.timing import cpu_seconds
from conformal_torch.core.copies import SMALLEST_SHARE, SeenRows
from conformal_torch.core.keys import shuffled
from conformal_torch.core.predictor import Predictor

TRIALS = 300_000


def false_refusals() -> int:
    """Counts the pairs of sets, drawn alike and with many ties, in which the check finds copies."""
    rng, refused = np.random.default_rng(0), 0
    for trial in range(TRIALS):
        sizes = rng.choice([8, 12, 20, 50, 200, 2000], 2, p=[0.2, 0.2, 0.2, 0.2, 0.15, 0.05])
        rows = int(sizes.sum())
        spread = rows * rng.choice([0.2, 0.5, 1, 2, 5])
        if trial % 3 == 0:
            values = rng.integers(spread, size=rows)
        else:
            values = rng.zipf(1.2, rows) if trial % 3 == 1 else rng.poisson(spread**2 / 10, rows)
        values = shuffled(torch.from_numpy(values), 0).numpy()  # Digests are spread over all 64 bits.
        refused += SeenRows.of(values[: sizes[0]]).copied_share(values[sizes[0] :]) >= SMALLEST_SHARE
    return refused


def cost_of_checks() -> float:
    """Gives the time of a predict and its sizes on 3,000 rows, as a multiple of that without the checks."""
    rng = np.random.default_rng(0)
    logits = rng.normal(-7, 2, (9000, 144)).astype(np.float32)
    labels = rng.logistic(logits) > 0
    checked, stated = (
        ct.ConformalPredictor(ct.InteractionScore(inputs=inputs).fit(target=labels[:3000]))
        for inputs in (None, "logits")
    )

    def seconds(predictor: Predictor) -> float:
        predictor.calibrate(logits[3000:6000], labels[3000:6000])
        return cpu_seconds(lambda: predictor.predict(logits[6000:]).size(workers=1))

    def unmatched(self: object, method: mock.Mock, arguments: dict[str, object]) -> object:
        return method(self, **arguments)

    with mock.patch.object(ct.Score, "_call", unmatched), mock.patch.object(Predictor, "_call", unmatched):
        bare = seconds(stated)
    return seconds(checked) / bare


if __name__ == "__main__":
    print(f"refused {false_refusals()} of {TRIALS:,} pairs of sets that were drawn alike")
    print(f"a batched predict takes {cost_of_checks():.3f} times as long with the checks")
