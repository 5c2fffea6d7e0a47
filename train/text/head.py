"""Cuts a transformers classifier in two at one token's last hidden state: the encoder, and the head."""

import hashlib
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from conformal_torch.models.text import skip_unread_tokens

Token = Literal["first", "last"]


def encoder_parameters(network: PreTrainedModel) -> dict[str, nn.Parameter]:
    """The parameters below the cut. BERT's pooler lies above it, and serves as the head's hidden layer."""
    return {name: each for name, each in network.base_model.named_parameters() if not name.startswith("pooler.")}


def encoder_digest(network: PreTrainedModel) -> str:
    """Identifies the encoder by its weights, since the model behind a name or a path can change."""
    digest = hashlib.sha256(network.config.model_type.encode())
    for parameter in encoder_parameters(network).values():
        digest.update(parameter.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


@torch.no_grad()
def embed(network: PreTrainedModel, tokens: dict[str, Tensor], token: Token = "first") -> Tensor:
    """`[B, hidden]`: all that the head reads of each text."""
    tokens = {name: each.to(network.device) for name, each in tokens.items()}
    with skip_unread_tokens(network) or nullcontext():
        states = network.base_model(**tokens).last_hidden_state
    if token == "first":
        return states[:, 0].clone()
    mask = tokens["attention_mask"]
    if (pad_id := network.config.pad_token_id) is not None and pad_id == getattr(network.config, "eos_token_id", None):
        mask = mask * (tokens["input_ids"] != pad_id)  # A decoder takes a text's closing token for padding.
    last = (mask * torch.arange(mask.shape[1], device=mask.device)).argmax(dim=1)
    return states[torch.arange(len(states), device=states.device), last]


def head_logits(network: PreTrainedModel, embeddings: Tensor) -> Tensor:
    """The network's logits from `embed`'s result. Its own code runs the head, as architectures differ there."""
    encoder = network.base_model
    setattr(network, network.base_model_prefix, _SkippedEncoder(getattr(encoder, "pooler", None)))
    try:
        return network(inputs_embeds=embeddings[:, None]).logits
    finally:
        setattr(network, network.base_model_prefix, encoder)


@torch.no_grad()
def token_read(network: PreTrainedModel, tokens: dict[str, Tensor]) -> Token:
    """Finds the token that the head reads. If it reads more, its export would not match its training."""
    whole = network(**tokens).logits
    for token in get_args(Token):
        # Some heads ask the encoder for more than hidden states.
        with suppress(AttributeError, TypeError, NotImplementedError):
            if torch.allclose(head_logits(network, embed(network, tokens, token)), whole, atol=1e-5):
                return token
    raise ValueError(
        f"{type(network).__name__} does not classify from its first or last token alone, so its embeddings cannot be "
        "cached: pass --model.frozen false"
    )


@dataclass
class _States(BaseModelOutputWithPooling):
    def __getattr__(self, name: str) -> None:
        """Decoders and XLNet also pass on their encoder's caches, each under names of its own."""
        if name.startswith("_"):
            raise AttributeError(name)


class _SkippedEncoder(nn.Module):
    def __init__(self, pooler: nn.Module | None) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, *_: Any, inputs_embeds: Any, **__: Any) -> _States:
        pooled = self.pooler(inputs_embeds) if self.pooler is not None else None
        return _States(last_hidden_state=inputs_embeds, pooler_output=pooled)
