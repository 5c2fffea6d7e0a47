"""`ct.pipeline` answers as the command does, and the command answers a pipe line by line."""

import io
import json
import os
import queue
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import conformal_torch as ct
from conformal_torch.cli import main
from conformal_torch.models.regressor import Perceptron
from conformal_torch.weights import record_weights
from tests.cli.support import save_model, write_csv, write_jsonl
from tests.named_rows import NAMED_ROWS

TEXTS = ["w1 w2 w3", " w4\r\nw5 ", "w9"]


def rounded(answers):
    """Batches of other sizes differ in the last digits."""
    return json.loads(json.dumps(answers, allow_nan=False), parse_float=lambda text: pytest.approx(float(text), 1e-4))


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize(
    ("calibrating", "flags", "options"),
    [
        ("--alpha 0.3", "", {}),
        ("", "--alpha 0.5 --limit 2 --explain --non-empty", dict(alpha=0.5, limit=2, explain=True, non_empty=True)),  # noqa: C408
        ("--rule recall", "", {}),
        ("--rule selective --alpha 0.7", "", {}),
        ("--rule precision --alpha 0.3", "", {}),
    ],
)
def test_texts_get_the_commands_answers(run, texts, calibrating, flags, options):
    run(f"calibrate --model model --data calibration.jsonl {calibrating}")
    expected = run(f"predict --model model {flags}", *(word for text in TEXTS for word in ("--text", text))).rows
    answer = ct.pipeline(Path("model"), **options)
    assert answer(TEXTS) == answer(pd.Series(TEXTS)) == answer(iter(TEXTS)) == expected
    assert answer(TEXTS[0]) == rounded(expected[0])
    assert answer([]) == []


def test_dicts_and_frames_are_read_as_lines_of_a_file(run, texts):
    for path in map(Path, ("calibration.jsonl", "test.jsonl")):
        write_jsonl(path, rows := [{**row, "site": ["North", "South"][at % 2]} for at, row in enumerate(lines(path))])
    run("calibrate --model model --group-column site --data calibration.jsonl")
    expected, answer = rounded(run("predict --model model --data test.jsonl").rows), ct.pipeline("model")
    assert answer(rows) == answer(pd.DataFrame(rows).set_index("id")) == expected
    assert answer(rows[1]) == expected[1]
    assert answer(rows[1]["text"], group="south") == expected[1] | {"id": "1"}
    assert answer({"Text": rows[1]["text"]}, group="south") == expected[1] | {"id": "1"}
    with pytest.raises(ValueError, match="say which one with group="):
        answer("w1")


def test_an_updated_calibration_answers_with_tickets(run, texts):
    run("calibrate --model model --data calibration.jsonl --rule online")
    found, (expected,) = ct.pipeline("model")("w1"), run("predict --model model --text w1").rows
    assert found.pop("ticket") != expected.pop("ticket")
    assert found == expected


def test_threads_get_their_own_answers(texts):
    answer, inputs = ct.pipeline("model"), [row["text"] for row in lines("test.jsonl")[:40]]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(answer, inputs)) == list(map(answer, inputs))


def test_bad_input_and_another_model_are_refused(texts):
    answer = ct.pipeline("model")
    for inputs, cause in (
        (["w1", " "], "text 2 is empty"),
        (["w1", None], "row 2 is None"),
        (b"w1", "not bytes"),
        (None, "not NoneType"),
        ({"body": "w1"}, "no column 'text'"),
        ([{"text": "w1"}, {"text": ""}], "row 2"),
    ):
        with pytest.raises(ValueError, match=cause):
            answer(inputs)
    with pytest.raises(ValueError, match="calibrated without groups"):
        answer("w1", group="north")
    for option in "alpha", "limit", "batch_size":
        with pytest.raises(ValueError, match=option):
            ct.pipeline("model", **{option: 0})
    save_model("model", seed=1)
    with pytest.raises(ct.StaleCalibrationError, match="allow_stale=True"):
        ct.pipeline("model")
    with pytest.warns(ct.ConformalWarning, match="stale"):
        assert ct.pipeline("model", allow_stale=True)("w1")["id"] == "1"


