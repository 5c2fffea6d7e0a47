"""The review queue, and what spreadsheets need of every answer."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow.parquet as pq
import pytest

from conformal_torch.io import xlsx_writer
from conformal_torch.io.own_output import is_own_output
from conformal_torch.io.tables import open_table
from tests.cli.support import LABELS, labelled_logits, logit_rows, regression, regression_rows, write_csv, write_jsonl
from tests.cli.test_output import FORMULAS, read_csv

QUEUE = ["id", "decision", "priority", "best_guess", "check"]


def read_xlsx(path):
    names, *rows = openpyxl.load_workbook(path).active.values
    return [{name: "" if cell is None else cell for name, cell in zip(names, row, strict=True)} for row in rows]


def labels_in(cell):
    return cell.split("; ") if cell else []


@pytest.fixture
def sharp(run, tmp_path):
    """calibration.csv and new.csv, from a model that is sure of some rows. Gives the new rows' logits."""
    for seed, (name, rows) in enumerate({"calibration": 600, "new": 60}.items()):
        logits = 3 * labelled_logits(rows, seed)[0]
        labels = np.random.default_rng(seed + 10).logistic(logits) > 0
        write_csv(tmp_path / f"{name}.csv", logit_rows(logits, labels))
    return logits


def test_a_selective_queue_says_what_the_answers_say(run, sharp):
    run("calibrate --data calibration.csv --score interaction --rule selective --confidence 0.8 --deferred-alpha 0.05")
    answers = run("predict --data new.csv").rows
    accepted = sum(answer["accepted"] for answer in answers)
    assert 10 < accepted < 50
    for name, read in (("queue.csv", read_csv), ("queue.xlsx", read_xlsx)):
        said = run(f"predict --data new.csv --keep site,id --shard-rows 16 -o {name}").err
        assert f"accepted {accepted}, and left {60 - accepted} for review" in said
        for line, answer, logits, given in zip(read(name), answers, sharp, read_csv("new.csv"), strict=True):
            assert list(line) == [*QUEUE, "site", "input_id"]
            assert (line["id"], line["input_id"], line["site"]) == (given["id"], given["id"], given["site"])
            likeliest = [LABELS[label] for label in np.argsort(-logits)]
            undecided = set(answer["possible"]) - set(answer["certain"])
            assert labels_in(line["best_guess"]) == likeliest[: (logits > 0).sum()]
            assert labels_in(line["check"]) == [label for label in likeliest if label in undecided]
            doubt = round(100 * (1 - np.prod(1 / (1 + np.exp(-abs(logits))))))
            assert (line["decision"], int(line["priority"])) == (
                ("accept", 0) if answer["accepted"] else ("review", doubt)
            )
    text = run("predict --data new.csv --format text").out
    assert text.count("Decision    review") == text.count("Possible") == 60 - accepted and "credibility" not in text


def test_a_precision_queue_has_the_labels_to_check(run, sharp):
    run("calibrate --data calibration.csv --score interaction --rule precision --recall-alpha 0.01")
    run("predict --data new.csv -o queue.csv")
    lines = read_csv("queue.csv")
    for line, answer in zip(lines, run("predict --data new.csv").rows, strict=True):
        assert set(labels_in(line["check"])) == set(answer["check"])
        assert set(labels_in(line["best_guess"])) - set(answer["check"]) == set(answer["yes"])
        assert line["decision"] == ("review" if answer["check"] else "accept")
    assert {line["decision"] for line in lines} == {"accept", "review"}


@pytest.mark.parametrize("method", ["--score interaction", "--rule recall", "--rule binary-relevance"])
def test_a_rule_that_accepts_nothing_has_a_queue_on_request(run, sharp, method):
    run(f"calibrate --data calibration.csv {method}")
    result = run("predict --data new.csv --queue")
    lines = list(csv.DictReader(result.out.splitlines()))
    assert list(lines[0]) == QUEUE and {line["decision"] for line in lines} == {"review"}
    assert "--rule selective" in result.err and not re.search(r"[\[{]|\d{5}", result.out)
    for line, answer in zip(lines, run("predict --data new.csv").rows, strict=True):
        assert set(labels_in(line["check"])) == set(answer.get("labels", answer.get("possible"))) ^ set(
            answer.get("certain", ())
        )


