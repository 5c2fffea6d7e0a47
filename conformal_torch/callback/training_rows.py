"""Remembers the rows that train the model, and recognises them among calibration rows, whatever the score."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from conformal_torch.callback.ranks import Ranks
from conformal_torch.callback.shared_rows import OWN_ROWS
from conformal_torch.callback.step_outputs import step_dict, tensors_in
from conformal_torch.core.copies import SMALLEST_SHARE, SeenRows, digests_of
from conformal_torch.core.fitted_rows import SHARE_OF_TARGETS

_MOST_ROWS = 100_000
_MOST_VALUES = 4096
_MOST_TRAININGS = 4
_FAULT = "the calibration loader holds {}, so regions would cover too little. " + OWN_ROWS


class _Column(NamedTuple):
    """The digests of one tensor of all batches."""

    digests: np.ndarray
    width: int
    is_number: bool
    """Whether it is one integer a row. That may be the row's number, which differs from one data set to the next."""


class _Table(NamedTuple):
    """A loader's columns by their paths in a batch, and the path of its targets if that is known."""

    columns: dict[str, _Column]
    target: str | None


class BatchDigests:
    """Digests of each tensor in the first rows of a loader, which recognise those rows in any other loader."""

    def __init__(self) -> None:
        self._parts: dict[str, list[_Column]] = defaultdict(list)
        self._target: str | None = None
        self._rows = 0

    def add(self, batch: Any, target: Any = None) -> None:
        """Takes a batch with its step's `target`, if any, and keeps only 8 bytes for each tensor and row."""
        leaves = {repr(path): leaf for path, leaf in tensors_in(batch) if leaf.ndim and not leaf.is_nested}
        if not leaves or self._rows >= _MOST_ROWS:
            return
        rows = len(next(iter(leaves.values())))
        leaves = {
            at: leaf for at, leaf in leaves.items() if len(leaf) == rows and not (leaf.is_complex() or leaf.is_sparse)
        }
        if not self._rows:
            self._target = _target_among(leaves, batch, target)
        for path, leaf in leaves.items():
            flat = leaf[..., None].flatten(1)
            digests = digests_of(flat[:, :: flat.shape[1] // _MOST_VALUES + 1])
            self._parts[path].append(_Column(digests, flat.shape[1], leaf.ndim == 1 and not leaf.is_floating_point()))
        self._rows += rows

    def gather(self, ranks: Ranks) -> _Table:
        """Gives all ranks' digests of the tensors that every batch had. Every rank must call it."""
        joined = {path: _joined(parts) for path, parts in self._parts.items()}
        own = _Table({path: each for path, each in joined.items() if len(each.digests) == self._rows}, self._target)
        if not (tables := ranks.gather(lambda: own if own.columns else None)):
            return _Table({}, None)
        shared = [path for path in tables[0].columns if all(path in table.columns for table in tables)]
        columns = {path: _joined([table.columns[path] for table in tables]) for path in shared}
        return _Table(columns, tables[0].target if tables[0].target in columns else None)


class TrainingRows:
    """The batches of a training's first epoch, and samples of the trainings behind a loaded checkpoint."""

    def __init__(self, *, are_classes: bool) -> None:
        self.batches = BatchDigests()
        self._are_classes = are_classes
        self._own: dict[str, Any] | None = None
        self._loaded: list[dict[str, Any]] = []

    def forget(self) -> None:
        """Starts a training, which may have other rows."""
        self.batches, self._own, self._loaded = BatchDigests(), None, []

    def state(self) -> list[dict[str, Any]]:
        """Gives a sample of constant size of each training, as tensors and built-in types."""
        states = [*self._loaded, *filter(None, [self._own])]
        return list({each["rows"]["checksum"]: each for each in states}.values())[-_MOST_TRAININGS:]

    def load_state(self, state: list[dict[str, Any]]) -> None:
        """Adopts what `state` gave."""
        self._loaded = state

    def sample(self, ranks: Ranks) -> None:
        """Prepares `state`, also where no validation has run. Every rank must call it."""
        trained = self.batches.gather(ranks)
        target = self._own["target_path"] if self._own else trained.target
        self._keep(_record(trained, list(trained.columns), target))

    def fault(self, calibration: BatchDigests, ranks: Ranks) -> str | None:
        """Words the fault if the calibration batches hold training rows. Every rank must call it."""
        trained, new = self.batches.gather(ranks), calibration.gather(ranks)
        target = _counterpart(new, trained)
        self._keep(_record(trained, list(trained.columns), target))
        shared = _record(trained, [path for path in trained.columns if path in new.columns], target)
        records = [*filter(None, [shared]), *(_converted(each, SeenRows.from_state) for each in self._loaded)]
        for record in records:
            paths = record["paths"]
            # Inputs alone may be repeated on purpose.
            comparable = len(paths) > 1 and all(path in new.columns for path in paths)
            if comparable and record["rows"].copied_share(_whole_rows(new, paths)) >= SMALLEST_SHARE:
                return _FAULT.format("copies of training rows")
        # Augmentation changes the inputs, so the targets are compared alone. Classes say too little about a row.
        if new.target is None or self._are_classes:
            return None
        seen = [record["targets"] for record in records if record["targets"] is not None]
        if any(each.copied_share(new.columns[new.target].digests) >= SHARE_OF_TARGETS for each in seen):
            return _FAULT.format("the targets of training rows, far more of them than chance explains")
        return None

    def _keep(self, record: dict[str, Any] | None) -> None:
        self._own = record and _converted(record, SeenRows.state)


def _record(table: _Table, paths: list[str], target: str | None) -> dict[str, Any] | None:
    """Gives the digests of whole rows and of the targets, but of no other single column, which a guess could reveal."""
    if target not in table.columns:
        target = None
    if not paths and target is None:
        return None
    paths = telling if len(telling := [path for path in paths if not table.columns[path].is_number]) > 1 else paths
    return {
        "paths": paths,
        "rows": SeenRows.of(_whole_rows(table, paths) if len(paths) > 1 else np.empty(0, np.int64)),
        "target_path": target,
        "targets": None if target is None else SeenRows.of(table.columns[target].digests),
    }


def _converted(record: dict[str, Any], convert: Any) -> dict[str, Any]:
    return record | {kind: convert(record[kind]) for kind in ("rows", "targets") if record[kind] is not None}


def _whole_rows(table: _Table, paths: list[str]) -> np.ndarray:
    return np.asarray(sum(table.columns[path].digests * (2 * at + 1) for at, path in enumerate(paths)))


def _joined(parts: list[_Column]) -> _Column:
    return parts[0]._replace(digests=np.concatenate([part.digests for part in parts]))


def _target_among(leaves: Mapping[str, Tensor], batch: Any, target: Any) -> str | None:
    """Finds the tensor of a batch that a step's `target` was made from, or else the one in the usual place."""
    if isinstance(target, Tensor) and not target.is_sparse:
        leaves = {path: leaf for path, leaf in leaves.items() if leaf.numel() == target.numel()}
        values = target.cpu().flatten().double().nan_to_num()
        equal = [at for at, leaf in leaves.items() if torch.equal(leaf.cpu().flatten().double().nan_to_num(), values)]
        if equal:
            return equal[0]
    # An integer that the step did not return as it is may be a row's number.
    leaves = {path: leaf for path, leaf in leaves.items() if leaf.ndim > 1 or leaf.is_floating_point()}
    usual = step_dict({}, batch[:2] if isinstance(batch, tuple | list) else batch, None).get("target")
    only = next(iter(leaves)) if target is not None and len(leaves) == 1 else None
    return next((path for path, leaf in leaves.items() if leaf is usual), only)


def _counterpart(calibration: _Table, trained: _Table) -> str | None:
    """Finds the targets in training batches, which may be laid out differently from the calibration's."""
    if calibration.target is None:
        return trained.target
    own = calibration.columns[calibration.target]
    alike = [at for at, each in trained.columns.items() if (each.width, each.is_number) == (own.width, own.is_number)]
    if calibration.target in alike:
        return calibration.target
    return alike[0] if len(alike) == 1 and not own.is_number else trained.target
