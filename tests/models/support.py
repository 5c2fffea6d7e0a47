"""Tiny random classifiers of several architectures, with a tokenizer that ends texts as each one's own does."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerFast

WORDS = ["<s>", "<pad>", "</s>", "<cls>", *(f"w{number}" for number in range(30))]
SAMPLES = ["w1", "w2 w3 w4 w5 w6 w7 w8 w9", "w9 w8", "w3 </s> w4", "w5 w5 w5", "w7 </s>", "w4 <pad> w6", "w2 w1"]

_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_BERT = {**_SIZES, "intermediate_size": 16, "max_position_embeddings": 64}
_SEQ2SEQ = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
_SETTINGS = {
    "gpt2": _SIZES,
    "xlnet": {"d_model": 16, "n_layer": 1, "n_head": 2, "d_head": 8, "d_inner": 16},
    "bart": {**_SEQ2SEQ, "d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "init_std": 0.4},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1},
    "convbert": {**_BERT, "embedding_size": 16},
}
_TEMPLATES = {"gpt2": "$A", "llama": "<s> $A", "xlnet": "$A </s> <cls>:2"}


def save_classifier(folder, kind, *, padded=True, head=True, tokenizer=None, dtype=torch.float32, **settings):
    """Saves a model with three outputs. Without `padded`, it has no padding token, like a language model."""
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = [(word, WORDS.index(word)) for word in ("<s>", "</s>", "<cls>")]
    words.post_processor = processors.TemplateProcessing(_TEMPLATES.get(kind, "<s> $A </s>"), special_tokens=special)
    tokens = {"eos_token": "</s>", "pad_token": "<pad>" if padded else None, **(tokenizer or {})}
    if kind == "xlnet":
        tokens["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    PreTrainedTokenizerFast(tokenizer_object=words, **tokens).save_pretrained(folder)
    ids = {"vocab_size": len(WORDS), "bos_token_id": 0, "pad_token_id": 1 if padded else None, "eos_token_id": 2}
    labels = {"id2label": dict(enumerate("abc")), "problem_type": "multi_label_classification"}
    config = AutoConfig.for_model(kind, **ids | labels | _SETTINGS.get(kind, _BERT) | settings, initializer_range=0.4)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_config(config).to(dtype).eval()
    (model if head else model.base_model).save_pretrained(folder)
    return model


@torch.no_grad()
def one_by_one(folder, texts, model=None):
    """The logits from stock transformers in float32, with no batch and no padding."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = model or AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32, return_dict=True)
    return torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts])
