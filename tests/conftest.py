import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    # Parallel test workers already fill the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets, which are not part of the repository."""
    folder = os.environ.get("CONFORMAL_TORCH_DATA")
    if not folder:
        pytest.skip("needs real data: set CONFORMAL_TORCH_DATA to its folder (see docs/benchmarks.md)")
    return Path(folder).resolve()
