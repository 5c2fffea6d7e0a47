"""Shares values among the ranks of a Trainer, and makes all of them fail together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer

T = TypeVar("T")
_SHARDING_STRATEGIES = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}


class Ranks:
    """The Trainer's ranks. One that raised alone would leave the others waiting, so errors wait for `gather`."""

    def __init__(self, trainer: Trainer) -> None:
        self.rank, self.count = trainer.global_rank, trainer.world_size
        root = trainer.strategy.root_device
        self.device = root if root.type == "cuda" else torch.device("cpu")  # Scores are float64, which MPS lacks.
        self._connected = dist.is_available() and dist.is_initialized() and dist.get_world_size() == self.count
        self._error: Exception | None = None
        if self.count > 1 and not self._connected:
            raise ValueError(
                f"ConformalCallback gathers through torch.distributed, which {type(trainer.strategy).__name__} does "
                "not use: calibrate on one device"
            )

    def attempt(self, work: Callable[[], T]) -> T | None:
        """The result of `work`, or None if this rank holds an error, from now or from before."""
        if self.count == 1:
            return work()
        if self._error is None:
            try:
                return work()
            except Exception as error:
                self._error = error
        return None

    def gather(self, work: Callable[[], T | None]) -> list[T]:
        """Every rank's result of `work`, in the order of the ranks, leaving out None. Every rank must call it."""
        result = self.attempt(work)
        own_error, self._error = self._error, None
        parts: list[Any] = [(result, None if own_error is None else _portable(own_error, self.rank))] * self.count
        if self._connected:
            # Objects, because gathering tensors aborts on unequal lengths.
            with torch.inference_mode(False):
                dist.all_gather_object(parts, parts[0])
        for rank, (_, error) in enumerate(parts):
            if error is not None:
                raise own_error if rank == self.rank and own_error is not None else error
        return [result for result, _ in parts if result is not None]

    def first(self, work: Callable[[], T | None]) -> T | None:
        """The result of `work` on the lowest rank that has one. Every rank must call it."""
        return next(iter(self.gather(work)), None)

    def on_rank_zero(self, work: Callable[[], T | None]) -> T | None:
        """Runs `work` on rank 0 alone, and gives every rank its result. Every rank must call it."""
        return self.first(lambda: work() if self.rank == 0 else None)


def _portable(error: Exception, rank: int) -> Exception:
    """An error of the same meaning that is sure to survive pickling."""
    message = "\n".join([f"on rank {rank}: {error}", *getattr(error, "__notes__", ())])
    if type(error).__module__.startswith("conformal_torch"):
        return type(error)(message)
    kind = next((kind for kind in (ValueError, OSError) if isinstance(error, kind)), RuntimeError)
    return kind(message)


def shards_weights(trainer: Trainer) -> bool:
    """Whether no rank holds the whole model. By name, because each Lightning package has its own classes."""
    return any(kind.__name__ in _SHARDING_STRATEGIES for kind in type(trainer.strategy).__mro__)