@pytest.mark.parametrize("score", ["", "--score learned --parents parents.json"])
def test_the_default_score_and_parents_get_a_queue(run, sharp, score):
    Path("parents.json").write_text('{"cat": "pet", "dog": "pet"}')
    run(f"calibrate --data calibration.csv --rule selective --alpha 0.2 {score}")
    run("predict --data new.csv -o queue.csv")
    lines = read_csv("queue.csv")
    assert {line["decision"] for line in lines} == {"accept", "review"}
    guessed = {label for line in lines for label in labels_in(line["best_guess"])}
    assert guessed == ({"pet", *LABELS[2:]} if score else set(LABELS))


def test_label_groups_have_flags(run, sharp):
    calibrate = "calibrate --data calibration.csv --rule recall --alpha 0.3 --label-groups"
    for score in ("", "--score interaction"):
        run(calibrate, "pets=cat, dog;fish", "--label-alphas", "fish=0.05", *score.split())
        shares = run("evaluate --data new.csv --json").json["side_shares"]
        assert {each["name"]: each["promised"] for each in shares} == {"recall_of_pets": 0.7, "recall_of_fish": 0.95}
    assert "unknown label 'bird'" in run(calibrate, "birds=bird, small", "--start-over", status=1).err
    run(calibrate, '{"birds": ["bird, small"]}', "--label-alphas", "birds=0.1")


def test_ranges_are_short_and_rounded_outwards(run, tmp_path):
    (preds, target, features), offset = regression(60, 0), np.array([4e6, 0])
    write_csv(tmp_path / "all.csv", regression_rows(preds + offset, target + offset, features))
    run("calibrate --data all.csv --score ellipsoid")
    run("predict --data all.csv -o out.xlsx")
    for line, row in zip(read_xlsx("out.xlsx"), run("predict --data all.csv").rows, strict=True):
        for name in ("heat", "cool"):
            assert 0 <= row["lower"][name] - line[f"lower_{name}"] < 0.001
            assert 0 <= line[f"upper_{name}"] - row["upper"][name] < 0.001
            assert line[f"center_{name}"] == round(row["center"][name], 3)


def test_ids_and_kept_texts_survive_every_format(run, tmp_path):
    ids = [*FORMULAS, "0704.0010", "007", "12345678901234567890", "1e5", "#N/A", "TRUE", "a\x1bb", "_x0041_", "é"]
    rows = [{"id": name, "=note": name, "logit_a": 9, "logit_b": -9, "labels": ["a"]} for name in ids]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    run("calibrate --data rows.jsonl --rule recall")
    for name in ("out.jsonl", "out.parquet", "out.xlsx", "out.csv"):
        said = run(f"predict --data rows.jsonl --keep =note --shard-rows 8 -o {name}").err
        mark = "'" * (name == "out.csv")
        with open_table(name) as table:
            (batch,) = table.batches()
            expected = [mark + each if each in FORMULAS else each for each in ids]
            assert batch.ids() == batch.texts([f"{mark}=note"]) == expected
        assert ("5 ids begin like a formula" in said) == bool(mark)
    assert {row[0].data_type for row in openpyxl.load_workbook("out.xlsx").active.iter_rows()} == {"s"}
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")  # For the one id in the last shard.


def test_a_queue_keeps_to_the_limits_of_a_spreadsheet(run, sharp, monkeypatch):
    run("calibrate --data calibration.csv --rule recall")
    write_jsonl(Path("long.jsonl"), [row | {"note": "😀" * 20_000} for row in read_csv("new.csv")[:5]])
    monkeypatch.setattr(xlsx_writer, "MOST_ROWS", 3)
    assert "over 3 sheets" in run("predict --data long.jsonl --keep note -o out.xlsx").err
    assert "5 cells were too long" in run("predict --data long.jsonl --keep note --queue -o out.csv").err
    sheets = pd.read_excel("out.xlsx", sheet_name=None)
    assert [sheet["id"].tolist() for sheet in sheets.values()] == [["r0", "r1"], ["r2", "r3"], ["r4"]]
    for note in (sheets["Queue"]["note"][0], read_csv("out.csv")[0]["note"]):
        assert 32_000 < len(note.encode("utf-16-le")) // 2 <= 32_767 and note.endswith("too long for a cell]")
    run("predict --data long.jsonl --keep note -o out.csv")
    assert read_csv("out.csv")[0]["note"] == "😀" * 20_000


