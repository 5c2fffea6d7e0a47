"""A multi-label text classifier."""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_f1_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from conformal_torch.core.console import some
from conformal_torch.models.batching import Batching, probe
from conformal_torch.models.loading import is_hub_name
from conformal_torch.models.text import BERT_TYPES, window_of
from train.model import Model
from train.text.embedding_cache import Tokens, cached_embeddings
from train.text.head import embed, encoder_digest, encoder_parameters, head_logits, token_read
from train.text.mean_pooling import add_mean_pooling

Inputs = Tensor | list[tuple[list[int], dict[str, Tensor]]]
"""A batch of cached embeddings `[B, hidden]`, or of tokens in the parts that `Batching` makes."""


class TextClassifier(Model):
    """A stock transformers sequence classifier, from a pretrained encoder and a new head. Gives logits `[B, c]`.

    Args:
        target_names: The labels, in the order of the logits.
        encoder: A transformers folder or hub name.
        max_length: Texts are cut to this many tokens, in training and in the exported model.
        frozen: Trains only the head, on cached embeddings. Otherwise the encoder is fine-tuned too.
        mean_pooling: Gives the head the mean of all tokens, which suits sentence encoders, instead of the first token.
            By default it does so for BERT, RoBERTa, XLM-RoBERTa and ELECTRA.
        cache_dir: Where a frozen encoder's embeddings are kept between runs.
        learning_rate: AdamW's peak rate.
        weight_decay: AdamW's decay of the weight matrices.
    """

    task = "multi-label"

    def __init__(
        self,
        target_names: list[str],
        encoder: str = "sentence-transformers/all-MiniLM-L6-v2",
        max_length: int = 128,
        frozen: bool = True,
        mean_pooling: bool | None = None,
        cache_dir: str = ".cache/embeddings",
        learning_rate: float = 2e-3,
        weight_decay: float = 1.0,
    ) -> None:
        super().__init__(learning_rate, weight_decay)
        self.frozen, self.cache_dir = frozen, Path(cache_dir).expanduser()
        is_hub_name(encoder)  # Names a mistyped folder, which transformers would take for a malformed hub name.
        self.network, loading = AutoModelForSequenceClassification.from_pretrained(
            encoder,
            problem_type="multi_label_classification",
            id2label=dict(enumerate(target_names)),
            label2id={name: number for number, name in enumerate(target_names)},
            ignore_mismatched_sizes=True,
            dtype=torch.float32,
            return_dict=True,
            output_loading_info=True,
        )
        new = {*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}
        prefix = self.network.base_model_prefix
        if lacking := [name for name in encoder_parameters(self.network) if f"{prefix}.{name}" in new]:
            raise ValueError(f"{encoder} has no fitting weights for {some(lacking)}, so the encoder would be random")
        self.tokenizer = _tokenizer(encoder, self.network)
        window = window_of(self.network, self.tokenizer) or max_length
        shortest = self.tokenizer.num_special_tokens_to_add() + 1
        if not shortest <= max_length <= window:
            raise ValueError(f"max_length must be from {shortest} to {window} for {encoder}, got {max_length}")
        if self.network.config.model_type in BERT_TYPES if mean_pooling is None else mean_pooling:
            add_mean_pooling(self.network)
        self._batching = Batching.of(self.network, self.tokenizer, window)
        # Saved with the tokenizer, so that whoever loads the export cuts and pads texts as training did.
        self.tokenizer.model_max_length = max_length
        self.tokenizer.padding_side = self.tokenizer.init_kwargs["padding_side"] = self._batching.side or "right"
        if frozen:
            self._token = token_read(self.network, next(self._batching.batches(probe(self.tokenizer, window), 4))[1])
            for parameter in encoder_parameters(self.network).values():
                parameter.requires_grad_(False)
        self.train()  # from_pretrained leaves dropout off, and the Trainer keeps whatever mode it finds.

    def prepare(self, texts: Sequence[str], device: torch.device) -> Callable[[list[int]], Inputs]:
        """A function from positions in `texts` to a batch of inputs. A frozen encoder reads all texts now."""
        tokens = self._tokenize(texts)
        if not self.frozen:
            return lambda rows: self._parts([tokens[row] for row in rows])

        def encode(batch: list[Tokens]) -> Tensor:
            return _in_order([(rows, embed(self.network, part, self._token)) for rows, part in self._parts(batch)])

        folder = self.cache_dir / encoder_digest(self.network)
        training = self.training
        self.eval().to(device)
        embeddings = cached_embeddings(tokens, encode, folder)
        self.train(training)
        return lambda rows: embeddings[rows]

    def setup(self, stage: str) -> None:
        if stage == "fit":
            data = self.trainer.datamodule  # type: ignore[attr-defined]
            self._start_at_base_rates(data.target[data.rows["train"]])

    def forward(self, inputs: Inputs) -> Tensor:
        if isinstance(inputs, Tensor):
            return head_logits(self.network, inputs)
        return _in_order([(rows, self.network(**tokens).logits) for rows, tokens in inputs])

    def loss(self, preds: Tensor, target: Tensor) -> Tensor:
        return torch.nn.functional.binary_cross_entropy_with_logits(preds.float(), target.float())

    def quality(self, preds: Tensor, target: Tensor) -> dict[str, float]:
        return {"micro_f1": float(binary_f1_score((preds > 0).int(), target.int()))}

    def export(self, folder: Path) -> None:
        self.network.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def export_names(self) -> list[str]:
        with TemporaryDirectory() as folder:
            self.tokenizer.save_pretrained(folder)
            return [*super().export_names(), *(file.name for file in Path(folder).iterdir() if file.is_file())]

    @torch.no_grad()
    def _start_at_base_rates(self, target: Tensor) -> None:
        # Most labels are rare. From a bias of zero, the head would saturate its hidden layer just to say so.
        output = [module for module in self.network.modules() if isinstance(module, torch.nn.Linear)][-1]
        if output.bias is not None and output.out_features == target.shape[1] and not output.bias.any():
            output.bias.copy_(((target.sum(dim=0) + 0.5) / (len(target) + 1)).logit())

    def _tokenize(self, texts: Sequence[str]) -> list[Tokens]:
        step = 1024  # The tokenizer keeps offsets and cut-off tokens too, which dwarf the ids.
        batches = (list(texts[start : start + step]) for start in range(0, len(texts), step))
        return [tokens for batch in batches for tokens in self.tokenizer(batch, truncation=True)["input_ids"]]

    def _parts(self, tokens: list[Tokens]) -> list[tuple[list[int], dict[str, Tensor]]]:
        return list(self._batching.batches({"input_ids": tokens}, len(tokens)))


def _tokenizer(encoder: str, network: Any) -> Any:
    """Loads the tokenizer, and makes it and the network's config agree on the padding token."""
    tokenizer = AutoTokenizer.from_pretrained(encoder)
    if any(any(types) for types in probe(tokenizer, None).get("token_type_ids", ())):
        # Training passes no token types, so the export must not: XLNet's tokenizer marks its last token with one.
        tokenizer = AutoTokenizer.from_pretrained(encoder, model_input_names=["input_ids", "attention_mask"])
    if tokenizer.pad_token is None:  # Language models have none.
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    network.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return tokenizer


def _in_order(parts: list[tuple[list[int], Tensor]]) -> Tensor:
    """Joins the results for some positions each, in the order of the positions."""
    joined = torch.cat([values for _, values in parts])
    return joined[torch.tensor([row for rows, _ in parts for row in rows], device=joined.device).argsort()]
