from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent.parent / "notebooks"
# Each notebook's claims, checked in its kernel after its last cell.
CLAIMS = {
    "label_sets": """
assert all(abs(found["coverage"] - 0.9) < 0.05 for found in results.values()), results
assert results["learned"]["mean size"] < results["default"]["mean size"], results
""",
    "ellipsoids_and_boxes": """
assert all(abs(found["coverage"] - 0.9) < 0.025 for found in results.values()), results
assert results["local ellipsoid"]["mean area"] < 0.85 * results["box"]["mean area"], results
assert results["learned ellipsoid"]["mean area"] < 0.85 * results["box"]["mean area"], results
""",
    "drift_and_recovery": """
assert results["split"]["coverage"] < 0.6 and 60 <= alarm_day <= 63, (results, alarm_day)
plain, running = results["online"], results["online, running covariance"]
assert abs(plain["coverage"] - 0.9) < 0.01 and abs(running["coverage"] - 0.9) < 0.01, results
assert running["late area"] < plain["late area"] / 2, results
""",
    "lightning_callback": """
assert abs(tested["conformal/coverage"] - 0.9) < 0.04, tested
assert history.sizes[-1] < history.sizes[0], history.sizes
assert "other weights" in refusal
""",
}


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_shows_what_it_says(path):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[path.stem]))
    NotebookClient(notebook, timeout=900, startup_timeout=300, resources={"metadata": {"path": str(FOLDER)}}).execute()
