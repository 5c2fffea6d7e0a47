"""Runs a transformers sequence-classification model over texts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from conformal_torch.models.batching import Batching, logits
from conformal_torch.models.loading import load_classifier

BERT_TYPES = ("bert", "roberta", "xlm-roberta", "electra")
"""These have BERT's layer, no position term inside the attention, and a head that reads the first token."""

_NO_STATED_WINDOW = 10**9  # A tokenizer without a limit reports 10^30.
_MOST_WIDENED = 2 * 10**9  # So many parameters take 8 GB in float32.


class TextModel:
    """A model and its tokenizer, in evaluation mode. A text's outputs do not depend on the texts beside it."""

    def __init__(self, name: str, device: torch.device, batch_size: int, max_length: int | None) -> None:
        self.name, self._batch_size = name, batch_size
        self.module, self.tokenizer = load_classifier(name)
        # Half precision could only be run one text at a time. Widening keeps every value, and so the fingerprint.
        if self.module.dtype.itemsize < 4 and self.module.num_parameters() <= _MOST_WIDENED:
            self.module.float()
        self.module.to(device).eval()
        config = self.module.config
        if sorted(config.id2label) != list(range(config.num_labels)):
            raise ValueError(f"id2label in the config.json of {name} must number the labels from 0, without gaps")
        self.names = [str(config.id2label[index]) for index in range(config.num_labels)]
        self.is_single_label = config.problem_type == "single_label_classification"
        is_open = config.problem_type is None and config.num_labels == 1
        self.is_regressor = None if is_open else config.problem_type == "regression"
        """None for one output of no stated kind: transformers trains it as a regressor, and others as a classifier."""
        window = window_of(self.module, self.tokenizer)
        if max_length and window and max_length > window:
            raise ValueError(f"{name} reads at most {window} tokens, so --max-length cannot be {max_length}")
        self.max_length = max_length or window
        skip_unread_tokens(self.module)
        self._batching = Batching.of(self.module, self.tokenizer, window)

    def outputs(self, texts: Sequence[str], kind: str, places: Sequence[str]) -> Tensor:
        """Gives the `kind` of output as `[B, c]` on the CPU, with long texts cut. `places` name them in an error."""
        outputs = torch.empty(len(texts), len(self.names), dtype=torch.float32, device="cpu")
        if texts:
            cut = {"truncation": self.max_length is not None, "max_length": self.max_length}
            encoded = self.tokenizer(list(texts), return_attention_mask=False, **cut)
            with torch.inference_mode():
                for rows, tokens in self._batching.batches(encoded, self._batch_size):
                    outputs.numpy()[rows] = self._run(tokens).numpy()
        if (broken := outputs.isnan()).any():
            place = places[int(broken.nonzero()[0, 0])]
            raise ValueError(f"{place}: the model gives NaN for this text; are its weights sound?")
        return outputs.double().sigmoid() if kind == "probabilities" else outputs

    def _run(self, tokens: dict[str, Tensor]) -> Tensor:
        try:
            return logits(self.module, tokens)
        except torch.OutOfMemoryError:
            rows = len(tokens["input_ids"])
            raise MemoryError(f"{rows} texts at once do not fit on the GPU: lower --batch-size") from None
        except (IndexError, RuntimeError) as error:
            raise ValueError(f"{self.name} fails on a text ({error}): is its tokenizer the right one?") from error


def window_of(network: Any, tokenizer: Any) -> int | None:
    """The most tokens that a network reads of a text, or None if nothing states a limit."""
    positions = getattr(network.config, "max_position_embeddings", None)
    for name, part in network.named_modules():
        if positions and name.endswith("position_embeddings") and getattr(part, "padding_idx", None) is not None:
            positions -= part.padding_idx + 1  # RoBERTa's family counts positions from after the padding token.
            break
    if positions and (prompt := getattr(getattr(network, "active_peft_config", None), "num_virtual_tokens", None)):
        positions -= prompt
    limits = [limit for limit in (tokenizer.model_max_length, positions) if limit and limit > 0]
    return min(limits) if limits and min(limits) < _NO_STATED_WINDOW else None


def skip_unread_tokens(network: Any) -> RemovableHandle | None:
    """Spares the last layer's feed-forward part, two thirds of its work, on the tokens that the head does not read."""
    config = network.config
    if config.model_type not in BERT_TYPES or config.chunk_size_feed_forward or hasattr(network, "peft_config"):
        return None
    attention = network.base_model.encoder.layer[-1].attention
    return attention.register_forward_hook(lambda _, __, output: (output[0][:, :1], *output[1:]))
