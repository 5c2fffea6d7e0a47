"""Stores one calibration of each method, with some rows and their results: `python -m tests.stored.write`.

It adds what is missing and replaces nothing. These files stand for the ones that users have, so they never change.
"""

from pathlib import Path

from safetensors.torch import save_file

from conformal_torch.core.storage import FORMAT_VERSION
from tests.methods import METHODS, regression_rows
from tests.stored.others import OTHERS

FOLDER = Path(__file__).parent / f"format_{FORMAT_VERSION}"
GROUPS = ["a", 7] * 4


def main():
    FOLDER.mkdir(exist_ok=True)
    for name, method in METHODS.items():
        path = FOLDER / f"{name}.safetensors"
        if not path.exists():
            predictor, rows = method.calibrated(method.rows(60, 2), groups=["a", 7] * 30), method.rows(8, 3)
            predictor.fingerprint, predictor.metadata = ["weights"], {"method": name}
            predictor.save(path, store_rows=True)
            tensors = vars(rows) | method.results(predictor, rows, groups=GROUPS)
            save_file(
                {key: each.contiguous().clone() for key, each in tensors.items()},
                path.with_suffix(".results.safetensors"),
            )
    for name, (make, _, results) in OTHERS.items():
        if not (path := FOLDER / f"{name}.safetensors").exists():
            (made := make(regression_rows(60, 2))).save(path)
            rows = regression_rows(8, 3)
            save_file(vars(rows) | {"result": results(made, rows)}, path.with_suffix(".other.safetensors"))


if __name__ == "__main__":
    main()
