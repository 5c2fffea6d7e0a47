"""Where the real data sets are."""

import os
from pathlib import Path


def data_folder() -> Path:
    """The folder named by CONFORMAL_TORCH_DATA. Its layout is in docs/benchmarks.md."""
    folder = os.environ.get("CONFORMAL_TORCH_DATA")
    if not folder:
        raise SystemExit("This benchmark needs real data: set CONFORMAL_TORCH_DATA (see docs/benchmarks.md).")
    return Path(folder)
