"""The command on a transformers folder."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import conformal_torch as ct
from tests.cli.support import LABELS, WINDOW, WORDS, names_of, save_model, write_jsonl

CALIBRATION = Path("model/conformal.safetensors")


def edit(name, old, new):
    path = Path("model", name)
    path.write_text(path.read_text().replace(old, new))


def library_predictor(texts):
    score = ct.InteractionScore(label_names=LABELS).fit(target=texts.train[1])
    return ct.ConformalPredictor(score).calibrate(*texts.calibration)


def test_the_three_commands_agree_with_the_library(run, texts):
    expected = library_predictor(texts)
    assert ct.load(CALIBRATION).threshold(0.1) == pytest.approx(expected.threshold(0.1), abs=1e-4)

    sets = expected.predict(texts.test[0], alpha=0.1)
    rows = run("predict --model model --data test.jsonl --alpha 0.1").rows
    assert [row["id"] for row in rows] == [f"2.{row:04d}" for row in range(150)]
    members = sets.members()
    assert [[each["labels"] for each in row["sets"]] for row in rows] == [members.names(row) for row in range(150)]

    found = run("evaluate --model model --data test.jsonl --alpha 0.1 --json").json
    covered = [names_of(truth) in members.names(row) for row, truth in enumerate(texts.test[1])]
    assert (found["rows"], found["coverage"]) == (150, sum(covered) / 150)


def test_calibrating_on_training_texts_is_refused(run, texts):
    Path("mixed.jsonl").write_text(Path("test.jsonl").read_text() + Path("train.jsonl").read_text())
    error = run("calibrate --model model --train train.jsonl --data mixed.jsonl", status=1).err
    assert "mixed.jsonl holds copies of the model's training rows" in error
    write_jsonl(Path("labels.jsonl"), [{"labels": names_of(marks)} for marks in texts.train[1]])
    assert "warning" not in run("calibrate --model model --train labels.jsonl --data test.jsonl").err


def test_text_is_readable_on_a_terminal_and_json_in_a_pipe(run, texts, monkeypatch):
    (record,) = run("predict --model model --text", "w1 w2 w3").rows
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    lines = run("predict --model model --text", "w1 w2 w3").out.splitlines()
    assert lines[0] == "1: w1 w2 w3"
    assert lines[1].split()[:2] == ["Set", str(record["size"])]
    assert any(line.split()[:2] == ["Best", f"p={record['sets'][0]['p_value']:.3f}"] for line in lines)
    assert any("credibility" in line for line in lines)


def test_text_beyond_the_window_is_cut(run, texts):
    long, cut = run("predict --model model --text", " ".join(WORDS * 50), "--text", " ".join(WORDS[: WINDOW - 2])).rows
    assert long["sets"] == cut["sets"]


def test_the_calibration_keeps_its_token_limit(run, texts):
    run("calibrate --model model --data calibration.jsonl --max-length 4")
    long, cut = run("predict --model model --text", "w1 w2 w3 w4 w5", "--text", "w1 w2").rows
    assert long["sets"] == cut["sets"]
    assert f"at most {WINDOW} tokens" in run("calibrate --model model --data test.jsonl --max-length 99", status=1).err


def test_roberta_positions_start_after_the_padding_token(run, texts):
    from transformers import AutoConfig, RobertaConfig, RobertaForSequenceClassification

    settings = AutoConfig.from_pretrained("model").to_dict()
    del settings["model_type"]
    RobertaForSequenceClassification(RobertaConfig(**settings)).save_pretrained("model")
    run("calibrate --model model --data calibration.jsonl")
    assert len(run("predict --model model --text", " ".join(WORDS)).rows) == 1


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_other_weights_are_refused_unless_allowed(run, texts, command):
    save_model("model", seed=1)
    refused = run(f"{command} --model model --data test.jsonl", status=1)
    assert refused.out == ""
    assert "stale" in refused.err
    assert "conformal-torch calibrate --model model" in refused.err

    assert "guarantee does not hold" in run(f"{command} --model model --data test.jsonl --allow-stale").err
    run("calibrate --model model --data calibration.jsonl")
    assert "stale" not in run(f"{command} --model model --data test.jsonl").err


@pytest.mark.parametrize("flags", ["--score learned", "--rule recall --group-column id"])
def test_the_advice_to_recalibrate_keeps_the_method(run, texts, flags):
    run(f"calibrate --model model --data calibration.jsonl {flags}")
    save_model("model", seed=1)
    assert f"HELD_OUT_ROWS {flags} " in run("predict --model model --data test.jsonl", status=1).err


def test_another_tokenizer_is_stale(run, texts):
    edit("tokenizer.json", '"w3": 8', '"w3": 9')
    edit("tokenizer.json", '"w4": 9', '"w4": 8')
    assert "another tokenizer" in run("predict --model model --data test.jsonl", status=1).err


def test_labels_come_from_id2label_alone(run, texts):
    expected = run("predict --model model --data test.jsonl").out
    config = Path("model/config.json")
    config.write_text(json.dumps({**json.loads(config.read_text()), "label2id": None}))
    assert run("predict --model model --data test.jsonl").out == expected


def test_a_copied_folder_is_not_stale(run, texts):
    shutil.copytree("model", "copy")
    assert run("predict --model copy --data test.jsonl").out == run("predict --model model --data test.jsonl").out


def test_a_calibration_made_in_python_works_with_a_warning(run, texts):
    score = ct.InteractionScore().fit(target=texts.train[1])
    expected = run("predict --model model --data test.jsonl").rows
    ct.ConformalPredictor(score).calibrate(*texts.calibration).save(CALIBRATION)
    result = run("predict --model model --data test.jsonl")
    assert "does not say which weights" in result.err
    assert [row["possible"] for row in result.rows] == [row["possible"] for row in expected]


def test_a_calibration_on_probabilities_gets_probabilities(run, texts):
    expected = run("evaluate --model model --data test.jsonl --json").json
    score = ct.InteractionScore(inputs="probabilities").fit(target=texts.train[1])
    logits, labels = texts.calibration
    ct.ConformalPredictor(score).calibrate(logits.double().sigmoid(), labels).save(CALIBRATION)
    assert run("evaluate --model model --data test.jsonl --json").json["coverage"] == expected["coverage"]


@pytest.mark.parametrize(
    ("labels", "cause"), [([*LABELS[:4], "owl"], "lacks 'bird, small' and adds 'owl'"), (LABELS[::-1], "another order")]
)
def test_other_labels_are_refused_even_when_stale_is_allowed(run, texts, labels, cause):
    save_model("model", labels=labels)
    assert cause in run("predict --model model --data test.jsonl --allow-stale", status=1).err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"id": "x", "text": "w1", "labels": ["owl"]}', "owl"),
        ('{"id": "x", "text": "w1", ', "JSON"),
        ('{"id": "x", "text": " ", "labels": []}', "empty"),
        ('{"id": "1.0000", "text": "w1", "labels": []}', "duplicate"),
    ],
)
def test_a_bad_row_is_named_and_the_old_calibration_stays(run, texts, line, cause):
    before = CALIBRATION.read_bytes()
    with open("calibration.jsonl", "a") as file:
        print(line, file=file)
    result = run("calibrate --model model --train train.jsonl --data calibration.jsonl", status=1)
    assert "calibration.jsonl, line 200" in result.err
    assert cause in result.err
    assert CALIBRATION.read_bytes() == before


def test_nan_outputs_are_named_by_line(run, texts):
    model, _ = save_model("model")
    with torch.no_grad():
        model.bert.embeddings.word_embeddings.weight[5 + 7] = torch.nan
    model.save_pretrained("model")
    write_jsonl(Path("rows.jsonl"), [{"text": text, "labels": []} for text in ("w1", "w2", "w7")])
    assert "rows.jsonl, line 3: the model gives NaN" in run("calibrate --model model --data rows.jsonl", status=1).err


def test_a_model_without_a_trained_head_is_refused(run, texts):
    model, _ = save_model("model")
    model.bert.save_pretrained("model")
    assert "no weights for 'classifier.bias'" in run("calibrate --model model --data test.jsonl", status=1).err


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: Path("model/config.json").unlink(), "no config.json"),
        (lambda: Path("model/model.safetensors").write_bytes(b"short"), "cannot load model"),
        (lambda: [path.unlink() for path in Path("model").glob("tokenizer*")], "no tokenizer"),
        (lambda: CALIBRATION.write_bytes(CALIBRATION.read_bytes()[:-9]), "damaged"),
        (lambda: Path("model/tokenizer.json").write_text("{}"), "cannot load model"),
        (lambda: edit("config.json", '"hidden_size": 16', '"hidden_size": "x"'), "cannot load model"),
        (lambda: edit("config.json", '"hidden_size": 16', '"hidden_size": 32'), "other shapes than its config.json"),
        (lambda: edit("config.json", '"0": "cat"', '"5": "cat"'), "number the labels from 0"),
        (lambda: CALIBRATION.unlink(), "calibrate first"),
    ],
)
def test_a_broken_folder_is_explained(run, texts, damage, cause):
    damage()
    assert cause in run("predict --model model --data test.jsonl", status=1).err


def test_a_tokenizer_of_another_model_is_named(run, texts):
    edit("tokenizer.json", '"w3": 8', '"w3": 999')
    assert "is its tokenizer the right one?" in run("calibrate --model model --data test.jsonl", status=1).err


def test_text_that_is_not_unicode_is_read_as_in_a_file(run, texts):
    write_jsonl(Path("one.jsonl"), [{"text": "w1 \udcff"}])
    assert run("predict --model model --text", "w1 \udcff").out == run("predict --model model --data one.jsonl").out


def test_flags_for_saved_outputs_are_not_ignored(run, texts):
    assert "not go with --model" in run("calibrate --model model --data test.jsonl --label-names a,b", status=1).err


def test_a_mistyped_folder_is_not_looked_up(run, texts):
    assert "no model folder ./modle" in run("predict --model ./modle --data test.jsonl", status=1).err


def test_a_hub_model_keeps_its_calibration_here(run, texts, monkeypatch, tmp_path):
    from huggingface_hub import constants

    revision = "0" * 40
    repository = tmp_path / "hub" / "models--someone--pets"
    shutil.copytree("model", repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    published = run("predict --model someone/pets --data test.jsonl").out
    assert published == run("predict --model model --data test.jsonl").out
    run("calibrate --model someone/pets --data test.jsonl")
    assert ct.load("someone--pets.conformal.safetensors").n_calibration == 150
    assert run("evaluate --model someone/pets --data calibration.jsonl --json").json["calibration_rows"] == 150
    assert "no folder someone/else" in run("predict --model someone/else --data test.jsonl", status=1).err


def test_a_text_regressor_gets_ellipsoids(run, texts):
    save_model("model", problem_type="regression")
    noise = torch.randn(199, len(LABELS), generator=torch.Generator().manual_seed(0))
    lines = Path("calibration.jsonl").read_text().splitlines()
    targets = (texts.calibration[0] + noise).tolist()
    write_jsonl(Path("rows.jsonl"), [{**json.loads(line), "target": y} for line, y in zip(lines, targets, strict=True)])
    run("calibrate --model model --data rows.jsonl")
    row = run("predict --model model --data test.jsonl").rows[0]
    assert list(row["center"].values()) == pytest.approx(texts.test[0][0].tolist(), abs=1e-4)
    assert 2.5 < row["radius"] < 3.7  # The root of χ²(5)'s 90% point is 3.04.


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_gpu_is_used_and_shares_a_calibration_with_the_cpu(run, texts):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    on_gpu = run("evaluate --model model --data test.jsonl --json").json
    assert torch.cuda.max_memory_allocated() > before
    on_cpu = run("evaluate --model model --data test.jsonl --json --device cpu").json
    assert on_gpu["coverage"] == pytest.approx(on_cpu["coverage"], abs=0.01)

    expected = library_predictor(texts)
    assert ct.load(CALIBRATION).threshold(0.1) == pytest.approx(expected.threshold(0.1), abs=1e-3)
    sizes = expected.predict(texts.test[0]).count().value.tolist()
    rows = run("predict --model model --data test.jsonl --device cuda").rows
    # Rounding differs between devices, which can move a member that lies at the threshold.
    assert sum(row["size"] != size for row, size in zip(rows, sizes, strict=True)) <= 2
