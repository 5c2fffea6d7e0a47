"""The last step of a run: exports the best checkpoint, calibrates it on untouched rows, and tests it."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pytorch_lightning import Trainer

from conformal_torch import ConformalPredictor, Score
from conformal_torch.core.atomic import replacing
from conformal_torch.io.calibration_file import FILE_NAME
from conformal_torch.labelsets.score import LabelScore
from conformal_torch.metrics.statistics import median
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
    _fit(score, data, outputs["validation"])
    predictor = ConformalPredictor(score).calibrate(**outputs["calibration"], groups=data.groups_of("calibration"))
    predictor.metadata.update(data.metadata(), alpha=alpha)
    record_weights(predictor, model).save(folder / "model" / FILE_NAME)

    test = outputs["test"]
    results = {
        "rows": {split: len(rows) for split, rows in data.rows.items()},
        "alpha": alpha,
        **model.quality(test["preds"], test["target"]),
        **_test(predictor, test, data.groups_of("test"), alpha),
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


def _fit(score: Score, data: SplitData, validation: Outputs) -> None:
    """On the validation rows where outputs matter: a model errs less on its training rows than it ever will again."""
    if isinstance(score, LabelScore):
        score.label_names = data.target_names
    train_target = data.target[data.rows["train"]]
    if score.learns_from_preds:
        more = {"train_target": train_target} if score.takes_train_target else {}
        score.fit(**validation, **more)
    else:
        score.fit(target=train_target)


def _test(predictor: ConformalPredictor, test: Outputs, groups: list[str] | None, alpha: float) -> dict[str, Any]:
    region = predictor.predict(test["preds"], alpha=alpha, features=test.get("features"), groups=groups)
    covered, size = region.contains(test["target"]).double(), region.quick_size()
    sizes = size.log_size.exp()
    results: dict[str, Any] = {"coverage": float(covered.mean())}
    for name, value in (("median_size", median(sizes)), ("mean_size", sizes.mean())):
        results[name] = float(value) if value.isfinite() else None  # JSON has no infinity.
    if not size.exact.all():
        results["share_of_sizes_estimated"] = float((~size.exact).double().mean())
    if groups is not None:
        by_group: dict[str, list[float]] = {}
        for group, hit in zip(groups, covered.tolist(), strict=True):
            by_group.setdefault(group, []).append(hit)
        results["groups"] = {group: sum(hits) / len(hits) for group, hits in sorted(by_group.items())}
    return results