def test_a_csv_shows_the_best_few_in_words_and_never_a_part_of_sets(run, logits):
    run("calibrate --data calibration.csv --score interaction")
    run("predict --data test.csv -o out.csv")
    assert not Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    for line, row in zip(read_csv("out.csv"), run("predict --data test.csv").rows, strict=True):
        shown = [[] if each == "(no labels)" else each.split(" + ") for each in line["best_sets"].split(" | ") if each]
        assert line["sets"] == "" and shown == [member["labels"] for member in row["sets"][:5]]
        assert line["complete"] == str(row["size"] <= 5)


def test_a_shared_covariance_is_written_once_and_others_in_each_row(run, tmp_path):
    write_csv(tmp_path / "all.csv", regression_rows(*regression(60, 0)))
    for score, written in (("ellipsoid", 1), ("predicted-ellipsoid --covariance-form std", 60)):
        run(f"calibrate --data all.csv --calibration {written}.safetensors --score {score}")
        predict = f"predict --data all.csv --calibration {written}.safetensors --shard-rows 59"
        run(f"{predict} -o out.csv")
        cells = pd.read_csv("out.csv")["covariance"]
        assert cells.count() == written
        assert list(map(json.loads, cells.ffill())) == [row["covariance"] for row in run(predict).rows]


def test_a_shared_covariance_that_no_cell_holds_is_left_out(run, tmp_path):
    target = np.random.default_rng(0).normal(size=(200, 50)).tolist()
    write_jsonl(tmp_path / "all.jsonl", [{"preds": [0] * 50, "target": row} for row in target])
    run("calibrate --data all.jsonl --score ellipsoid")
    assert "too large for a cell" in run("predict --data all.jsonl -o out.csv").err
    assert {line["covariance"] for line in read_csv("out.csv")} == {""}


def test_stored_shards_give_the_same_files(run, sharp):
    run("calibrate --data calibration.csv --score interaction --rule selective")
    for suffix, read in (("parquet", pq.read_table), ("xlsx", read_xlsx)):
        run(f"predict --data new.csv --keep site -o plain.{suffix}")
        run(f"predict --data new.csv --keep site -o sharded.{suffix} --shards work --shard-rows 16")
        assert read(f"plain.{suffix}") == read(f"sharded.{suffix}")


@pytest.mark.parametrize("method", ["--score interaction", "--rule recall", "--rule precision", "--score box"])
def test_answers_are_told_from_data_and_from_a_persons_work(run, sharp, method):
    data = write_csv(Path("all.csv"), regression_rows(*regression(60, 0))) if "box" in method else "new.csv"
    run(f"calibrate --data {data if 'box' in method else 'calibration.csv'} {method}")
    for output in ("a.jsonl", "a.csv.gz", "a.parquet", "a.txt", "a.xlsx", "a.csv --queue"):
        run(f"predict --data {data} -o {output}")
        assert is_own_output(Path(output.split()[0]))
    pd.read_csv("a.csv").to_csv("a.csv", index=False)
    pd.read_parquet("a.parquet").to_parquet("a.parquet")
    openpyxl.load_workbook("a.xlsx").save("a.xlsx")
    write_jsonl(Path("a.jsonl"), read_csv(data))
    Path("a.txt").write_text("Notes\n  Set up the review\n")
    for name in ("a.csv", "a.parquet", "a.xlsx", "a.jsonl", "a.txt", data, "conformal.safetensors"):
        assert not is_own_output(Path(name)), name
    assert "left alone" in run(f"predict --data {data} -o a.xlsx", status=1).err
    run(f"predict --data {data} -o a.xlsx --force")


def test_a_csv_queue_that_was_edited_as_text_is_not_replaced(run, sharp):
    run("calibrate --data calibration.csv --rule selective")
    for _ in range(2):
        run("predict --data new.csv -o queue.csv")
    edited = Path("queue.csv").read_text().replace('"review"', '"done"')
    Path("queue.csv").write_text(edited)
    assert "--force" in run("predict --data new.csv -o queue.csv", status=1).err
    assert Path("queue.csv").read_text() == edited
