"""Makes a stock BERT classifier read the mean of its tokens, with no custom code in the saved model.

Sentence encoders are trained so that the mean of the last hidden states describes the text, but transformers'
classifiers read the first token. One more layer of the usual kind bridges the two: with zero queries and keys its
attention is uniform over the unpadded tokens, so it copies their mean into the first token.
"""

import copy
from typing import Any

import torch

from conformal_torch.models.text import BERT_TYPES

# Large enough to drown the token that the residual connection adds to the mean, and small enough for float16.
_GAIN = 1024.0


@torch.no_grad()
def add_mean_pooling(network: Any) -> None:
    """Appends a fixed layer, after which the first token holds the layer-normalised mean of all tokens."""
    if network.config.model_type not in BERT_TYPES:
        raise ValueError(
            f"mean pooling works for models of type {', '.join(BERT_TYPES)}, not {network.config.model_type}: "
            "pass --model.mean_pooling false"
        )
    layers = network.base_model.encoder.layer
    layer = copy.deepcopy(layers[-1], memo={id(network.config): network.config}).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.zero_()
    layer.attention.self.value.weight.fill_diagonal_(1.0)
    layer.attention.output.dense.weight.fill_diagonal_(_GAIN)
    layer.attention.output.LayerNorm.weight.fill_(1.0)
    layer.output.LayerNorm.weight.fill_(1.0)
    layers.append(layer)
    network.config.num_hidden_layers += 1
