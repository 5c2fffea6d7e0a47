"""The last step of a run: exports the best checkpoint, calibrates it on untouched rows, and tests it."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pytorch_lightning import Trainer

from conformal_torch import ConformalPredictor, Score, evaluate
from conformal_torch.core.atomic import replacing
from conformal_torch.core.rows import Rows
from conformal_torch.fitting import fit_score
from conformal_torch.io.calibration_file import FILE_NAME
from conformal_torch.weights import record_weights
from train.data import Outputs, SplitData
from train.model import Model


def finish(trainer: Trainer, model: Model, data: SplitData, score: Score, alpha: float) -> dict[str, Any]:
    """Writes `model/`, `splits/` and `results.json` into the Trainer's root folder, and returns the results.

    It runs in one process and in float32, as the command will, whatever the training used. That is why it
    calibrates the outputs that it exports, where `ConformalCallback.recalibrate` would use the Trainer's precision.
    """
    folder = Path(trainer.default_root_dir)
    for name in ("model", "splits"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    if best := getattr(trainer.checkpoint_callback, "best_model_path", None):
        model.load_state_dict(torch.load(best, map_location="cpu", weights_only=True)["state_dict"])
    data.setup("predict")
    model.to(trainer.strategy.root_device).eval()
    outputs = {split: _outputs(model, data, split) for split in ("validation", "calibration", "test")}
    if not all(found["preds"].isfinite().all() for found in outputs.values()):
        raise ValueError("the training diverged, so the model's outputs are not finite: lower --model.learning_rate")

    # Exported first, so that a score which fails to fit does not cost the training.
    _export(model.cpu(), folder / "model")
    data.export(folder / "splits", outputs)
    if score.task == "labels":
        score.label_names = data.target_names
    fitting = Rows(keys=data.rows["validation"], **outputs["validation"])  # type: ignore[arg-type]
    fit_score(score, fitting, data.target[data.rows["train"]])
    predictor = ConformalPredictor(score).calibrate(**outputs["calibration"], groups=data.groups_of("calibration"))
    predictor.remember(data.usage())
    predictor.alpha = alpha
    record_weights(predictor, model).save(folder / "model" / FILE_NAME)

    test = outputs["test"]
    results = {
        "rows": {split: len(rows) for split, rows in data.rows.items()},
        "alpha": alpha,
        **model.quality(test["preds"], test["target"]),
        **_test(predictor, test, data.groups_of("test")),
    }
    with replacing(folder / "results.json") as temporary:
        temporary.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    return results


def summary(results: dict[str, Any], folder: str) -> str:
    """`finish`'s results for a person."""
    rows = ", ".join(f"{count:,} {split}" for split, count in results["rows"].items())
    figures = {name.replace("_", " "): value for name, value in results.items() if name not in ("rows", "groups")}
    figures |= {f"coverage of {group}": value for group, value in results.get("groups", {}).items()}
    width = max(map(len, figures))
    lines = [f"  {name:<{width}}  {_shown(value)}" for name, value in figures.items()]
    return "\n".join(
        [f"Rows: {rows}. On the test rows:", *lines, f"Wrote the calibrated model to {Path(folder, 'model')}"]
    )


def _shown(value: float | None) -> str:
    if value is None:
        return "unbounded"
    return f"{value:,.0f}" if 1e3 <= value < 1e9 else f"{value:.4g}"


@torch.no_grad()
def _outputs(model: Model, data: SplitData, split: str) -> Outputs:
    parts = []
    for number, batch in enumerate(data.loader(split)):
        step = model.predict_step(model.transfer_batch_to_device(batch, model.device, 0), number)
        parts.append({name: step[name].cpu() for name in ("preds", "target", "features") if name in step})
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _export(model: Model, folder: Path) -> None:
    with TemporaryDirectory(dir=folder.parent, prefix=".export.") as temporary:
        model.export(Path(temporary))
        (folder / FILE_NAME).unlink(missing_ok=True)  # An earlier run's, which belongs to other weights.
        for file in Path(temporary).iterdir():
            file.replace(folder / file.name)


def _test(predictor: ConformalPredictor, test: Outputs, groups: list[str] | None) -> dict[str, Any]:
    result = evaluate(predictor, test["preds"], test["target"], features=test.get("features"), groups=groups)
    size = result.to_dict()["size"]
    results = {"coverage": result.coverage, "median_size": size["median"], "mean_size": size["mean"]}
    if size["estimated"]:
        results["share_of_sizes_estimated"] = size["estimated"]
    if groups is not None:
        results["groups"] = dict(sorted((group.name, group.coverage) for group in result.by_group))
    return results
