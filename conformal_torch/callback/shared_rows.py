"""Finds calibration rows that a loader in another role draws from the same data set."""

from typing import Any

import numpy as np
from pytorch_lightning import Trainer
from torch.utils import data

from conformal_torch.callback.lightning_internals import running_loaders, wrapped_sampler
from conformal_torch.callback.roles import Roles

OWN_ROWS = "Give each role its own rows, as torch.utils.data.random_split does"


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
    return role and f"validation loader {roles.calibration}, which calibrates, shares rows with {role}. {OWN_ROWS}"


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
