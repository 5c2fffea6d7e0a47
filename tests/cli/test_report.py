"""The page that `evaluate --report` writes."""

import base64
import csv
import json
import math
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import conformal_torch as ct
from conformal_torch.io.tables import open_table
from tests.cli import support

ELEMENTS = {
    *("html", "head", "meta", "title", "style", "body", "main", "header", "section", "footer", "article", "div"),
    *("h1", "h2", "h3", "h4", "p", "b", "i", "bdi", "code", "span", "dl", "dt", "dd", "figure", "img"),
    *("table", "thead", "tbody", "tr", "th", "td", "details", "summary"),
}
ATTRIBUTES = {
    "lang",
    "charset",
    "name",
    "content",
    "http-equiv",
    "class",
    "role",
    "style",
    "title",
    "dir",
    "src",
    "alt",
}
MARKUP = "</title><u onclick='a'>\"&amp; {{ 7*7 }} $\\frac$ 漢"


class Page(HTMLParser):
    """Fails on anything that could run, or fetch another file."""

    def __init__(self, path="report.html"):
        super().__init__()
        self.source, self._parts, self.pictures = Path(path).read_text(encoding="utf-8"), [], []
        self.feed(self.source)
        self.text = " ".join(" ".join(self._parts).split())
        assert not re.search(r"url\(|@import", self.source)

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        assert tag in ELEMENTS and set(attributes) <= ATTRIBUTES, (tag, attrs)
        if "src" in attributes:
            assert attributes["src"].startswith("data:image/svg+xml;base64,") and attributes["alt"]
            svg = ElementTree.fromstring(base64.b64decode(attributes["src"].partition(",")[2]))
            links = [value for each in svg.iter() for key, value in each.items() if key.endswith("href")]
            assert all(link.startswith(("#", "data:")) for link in links)
            self.pictures.append(" ".join(svg.itertext()))

    def handle_data(self, data):
        self._parts.append(data)

    def cards(self, heading):
        """The id and the table's cells of each example in this section."""
        section = self.source.partition(f"<h2>{heading}</h2>")[2].partition("</section>")[0]
        return {
            re.search("<bdi>(.*?)</bdi>", card)[1]: [
                [re.sub("<.*?>", "", cell) for cell in re.findall("<td.*?>(.*?)</td>", line)]
                for line in card.split("<tr")[2:]
            ]
            for card in section.split("<article>")[1:]
        }


@pytest.fixture
def report(run):
    def report(flags="", data="test.csv"):
        return run(f"evaluate --json --report report.html {flags} --data", data).json, Page()

    return report


def save_regression(rows, seed, name, shift=0.0, targets=2):
    preds, target, features = support.regression(rows, seed)
    table = support.regression_rows(preds, target + shift, features)
    support.write_csv(Path(name), [{k: v for k, v in row.items() if targets > 1 or "cool" not in k} for row in table])
    return target


def test_label_sets(run, logits, report):
    run("calibrate --data calibration.csv --train train.csv")
    found, page = report("--group-column site")
    assert "Coverage holds at the promised 90%" in page.text and "shifted" not in page.text
    assert f"{round(300 * found['coverage'])} of 300 rows" in page.text
    assert "95% interval {:.1%} to {:.1%}".format(*found["interval"]) in page.text
    for each in found["by_group"] + found["by_label"]:
        assert re.search(f"{each['name']} {each['rows']} (▼ )?{each['coverage']:.1%}", page.text)
    assert len(page.pictures) == 5

    answers = {row["id"]: row for row in run("predict --data test.csv").rows}
    for heading, covered in ("Example rows", True), ("Misses", False):
        assert len(page.cards(heading)) == 10
        for name, (*lines, p_values) in page.cards(heading).items():
            truth, *members = ({line[0] for line in lines if line[at]} for at in range(1, len(p_values)))
            predicted = [set(member["labels"]) for member in answers[name]["sets"]]
            assert truth == set(support.names_of(logits.test[1][int(name[1:])]))
            assert members == predicted[:5]
            assert (truth in predicted) == covered
            p_value = float(p_values[1].removeprefix("&lt;"))
            assert p_value >= 0.1 if covered else p_value <= 0.1


