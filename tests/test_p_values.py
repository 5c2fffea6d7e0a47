"""Many p-values at once are found through bins, and must equal those of the definition."""

import math

import pytest
import torch

from conformal_torch.core.p_values import rank_among


@pytest.mark.parametrize("scale", [1.0, 1e-9, 1e-320, 1e300, 0.0])
@pytest.mark.parametrize("extra", [[], [math.inf], [-math.inf], [1e6]])
def test_many_p_values_equal_the_share_of_scores_at_least_as_high(scale, extra):
    draws = torch.randn(5000, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * scale
    known = torch.cat([draws[:50], draws[:10], torch.tensor(extra)]).sort().values
    neighbors = [known.nextafter(torch.tensor(side, dtype=torch.float64)) for side in (math.inf, -math.inf)]
    scores = torch.cat([draws, known, *neighbors, torch.tensor([math.inf, -math.inf, math.nan])])

    found = rank_among({None: known}, {None: torch.arange(1)})(scores, torch.zeros(len(scores), dtype=torch.int64))

    expected = (1 + (known >= scores[:-1, None]).sum(dim=1).double()) / (len(known) + 1)
    assert torch.equal(found[:-1], expected) and found[-1].isnan()
