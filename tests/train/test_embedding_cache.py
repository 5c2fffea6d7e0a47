from pathlib import Path

import pytest
import torch

from train.text import embedding_cache
from train.text.embedding_cache import cached_embeddings


class Encoder:
    def __init__(self, fails_at=None):
        self.seen, self.fails_at = [], fails_at

    def __call__(self, texts):
        if self.fails_at in texts:
            raise KeyboardInterrupt
        self.seen += texts
        return torch.tensor([[len(text), sum(text)] for text in texts], dtype=torch.float32)


def test_each_text_is_encoded_once_in_any_order():
    encode = Encoder()
    assert cached_embeddings([[5, 6], [1], [5, 6]], encode, Path("cache")).tolist() == [[2, 11], [1, 1], [2, 11]]
    assert cached_embeddings([[1], [6, 5], [5, 6]], encode, Path("cache")).tolist() == [[1, 1], [2, 11], [2, 11]]
    assert encode.seen == [[1], [5, 6], [6, 5]]


def test_an_interrupted_run_keeps_its_finished_pieces(monkeypatch):
    monkeypatch.setattr(embedding_cache, "_TEXTS_PER_PIECE", 2)
    texts, encode = [[number] for number in range(5)], Encoder()
    with pytest.raises(KeyboardInterrupt):
        cached_embeddings(texts, Encoder(fails_at=[3]), Path("cache"))
    assert cached_embeddings(texts, encode, Path("cache"))[:, 1].tolist() == [0, 1, 2, 3, 4]
    assert encode.seen == [[2], [3], [4]]


def test_a_damaged_piece_is_named():
    cached_embeddings([[1]], Encoder(), Path("cache"))
    (piece,) = Path("cache").iterdir()
    piece.write_bytes(piece.read_bytes()[:-3])
    with pytest.raises(ValueError, match=f"{piece.name} are damaged"):
        cached_embeddings([[1]], Encoder(), Path("cache"))
