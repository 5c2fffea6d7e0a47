"""Puts tokenised texts into batches in which each gets the outputs that it would get alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

Encoded = Mapping[str, Sequence[list[int]]]
"""What a tokenizer gives for some texts, without padding: `input_ids`, and perhaps `token_type_ids`."""

_PROBE_WORDS = (1, 2, 7, 24)
_PROBE_TOKENS = 48
_ROUNDING = 2e-5  # Of the largest output. Harmless padding moves float32 outputs by a tenth of this.


@dataclass(frozen=True)
class Batching:
    """Which texts a network can read together, and how they are padded."""

    pad_id: int | None = None
    """Without it, a decoder refuses to read more than one text at once."""
    side: Literal["right", "left"] | None = None
    """Without it, only texts of equal length share a batch."""
    end_ids: tuple[int, ...] = ()
    """BART and T5 demand that each text of a batch hold these equally often."""

    @classmethod
    def of(cls, network: Any, tokenizer: Any, window: int | None) -> Self:
        """Tries on a few texts which padding, if any, leaves the outputs of a network in evaluation mode as they are.

        The tokenizer's own side and padding token play no part: a decoder finds a text's end by the id in its config.
        """
        config = network.config.get_text_config()
        pad_id = getattr(config, "pad_token_id", None)
        # In half precision, even the number of rows changes the rounding enough to show.
        if pad_id is None or network.dtype.itemsize < 4:
            return cls()
        ends = getattr(config, "eos_token_id", None) if network.config.is_encoder_decoder else None
        unpadded = cls(pad_id, None, () if ends is None else tuple(np.atleast_1d(ends).tolist()))
        texts = probe(tokenizer, window)
        # LongRoPE picks its frequencies by the length of the batch, at lengths that no quick probe reaches.
        if len(set(map(len, texts["input_ids"]))) == 1 or "longrope" in str(getattr(config, "rope_parameters", "")):
            return unpadded
        alone = cls()._tried(network, texts)
        for padded in (replace(unpadded, side="right"), replace(unpadded, side="left")):
            if (padded._tried(network, texts) - alone).abs().max() <= _ROUNDING * alone.abs().max():
                return padded
        return unpadded

    def batches(self, texts: Encoded, size: int) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """Yields the positions of at most `size` texts, with the network's arguments for them on the CPU."""
        ids, size = texts["input_ids"], 1 if self.pad_id is None else size
        alike: dict[tuple[int, int], list[int]] = {}
        # Texts of like length need the least padding.
        for row in sorted(range(len(ids)), key=lambda row: -len(ids[row])):
            alike.setdefault((0 if self.side else len(ids[row]), sum(map(ids[row].count, self.end_ids))), []).append(
                row
            )
        for together in alike.values():
            for start in range(0, len(together), size):
                rows = together[start : start + size]
                fields = {name: [values[row] for row in rows] for name, values in texts.items()}
                fields["attention_mask"] = [[1] * len(ids[row]) for row in rows]
                yield rows, {name: self._padded(name, values) for name, values in fields.items()}

    def _padded(self, name: str, rows: list[list[int]]) -> Tensor:
        width = len(rows[0])
        padded = np.full((len(rows), width), (self.pad_id or 0) if name == "input_ids" else 0, dtype=np.int64)
        for line, values in zip(padded, rows, strict=True):
            start = width - len(values) if self.side == "left" else 0
            line[start : start + len(values)] = values
        return torch.from_numpy(padded)

    @torch.no_grad()
    def _tried(self, network: Any, texts: Encoded) -> Tensor:
        """The network's outputs, which are NaN if it fails on such batches."""
        outputs = torch.full((len(texts["input_ids"]), network.config.num_labels), torch.nan, device="cpu")
        try:
            for rows, tokens in self.batches(texts, len(outputs)):
                outputs[rows] = logits(network, tokens)
        except (IndexError, RuntimeError, ValueError):
            outputs.fill_(torch.nan)
        return outputs


def logits(network: Any, tokens: dict[str, Tensor]) -> Tensor:
    """Runs a batch, and gives float32 outputs on the CPU."""
    device = network.device
    with torch.autocast(device.type, enabled=False):
        return network(**{name: each.to(device) for name, each in tokens.items()}).logits.float().cpu()


def probe(tokenizer: Any, window: int | None) -> Encoded:
    """A few tokenised texts of unlike lengths. They come from the tokenizer's own words, so it can read them."""
    special, size = set(tokenizer.all_special_ids), len(tokenizer)
    words = [word for word in range(size // 8, size, size // 64 + 1) if word not in special]
    texts = [tokenizer.decode(words[:count]) for count in _PROBE_WORDS]
    limit = min(window or _PROBE_TOKENS, _PROBE_TOKENS)
    return tokenizer(texts, truncation=True, max_length=limit, return_attention_mask=False)
