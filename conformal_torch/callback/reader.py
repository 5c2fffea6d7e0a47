"""Numbers a loader's rows as a single process would, and drops those that a sampler added as padding."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from conformal_torch.callback.lightning_internals import cycles, wrapped_sampler
from conformal_torch.callback.ranks import Ranks
from conformal_torch.callback.step_outputs import RowShapes, read_step
from conformal_torch.core.keys import text_key
from conformal_torch.core.rows import Rows

_ADD_INDEX = 'add "index" (an integer or a string that names each row of the data set) to the dict from {step}'
_STRIDED_SAMPLER_PACKAGES = ("torch", "lightning", "lightning_fabric", "pytorch_lightning")
_SHUFFLING = (RandomSampler, SubsetRandomSampler)
_HARMLESS_SHARE = 0.005  # Leaving out this share of the rows costs at most as much coverage.


class LoaderReader:
    """Reads the step outputs of one loader during one pass."""

    def __init__(self, loader: Any, ranks: Ranks, step: str) -> None:
        self.batches = 0
        self._loader, self._ranks, self._step = loader, ranks, step
        self._sampler = _strided_sampler(loader, ranks)
        self._numbered, self._shapes = 0, RowShapes()
        self._length = math.inf if self._sampler is None else len(self._sampler.dataset)

    def read(self, outputs: Any) -> Rows:
        """The batch's rows, without padding."""
        self.batches += 1
        rows = read_step(self._shapes.restored(outputs), self._step, self._positions)
        if rows.digests is None and len(rows) and rows.keys[-1].item() >= self._length:
            return rows.take(rows.keys < self._length).to(rows.preds.device)
        return rows

    def check_order(self) -> None:
        """Raises unless all ranks took their shares of one and the same order. Every rank must call it."""
        if self._ranks.count > 1 and len(set(self._ranks.gather(self._order))) > 1:
            raise ValueError(
                "the ranks' samplers put the rows in different orders, so some rows arrived twice and others never: "
                "use a sampler that is not random, or seed it alike on all ranks"
            )

    def shortfall(self, limit: float | None) -> str | None:
        """Says why this rank saw only its first rows, given the Trainer's limit on batches, unless it shuffled them."""
        try:
            cut = self.batches < len(self._loader)
        except (TypeError, NotImplementedError):
            cut = self.batches == limit and isinstance(limit, int)
        if not cut or _shuffles(self._loader):
            return None
        if limit is not None:
            return f"limit_val_batches={limit} stopped after the first {self.batches} batches"
        # The length of a stream is only a hint.
        if isinstance(self._loader, DataLoader) and not isinstance(self._loader.dataset, IterableDataset):
            return f"the pass ended after {self.batches} of {len(self._loader)} batches, as a resumed one may"
        return None

    def _positions(self, count: int) -> Tensor:
        if self._ranks.count > 1 and self._sampler is None:
            raise ValueError(
                f"with {self._ranks.count} ranks, the position of a row cannot tell whether another rank has it too, "
                "because its loader is not plainly batched from a DistributedSampler (an IterableDataset, "
                f"use_distributed_sampler=False, or a sampler of your own): {_ADD_INDEX.format(step=self._step)}"
            )
        if cycles(self._loader):
            raise ValueError(f"a CombinedLoader that cycles repeats rows: {_ADD_INDEX.format(step=self._step)}")
        self._numbered += count
        return torch.arange(self._numbered - count, self._numbered, device="cpu") * self._ranks.count + self._ranks.rank

    def _order(self) -> tuple[Any, ...] | None:
        sampler = self._sampler
        if sampler is None or not self.batches:
            return None
        whole = self.batches == len(self._loader) and not self._loader.batch_sampler.drop_last
        if self._numbered > len(sampler) or (whole and 0 < self._numbered < len(sampler)):
            raise ValueError(
                f"{self._step} returned {self._numbered} rows for {len(sampler)} items of the data set, so padding "
                f"cannot be told by position: {_ADD_INDEX.format(step=self._step)}"
            )
        # Where Lightning wrapped the user's sampler, each rank drew from it separately.
        draws = text_key(repr(wrapped_sampler(sampler)[1]))
        return self._length, draws, (sampler.seed, sampler.epoch) if sampler.shuffle else None


def dropped_rows(loader: Any) -> str | None:
    """Says how `drop_last` leaves out the end of a loader that does not shuffle, if that could move the coverage."""
    batches = getattr(loader, "batch_sampler", None)
    if type(batches) is not BatchSampler or isinstance(loader.dataset, IterableDataset) or _shuffles(loader):
        return None
    sampler: Any = batches.sampler
    rows, ranks = len(sampler), getattr(sampler, "num_replicas", 1)
    dropped = (rows % batches.batch_size) * ranks if batches.drop_last else 0
    if isinstance(sampler, DistributedSampler) and sampler.drop_last:
        dropped += len(sampler.dataset) % ranks  # type: ignore[arg-type]
    return f"drop_last=True leaves out the last {dropped} rows" if dropped > _HARMLESS_SHARE * rows * ranks else None


def reweights_rows(loader: Any) -> bool:
    """Says whether a loader draws its rows with unequal weights, as one that balances classes does."""
    sampler = _own_sampler(loader)
    return isinstance(sampler, WeightedRandomSampler) and len(sampler.weights[sampler.weights > 0].unique()) > 1


def _shuffles(loader: Any) -> bool:
    sampler = _own_sampler(loader)
    return sampler.shuffle if isinstance(sampler, DistributedSampler) else type(sampler) in _SHUFFLING


def _own_sampler(loader: Any) -> Any:
    """Gives the user's sampler, also from inside Lightning's distributed one."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return (isinstance(sampler, DistributedSampler) and wrapped_sampler(sampler)[0]) or sampler


def _strided_sampler(loader: Any, ranks: Ranks) -> Any:
    """The loader's sampler if it deals rows out in turn, with any padding last, and batches keep that order."""
    if ranks.count == 1 or not isinstance(loader, DataLoader) or not getattr(loader, "in_order", True):
        return None
    sampler = loader.batch_sampler.sampler if type(loader.batch_sampler) is BatchSampler else None
    if not isinstance(sampler, DistributedSampler) or (sampler.rank, sampler.num_replicas) != (ranks.rank, ranks.count):
        return None
    return sampler if type(sampler).__iter__.__module__.partition(".")[0] in _STRIDED_SAMPLER_PACKAGES else None
