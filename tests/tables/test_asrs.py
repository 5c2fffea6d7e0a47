import gzip
import json

import pytest

from tests.tables.saving import as_csv, as_xlsx, read, save

EXPORT = [
    [" ", "Time", "Events", "Events", "Report 1", "Report 2", "Report 1", ""],
    ["ACN", "Date", "Anomaly", "Result", "Narrative", "Narrative", "Synopsis", ""],
    [],
    ["101", "202101", "Conflict Ground Conflict; Critical; Conflict NMAC", "", "First; view", "Second", "Short", ""],
    ["102", "202102", "Conflict Ground Conflict; Less Severe", "", "Alone", "", "Short", ""],
]
LABELS = [["Conflict Ground Conflict, Critical", "Conflict NMAC"], ["Conflict Ground Conflict, Less Severe"]]


@pytest.mark.parametrize(
    "content",
    [
        as_csv(EXPORT),
        "\ufeff" + as_csv([["My search"], *EXPORT], delimiter=";", lineterminator="\r\n"),
        as_csv(EXPORT[:4] + EXPORT[:3] + EXPORT[4:]),
        as_xlsx(data=EXPORT),
    ],
    ids=["untouched", "saved again", "two joined", "xlsx"],
)
def test_export_needs_no_options(tmp_path, content):
    path = save(tmp_path, content)
    assert read(path, "ids") == ["101", "102"]
    assert read(path, "texts") == ["First; view\n\nSecond", "Alone"]
    assert read(path, "labels") == read(path, "labels", None, LABELS[0] + LABELS[1]) == LABELS
    assert read(path, "groups", "time / date") == ["202101", "202102"]


def test_real_export_agrees_with_the_json_lines(real_data):
    path = real_data / "text" / "asrs_export_2021.csv"
    with gzip.open(real_data / "text" / "asrs.jsonl.gz", "rt") as file:
        expected = {row["id"]: row for row in map(json.loads, file)}
    rows = list(zip(read(path, "ids"), read(path, "texts"), read(path, "labels"), strict=True))
    assert len(rows) == 137
    for name, text, labels in rows:
        assert sorted(labels) == expected[name]["labels"]
        # The JSON Lines file has moved the quotes that the export leaves undoubled.
        assert text.replace('"', "").split() == expected[name]["text"].replace('"', "").split()
