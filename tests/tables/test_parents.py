"""The file that `--parents` and `--require-parents` take."""

import pytest

from conformal_torch.io.parents import read_parents


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tree.csv", "label,parent\n007,cs\nhep-th,\n007,cs\n"),
        ("tree.csv", "\ufeffParent;Child;Note\r\ncs ; 007;x\r\n;hep-th;y\r\n"),
        ("tree.jsonl", '{"label": "007", "parent": "cs"}\n{"label": "hep-th", "parent": null}\n'),
        ("tree.json", '\ufeff{"007": "cs",\n"hep-th": null}'),
    ],
)
def test_each_format_gives_the_same_parents(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read_parents(str(tmp_path / name)) == {"007": "cs", "hep-th": None}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tree.csv", "cs.CV,cs\ncs.LG,cs\n", "columns label and parent"),
        ("tree.csv", "label,parent\na,b\na,c\n", "gives 'a' two parents, 'b' and 'c'"),
        ("tree.csv", "label,parent\na,b\n,c\n", "the label is empty"),
        ("tree.csv", "label,parent\na,cs\nb,CS\n", "the parents 'cs' and 'CS'"),
        ("tree.json", '{"a": "b", "a": "c"}', "two parents"),
        ("tree.json", '["a", "b"]', "one JSON object"),
        ("tree.json", '{"a": ', "one JSON object"),
    ],
)
def test_a_file_that_leaves_doubt_is_refused(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        read_parents(str(tmp_path / name))
