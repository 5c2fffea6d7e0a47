"""Training learns labels, and nothing that only stands in their column."""

import datasets
import pytest

from tests.tables.saving import as_csv, as_jsonl, save
from train.text.data import TextData


def data(folder, cells, **settings):
    rows = [[f"Ticket {row}", cell] for row, cell in enumerate(cells * 10)]
    is_text = all(isinstance(cell, str) for cell in cells)
    content = as_csv([["text", "labels"], *rows]) if is_text else as_jsonl({"text": t, "labels": c} for t, c in rows)
    return TextData(path=str(save(folder, content)), **settings)


@pytest.mark.parametrize("separator", ["#", "/", " + ", " ", " and ", "::", "__"])
@pytest.mark.parametrize("rows", [["a1", "b1", "c1", "a1 b1", "c1 a1"], ["a1 b1", "b1 c1", "c1 a1"]])
def test_an_unknown_separator_is_named(tmp_path, separator, rows):
    cells = [row.replace(" ", separator) for row in rows]
    given = separator if separator.strip() in ("", "and") else separator.strip()
    with pytest.raises(ValueError, match="several labels in one") as refusal:
        data(tmp_path, cells)
    assert f"--data.label_separator {given!r}" in str(refusal.value)
    assert data(tmp_path, cells, label_separator=given).target_names == ["a1", "b1", "c1"]
    assert data(tmp_path, cells, label_separator=";").target_names == sorted(cells)


def test_names_that_hold_marks_are_labels(tmp_path):
    cells = ["c", "c#", "c++", "astro-ph", "astro-ph.GA", "cs.LG", "math.CO", "fire", "engine fire", "bird strike"]
    assert data(tmp_path, cells).target_names == sorted(cells)


def test_class_numbers_need_names(tmp_path):
    with pytest.raises(ValueError, match="class numbers 0 to 2"):
        data(tmp_path, ["0,2", "1"])
    named = data(tmp_path, ["0,2", "1"], label_names=["joy", "anger", "fear"])
    assert (named.target_names, named.target[:2].tolist()) == (["joy", "anger", "fear"], [[1, 0, 1], [0, 1, 0]])
    assert data(tmp_path, [[0, 2], [1]], keep_class_numbers=True).target_names == ["0", "1", "2"]
    assert data(tmp_path, ["404", "500;503"]).target_names == ["404", "500", "503"]


@pytest.mark.parametrize("unknown", ["NA", "nan", "-1", None, -100, [-1]])
def test_unknown_labels_are_refused_or_left_out(tmp_path, unknown):
    with pytest.raises(ValueError, match=r"10 of 30 rows are unknown, the first with id 2\. Pass --data.drop_missing"):
        data(tmp_path, ["a", unknown, ""])
    kept = data(tmp_path, ["a", unknown, ""], drop_missing_targets=True)
    assert (kept.target_names, kept.ids[:2], kept.target[:2].tolist()) == (["a"], ["1", "3"], [[1], [0]])
    assert data(tmp_path, ["a", unknown, ""], empty_labels="unknown").ids[:2] == ["1", "4"]


def test_na_may_be_a_label(tmp_path):
    assert data(tmp_path, ["NA", "EU;NA"]).target_names == ["EU", "NA"]
    assert data(tmp_path, ["NA", "EU"], label_names=["NA", "EU"]).target[:2].tolist() == [[1, 0], [0, 1]]


def test_empty_texts_are_left_out_on_request(tmp_path):
    path = str(save(tmp_path, "text,labels\n" + ",b\nSmoke,a\n" * 10))
    with pytest.raises(ValueError, match=r"--data\.skip_empty_texts"):
        TextData(path=path)
    assert TextData(path=path, skip_empty_texts=True).texts == ["Smoke"] * 10


@pytest.mark.parametrize("in_lists", [False, True])
def test_a_hub_data_set_with_class_names_configs_and_a_hidden_split(tmp_path, monkeypatch, in_lists):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    kind, hub = datasets.ClassLabel(names=["neg", "pos", "mixed"]), tmp_path / "hub"
    features = datasets.Features(text=datasets.Value("string"), label=datasets.List(kind) if in_lists else kind)
    for split, labels in ("train", [2, 0, 1] * 10), ("test", [-1] * 30):
        cells = [[label] if label >= 0 else [] for label in labels] if in_lists else labels
        rows = {"text": [f"{split} {row}" for row in range(30)], "label": cells}
        datasets.Dataset.from_dict(rows, features=features).to_parquet(hub / "en" / f"{split}.parquet")
    configs = "".join(f"- config_name: {name}\n  data_dir: en\n" for name in ("en", "de"))
    (hub / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    with pytest.raises(ValueError, match=r"--data\.hub_config"):
        TextData(hub_name=str(hub))
    found = TextData(hub_name=str(hub), hub_config="en")
    assert (found.target_names, found.target.argmax(dim=1).tolist()) == (["neg", "pos", "mixed"], [2, 0, 1] * 10)
