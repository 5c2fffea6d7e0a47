"""Cuts a transformers classifier in two at its first token's last hidden state: the encoder, and the head."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from train.text.mean_pooling import first_token_only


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
def embed(network: PreTrainedModel, tokens: dict[str, Tensor]) -> Tensor:
    """`[B, hidden]`: all that the head reads of each text."""
    with first_token_only(network):
        return network.base_model(**tokens).last_hidden_state[:, 0].clone()


def head_logits(network: PreTrainedModel, embeddings: Tensor) -> Tensor:
    """The network's logits from `embed`'s result. Its own code runs the head, as architectures differ there."""
    encoder = network.base_model
    setattr(network, network.base_model_prefix, _SkippedEncoder(getattr(encoder, "pooler", None)))
    try:
        return network(inputs_embeds=embeddings[:, None]).logits
    finally:
        setattr(network, network.base_model_prefix, encoder)


@torch.no_grad()
def check_cut(network: PreTrainedModel, tokens: dict[str, Tensor]) -> None:
    """Refuses a network whose head reads more than the first token: its export would not match its training."""
    whole = network(**tokens).logits
    try:
        same = torch.allclose(head_logits(network, embed(network, tokens)), whole, atol=1e-5)
    except (AttributeError, TypeError):  # The head asks the encoder for more than hidden states.
        same = False
    if not same:
        raise ValueError(
            f"{type(network).__name__} does not classify from its first token alone, so its embeddings cannot be "
            "cached: pass --model.frozen false"
        )


class _SkippedEncoder(nn.Module):
    def __init__(self, pooler: nn.Module | None) -> None:
        super().__init__()
        self.pooler = pooler

    def forward(self, *_: Any, inputs_embeds: Any, **__: Any) -> BaseModelOutputWithPooling:
        pooled = self.pooler(inputs_embeds) if self.pooler is not None else None
        return BaseModelOutputWithPooling(last_hidden_state=inputs_embeds, pooler_output=pooled)
