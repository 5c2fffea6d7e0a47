import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import BertConfig, BertModel, BertTokenizer

from train.text.tickets import generate_tickets

CONFIGS = Path(__file__).resolve().parents[2] / "configs"


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The folder of a tiny random BERT that knows the tickets' words."""
    folder = tmp_path_factory.mktemp("encoder")
    words = sorted(set(re.findall(r"[a-z]+|\S", " ".join(generate_tickets(500)[0]).lower())))
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        BertModel(BertConfig(vocab_size=len(vocabulary), max_position_embeddings=256, **sizes)).save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def _own_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train"])
    with mock.patch.dict(os.environ):  # Lightning leaves its seed there.
        yield


@pytest.fixture
def fit(capsys):
    """Runs `python -m train fit` in this process, into the folder `run`. Returns what it printed."""
    from train.cli import main  # Needs jsonargparse, which the other tests do without.

    def fit(configs, *flags, status=0):
        words = [word for name in configs.split() for word in ("--config", CONFIGS / f"{name}.yaml")]
        words += ["--trainer.default_root_dir=run", "--trainer.enable_progress_bar=false", "--trainer.logger=false"]
        words += ["--trainer.accelerator=cpu", "--trainer.max_epochs=2", *flags]
        capsys.readouterr()
        returned = main(["fit", *map(str, words)])
        printed = "".join(capsys.readouterr())
        assert returned == status, printed
        return printed

    return fit
