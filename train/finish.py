"""The last step of a run: exports the best checkpoint, calibrates it on untouched rows, and tests it."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer

from conformal_torch import Predictor, evaluate
from conformal_torch.core import near_copies
from conformal_torch.core.console import say
from conformal_torch.core.copies import SeenRows
from conformal_torch.core.near_copies import Outlines
from conformal_torch.core.reuse import sample_of
from conformal_torch.core.rows import Rows
from conformal_torch.core.usage import Usage
from conformal_torch.fitting import fit_score
from conformal_torch.io.learned_rows import LearnedRows, remember_used_rows
from conformal_torch.rules.stored_alarm import ReferenceRows
from conformal_torch.weights import record_weights
from train.data import Outputs, SplitData
from train.model import Model
from train.run_folder import CALIBRATION, RESULTS, RunFolder
from train.splits import NAMES


def files_of(model: Model, data: SplitData) -> list[str]:
    """Lists what `finish` writes."""
    exported = [*(f"model/{name}" for name in model.export_names()), *(f"splits/{name}" for name in data.export_names)]
    return [*exported, CALIBRATION, RESULTS]


def finish(
    trainer: Trainer, model: Model, data: SplitData, predictor: Predictor, folder: RunFolder, store_rows: bool = False
) -> dict[str, Any]:
    """Writes `model/`, `splits/` and `results.json` into the run's folder, and returns the results.

    It runs in one process and in float32, as the command will, whatever the training used. That is why it
    calibrates the outputs that it exports, where `ConformalCallback.recalibrate` would use the Trainer's precision.
    """
    if best := getattr(trainer.checkpoint_callback, "best_model_path", None):
        model.load_state_dict(torch.load(best, map_location="cpu", weights_only=True)["state_dict"])
    data.setup("predict")
    model.to(trainer.strategy.root_device).eval()
    outputs = {split: _outputs(model, data, split) for split in ("validation", "calibration", "test")}
    if not all(found["preds"].isfinite().all() for found in outputs.values()):
        raise ValueError("the training diverged, so the model's outputs are not finite: lower --model.learning_rate")

    # Exported first, so that a score which fails to fit does not cost the training.
    with folder.writing() as new:
        for name in ("model", "splits"):
            (new / name).mkdir()
        model.cpu().export(new / "model")
        data.export(new / "splits", outputs)
    rows = {split: Rows(keys=data.rows[split], **found) for split, found in outputs.items()}  # type: ignore[arg-type]
    if said := fit_score(predictor.score, rows["validation"], data.target[data.rows["train"]]).fit_summary():
        say(said)
    predictor.calibrate(**outputs["calibration"], groups=data.groups_of("calibration"))
    reference = ReferenceRows(predictor)
    reference.add(rows["calibration"], predictor.scores(**outputs["calibration"]))
    predictor.drift_reference = reference.reference()
    predictor.remember(data.usage())
    _remember_used_rows(predictor, data, folder.path / "model")
    if predictor.score.task == "regression":  # Numbers come back rounded, and texts do not.
        _remember_outlines(predictor, model, data, rows)
    record_weights(predictor, model, model.tokenizer).save(
        folder.path / CALIBRATION, store_rows=store_rows, force=folder.force
    )

    test = outputs["test"]
    results = {
        "rows": {split: len(rows) for split, rows in data.rows.items()},
        "alpha": predictor.alpha,
        **model.quality(test["preds"], test["target"]),
        **_test(predictor, test, data.groups_of("test")),
    }
    with folder.writing() as new:
        (new / RESULTS).write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    return results


def summary(results: dict[str, Any], promised: str, folder: str) -> str:
    """`finish`'s results for a person."""
    rows = ", ".join(f"{count:,} {split}" for split, count in results["rows"].items())
    figures = {name.replace("_", " "): value for name, value in results.items() if name not in ("rows", "groups")}
    figures |= {f"{promised} of {group}": value for group, value in results.get("groups", {}).items()}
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


def _remember_used_rows(predictor: Predictor, data: SplitData, model: Path) -> None:
    """Lets the command refuse to calibrate on the rows that the run has learned from, and notice them in a test."""
    train, validation, calibration = (data.row_digests(split, model) for split in NAMES[:3])
    LearnedRows({"trained": SeenRows.of(train), "fitted": SeenRows.of(validation)}).remember(predictor)
    predictor.remember(Usage(table={"hold_out": 0.0, "sample": sample_of([train, validation, calibration])}))


def _remember_outlines(predictor: Predictor, model: Model, data: SplitData, rows: dict[str, Rows]) -> None:
    """Lets the command recognise those rows also in a table that was saved with fewer digits."""
    trained = Rows(keys=data.rows["train"], **_outputs(model, data, "train"))  # type: ignore[arg-type]
    train, *used = (Outlines.of(each, "regression") for each in (trained, rows["validation"], rows["calibration"]))
    LearnedRows(rounded=near_copies.sample_of(train)).remember(predictor)
    remember_used_rows(predictor, Outlines.join(used))


def _test(predictor: Predictor, test: Outputs, groups: list[str] | None) -> dict[str, Any]:
    result = evaluate(predictor, test["preds"], test["target"], features=test.get("features"), groups=groups)
    size = result.to_dict()["size"]
    shares = {predictor.promise.name: result.coverage} | {share.name: share.value for share in result.side_shares}
    results: dict[str, Any] = {name: share for name, share in shares.items() if not math.isnan(share)}
    results |= {"median_size": size["median"], "mean_size": size["mean"]}
    if size["estimated"]:
        results["share_of_sizes_estimated"] = size["estimated"]
    if groups is not None:
        results["groups"] = dict(
            sorted((group.name, group.coverage) for group in result.by_group if not math.isnan(group.coverage))
        )
    return results
