"""Makes a stock BERT classifier read the mean of its tokens, with no custom code in the saved model.

Sentence encoders are trained so that the mean of the last hidden states describes the text, but transformers'
classifiers read the first token. One more layer of the usual kind bridges the two: with zero queries and keys its
attention is uniform over the unpadded tokens, so it copies their mean into the first token.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

# These have BERT's layer, and no position term inside the attention.
_MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "electra")
# Large enough to drown the token that the residual connection adds to the mean, and small enough for float16.
_GAIN = 1024.0


@torch.no_grad()
def add_mean_pooling(network: PreTrainedModel) -> None:
    """Appends a fixed layer, after which the first token holds the layer-normalised mean of all tokens."""
    if network.config.model_type not in _MODEL_TYPES:
        raise ValueError(
            f"mean pooling works for models of type {', '.join(_MODEL_TYPES)}, not {network.config.model_type}: "
            "pass --model.mean_pooling false"
        )
    layers = _layers(network)
    layer = copy.deepcopy(layers[-1], memo={id(network.config): network.config}).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.zero_()
    layer.attention.self.value.weight.fill_diagonal_(1.0)
    layer.attention.output.dense.weight.fill_diagonal_(_GAIN)
    layer.attention.output.LayerNorm.weight.fill_(1.0)
    layer.output.LayerNorm.weight.fill_(1.0)
    layers.append(layer)
    network.config.num_hidden_layers += 1


@contextmanager
def first_token_only(network: PreTrainedModel) -> Iterator[None]:
    """Spares the last layer's feed-forward part, two thirds of its work, on the tokens that no head reads."""
    if network.config.model_type not in _MODEL_TYPES:
        yield
        return
    with _layers(network)[-1].attention.register_forward_hook(lambda _, __, output: (output[0][:, :1], *output[1:])):
        yield


def _layers(network: Any) -> Any:
    return network.base_model.encoder.layer