def test_the_pages_server_answers_and_names_bad_input(texts):
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text(encoding="utf-8")
    (recipe,) = re.findall(r"```python\n(# app\.py.*?)```", page, re.DOTALL)
    exec(recipe.replace("runs/text/model", "model"), names := {"__name__": "app"})
    client, answer = names["app"].test_client(), ct.pipeline("model")
    for body in "w1 w2", {"id": "a", "text": "w3"}, ["w4", "w5"]:
        assert client.post("/predict", json=body).json == answer(body)
    for body, cause in ("", "empty"), (7, "not int"), ([{"text": ["w1"]}], "row 1"):
        refusal = client.post("/predict", json=body)
        assert refusal.status_code == 422 and cause in refusal.json["error"]


@pytest.fixture
def regressor(run):
    """A folder as a training exports it, rows.csv with one gap, and the model's inputs and outputs."""
    torch.manual_seed(0)
    model, x = Perceptron(["a", "b", "c"], ["heat", "cool"], [8]).requires_grad_(False), torch.randn(200, 3).double()
    model.feature_scale += 1
    x[0, 1] = torch.nan
    Path("model").mkdir()
    model.export(Path("model"))
    table = torch.cat([x, model(x) + torch.randn(200, 2)], dim=1).numpy()
    pd.DataFrame(table, columns=["a", "b", "c", "heat", "cool"]).iloc[:, ::-1].to_csv("rows.csv", index=False)
    return model, x


@pytest.mark.parametrize("score", ["ellipsoid", "normalized-box"])
def test_an_exported_regressor_is_run_on_columns_by_name(run, regressor, score):
    model, x = regressor
    run(f"calibrate --model model --data rows.csv --score {score}")
    lower, _ = ct.load("model").predict(model(x), features=model.standardize(x)).bounds()
    found = run("predict --model model --data rows.csv").rows
    np.testing.assert_allclose([list(row["lower"].values()) for row in found], lower, atol=1e-5)
    assert 0.8 < run("evaluate --model model --data rows.csv --json").json["coverage"] < 0.97

    answer, expected = ct.pipeline("model"), rounded(found)
    assert answer(pd.read_csv("rows.csv")) == answer(x) == answer(x.tolist()) == expected
    first = {"c": x[0, 2], "b": None, "a": np.float64(x[0, 0])}
    assert answer(first) == answer(x[0].numpy()) == answer(pd.read_csv("rows.csv").iloc[0]) == expected[0]


def test_named_rows_are_read_by_name(run, regressor):
    run("calibrate --model model --data rows.csv --score ellipsoid")
    answer, frame = ct.pipeline("model"), pd.read_csv("rows.csv")[["c", "b", "a"]].head(3)
    expected = answer(regressor[1][:3])
    for name, make in NAMED_ROWS.items():
        assert answer(rows := make(frame)) == expected, name
        assert answer(rows[0]) == rounded(expected[0]), name
    assert answer(pa.table(frame)) == answer(frame.to_records(index=False)) == expected
    frame.index = ["x", "y", "z"]
    assert answer(frame.itertuples()) == answer(row for _, row in frame.iterrows()) == answer(frame)
    with pytest.raises(ValueError, match="row 2 has no names"):
        answer([frame.iloc[0], [1.0, 2.0, 3.0]])


def test_one_named_row_is_not_taken_for_several_texts(texts):
    answer, frame = ct.pipeline("model"), pd.DataFrame({"id": ["w7"], "text": ["w1 w2"]})
    assert answer(frame.iloc[0]) == answer(next(frame.itertuples())) == answer(frame)[0]


