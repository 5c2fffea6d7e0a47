"""The command on saved logits and probabilities."""

import io
import itertools
import math
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import conformal_torch as ct
from tests.cli.support import LABELS, labelled_logits, logit_rows, names_of, write_csv, write_jsonl

CALIBRATE = "calibrate --train train.csv --data calibration.csv"
COMBINATIONS = np.array(list(itertools.product([False, True], repeat=len(LABELS))))


def scores_by_hand(logits, labels, train_labels):
    never_together = np.triu(train_labels.T.astype(int) @ train_labels == 0)
    penalty = np.einsum("ri,ij,rj->r", labels.astype(float), never_together, labels)
    return np.logaddexp(0, np.where(labels, -logits, logits)).sum(axis=1) + 2 * penalty


def sets_by_hand(logits, alpha):
    """For each test row, its members and their p-values, best first."""
    calibration = scores_by_hand(*logits.calibration, logits.train[1])
    for row in logits.test[0]:
        scores = scores_by_hand(row, COMBINATIONS, logits.train[1])
        p_values = (1 + (calibration >= scores[:, None]).sum(axis=1)) / (len(calibration) + 1)
        yield [(names_of(COMBINATIONS[at]), p_values[at]) for at in scores.argsort() if p_values[at] > alpha]


@pytest.mark.parametrize(("alpha", "limit"), [(0.1, 100), (0.05, 3), (0.8, 100)])
def test_predicted_rows_equal_brute_force(run, logits, alpha, limit):
    run(CALIBRATE)
    result = run(f"predict --data test.csv --alpha {alpha} --limit {limit}")
    rows = result.rows
    partly_listed = sum(row["size"] > limit for row in rows)
    assert (f"{partly_listed} of them had more combinations than the {limit} listed" in result.err) == (limit == 3)
    for row, members in zip(rows, sets_by_hand(logits, alpha), strict=True):
        assert [(each["labels"], each["p_value"]) for each in row["sets"]] == members[:limit]
        assert (row["size"], row["size_exact"], row["complete"]) == (len(members), True, len(members) <= limit)
        assert row["possible"] == [name for name in LABELS if any(name in labels for labels, _ in members)]
        assert row["certain"] == [name for name in row["possible"] if all(name in labels for labels, _ in members)]
        assert not row["cut_short"]


def test_evaluation_equals_brute_force(run, logits):
    run(CALIBRATE)
    found = run("evaluate --data test.csv --json --group-column site --shard-rows 64").json
    members = [[labels for labels, _ in row] for row in sets_by_hand(logits, 0.1)]
    truth = logits.test[1]
    covered = np.array([names_of(marks) in row for marks, row in zip(truth, members, strict=True)])
    sizes = np.array([len(row) for row in members])

    assert (found["rows"], found["calibration_rows"], found["coverage"]) == (300, 199, covered.mean())
    assert found["size"]["mean"] == pytest.approx(sizes.mean())
    assert found["size"]["median"] == np.quantile(sizes, 0.5, method="inverted_cdf")
    assert found["size"]["percentile_90"] == np.quantile(sizes, 0.9, method="inverted_cdf")
    assert {each["name"]: each["coverage"] for each in found["by_label"]} == {
        name: covered[truth[:, label]].mean() for label, name in enumerate(LABELS)
    }
    assert {each["name"]: each["coverage"] for each in found["by_group"]}["south"] == covered[::3].mean()
    assert sum(each["rows"] for each in found["by_size"]) == 300
    assert {each["alpha"]: each["coverage"] for each in found["levels"]}[0.1] == covered.mean()
    assert (found["below_level"], found["warnings"]) == (False, [])
    assert f"{covered.mean():.1%} (95% interval" in run("evaluate --data test.csv").out


