"""Each text gets the outputs that stock transformers gives it alone, whatever the model and the batch."""

import sys
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from conformal_torch.models import text
from conformal_torch.models.text import TextModel
from conformal_torch.weights import fingerprint
from tests.models.support import SAMPLES, one_by_one, save_classifier


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(folder="model"):
    return TextModel(folder, torch.device("cpu"), 32, None)


def outputs_and_calls(model):
    calls = []
    with model.module.register_forward_hook(lambda *_: calls.append(1)):
        return model.outputs(SAMPLES, "logits", SAMPLES), len(calls)


@pytest.mark.parametrize(
    ("kind", "settings", "calls"),
    [
        ("bert", {"tokenizer": {"padding_side": "left"}}, 1),
        ("bert", {"return_dict": False}, 1),
        ("bert", {"dtype": torch.bfloat16}, 1),
        ("roberta", {"dtype": torch.float16}, 1),
        ("gpt2", {"tokenizer": {"padding_side": "left"}}, 1),
        ("gpt2", {"tokenizer": {"pad_token": "</s>"}}, 1),
        ("gpt2", {"tokenizer": {"pad_token": None}, "pad_token_id": 2}, 1),
        ("gpt2", {"padded": False}, len(SAMPLES)),
        ("llama", {"return_dict": False}, 1),
        ("xlnet", {}, 1),
        ("bart", {}, 2),  # The texts that hold </s> go apart.
        ("t5", {}, 2),
        ("fnet", {}, 4),  # Padding moves these two, so each length goes apart.
        ("convbert", {}, 4),
    ],
    ids=str,
)
def test_outputs_do_not_depend_on_the_batch(kind, settings, calls):
    save_classifier("model", kind, **settings)
    outputs, made = outputs_and_calls(loaded())
    torch.testing.assert_close(outputs, one_by_one("model", SAMPLES), atol=1e-4, rtol=0)
    assert made == calls


def test_a_model_too_large_to_widen_reads_one_text_at_a_time(monkeypatch):
    monkeypatch.setattr(text, "_MOST_WIDENED", 100)
    save_classifier("model", "gpt2", dtype=torch.bfloat16)
    stock = AutoModelForSequenceClassification.from_pretrained("model")
    assert loaded().outputs(SAMPLES, "logits", SAMPLES).equal(one_by_one("model", SAMPLES, stock).float())


def test_the_callers_autocast_and_default_device_change_nothing():
    save_classifier("model", "bert")
    model = loaded()
    expected = model.outputs(SAMPLES, "logits", SAMPLES)
    with torch.autocast("cpu"), torch.device("meta"):
        assert model.outputs(SAMPLES, "logits", SAMPLES).equal(expected)


def save_adapter(config, kind="bert", added_tokens=0, **settings):
    """Saves a base with no head in `base`, and an adapter with five outputs in `model`."""
    save_classifier("base", kind, head=False)
    network = AutoModelForSequenceClassification.from_pretrained("base", num_labels=5, **settings)
    if added_tokens:
        network.resize_token_embeddings(network.config.vocab_size + added_tokens, mean_resizing=False)
    adapted = peft.get_peft_model(network, config).eval()
    torch.manual_seed(0)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.3)
    adapted.save_pretrained("model", save_embedding_layers=bool(added_tokens))
    return adapted


@pytest.mark.parametrize(
    ("config", "kind", "added_tokens"),
    [
        (peft.LoraConfig(task_type="SEQ_CLS"), "bert", 0),
        (peft.LoraConfig(task_type="SEQ_CLS"), "roberta", 2),
        (peft.LoraConfig(task_type="SEQ_CLS", fan_in_fan_out=True), "gpt2", 0),
        (peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3), "bert", 0),
    ],
)
def test_an_adapter_folder_gives_the_trained_outputs_and_one_fingerprint(config, kind, added_tokens):
    adapted = save_adapter(config, kind, added_tokens)
    model = loaded()
    torch.testing.assert_close(outputs_and_calls(model)[0], one_by_one("base", SAMPLES, adapted), atol=1e-4, rtol=0)
    assert model.outputs(["w1 " * 2000], "logits", ["long"]).shape == (1, 5)
    assert fingerprint(model.module) == fingerprint(loaded().module)


def test_an_adapter_folders_own_config_and_tokenizer_win():
    adapted = save_adapter(peft.LoraConfig(task_type="SEQ_CLS"), id2label=dict(enumerate("vwxyz")))
    adapted.config.save_pretrained("model")
    AutoTokenizer.from_pretrained("base", model_max_length=9).save_pretrained("model")
    assert (loaded().names, loaded().max_length) == (list("vwxyz"), 9)


def test_an_adapter_without_its_head_its_base_or_peft_is_explained(monkeypatch):
    save_adapter(peft.LoraConfig())
    with pytest.raises(ValueError, match=r"no weights for 'classifier\.weight'"):
        loaded()
    config = Path("model/adapter_config.json")
    config.write_text(config.read_text().replace('"base"', '"/moved/base"'))
    with pytest.raises(ValueError, match="no base model '/moved/base'"):
        loaded()
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ValueError, match="pip install peft"):
        loaded()