@pytest.mark.parametrize(
    ("flags", "words", "pictures"),
    [("--rule recall", "True, but left out", 1), ("--rule binary-relevance", "Certain", 1), ("", "p-value", 2)],
)
def test_other_rules_and_no_penalties(run, logits, report, flags, words, pictures):
    run(f"calibrate --data calibration.csv {flags}")
    found, page = report()
    assert f"{'Recall' if 'recall' in flags else 'Coverage'} {found['coverage']:.1%}" in page.text
    assert words in page.text and len(page.pictures) == pictures + 1


@pytest.mark.parametrize(
    ("flags", "targets", "words", "pictures"),
    [
        ("--score local-ellipsoid --neighbors 40 --store-rows", 2, "The median area", 3),
        ("--score box", 2, "has the same area", 2),
        ("", 1, "Every row's range has the same width", 1),
    ],
)
def test_regression(run, report, flags, targets, words, pictures):
    save_regression(300, 0, "calibration.csv", targets=targets)
    truth = save_regression(200, 1, "test.csv", targets=targets)
    run(f"calibrate --data calibration.csv {flags}")
    _, page = report()
    assert words in page.text and len(page.pictures) == pictures + 1
    answers = {row["id"]: row for row in run("predict --data test.csv").rows}
    assert page.cards("Misses")
    for name, lines in page.cards("Misses").items():
        shown = [float(number.replace("−", "-")) for number in re.findall(r"−?[\d.]+", " ".join(lines[0][1:]))]
        expected = [truth[int(name) - 1, 0], answers[name]["lower"]["heat"], answers[name]["upper"]["heat"]]
        assert shown == pytest.approx(expected, abs=0.01 * (expected[2] - expected[1]))


def test_verdicts(run, report):
    save_regression(300, 0, "calibration.csv")
    run("calibrate --data calibration.csv")
    save_regression(200, 1, "test.csv", shift=[1.5, -1.5])
    found, page = report()
    assert found["below_level"] and "Warning: coverage is below the promised 90%" in page.text
    assert "the data has shifted" in page.text and "holds at" not in page.text

    save_regression(1, 1, "test.csv")
    assert "too few rows to judge" in report()[1].text

    save_regression(50, 1, "test.csv")
    page = report("--alpha 0.001")[1]
    assert "read it with care" in page.text and "50 of 50 rows got the whole space" in page.text


def test_rows_without_labels_are_no_evidence(run, logits, report):
    run("calibrate --data calibration.csv --rule recall")
    support.write_csv(Path("test.csv"), [{**row, "labels": ""} for row in support.logit_rows(*logits.test)])
    found, page = report("--empty-labels none")
    assert found["coverage"] == 1 and "read it with care" in page.text and "No row has a label" in page.text


@pytest.mark.parametrize("scale", [1e40, 1e-45])
def test_a_volume_beyond_floats_is_neither_unbounded_nor_zero(run, report, scale):
    values = np.random.default_rng(0).normal(size=(100, 16)) * scale
    header = ",".join(f"{kind}_{number}" for kind in ("pred", "target") for number in range(8))
    np.savetxt("test.csv", values, delimiter=",", header=header)
    run("calibrate --data test.csv --hold-out 0.3")
    found, page = report()
    log_volume = run("predict --data test.csv").rows[0]["log_volume"]
    assert found["size"]["log_median"] == pytest.approx(log_volume, abs=1e-3) and abs(log_volume) > 709
    power = math.floor(log_volume / math.log(10))
    assert f"e{power:+}, mean" in run("evaluate --data test.csv").out
    assert "× 10" + str(power).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")) in " ".join(page.text.split())
    assert "unbounded" not in page.text


def test_empty_and_whole_sets(run, logits, report):
    rows = support.logit_rows(*logits.test)
    support.write_csv(Path("test.csv"), [{**row, "site": "new"} for row in rows[:5]] + rows[5:])
    run("calibrate --data calibration.csv --group-column site")
    _, page = report("--alpha 0.7")
    assert "The set is empty: no combination" in page.text
    assert "5 of 300 rows got the whole space" in page.text and "Unbounded: 5 of 300" in "".join(page.pictures)


