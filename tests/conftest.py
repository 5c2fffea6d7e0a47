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


# Each worker takes whole files in this order, so the long ones come first and none is left for the end.
SLOW_FILES = ["test_bindings", "test_sanitizers", "test_ranks", "test_notebooks", "test_pages", "test_regression_runs"]
SLOW_FILES += ["test_shards", "test_fused", "test_learned_covariance", "test_learned_fit", "test_contract"]


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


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
