"""`conformal-torch update`, and the drift alarm and `--check` of the other commands."""

import re
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import conformal_torch as ct
from conformal_torch.cli import main, update
from tests.cli import support

FILE = Path("conformal.safetensors")


def table(name, rows, seed, scale=1.0, shift=0.0, ids=True):
    random = np.random.default_rng(seed)
    preds = random.normal(size=(rows, 2)) + np.array([0, shift])
    target = preds + scale * random.normal(size=(rows, 2))
    lines = support.regression_rows(preds, target, np.ones((rows, 2)))
    support.write_csv(Path(name), [{"id": row} | line if ids else line for row, line in enumerate(lines)])
    return preds, target


@pytest.fixture
def calibrated(run):
    table("calibration.csv", 600, 0)
    run("calibrate --data calibration.csv")


def test_an_update_moves_a_split_calibration_as_python_does_and_says_what_changed(run, calibrated):
    online, (preds, target) = ct.OnlinePredictor.continuing(ct.load(FILE)), table("new.csv", 500, 1, scale=2)
    before, counted = online.threshold(), online.update(online.predict(preds), target)
    printed = run("update --data new.csv").out
    assert ct.load(FILE).threshold() == online.threshold() > 1.5 * before
    assert f"from {before:.4g} to {online.threshold():.4g}" in printed and f"{counted.coverage:.1%}" in printed
    table("later.csv", 1000, 2, scale=2)
    assert run("evaluate --data later.csv --json --check --report report.html").json["coverage"] > 0.87
    assert "promises nothing at 0.2" in run("predict --data later.csv --alpha 0.2", status=1).err


@pytest.mark.parametrize("ids", [True, False])
def test_labels_that_arrive_twice_count_once_and_the_file_does_not_grow(run, calibrated, ids):
    table("first.csv", 100, 1, ids=ids)
    run("update --data first.csv")
    stored = FILE.read_bytes()
    assert "unchanged" in run("update --data first.csv").err and FILE.read_bytes() == stored
    lines = Path("first.csv").read_text().splitlines()
    Path("part.csv").write_text("\n".join([lines[0], *lines[:50:-1]]))
    assert run("update --data part.csv --json").json["repeated"] == 50
    table("second.csv", 100, 2, ids=ids)  # Its ids start again.
    assert run("update --data second.csv --json").json["labelled_in_all"] == 200
    assert FILE.stat().st_size == len(stored)


@pytest.mark.parametrize("flags", ["", "--rule online --score running-ellipsoid"])
def test_late_labels_are_judged_against_the_answers_that_were_given(run, flags):
    table("calibration.csv", 600, 0)
    run(f"calibrate --data calibration.csv --alpha 0.2 {flags}")
    missed = []
    for name, scale in ("early", 3), ("middle", 12):
        preds, target = table(f"{name}.csv", 200, scale, scale=scale)
        missed.append(int((~ct.load(FILE).predict(preds).contains(target)).sum()))
        run(f"predict --data {name}.csv -o {name}.jsonl")
        table("between.csv", 300, 10 + scale, scale=2 * scale)
        run("update --data between.csv")
    found = [run(f"update --data {name}.csv --answers {name}.jsonl --json").json for name in ("middle", "early")]
    assert [each["missed"] for each in found] == missed[::-1] and min(missed) > 5


def test_label_sets_keep_working_and_take_tickets_from_a_column(run, logits):
    run("calibrate --data calibration.csv --rule online --group-column site")
    answers, rows = run("predict --data test.csv").rows, support.logit_rows(*logits.test)
    held = [
        set(support.names_of(truth)) in [set(each["labels"]) for each in answer["sets"]]
        for truth, answer in zip(logits.test[1], answers, strict=True)
    ]
    rows[0]["labels"] = "flood"
    support.write_csv(
        Path("new.csv"), [row | {"ticket": answer["ticket"]} for row, answer in zip(rows, answers, strict=True)]
    )
    result = run("update --data new.csv --json")
    assert (result.json["labelled"], result.json["missed"]) == (299, 299 - sum(held[1:])) and "'flood'" in result.err
    assert [each["group"] for each in result.json["thresholds"]] == ["north", "south"]


def test_two_updates_at_once_lose_neither(run, calibrated, monkeypatch):
    table("one.csv", 50, 1)
    table("two.csv", 70, 2)
    other, read, waiting = (
        threading.Thread(target=main, args=[["update", "--data", "two.csv"]]),
        update._read,
        threading.Event(),
    )

    def read_while_the_other_starts(*arguments):
        if not waiting.is_set():
            other.start()
            assert waiting.wait(60)
        return read(*arguments)

    monkeypatch.setattr(update, "_read", read_while_the_other_starts)
    monkeypatch.setattr(update, "say", lambda message: "waiting" in message and waiting.set())
    run("update --data one.csv")
    other.join()
    assert ct.load(FILE).progress().labelled == 120


def test_a_refused_or_interrupted_update_leaves_the_file(run, calibrated, monkeypatch):
    stored = FILE.read_bytes()
    table("new.csv", 50, 1, ids=False)
    lines = Path("new.csv").read_text().splitlines()
    Path("doubled.csv").write_text("\n".join(lines + lines[1:]))
    Path("answers.jsonl").write_text('{"id": "1"}\n')
    for flags, words in [
        ("--data doubled.csv", "sent twice"),
        ("--data calibration.csv", "fitted or calibrated"),
        ("--data new.csv --answers answers.jsonl", "49 rows are not among the answers"),
    ]:
        assert words in run(f"update {flags}", status=1).err

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    run("update --data new.csv", status=130)
    assert FILE.read_bytes() == stored and not list(Path().glob(".*.partial"))