@pytest.mark.parametrize("flags", ["--train {}", "--rule recall", "--rule binary-relevance"])
def test_users_text_stays_text(run, report, flags):
    names = [f"{MARKUP} {letter}" for letter in "abcde"]
    support.save_model(Path("<u>model"), labels=names)
    random = np.random.default_rng(0)
    rows = [
        {
            "id": f"{MARKUP} id{n}",
            "text": f"{MARKUP} text w{n} " * n,
            "site": f"{MARKUP} site",
            "labels": [names[n % 5]],
        }
        for n in random.permutation(40).tolist()
        if n
    ]
    data = support.write_jsonl(Path("<u>rows.jsonl"), rows)
    train = support.write_jsonl(Path("train.jsonl"), [{"labels": [name]} for name in names])
    run(f"calibrate --model <u>model --data {data} {flags.format(train)}")
    _, page = report("--model <u>model --group-column site --alpha 0.3 --show-text", data)
    for kind in "id", "text", "site", "a":
        assert f"{MARKUP} {kind}" in page.text
    assert "<u>rows.jsonl · model <u>model" in page.text
    assert "recall" in flags or any("</title>" in picture for picture in page.pictures)


def test_a_report_holds_texts_only_on_request(texts, report):
    long = [text for line in Path("test.jsonl").read_text().splitlines() if len(text := json.loads(line)["text"]) > 15]
    for flag in "", "--show-text":
        page = report(f"--model model {flag}", "test.jsonl")[1]
        assert any(text in page.source for text in long) == bool(flag)


def test_a_report_replaces_only_a_report(run, logits, report):
    run("calibrate --data calibration.csv --rule recall")
    Path("report.html").write_text("<html>mine</html>")
    assert "is not a report" in run("evaluate --data test.csv --report report.html", status=1).err
    assert Path("report.html").read_text() == "<html>mine</html>"


@pytest.mark.parametrize("rule", ["sets", "recall"])
def test_a_label_that_the_model_lacks_is_a_miss_and_is_listed(run, logits, report, rule):
    run(f"calibrate --data calibration.csv --rule {rule}")
    (outputs, truth), rows = logits.test, support.logit_rows(*logits.test)
    changed = [row | {"labels": f"{row['labels']};<flood>".strip(";")} for row in rows[::3]]
    rows[::3], other = changed, np.arange(300) % 3 == 0
    support.write_csv(Path("test.csv"), rows)
    found, page = report("--shard-rows 64")
    region = ct.load("conformal.safetensors").predict(outputs)
    if rule == "sets":
        expected = region.contains(truth).numpy() & ~other
    else:
        true = truth.sum(axis=1) + other
        expected = np.where(true, (region.possible.numpy() & truth).sum(axis=1) / true.clip(1), 1)
    assert found["coverage"] == pytest.approx(expected.mean()) == found["levels"][3]["coverage"]
    assert found["other_labels"] == {"<flood>": 100} and "<flood> (100)" in page.text


def test_targets_names_stay_text(run, report):
    preds, target, _ = support.regression(80, 0)
    with open("test.csv", "w", newline="", encoding="utf-8") as file:
        header = [f"{kind}_{MARKUP} {letter}" for kind in ("pred", "target") for letter in "ab"]
        csv.writer(file).writerows([header, *np.hstack([preds, target]).tolist()])
    run("calibrate --data test.csv --hold-out 0.3")
    assert f"{MARKUP} b" in report()[1].text


def test_the_same_page_however_the_table_is_sharded(run, logits, report):
    run("calibrate --data calibration.csv --rule recall")
    assert report()[1].source == report("--shard-rows 64")[1].source


def test_a_failed_run_keeps_the_old_report(run, logits):
    run("calibrate --data calibration.csv")
    Path("report.html").write_text(old := "Made by conformal-torch</html>")
    with open("test.csv", "a") as file:
        file.write("last,north,cat,x,0,0,0,0\n")
    assert "'x'" in run("evaluate --data test.csv --report report.html", status=1).err
    assert Path("report.html").read_text() == old


def test_every_row_of_an_asrs_export(run, report, real_data):
    export = real_data / "text" / "asrs_export_2021.csv"
    with open_table(export) as table:
        names = sorted({name for batch in table.batches() for labels in batch.labels() for name in labels})
    support.save_model(Path("model"), labels=names)
    run("calibrate --model model --rule recall --data", export)
    found, page = report("--model model", export)
    assert found["rows"] == 137 and "Conflict Ground Conflict, Critical" in page.text
