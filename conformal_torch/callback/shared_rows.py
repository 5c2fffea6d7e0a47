"""Finds calibration rows that also train the model, or that have another role."""

from collections import defaultdict
from typing import Any

import numpy as np
from pytorch_lightning import Trainer
from torch.utils import data

from conformal_torch.callback.lightning_internals import running_loaders, wrapped_sampler
from conformal_torch.callback.ranks import Ranks
from conformal_torch.callback.roles import Roles
from conformal_torch.callback.step_outputs import tensors_in
from conformal_torch.core.copies import SMALLEST_SHARE, SeenRows, digests_of

_MOST_ROWS = 100_000
_MOST_VALUES = 4096
_OWN_ROWS = "Give each role its own rows, as torch.utils.data.random_split does"


class BatchDigests:
    """Digests of each tensor in the first rows of a loader, which recognise those rows in any other loader."""

    def __init__(self) -> None:
        self._parts: dict[tuple[Any, ...], list[np.ndarray]] = defaultdict(list)
        self.rows = 0

    def add(self, batch: Any) -> None:
        """Takes one batch, and keeps nothing of it but 8 bytes for each tensor and row."""
        leaves = [(path, leaf) for path, leaf in tensors_in(batch) if leaf.ndim and not leaf.is_nested]
        if not leaves or self.rows >= _MOST_ROWS:
            return
        rows = len(leaves[0][1])
        for path, leaf in leaves:
            if len(leaf) == rows and not leaf.is_complex() and not leaf.is_sparse:
                flat = leaf[..., None].flatten(1)
                # A flat integer may be the row's number, which differs from one data set to the next.
                key = (*path, leaf.ndim == 1 and not leaf.is_floating_point())
                self._parts[key].append(digests_of(flat[:, :: flat.shape[1] // _MOST_VALUES + 1], salt=len(path)))
        self.rows += rows

    def gather(self, ranks: Ranks) -> dict[tuple[Any, ...], np.ndarray]:
        """Gives all ranks' digests of the tensors that every batch had. Every rank must call it."""
        own = {key: whole for key, parts in self._parts.items() if len(whole := np.concatenate(parts)) == self.rows}
        parts = ranks.gather(lambda: own or None)
        shared = [key for key in (parts[0] if parts else ()) if all(key in part for part in parts)]
        return {key: np.concatenate([part[key] for part in parts]) for key in shared}


def trained_on(training: BatchDigests, calibration: BatchDigests, ranks: Ranks) -> str | None:
    """Words the fault if the calibration batches hold copies of training rows. Every rank must call it."""
    trained, calibrated = training.gather(ranks), calibration.gather(ranks)
    shared = [key for key in trained if key in calibrated]
    keys = telling if len(telling := [key for key in shared if not key[-1]]) > 1 else shared
    if len(keys) < 2:  # Inputs alone may be repeated on purpose, and labels alone are too alike.
        return None
    old, new = (sum(each[key] * (2 * at + 1) for at, key in enumerate(keys)) for each in (trained, calibrated))
    if SeenRows.of(np.asarray(old)).copied_share(np.asarray(new)) < SMALLEST_SHARE:
        return None
    return f"the calibration loader holds copies of training rows, so regions would cover too little. {_OWN_ROWS}"


def shared_with_other_roles(trainer: Trainer, roles: Roles) -> str | None:
    """Words the fault if the calibration loader draws the same items of one data set as a loader in another role."""
    loaders = running_loaders(trainer)
    others = {
        "the training loader, so regions would cover too little": trainer.train_dataloader,
        "the fit loader, so regions would cover too little": None if roles.fit is None else loaders[roles.fit],
        "the evaluation loader, whose coverage then says nothing": (
            None if roles.evaluation is None else loaders[roles.evaluation]
        ),
    }
    role = next((role for role, loader in others.items() if share_rows(loader, loaders[roles.calibration])), None)
    return role and f"validation loader {roles.calibration}, which calibrates, shares rows with {role}. {_OWN_ROWS}"


def share_rows(first: Any, second: Any) -> bool:
    """Says whether two loaders are known to have rows in common."""
    (one, own), (other, others) = _items(first), _items(second)
    return first is second or (one is not None and one is other and bool(np.isin(own, others).any()))


def _items(loader: Any) -> tuple[Any, Any]:
    """Gives the data set under any `Subset`, and the items that the loader draws from it, where that can be known."""
    if not isinstance(loader, data.DataLoader) or loader.batch_size is None:
        return None, None
    dataset: Any = loader.dataset
    sampler: Any = loader.sampler
    if isinstance(sampler, data.DistributedSampler):
        sampler = wrapped_sampler(sampler)[0] or sampler
    if type(sampler) is data.SubsetRandomSampler or isinstance(sampler, list | range):
        items = np.asarray(getattr(sampler, "indices", sampler))
    elif type(sampler) is data.WeightedRandomSampler:
        items = sampler.weights.cpu().numpy().nonzero()[0]
    elif type(sampler) in (data.SequentialSampler, data.RandomSampler, data.DistributedSampler):
        items = np.arange(len(getattr(sampler, "data_source", dataset)))
    else:
        return None, None
    while isinstance(dataset, data.Subset) and items.dtype.kind in "iu":
        dataset, items = dataset.dataset, np.asarray(dataset.indices)[items]
    return dataset, items
