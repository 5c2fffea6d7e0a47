"""torchmetrics for regions: how often they hold the truth, and how large they are.

Each takes `update(region, target)`. Under DDP also pass `index=`, so that padded rows count once.
"""

from conformal_torch.metrics.coverage import Coverage, CoverageByGroup, CoverageBySize
from conformal_torch.metrics.size import LogVolume, SetSize

__all__ = ["Coverage", "CoverageByGroup", "CoverageBySize", "LogVolume", "SetSize"]
