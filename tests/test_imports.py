import subprocess
import sys
from pathlib import Path

SCRIPT = """
import sys
import conformal_torch as ct
assert "torch" not in sys.modules

for path in sys.argv[1:]:
    ct.load(path).threshold(0.2)
predictor = ct.ConformalPredictor(ct.InteractionScore().fit(target=[[1, 0]])).calibrate([[1, 0]] * 9, [[1, 0]] * 9)
predictor.predict([[1, 0]]).members()
for name in ct.__all__:
    getattr(ct, name)
plots = ct.plots
heavy = {"lightning", "pytorch_lightning", "transformers", "torchmetrics", "matplotlib", "scipy", "sklearn", "pyarrow"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)

ax = plots.size_distribution([0.0, 1.0])
ax.figure.canvas.draw()
"""


def test_a_fresh_process_loads_every_kind_of_file_without_frameworks_and_plots_without_a_display():
    tests = Path(__file__).parent
    results = sorted(tests.glob("stored/*/*.results.safetensors"))
    stored = [path.with_name(path.name.replace(".results", "")) for path in results]
    assert stored
    done = subprocess.run([sys.executable, "-c", SCRIPT, *stored], capture_output=True, text=True, cwd=tests.parent)
    assert done.returncode == 0, done.stderr
