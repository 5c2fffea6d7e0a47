"""Each line of a pipe is handed on before the next arrives."""

import gzip
import os
import sys
import threading

import pytest

from conformal_torch.io.tables import TableError, open_table
from tests.tables.saving import as_parquet


def piped(monkeypatch, parts, **options):
    """The texts of each batch, where each part is sent only once the one before it has given a batch."""
    read_end, write_end = os.pipe()
    answered, waited_in_vain, found = threading.Semaphore(0), [], []

    def send():
        with open(write_end, "wb", buffering=0) as pipe:
            for part in parts[:-1]:
                pipe.write(part)
                waited_in_vain.append(not answered.acquire(timeout=20))
            pipe.write(parts[-1])

    sender = threading.Thread(target=send)
    with open(read_end) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        sender.start()
        with open_table("-", live=True, **options) as table:
            for batch in table.batches():
                found.append(batch.texts())
                answered.release()
    sender.join()
    assert not any(waited_in_vain)
    return found


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        ([b'{"text": "a"}\n', b'{"text": "b"}\n\n', b'{"text": "c"}'], {}),
        ([b"id,text\r\n1,a\r\n", b'2,"b"\r\n\r\n', b"3,c\r\n"], {}),
        ([b"Export\n\nid;text\n1;a\n", b"2;b\n", b"3;c\n"], {}),
        ([b"a\n", b"b\n", b"c\n"], {"columns": "text"}),
    ],
)
def test_each_line_is_a_batch(monkeypatch, parts, options):
    assert piped(monkeypatch, parts, **options) == [["a"], ["b"], ["c"]]


def test_a_full_pipe_loses_no_row_in_any_format(monkeypatch):
    texts = [f"t{row}" for row in range(3000)]
    lines = "\n".join(["text", *texts]).encode()
    for content in lines, gzip.compress(lines), as_parquet([{"text": text} for text in texts]):
        assert [text for batch in piped(monkeypatch, [content]) for text in batch] == texts


def test_a_bad_line_in_a_pipe_is_named(monkeypatch):
    with pytest.raises(TableError, match="standard input, line 2: is not utf-8"):
        piped(monkeypatch, [b'{"text": "a"}\n', b'{"text": "\xff"}\n'])