def test_shifted_data_is_warned_of(run, logits, tmp_path):
    run(CALIBRATE)
    write_csv(tmp_path / "shifted.csv", logit_rows(logits.test[0], logits.test[1][::-1]))
    result = run("evaluate --data shifted.csv --json")
    assert result.json["below_level"]
    assert "shifted" in result.err


def test_coverage_just_under_the_range_of_chance_is_not_called_fine(run, tmp_path):
    rows = [{"logit_a": 1 + number / 1000, "labels": "a"} for number in range(199)]
    run("calibrate --data", write_jsonl(tmp_path / "calibration.jsonl", rows))
    least = stats.betabinom(300, 180, 20).ppf(0.025)
    rows = [
        {"logit_a": 5 if number < least - 1 else -5, "labels": "a"}
        for number in np.random.default_rng(0).permutation(300)
    ]
    assert "low, perhaps by chance" in run("evaluate --data", write_jsonl(tmp_path / "test.jsonl", rows)).out


def test_explanations_have_confidence_and_exclusions(run, logits):
    run(CALIBRATE)
    rows = run("predict --data test.csv --explain").rows
    for row, ranking in zip(rows, sets_by_hand(logits, 0), strict=True):
        assert (row["credibility"], row["confidence"]) == (ranking[0][1], 1 - ranking[1][1])
        assert not any({*pair} <= {*each["labels"]} for pair in row["exclusions"] for each in row["sets"])
    assert any(row["exclusions"] for row in rows)
    assert "Not both" in run("predict --data test.csv --format text").out


def test_every_format_and_layout_gives_the_same_rows(run, logits, tmp_path, monkeypatch):
    run(CALIBRATE)
    table = pd.read_csv("test.csv", keep_default_na=False).head(40).round(6)
    table.to_csv("clean.csv", index=False)
    expected = run("predict --data clean.csv").out
    table.to_csv("european.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n")
    table.to_csv("test.tsv.gz", index=False, sep="\t")
    table.to_json("test.jsonl", orient="records", lines=True)
    table.to_parquet("test.parquet")
    table.to_excel("test.xlsx", index=False)
    table[table.columns[::-1]].rename(columns=str.upper).to_csv("reversed.csv", index=False)
    table.rename(columns=lambda name: name.replace("logit_", "") + "_logit" * ("logit" in name)).to_csv("ends.csv")
    values = table.filter(like="logit_").to_numpy().tolist()
    write_jsonl(tmp_path / "lists.jsonl", [{"id": f"r{at}", "logits": row} for at, row in enumerate(values)])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(Path("clean.csv").read_bytes()))))

    names = "european.csv test.tsv.gz test.jsonl test.parquet test.xlsx reversed.csv ends.csv lists.jsonl -"
    for name in names.split():
        assert run(f"predict --data {name}").out == expected, name
    assert run("predict --data clean.csv --shard-rows 8").out == expected


def test_a_list_column_takes_label_names(run, logits, tmp_path):
    run("calibrate --data calibration.csv")
    expected = run("predict --data test.csv").out
    rows = zip(*(array.tolist() for array in logits.calibration), strict=True)
    write_jsonl(tmp_path / "lists.jsonl", [{"logits": row, "labels": names_of(marks)} for row, marks in rows])
    Path("names.txt").write_text("\n".join(LABELS))
    assert "--label-names" in run("calibrate --data lists.jsonl --start-over", status=1).err
    run("calibrate --data lists.jsonl --label-names names.txt --start-over")
    assert run("predict --data test.csv").out == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no file names.txt"),
        (b"\n", "holds no names"),
        (b"caf\xe9", "--encoding"),
        (b"a,b,c,d,e", "for 'a,b,c,d,e'"),
    ],
)
def test_a_bad_file_of_label_names_is_explained(run, tmp_path, content, cause):
    write_jsonl(tmp_path / "lists.jsonl", [{"logits": [0] * 5, "labels": []}])
    if content is not None:
        Path("names.txt").write_bytes(content)
    assert cause in run("calibrate --data lists.jsonl --label-names names.txt", status=1).err


