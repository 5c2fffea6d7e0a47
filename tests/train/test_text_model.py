from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.models.support import SAMPLES, one_by_one, save_classifier
from train.text.head import embed
from train.text.model import TextClassifier

TEXTS = ["The lamp arrived cracked.", "I was charged twice for the desk. I want my money back. Thanks."]
LABELS = ["a", "b", "c"]
CPU = torch.device("cpu")


def saved_encoder(kind, tokenizer_folder, **sizes):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.save_pretrained(kind)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16} | sizes
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), pad_token_id=0, **sizes)
    AutoModel.from_config(config).save_pretrained(kind)
    return kind


def test_the_added_layer_gives_the_mean_of_the_unpadded_tokens(encoder):
    model = TextClassifier(LABELS, encoder).eval()
    tokens = model.tokenizer(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        states = AutoModel.from_pretrained(encoder)(**tokens).last_hidden_state
    means = torch.stack([row[mask.bool()].mean(dim=0) for row, mask in zip(states, tokens.attention_mask, strict=True)])
    expected = torch.nn.functional.layer_norm(means, means.shape[1:])
    torch.testing.assert_close(embed(model.network, dict(tokens)), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("kind", "mean_pooling"),
    [("bert", False), ("roberta", True), ("xlm-roberta", True), ("electra", True), ("distilbert", False)],
)
def test_the_head_on_cached_embeddings_is_the_whole_network(encoder, kind, mean_pooling):
    model = TextClassifier(LABELS, saved_encoder(kind, encoder), mean_pooling=mean_pooling).eval()
    whole = model.network(**model.tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(model(model.prepare(TEXTS, CPU)([0, 1])), whole, atol=1e-6, rtol=1e-4)


def test_other_weights_under_the_same_name_get_their_own_cache(encoder):
    model = TextClassifier(LABELS, encoder)
    before = model.prepare(TEXTS, CPU)([0, 1])
    model.network.bert.embeddings.word_embeddings.weight.data.neg_()
    assert not torch.allclose(model.prepare(TEXTS, CPU)([0, 1]), before, atol=0.01)


def test_only_the_head_trains_unless_the_encoder_is_released(encoder):
    def trained(**options):
        parameters = TextClassifier(LABELS, encoder, **options).network.named_parameters()
        return {name for name, parameter in parameters if parameter.requires_grad}

    assert {name.rpartition(".")[0] for name in trained()} == {"bert.pooler.dense", "classifier"}
    released = trained(frozen=False)
    assert "bert.encoder.layer.0.output.dense.weight" in released
    assert not any(".layer.1." in name for name in released)  # The layer that takes the mean.


def test_dropout_is_on_for_training(encoder):
    assert all(module.training for module in TextClassifier(LABELS, encoder, frozen=False).modules())


@pytest.mark.parametrize("change", [{"num_hidden_layers": 2}, {"intermediate_size": 8}])
def test_an_encoder_that_would_be_partly_random_is_refused(encoder, change):
    folder = saved_encoder("bert", encoder)
    AutoConfig.from_pretrained(folder, **change).save_pretrained(folder)
    with pytest.raises(ValueError, match="no fitting weights"):
        TextClassifier(LABELS, folder)


def test_unusable_encoders_and_lengths_are_refused(encoder):
    with pytest.raises(ValueError, match="max_length must be from 3 to 256"):
        TextClassifier(LABELS, encoder, max_length=257)
    with pytest.raises(ValueError, match="mean_pooling false"):
        TextClassifier(LABELS, saved_encoder("distilbert", encoder), mean_pooling=True)
    with pytest.raises(ValueError, match="frozen false"):
        TextClassifier(LABELS, saved_encoder("modernbert", encoder, classifier_pooling="mean", num_hidden_layers=2))


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("kind", ["gpt2", "xlnet", "llama", "convbert"])
def test_training_sees_the_logits_that_stock_transformers_gives_for_each_text_alone(kind, frozen):
    save_classifier(kind, kind, padded=kind not in ("gpt2", "llama"), head=False)
    model = TextClassifier(LABELS, kind, max_length=20, frozen=frozen).eval()
    model.export(Path("export"))
    trained = model(model.prepare(SAMPLES, CPU)(list(range(len(SAMPLES)))))
    torch.testing.assert_close(trained, one_by_one("export", SAMPLES), atol=1e-4, rtol=0)
    if kind != "convbert":  # No padding leaves its convolutions alone.
        tokens = AutoTokenizer.from_pretrained("export")(SAMPLES, padding=True, return_tensors="pt")
        stock = AutoModelForSequenceClassification.from_pretrained("export")(**tokens).logits
        torch.testing.assert_close(trained, stock, atol=1e-4, rtol=0)
