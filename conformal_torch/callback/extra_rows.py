"""Labels and outputs of rows outside the running pass: the training loader's, or those of a loader given to fit on."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from typing import Any, TypeVar

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from conformal_torch.callback.isolation import generators_restored, random_state_restored, undisturbed
from conformal_torch.callback.lightning_internals import prepared_batch, shards_loaders, training_loader
from conformal_torch.callback.loader_copies import UnreadableError, own_batches
from conformal_torch.callback.ranks import Ranks, shards_weights
from conformal_torch.callback.step_outputs import Extract, RowShapes, read_step, step_dict, tensors_in
from conformal_torch.core.rows import Rows

T = TypeVar("T")


@dataclass(frozen=True)
class TargetPlace:
    """Where in a batch the target is, so that labels can be read without running the model."""

    path: tuple[Any, ...]
    row_shape: tuple[int, ...]

    @staticmethod
    def find(batch: Any, outputs: Any) -> "TargetPlace | None":
        """The one tensor in `batch` that equals the target in its step's `outputs`; None if there is no such."""
        target = outputs.get("target") if isinstance(outputs, Mapping) else None
        if not isinstance(target, Tensor) or not target.ndim:
            return None
        paths = [
            path
            for path, leaf in tensors_in(batch)
            if leaf.shape == target.shape and torch.equal(*(each.to_dense().cpu().double() for each in (leaf, target)))
        ]
        return TargetPlace(paths[0], tuple(target.shape[1:])) if len(paths) == 1 and len(target) else None

    def read(self, batch: Any) -> Tensor | None:
        """The target of another batch; None if that is laid out differently."""
        try:
            leaf = reduce(getitem, self.path, batch)
        except (LookupError, TypeError):
            return None
        return leaf if isinstance(leaf, Tensor) and leaf.ndim and leaf.shape[1:] == self.row_shape else None


@dataclass(frozen=True)
class ExtraRows:
    """Reads `loader`, or else the training loader, on all ranks together. Raises `UnreadableError` on all or none."""

    trainer: Trainer
    ranks: Ranks
    max_rows: int
    dataloader_idx: int | None
    """What `validation_step` is told, if it is told at all."""
    extract: Extract | None
    are_labels: bool
    loader: Any = None

    def outputs(self) -> Rows:
        """What `validation_step` returns for these rows with the current weights, on the CPU."""
        parts = self._gather(lambda loader: Rows.join(rows) if (rows := [*self._steps(loader, whole=False)]) else None)
        return Rows.join(_without_copies(parts, lambda part: part.target)).distinct()

    def labels(self, place: TargetPlace | None, *, sparse: bool) -> Tensor:
        """The targets of all these rows, on the CPU."""

        def compact(target: Tensor) -> Tensor:
            return target.to_sparse() if sparse else target.to_dense()

        def own_labels(loader: Any) -> Tensor | None:
            targets = None if place is None else self._targets_at(loader, place, compact)
            if targets is None:
                targets = [compact(rows.target) for rows in self._steps(loader, whole=True)]
            return torch.cat(targets) if targets else None

        return torch.cat(_without_copies(self._gather(own_labels), lambda part: part))

    def _gather(self, read: Callable[[Any], T | None]) -> list[T]:
        def guarded() -> T | None:
            try:
                with random_state_restored(), undisturbed(self.trainer.lightning_module):
                    loader = training_loader(self.trainer) if self.loader is None else self.loader
                    if loader is None:
                        raise UnreadableError("there is none")
                    with generators_restored(loader, self.trainer.lightning_module):
                        return read(loader)
            except UnreadableError:
                raise
            except Exception as error:  # The user's own code, on batches that it was not written for.
                raise UnreadableError(f"reading it for validation_step failed with {error!r}") from error

        parts = self.ranks.gather(guarded)
        if not parts:
            raise UnreadableError("it has no rows")
        return parts

    def _targets_at(self, loader: Any, place: TargetPlace, compact: Callable[[Tensor], Tensor]) -> list[Tensor] | None:
        targets = []
        for batch, counted in self._batches(loader, whole=True):
            if (target := place.read(batch)) is None:
                return None
            targets.append(
                compact(
                    self._unsmoothed(target.cpu().index_select(0, torch.arange(len(target), device="cpu")[counted]))
                )
            )
        return targets

    def _steps(self, loader: Any, *, whole: bool) -> Iterator[Rows]:
        trainer, module = self.trainer, self.trainer.lightning_module
        if shards_weights(trainer):
            raise UnreadableError(f"{type(trainer.strategy).__name__} runs the model only in its own loops")
        takes_batch_idx = is_param_in_hook_signature(module.validation_step, "batch_idx", min_args=2)
        loader_idx = [] if self.dataloader_idx is None else [self.dataloader_idx]
        numbered, shapes = 0, RowShapes()

        def positions(count: int) -> Tensor:
            return torch.arange(numbered, numbered + count, device="cpu") * self.ranks.count + self.ranks.rank

        for batch_idx, (batch, counted) in enumerate(self._batches(loader, whole=whole)):
            batch = prepared_batch(trainer, batch, self.dataloader_idx or 0)
            with trainer.precision_plugin.val_step_context():
                outputs = module.validation_step(batch, *([batch_idx] if takes_batch_idx else []), *loader_idx)
            rows = read_step(shapes.restored(step_dict(outputs, batch, self.extract)), "validation_step", positions)
            rows = replace(rows, target=self._unsmoothed(rows.target))
            numbered += len(rows)
            yield rows.take(torch.arange(len(rows), device="cpu")[counted])

    def _unsmoothed(self, target: Tensor) -> Tensor:
        """Counts a smoothed or mixed training label as on from one half. Marks for unknown labels stay."""
        if not self.are_labels or not target.is_floating_point() or target.is_sparse:
            return target
        return torch.where((target > 0) & (target < 1), (target >= 0.5).to(target.dtype), target)

    def _batches(self, loader: Any, *, whole: bool) -> Iterator[tuple[Any, slice]]:
        same = shards_loaders(self.trainer)
        return own_batches(loader, self.ranks, same_on_all_ranks=same, max_rows=self.max_rows, whole=whole)


def _without_copies(parts: list[T], target_of: Callable[[T], Tensor]) -> list[T]:
    """The first rank's part alone if the loader is not sharded, so that every rank read the same rows."""
    first, *others = (target_of(part) for part in parts)
    copies = all(other.shape == first.shape and _same(other, first) for other in others)
    return parts[:1] if copies else parts


def _same(left: Tensor, right: Tensor) -> bool:
    if left.is_sparse:
        return torch.equal(left.coalesce().indices(), right.coalesce().indices())
    return torch.equal(left.nan_to_num(), right.nan_to_num())
