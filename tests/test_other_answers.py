"""Scores whose answers differ in form from the model's true labels, through the rules and the command."""

import csv
import json

import pytest
import torch

import conformal_torch as ct
from conformal_torch import methods
from conformal_torch.cli import main
from conformal_torch.rules.precision import PrecisionPredictor
from conformal_torch.rules.selective import SelectivePredictor
from tests.methods import LABELS, class_rows, label_rows, tree_rows

PARENTS = {"a": "front", "b": "front", "d": "back", "e": "back"}
ANSWERS = ["front", "c", "back"]
RULES = [ct.ConformalPredictor, SelectivePredictor, PrecisionPredictor, lambda score: ct.RecallPredictor(score=score)]


def true_parents(target):
    return torch.stack([target[:, :2].any(dim=1), target[:, 2], target[:, 3:].any(dim=1)], dim=1)


def measured(rule, score, preds, target):
    """What each front end in Python says of the later rows, after calibrating on the earlier ones."""
    predictor = rule(score).calibrate(preds[:400], target[:400])
    result, region = (
        ct.evaluate(predictor, preds[400:], target[400:], alpha=0.4),
        predictor.predict(preds[400:], alpha=0.4),
    )
    value, weight = region.promise.outcomes(region, target[400:])
    assert result.coverage == pytest.approx(float((value * weight).sum() / weight.sum()))
    return result.coverage, result.size.mean, {each.name: each.coverage for each in result.by_label}, region.label_names


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_answers_as_for_a_model_of_the_parents(rule):
    rows, train = label_rows(500, 2), label_rows(50, 1).target
    score = ct.ParentScore(ct.InteractionScore(label_names=LABELS), PARENTS).fit(target=train)
    direct = ct.InteractionScore(label_names=ANSWERS).fit(target=true_parents(train))
    pooled = torch.stack([part.double().logsumexp(dim=1) for part in rows.preds.split([2, 1, 2], dim=1)], dim=1)
    assert measured(rule, score, rows.preds, rows.target) == measured(rule, direct, pooled, true_parents(rows.target))


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_takes_class_numbers(rule):
    rows, score = class_rows(500, 2), ct.SingleLabelScore(label_names=LABELS)
    numbers = rows.target.int().argmax(dim=1)
    assert measured(rule, score, rows.preds, numbers) == measured(rule, score, rows.preds, rows.target)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, seed in (("calibration", 2), ("test", 3)):
        rows = tree_rows(99, seed)
        with open(f"{name}.csv", "w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["labels", *(f"logit_{label}" for label in LABELS)])
            for on, logits in zip(rows.target.tolist(), rows.preds.tolist(), strict=True):
                writer.writerow(["|".join(label for label, each in zip(LABELS, on, strict=True) if each), *logits])

    def run(line, parents=None):
        if parents is not None:
            (tmp_path / "tree.json").write_text(json.dumps(parents))
        capsys.readouterr()
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        output = capsys.readouterr()
        return output.err if status else output.out

    return run


def test_the_command_answers_with_parents(command, tmp_path):
    command("calibrate --data calibration.csv --score interaction --parents tree.json", PARENTS)
    predictor, rows = ct.load("conformal.safetensors"), tree_rows(99, 3)
    assert methods.command_flags(predictor)[:2] == ["--parents", "FILE"]
    sets = predictor.predict(rows.preds)
    answers = list(map(json.loads, command("predict --data test.csv").splitlines()))
    assert [[each["labels"] for each in answer["sets"]] for answer in answers] == list(
        map(sets.members().names, range(99))
    )
    assert {label for answer in answers for label in answer["possible"]} == set(ANSWERS)
    result = json.loads(command("evaluate --data test.csv --json --report report.html"))
    assert result["coverage"] == pytest.approx(float(sets.contains(rows.target).double().mean()))
    assert "front" in (tmp_path / "report.html").read_text()


def test_the_command_rules_out_a_child_without_its_parent(command):
    command("calibrate --data calibration.csv --score learned --require-parents tree.json", {"d": "c", "e": "c"})
    answers = map(json.loads, command("predict --data test.csv").splitlines())
    with_a_child = [each["labels"] for answer in answers for each in answer["sets"] if {"d", "e"} & set(each["labels"])]
    assert with_a_child and all("c" in labels for labels in with_a_child)


@pytest.mark.parametrize(
    ("flags", "parents", "message"),
    [
        ("--parents tree.json", {"z": "front"}, "parents names 'z'"),
        ("--parents tree.json", {"a": "b", "b": "a"}, "a cycle"),
        ("--parents missing.csv", None, "there is no file missing.csv"),
        ("--parents tree.json --require-parents tree.json", {"d": "c"}, "not both"),
        ("--parents tree.json --rule binary-relevance", PARENTS, "--parents does not apply"),
    ],
)
def test_the_command_names_what_is_wrong_with_a_hierarchy(command, flags, parents, message):
    assert message in command(f"calibrate --data calibration.csv {flags}", parents)


def test_calibration_rows_that_break_the_hierarchy_are_refused():
    score = ct.HierarchyScore(
        ct.InteractionScore(mu=torch.zeros(2, 2), label_names=["animal", "cat"]), {"cat": "animal"}
    )
    with pytest.raises(ValueError, match="lacks its parent in 5 of 10 rows"):
        ct.ConformalPredictor(score.fit(target=[[1, 1]])).calibrate(torch.zeros(10, 2), [[0, 1], [1, 1]] * 5)