def test_an_earlier_export_without_names_reads_its_splits_and_raw_rows(run, regressor):
    model, x = regressor
    preds, features = model(x), model.standardize(x)
    target = torch.tensor(pd.read_csv("rows.csv")[["heat", "cool"]].to_numpy())
    score = ct.CopulaScore(normalized=True).fit(preds=preds[:99], target=target[:99], features=features[:99])
    predictor = ct.ConformalPredictor(score).calibrate(preds[99:], target[99:], features=features[99:])
    predictor.output_names = ["heat", "cool"]
    record_weights(predictor, model).save("model/conformal.safetensors")
    columns = ["pred_heat", "pred_cool", "feature_a", "feature_b", "feature_c"]
    split = pd.DataFrame(torch.cat([preds, features], dim=1).numpy(), columns=columns)
    split.iloc[:, ::-1].to_csv("split.csv", index=False)
    expected = predictor.predict(preds, features=features).bounds()[0]
    for flags in "--calibration model --data split.csv", "--model model --data rows.csv":
        found = [list(row["lower"].values()) for row in run(f"predict {flags}").rows]
        np.testing.assert_allclose(found, expected, atol=1e-4)
    split.set_axis([*columns[:2], "a", "b", "c"], axis=1).to_csv("raw.csv", index=False)
    assert "no column" in run("predict --calibration model --data raw.csv", status=1).err


def test_a_regressors_bad_input_is_named(run, regressor):
    run("calibrate --model model --data rows.csv --score ellipsoid")
    answer = ct.pipeline("model")
    for inputs, cause in (
        ({"a": 1, "b": 2}, "no column 'c'"),
        ({"a": 1, "b": "warm", "c": 3}, "'warm'"),
        ([[1, 2, 3], [1, 1e300, 3]], "row 2: the model's outputs are not finite"),
        ([1, 2], "takes 3 features"),
        ("a text", "reads no text"),
    ):
        with pytest.raises(ValueError, match=cause):
            answer(inputs)
    assert "reads no text" in run("predict --model model --text w1", status=1).err
    regressor[0].target_median += 1
    regressor[0].export(Path("model"))
    assert "stale" in run("predict --model model --data rows.csv", status=1).err
    Path("model/model.safetensors").write_bytes(b"short")
    assert "cannot load the regressor" in run("predict --model model --data rows.csv", status=1).err


@pytest.mark.parametrize(
    ("truth", "field"),
    [
        (lambda row: {"target": row / 7}, "center"),
        (lambda row: {"score": row / 7}, "center"),
        (lambda row: {"labels": "score" * (row % 2)}, "sets"),
    ],
)
def test_one_output_of_no_stated_kind_follows_the_table(run, truth, field):
    save_model("model", labels=["score"], problem_type=None)
    write_csv("rows.csv", [{"text": f"w{row * 7 % 40}", **truth(row * 17 % 40)} for row in range(40)])
    run("calibrate --model model --data rows.csv")
    assert field in ct.pipeline("model")("w1")


@pytest.mark.parametrize(
    ("header", "line", "file_format"),
    [("", '{{"text": "w{}"}}\n', "jsonl"), ("text\n", "w{}\n", "csv"), ("text\n", "w{}\n", "text")],
)
def test_each_line_of_a_pipe_is_answered_before_the_next_is_sent(texts, monkeypatch, header, line, file_format):
    flushed, late = queue.Queue(), []

    class Output(io.StringIO):
        def flush(self):
            flushed.put(self.getvalue())

    def ask(pipe):
        with open(pipe, "w", buffering=1) as questions:
            for number in 1, 2, 3:
                questions.write(header * (number == 1) + line.format(number))
                try:
                    while not re.search(rf'^({{"id": )?"?{number}[",:]', flushed.get(timeout=30), re.MULTILINE):
                        pass
                except queue.Empty:
                    return late.append(number)

    read_end, write_end = os.pipe()
    asker = threading.Thread(target=ask, args=[write_end])
    with open(read_end) as stdin, monkeypatch.context() as patched:
        patched.setattr(sys, "stdin", stdin)
        patched.setattr(sys, "stdout", Output())
        asker.start()
        assert main(["predict", "--model", "model", "--data", "-", "--format", file_format]) == 0
    asker.join()
    assert late == []
