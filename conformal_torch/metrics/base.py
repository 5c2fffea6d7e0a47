"""A metric that keeps a few numbers per row, in a form that survives dtype casts and ranks without rows."""

from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric

from conformal_torch.core.inputs import Array, as_device
from conformal_torch.core.keys import first_rows, row_keys
from conformal_torch.core.promise import Outcomes
from conformal_torch.core.region import Region

_NO_KEY = torch.iinfo(torch.int64).min


class RowMetric(Metric):
    """Keeps its float64 columns on the CPU by their bits, as int64, because `bf16-true` casts float states."""

    is_differentiable = False
    full_state_update = False

    _state: ClassVar[str]
    """Differs wherever the columns differ: MetricCollection merges metrics whose states agree on the first batch."""
    _columns: ClassVar[int]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"dist_sync_fn": _gather, **kwargs})
        self.add_state(self._state, [], dist_reduce_fx="cat")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Adds a batch, and returns the metric of that batch alone."""
        # Each call copies the state piece by piece, which is slow for thousands of pieces.
        setattr(self, self._state, [flat_state(getattr(self, self._state))])
        return super().forward(*args, **kwargs)

    def set_dtype(self, dst_type: str | torch.dtype) -> Self:
        """Does nothing: the states are exact integers."""
        return self

    def _on_device(self, result: Tensor) -> Tensor:
        """Moves a result to the metric's device, because NCCL cannot reduce a CPU tensor under `sync_dist=True`."""
        return result.to(as_device(self.device))

    def _append(self, *columns: Tensor, index: Array | None) -> None:
        rows = len(columns[0])
        keys = torch.full((rows,), _NO_KEY, device="cpu") if index is None else row_keys(index, rows)
        table = torch.stack([keys, *(column.double().view(torch.int64).cpu() for column in columns)], dim=1)
        getattr(self, self._state).append(table.flatten())

    def _distinct_columns(self) -> list[Tensor]:
        table = flat_state(getattr(self, self._state)).reshape(-1, 1 + self._columns)
        has_key = table[:, 0] != _NO_KEY
        keyed = table[has_key]
        table = torch.cat([table[~has_key], keyed[first_rows(keyed[:, 0])]])
        return list(table[:, 1:].T.contiguous().view(torch.float64))


def flat_state(state: Tensor | list[Tensor]) -> Tensor:
    """A `cat` state as one int64 tensor on the CPU. It is a list before syncing, and a tensor after."""
    pieces = state if isinstance(state, list) else [state]
    return torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *(piece.cpu() for piece in pieces)])


def checked_region(region: Region) -> Region:
    """Returns `region` if it is one, because the usual `(preds, target)` is an easy slip."""
    if not isinstance(region, Region):
        raise ValueError(f"region must be the result of predictor.predict(preds), got a {type(region).__name__}")
    return region


def outcomes_of(region: Region, target: Array) -> Outcomes:
    """Says, on the CPU, how each row fared by what the region's predictor promises."""
    return Outcomes(*(each.cpu() for each in checked_region(region).promise.outcomes(region, target)))


def _gather(state: Tensor, group: Any = None) -> list[Tensor]:
    # torchmetrics stands in for a rank without rows with a float tensor, and its own gather then aborts.
    parts: list[Any] = [None] * dist.get_world_size(group)
    with torch.inference_mode(False):
        dist.all_gather_object(parts, state.to("cpu", torch.int64, copy=True), group=group)
    return parts
