"""The kernels in Triton, for CUDA. Only this package imports Triton, and only `kernels.cuda` imports this package.

Every float64 sum runs in the order of the C++ and nothing is fused into a multiply-add, so both give the same bits.
Loops with a bound that is known only at run time are `while` loops, because Triton 3.6's interpreter cannot run such a
`range` under NumPy 2.4.
"""

from conformal_torch.regression.kernels.fused.factors import local_factors
from conformal_torch.regression.kernels.fused.membership import contains, squared_distances
from conformal_torch.regression.kernels.fused.neighbors import nearest, search_bytes

__all__ = ["contains", "local_factors", "nearest", "search_bytes", "squared_distances"]