def test_a_table_without_any_label_is_asked_about(run, logits, tmp_path):
    run(CALIBRATE)
    write_csv(tmp_path / "blank.csv", logit_rows(logits.test[0], np.zeros_like(logits.test[1])))
    for command in ("evaluate", "calibrate"):
        assert "300 of 300 rows have no label" in run(f"{command} --data blank.csv", status=1).err
        assert run(f"{command} --data blank.csv --empty-labels none").err.count("name it with --label-column") == 1
    assert "no row of blank.csv has a label" in run("calibrate --train blank.csv --data test.csv", status=1).err


def test_named_columns_are_remembered(run, logits, tmp_path):
    for name in ("calibration", "test"):
        rows = logit_rows(*getattr(logits, name), prefix="score:")
        write_csv(
            tmp_path / f"own_{name}.csv", [{"Key": row.pop("id"), "Tags": row.pop("labels"), **row} for row in rows]
        )
    assert "--logits, --probabilities or --predictions" in run("calibrate --data own_test.csv", status=1).err
    run("calibrate --data own_calibration.csv --logits score:* --label-column tags --id-column key")
    own = run("predict --data own_test.csv").out, run("evaluate --data own_test.csv").out
    run("calibrate --data calibration.csv")
    assert own == (run("predict --data test.csv").out, run("evaluate --data test.csv").out)


def test_probabilities_equal_logits_and_are_never_confused_with_them(run, logits, tmp_path):
    for name in ("calibration", "test"):
        values, labels = getattr(logits, name)
        write_csv(tmp_path / f"{name}_p.csv", logit_rows(1 / (1 + np.exp(-values)), labels, prefix="prob_"))
    run(CALIBRATE)
    expected = run("predict --data test.csv").out
    assert "is for logits, but test_p.csv holds probabilities" in run("predict --data test_p.csv", status=1).err

    run("calibrate --train train.csv --data calibration_p.csv")
    assert run("predict --data test_p.csv").out == expected
    error = run("predict --data test.csv --probabilities logit_*", status=1).err
    assert "test.csv, line 2: the probability of" in error
    assert "outside [0, 1]" in error


def test_other_labels_in_a_table_are_refused(run, logits):
    run(CALIBRATE)
    Path("other.csv").write_text(Path("test.csv").read_text().replace("logit_dog", "logit_owl"))
    assert "lacks 'dog' and adds 'owl'" in run("predict --data other.csv", status=1).err
    pd.read_csv("test.csv").assign(logit_owl=0.0).to_csv("more.csv")
    assert "it adds 'owl'" in run("predict --data more.csv", status=1).err


def save_with_marks(logits, prefix, without=()):
    table = pd.DataFrame(logits.calibration[0], columns=[f"logit_{name}" for name in LABELS])
    table[[prefix + name for name in LABELS]] = logits.calibration[1].astype(int)
    table.assign(pred_cat=1).drop(columns=list(without)).to_csv("marks.csv")


@pytest.mark.parametrize("prefix", ["", "label_", "target_", "true_"])
def test_true_labels_in_columns_of_their_own(run, logits, prefix):
    run("calibrate --train calibration.csv --data test.csv")
    expected = run("evaluate --data calibration.csv").out
    save_with_marks(logits, prefix)
    assert "warning" not in run("calibrate --train marks.csv --data test.csv").err
    assert run("evaluate --data marks.csv").out == expected


@pytest.mark.parametrize(
    ("prefix", "without", "status", "cause"),
    [
        ("", "logit_dog", 0, "warning: marks.csv also has zeros and ones in 'dog', but"),
        ("label_", "logit_dog", 1, "'label_dog' is for the unknown label"),
        ("", "dog", 1, "has no column 'dog'"),
        ("label_", "label_dog", 1, "marks.csv has no 0/1 column for 'dog'"),
    ],
)
def test_a_label_never_drops_out_silently(run, logits, prefix, without, status, cause):
    save_with_marks(logits, prefix, [without])
    assert cause in run("calibrate --data marks.csv", status=status).err


