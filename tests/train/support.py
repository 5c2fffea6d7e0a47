import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import conformal_torch as ct
from conformal_torch.cli import main
from conformal_torch.weights import check_weights, fingerprint


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


def results():
    return json.loads(Path("run/results.json").read_text())


def evaluated(capsys, *flags):
    """What `conformal-torch evaluate --json` says."""
    capsys.readouterr()
    assert main(["evaluate", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def assert_stock_export_matches_training(tolerance=1e-4):
    """Plain transformers gives the logits that were calibrated, from weights that the calibration accepts."""
    model = AutoModelForSequenceClassification.from_pretrained("run/model")
    texts = [row["text"] for row in read_jsonl("run/splits/test.jsonl")]
    tokens = AutoTokenizer.from_pretrained("run/model")(texts, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        logits = model(**tokens).logits
    saved, predictor = np.load("run/splits/logits.npz"), ct.load("run/model/conformal.safetensors")
    np.testing.assert_allclose(logits, saved["test_logits"], atol=tolerance)
    assert model.config.problem_type == "multi_label_classification"
    assert list(model.config.id2label.values()) == list(saved["label_names"]) == predictor.score.label_names
    check_weights(predictor, model)
    assert predictor.fingerprint == fingerprint(model, AutoTokenizer.from_pretrained("run/model"))


def covers(results):
    """Whether the coverage is within three standard errors of 0.9, counting both calibration and test rows."""
    error = (0.09 / results["rows"]["calibration"] + 0.09 / results["rows"]["test"]) ** 0.5
    return abs(results["coverage"] - 0.9) < 3 * error
