import gzip
import math
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file

import conformal_torch as ct
from conformal_torch.cli import main
from tests.train.support import assert_stock_export_matches_training, evaluated, read_jsonl, results, write_jsonl
from train.splits import Splits
from train.text.data import TextData
from train.text.tickets import generate_tickets

SPLITS = ("train", "validation", "calibration", "test")
SMALL = ("--data.splits.validation=60", "--data.splits.calibration=99", "--data.splits.test=100")
PLAIN_SCORE = "--conformal.score=conformal_torch.InteractionScore"


@pytest.fixture
def tickets():
    records = [
        {"id": f"t{row}", "text": text, "labels": labels, "subset": "ab"[row % 2]}
        for row, (text, labels) in enumerate(zip(*generate_tickets(500), strict=True))
    ]
    write_jsonl("tickets.jsonl", records)
    return records


@pytest.fixture
def fit_text(fit, encoder, tickets):
    def fit_text(configs, *flags, status=0):
        return fit(configs, f"--model.encoder={encoder}", "--data.path=tickets.jsonl", *SMALL, *flags, status=status)

    return fit_text


def test_a_run_ends_with_a_folder_that_the_command_reads(fit_text, tickets, capsys):
    tickets[0].update(labels=[], text="late " * 1000)
    tickets[1].update(labels=["once only"])
    write_jsonl("tickets.jsonl", tickets)
    fit_text("arxiv", "--model.max_length=12", "--conformal.alpha=0.2")

    assert_stock_export_matches_training()
    assert isinstance(ct.load("run/model/conformal.safetensors").score, ct.LearnedInteractionScore)
    exported = [row for split in SPLITS for row in read_jsonl(f"run/splits/{split}.jsonl")]
    assert len(exported) == len(tickets)
    assert {row["id"]: (row["labels"], row["subset"]) for row in exported} == {
        row["id"]: (row["labels"], row["subset"]) for row in tickets
    }
    command = evaluated(capsys, "--model=run/model", "--data=run/splits/test.jsonl")
    assert (command["rows"], command["alpha"]) == (100, 0.2)
    assert command["coverage"] == pytest.approx(results()["coverage"])


def test_the_best_checkpoint_is_calibrated_on_the_calibration_rows_alone(fit_text):
    # The worst validation loss counts as best, so the best checkpoint is the first epoch's.
    fit_text("asrs", PLAIN_SCORE, "--checkpoint.mode=max", "--checkpoint.save_last=true", "--trainer.max_epochs=3")

    (best,) = Path("run/checkpoints").glob("epoch=0-*.ckpt")
    exported = load_file("run/model/model.safetensors")["classifier.weight"]
    assert exported.equal(torch.load(best, weights_only=True)["state_dict"]["network.classifier.weight"])
    saved = np.load("run/splits/logits.npz")
    score = ct.InteractionScore().fit(target=saved["train_labels"])
    scores = score.score(saved["calibration_logits"], saved["calibration_labels"]).sort().values
    assert ct.load("run/model/conformal.safetensors").threshold(0.1) == scores[math.ceil(100 * 0.9) - 1]


def test_each_group_gets_its_own_threshold(fit_text, capsys):
    printed = fit_text("asrs by_subset", PLAIN_SCORE)

    groups = [row["subset"] for row in read_jsonl("run/splits/calibration.jsonl")]
    assert ct.load("run/model/conformal.safetensors").group_sizes == {name: groups.count(name) for name in "ab"}
    assert "coverage of a" in printed
    command = evaluated(capsys, "--model=run/model", "--data=run/splits/test.jsonl")
    assert command["coverage"] == pytest.approx(results()["coverage"])


@pytest.mark.parametrize(
    ("flags", "cls", "promised"),
    [
        (["--conformal.rule=recall"], "RecallPredictor", "recall"),
        (
            ["--conformal.rule=precision", "--conformal.settings.confidence=0.6", PLAIN_SCORE],
            "PrecisionPredictor",
            None,
        ),
    ],
)
def test_another_rule_is_calibrated_and_served(fit_text, capsys, flags, cls, promised):
    fit_text("text", *flags, "--conformal.alpha=0.9")

    answer = ct.pipeline("run/model")
    assert (type(answer.predictor).__name__, answer.predictor.alpha) == (cls, 0.9)
    assert answer.predictor.output_names == list(np.load("run/splits/logits.npz")["label_names"])
    assert ("labels" if promised else "yes") in answer("The lamp is broken.")
    if promised:
        command = evaluated(capsys, "--model=run/model", "--data=run/splits/test.jsonl")
        assert results()[promised] == pytest.approx(command["coverage"])
    else:
        assert answer.predictor.confidence == 0.6