def test_numbered_columns_go_by_their_number(run, tmp_path):
    values = np.random.default_rng(0).normal(size=(20, 12))
    rows = [
        {"labels": (row > 0).tolist(), **{f"logit_{at}": row[at] for at in sorted(range(12), key=str)}}
        for row in values
    ]
    write_jsonl(tmp_path / "sorted.jsonl", rows)
    run("calibrate --data sorted.jsonl")
    by_hand = np.sort(np.logaddexp(0, -np.abs(values)).sum(axis=1))[18]
    assert ct.load("conformal.safetensors").threshold(0.1) == pytest.approx(by_hand)


@pytest.mark.parametrize("rule", ["sets", "binary-relevance"])
def test_the_size_of_the_whole_space_has_every_digit(run, tmp_path, rule):
    write_jsonl(tmp_path / "wide.jsonl", [{"logits": [0] * 50, "labels": ["3"]}])
    run(f"calibrate --data wide.jsonl --rule {rule}")
    assert run("predict --data wide.jsonl --limit 1").rows[0]["size"] == 2**50


def test_each_group_has_its_own_threshold_and_an_unseen_one_gets_everything(run, logits):
    run(f"{CALIBRATE} --group-column site")
    south = np.sort(scores_by_hand(*logits.calibration, logits.train[1])[::3])
    threshold = ct.load("conformal.safetensors").threshold(0.1, group="south")
    assert threshold == pytest.approx(south[math.ceil((len(south) + 1) * 0.9) - 1])

    Path("test.csv").write_text(Path("test.csv").read_text().replace("south", "east"))
    result = run("predict --data test.csv --shard-rows 30")
    assert {row["size"] for row in result.rows if row["group"] == "east"} == {2 ** len(LABELS)}
    assert result.err.count("group 'east' has 0") == 1
    assert run("evaluate --data test.csv --json").json["size"]["whole_space"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("spelling", ["south.", "South,"])
def test_groups_that_are_spelled_alike_are_pointed_out(run, logits, spelling):
    run(f"{CALIBRATE} --group-column site")
    head, _, tail = Path("test.csv").read_text().rpartition("south")
    Path("typed.csv").write_text(f'{head}"{spelling}"{tail}', encoding="utf-8")
    for line in ("predict --data typed.csv", "calibrate --data typed.csv --group-column site"):
        assert f"the groups 'south' and '{spelling}' are kept apart" in run(line).err


def test_the_label_separator_is_remembered(run, logits):
    run("calibrate --data calibration.csv")
    expected = run("evaluate --data test.csv").out
    for name in ("calibration.csv", "test.csv"):
        Path(name).write_text(Path(name).read_text().replace(";", "//"))
    run("calibrate --data calibration.csv --label-separator //")
    assert run("evaluate --data test.csv").out == expected


def test_non_empty_gives_the_best_combination(run, logits):
    run(CALIBRATE)
    plain, filled = (run(f"predict --data test.csv --alpha 0.8 {flag}").rows for flag in ("", "--non-empty"))
    assert any(row["size"] == 0 for row in plain)
    for before, after, ranking in zip(plain, filled, sets_by_hand(logits, 0), strict=True):
        assert after == before if before["size"] else [each["labels"] for each in after["sets"]] == [ranking[0][0]]
    assert run("evaluate --data test.csv --alpha 0.8 --non-empty --json").json["size"]["empty"] == 0


def test_recall_control(run, logits):
    run("calibrate --data calibration.csv --rule recall --shard-rows 16")
    values, truth = logits.test
    listed = values >= ct.RecallPredictor().calibrate(*logits.calibration).cutoff(0.2)
    assert [row["labels"] for row in run("predict --data test.csv --alpha 0.2").rows] == list(map(names_of, listed))
    found = run("evaluate --data test.csv --alpha 0.2 --json").json
    assert found["coverage"] == pytest.approx(1 - ((truth & ~listed).sum(1) / truth.sum(1).clip(1)).mean())
    assert (found["size"]["unit"], found["size"]["mean"]) == ("labels", pytest.approx(listed.sum(1).mean()))
    assert "Labels" in run("predict --data test.csv --format text").out


def test_binary_relevance(run, logits):
    run("calibrate --data calibration.csv --rule binary-relevance")
    boxes = ct.BinaryRelevancePredictor().calibrate(*logits.calibration).predict(logits.test[0])
    for row, certain, possible in zip(run("predict --data test.csv").rows, *boxes.bounds(), strict=True):
        assert (row["certain"], row["possible"]) == (names_of(certain), names_of(possible))
        assert row["size"] == 2 ** (len(row["possible"]) - len(row["certain"]))
    assert run("evaluate --data test.csv --json").json["coverage"] == boxes.contains(logits.test[1]).double().mean()


def test_non_empty_fills_the_empty_boxes_of_binary_relevance(run, tmp_path):
    write_jsonl(tmp_path / "sure.jsonl", [{"logits": [5.0, -5.0], "labels": [1, 0]}] * 30)
    write_jsonl(tmp_path / "odd.jsonl", [{"logits": [1.0, -1.0]}])
    run("calibrate --data sure.jsonl --rule binary-relevance --label-names a,b")
    assert run("predict --data odd.jsonl").rows[0]["size"] == 0
    (row,) = run("predict --data odd.jsonl --non-empty").rows
    assert (row["size"], row["certain"], row["possible"]) == (1, ["a"], ["a"])


def test_the_learned_score_fits_on_a_file_or_on_a_share(run, logits, tmp_path):
    fit = labelled_logits(120, seed=9)
    write_csv(tmp_path / "fit.csv", logit_rows(*fit))
    run(f"{CALIBRATE} --score learned --fit fit.csv")
    score = ct.LearnedInteractionScore().fit(preds=fit[0], target=fit[1], train_target=logits.train[1])
    sets = ct.ConformalPredictor(score).calibrate(*logits.calibration).predict(logits.test[0])
    assert [row["size"] for row in run("predict --data test.csv").rows] == sets.count().value.tolist()

    assert "fitting on 90 rows" in run("calibrate --data test.csv --score learned --fit-share 0.3").err
    assert ct.load("conformal.safetensors").n_calibration == 210


def test_the_papers_score(run, logits):
    run(f"{CALIBRATE} --phi 2 --weight 1")
    score = ct.InteractionScore(phi=2.0, weight=1.0).fit(target=logits.train[1])
    expected = ct.ConformalPredictor(score).calibrate(*logits.calibration).threshold(0.1)
    assert ct.load("conformal.safetensors").threshold(0.1) == expected


def test_too_few_rows_give_everything_and_say_how_many_are_needed(run, logits, tmp_path):
    write_csv(tmp_path / "few.csv", logit_rows(*labelled_logits(5, seed=0)))
    assert "needs at least 9 calibration rows" in run("calibrate --data few.csv").err
    result = run("predict --data test.csv")
    assert "needs at least 9 calibration rows" in result.err
    assert {row["size"] for row in result.rows} == {2 ** len(LABELS)}


def test_a_set_too_large_to_count_is_estimated_and_says_so(run, tmp_path):
    write_jsonl(tmp_path / "blind.jsonl", [{"logits": [0.0] * 80, "labels": [0] * 80}] * 10)
    run("calibrate --data blind.jsonl")
    row = run("predict --data blind.jsonl --limit 2").rows[0]
    assert (len(row["sets"]), row["complete"]) == (2, False)
    assert row["size"] == pytest.approx(2.0**80, rel=0.25)