def test_a_rule_without_one_threshold_is_refused(run, logits):
    run("calibrate --data calibration.csv --rule recall")
    assert "cannot be updated" in run("update --data test.csv", status=1).err


def test_check_fails_only_when_the_promise_is_broken_and_the_alarm_names_what_moved(run, calibrated):
    table("same.csv", 400, 1)
    assert "No drift alarm in 400 rows" in run("evaluate --data same.csv --check").out
    table("worse.csv", 400, 2, scale=np.array([1, 2]))
    assert "Moved most: cool (spread of errors" in run("evaluate --data worse.csv --check", status=3).out
    found = [run(f"evaluate --data worse.csv --json --shard-rows {rows}").json for rows in (16, 1000)]
    assert found[0]["broken"] and found[0]["drift"]["alarm_row"] == found[1]["drift"]["alarm_row"] < 200


def test_predict_runs_the_alarm_without_labels(run, calibrated):
    table("same.csv", 400, 1, scale=3)
    assert "No drift alarm in 400 rows" in run("predict --data same.csv").err
    table("moved.csv", 400, 2, shift=2)
    for flags in "", "--shards kept":
        result = run(f"predict --data moved.csv --shard-rows 64 {flags}")
        assert result.err.count("Drift alarm") == 1 and "Moved most: cool (mean output" in result.err
        assert len(result.rows) == 400


@pytest.mark.parametrize("ids", [True, False])
def test_a_row_counts_once_however_it_comes_back_and_cannot_pass_a_check_afterwards(run, ids):
    table("calibration.csv", 600, 0)
    run("calibrate --data calibration.csv --rule online --score ellipsoid")
    table("monday.csv", 200, 1, scale=3, ids=ids)
    table("tuesday.csv", 200, 2, ids=ids)
    run("predict --data monday.csv -o monday.jsonl")
    assert "issued for other outputs" in run("update --data tuesday.csv --answers monday.jsonl", status=1).err
    assert run("update --data monday.csv --answers monday.jsonl --json").json["labelled"] == 200
    Path("rounded.csv").write_text(re.sub(r"(\.\d{3})\d+", r"\1", Path("monday.csv").read_text()))
    run("predict --data monday.csv -o again.jsonl")
    for flags in "rounded.csv --answers monday.jsonl", "monday.csv", "monday.csv --answers again.jsonl":
        assert run(f"update --json --data {flags}").json["repeated"] == 200
    assert "already updated" in run("evaluate --data monday.csv --check", status=3).err


@pytest.mark.parametrize("flags", ["--score ellipsoid", "--rule online --score running-ellipsoid"])
def test_evaluate_judges_rows_with_tickets_against_the_answers_that_they_got(run, flags):
    table("calibration.csv", 600, 0)
    run(f"calibrate --data calibration.csv {flags}")
    parts, covered, sizes = [], [], []
    for seed in 1, 2:
        preds, target = table("new.csv", 200, seed, scale=3 * seed)
        region = ct.load(FILE).predict(preds)
        covered, sizes = covered + region.contains(target).tolist(), sizes + region.log_size().tolist()
        tickets = [answer.get("ticket", "") for answer in run("predict --data new.csv").rows]
        parts.append(pd.read_csv("new.csv").assign(ticket=tickets, id=np.arange(200) + 200 * seed))
        parts[-1].to_csv("new.csv", index=False)
        run("update --data new.csv")
    pd.concat(parts).to_csv("both.csv", index=False)
    for more in "--shard-rows 64 --shards kept", "--report report.html":
        found = run(f"evaluate --data both.csv --check --json {more}", status=3).json
        assert (found["coverage"], found["size"]["mean_log"]) == pytest.approx((np.mean(covered), np.mean(sizes)))
        assert found["issued_rows"] == 400 and "already updated" not in str(found["warnings"])
    for text in run("evaluate --data both.csv").out, Path("report.html").read_text():
        assert "400 rows are judged against the answers that they were issued" in text


def test_evaluate_ignores_tickets_of_another_calibration_or_of_a_help_desk(run, logits):
    run("calibrate --data calibration.csv --rule online")
    tickets = [answer["ticket"] for answer in run("predict --data test.csv").rows]
    pd.read_csv("test.csv", keep_default_na=False).assign(ticket=tickets).to_csv("answered.csv", index=False)
    pd.read_csv("test.csv", keep_default_na=False).assign(ticket="HD-7").to_csv("desk.csv", index=False)
    found = run("evaluate --data answered.csv --json --non-empty --report report.html").json
    assert found == run("evaluate --data test.csv --json --non-empty").json | {
        "issued_rows": 300,
        "data": "answered.csv",
    }
    run("calibrate --data calibration.csv --alpha 0.3")
    expected = run("evaluate --data test.csv --json").json["coverage"]
    for name in "answered.csv", "desk.csv":
        found = run(f"evaluate --data {name} --json").json
        assert (found["coverage"], found["issued_rows"]) == (expected, 0)
