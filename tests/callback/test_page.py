"""Runs the examples of docs/lightning.md."""

import re
from pathlib import Path

import pytest
import torch
import transformers

import conformal_torch as ct
from conformal_torch.weights import check_weights, record_weights

PAGE = (Path(__file__).parents[2] / "docs" / "lightning.md").read_text(encoding="utf-8")
*EXAMPLES, TRANSFORMERS_EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def test_the_lightning_and_plain_examples():
    page = {}
    for example in EXAMPLES:
        exec(example, page)
    assert page["result"]["conformal/coverage"] == pytest.approx(0.9, abs=0.04)  # Three standard errors.
    assert page["result"]["conformal/coverage"] == pytest.approx(float(page["measured"]["coverage"]))
    assert page["roles"].predictor.n_calibration == 1000
    assert page["served"].threshold() == pytest.approx(ct.load("conformal.safetensors").threshold())


def test_the_transformers_example():
    torch.manual_seed(0)
    tokens = torch.randint(1, 20, (140, 6))
    rows = [{"input_ids": ids, "labels": (ids[:3] > 12).float().tolist()} for ids in tokens]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    names = {"id2label": {0: "c", 1: "a", 2: "b"}, "problem_type": "multi_label_classification"}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=20, **sizes, **names))
    arguments = transformers.TrainingArguments("run", num_train_epochs=1, use_cpu=True, report_to="none")
    trainer = transformers.Trainer(model, arguments, train_dataset=rows[:41])
    trainer.train()
    page = {"ct": ct, "record_weights": record_weights, "hf_trainer": trainer, "calibration_dataset": rows[41:]}
    exec(TRANSFORMERS_EXAMPLE, page)

    predictor = ct.load("tagger/conformal.safetensors")
    reloaded = transformers.AutoModelForSequenceClassification.from_pretrained("tagger")
    check_weights(predictor, reloaded)
    scores = predictor.scores(reloaded(tokens[41:]).logits, [row["labels"] for row in rows[41:]])
    assert predictor.score.label_names == ["c", "a", "b"]
    assert predictor.threshold() == pytest.approx(float(scores.sort().values[89]), rel=1e-5)