def test_the_fine_tuning_overlay_changes_the_encoder(fit_text, encoder):
    fit_text("arxiv finetune_gpu", PLAIN_SCORE, "--trainer.max_epochs=1")

    assert_stock_export_matches_training()
    name = "encoder.layer.0.output.dense.weight"
    tuned = load_file("run/model/model.safetensors")[f"bert.{name}"]
    assert not tuned.equal(load_file(f"{encoder}/model.safetensors")[name])


def test_a_hub_data_set_shaped_like_the_papers(fit, encoder, tickets, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = [
        {"id": f"0704.{row:04}", "title": "Hello.", "abstract": ticket["text"], "categories": categories}
        for row, ticket in enumerate(tickets)
        for categories in [["Computer Science Archive->cs.CV", "Physics Archive->astro-ph->astro-ph.GA"][: row % 2 + 1]]
    ]
    Path("papers").mkdir()
    for split, part in {"train": rows[:300], "validation": rows[300:400], "test": rows[400:]}.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), f"papers/{split}.parquet")
    fit("arxiv arxiv_hub", f"--model.encoder={encoder}", "--data.hub_name=papers", PLAIN_SCORE, *SMALL)
    published = TextData(hub_name="papers", label_column="categories", splits=Splits(published=True))
    assert [published.ids[row] for row in published.rows["test"]] == [row["id"] for row in rows[400:]]

    exported = {row["id"]: row for split in SPLITS for row in read_jsonl(f"run/splits/{split}.jsonl")}
    assert len(exported) == len(rows)
    assert exported["0704.0011"]["labels"] == ["astro-ph.GA", "cs.CV"]
    assert exported["0704.0011"]["text"] == f"Hello.\n\n{tickets[11]['text']}"


def test_a_spreadsheet_trains_like_json_lines_and_its_columns_are_remembered(fit_text, tickets, capsys):
    fit_text("text", PLAIN_SCORE)
    expected = results()
    lines = ["Nr;Message;Topics", *(f"{row['id']};{row['text']};{'/'.join(row['labels'])}" for row in tickets)]
    Path("tickets.csv.gz").write_bytes(gzip.compress("\r\n".join(lines).encode("utf-8-sig")))
    columns = ("--data.id_column=nr", "--data.text_column=message", "--data.label_column=topics")
    fit_text("text", PLAIN_SCORE, "--data.path=tickets.csv.gz", "--data.label_separator=/", *columns)

    assert results() == expected
    whole = evaluated(capsys, "--model=run/model", "--data=tickets.csv.gz")
    held_out = evaluated(capsys, "--model=run/model", "--data=run/splits/test.jsonl")
    assert (whole["rows"], held_out["rows"]) == (500, 100)
    assert "used to train" in str(whole["warnings"]) and "used to train" not in str(held_out["warnings"])
    assert main(["calibrate", "--model=run/model", "--data=tickets.csv.gz"]) == 1
    assert "copies of the model's training rows" in capsys.readouterr().err


def test_a_file_with_no_rows_is_named(fit_text):
    Path("empty.csv").write_text("text,labels\n")
    assert "empty.csv has no rows" in fit_text("text", "--data.path=empty.csv", status=1)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--data.path=$NOT_SET/arxiv.jsonl", "set the environment variable"),
        ("--model.encoder=./nowhere", "no model folder ./nowhere"),
        ("--data.text_column=body", "body"),
        ("--data.hub_name=papers", "exactly one of"),
        ("--data.splits.test=400", "none is left for training"),
        ("--conformal.alpha=1.5", "alpha"),
        ("--conformal.rule=binary-relevance", "takes no score"),
        ("--conformal.settings.confidence=0.8", "does not take"),
        ("--conformal.score=conformal_torch.CopulaScore", "CopulaScore is for regression"),
        ("--conformal.score.inputs=probabilities", "must be logits"),
        ("--trainer.precision=bf16-true", "cannot be bf16-true"),
    ],
)
def test_mistakes_are_named_before_any_training(fit_text, flag, message):
    printed = fit_text("arxiv", flag, status=1)
    last_line = printed.splitlines()[-1]
    assert last_line.startswith("error: ") and message in last_line
    assert not Path("run").exists()
