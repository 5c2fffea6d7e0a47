"""Reads a loader that the Trainer is using, through a loader of our own.

Iterating the original would advance its generator and restart its persistent workers, and so change the training.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch.utils import data

from conformal_torch.callback.lightning_internals import wrapped_sampler
from conformal_torch.callback.ranks import Ranks

_ALL = slice(None)


class UnreadableError(ValueError):
    """The rows of a loader cannot be had without disturbing the training, or at all."""


def own_batches(
    loader: Any, ranks: Ranks, *, same_on_all_ranks: bool, max_rows: int, whole: bool
) -> Iterator[tuple[Any, slice]]:
    """This rank's share of the loader's rows, unshuffled and to the last batch: each batch, and which rows count.

    At most about `max_rows` rows in all, evenly spaced, unless `whole` and the loader has a length. It consumes
    random state, so the caller must restore that.
    """
    if not isinstance(loader, data.DataLoader):
        raise UnreadableError(f"it is a {type(loader).__name__}, not one DataLoader")
    dataset = loader.dataset
    if isinstance(dataset, data.IterableDataset):
        if any(isinstance(value, Iterator) for value in (dataset, *vars(dataset).values())):
            raise UnreadableError("its data set can be read only once")
        stream = _like(loader, copy.copy(dataset), batch_size=loader.batch_size)
        batches = math.ceil(max_rows / ranks.count / (loader.batch_size or 1))
        return zip(islice(stream, None if whole and hasattr(dataset, "__len__") else batches), repeat(_ALL))

    sampler = getattr(loader.batch_sampler, "sampler", None) if loader.batch_size else None
    if isinstance(sampler, data.DistributedSampler):
        # Lightning keeps a user's sampler inside its own. A subclass with no such sampler shards in its own way.
        inner, _ = wrapped_sampler(sampler)
        same_on_all_ranks = inner is not None or type(sampler) is data.DistributedSampler
        sampler = sampler if inner is None else inner
    if sampler is None:
        items, batch_size = _items_of_batches(loader)
        same_on_all_ranks = False
    else:
        items, batch_size = _items_of(sampler, dataset), loader.batch_size
    if not whole:
        items = items[:: max(1, math.ceil(len(items) / max_rows))]
    own = items[ranks.rank :: ranks.count] if same_on_all_ranks else items
    counted_of_last = _ALL
    if same_on_all_ranks and len(own) * ranks.count < len(items):
        # Padded as in the Trainer's own loops, or a step that calls `all_gather` would hang.
        own, counted_of_last = [*own, items[0]], slice(-1 if batch_size else 0)
    share = _like(loader, dataset, batch_size=batch_size, sampler=own)
    return ((batch, counted_of_last if number == len(share) else _ALL) for number, batch in enumerate(share, 1))


def _items_of(sampler: Any, dataset: Any) -> Sequence[int]:
    """Lists what the sampler can draw. The rest of its data set may be the calibration rows."""
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is data.DistributedSampler:
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    if type(sampler) is data.WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist()
    return sorted({int(item) for item in _draws(sampler, dataset)})


def _items_of_batches(loader: data.DataLoader[Any]) -> tuple[Sequence[Any], int | None]:
    if loader.batch_sampler is None:  # The data set makes its own batches.
        return _draws(loader.sampler, loader.dataset), None
    batches = _draws(loader.batch_sampler, loader.dataset)
    return sorted({int(item) for item in chain(*batches)}), min(map(len, batches[:-1] or batches), default=1)


def _draws(sampler: Any, dataset: Any) -> list[Any]:
    torch.default_generator.manual_seed(0)  # So that all ranks draw alike.
    return list(islice(copy.deepcopy(sampler, {id(dataset): dataset}), len(dataset)))


def _like(loader: data.DataLoader[Any], dataset: Any, **settings: Any) -> data.DataLoader[Any]:
    return data.DataLoader(
        dataset,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
        **settings,
    )
