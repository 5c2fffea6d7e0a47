"""Holds out consecutive rows, so that time order cannot flatter what is learned from the others."""

import torch
from torch import Tensor


def split_off_block(n: int, block: int, n_blocks: int) -> tuple[Tensor, Tensor]:
    """Gives the indices of the rows outside one of `n_blocks` equal blocks of `n` rows, and of those inside it."""
    rows, start, stop = torch.arange(n, device="cpu"), n * block // n_blocks, n * (block + 1) // n_blocks
    return torch.cat([rows[:start], rows[stop:]]), rows[start:stop]


def evenly_spaced(rows: Tensor, most: int) -> Tensor:
    """Keeps at most `most` of `rows`, in their order and from their whole length."""
    return rows if len(rows) <= most else rows[torch.arange(most, device=rows.device) * len(rows) // most]
