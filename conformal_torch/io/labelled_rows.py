"""Reads newly labelled rows for an update: which answer each got, and what tells it from all other rows."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from conformal_torch.core import reuse
from conformal_torch.core.console import progress
from conformal_torch.core.rows import Rows, strings
from conformal_torch.core.usage import UsedTable
from conformal_torch.io.missing_targets import MissingTargets
from conformal_torch.io.options import TableOptions
from conformal_torch.io.row_reader import RowReader, table_at
from conformal_torch.io.tables import asrs
from conformal_torch.rules.ledger import table_keys

_TICKET = "ticket"
_MOST_EQUAL = 0.05  # Up to this share of rows may equal others, and count once, without moving the coverage.
_MOST_VALUES = 1 << 27


class LabelledRows(NamedTuple):
    """Rows in time order, with what an online predictor needs of them."""

    rows: Rows
    tickets: np.ndarray | None
    """None if no ticket was given. One is empty where the row's answer had none."""
    keys: Tensor | None
    """int64: the same whenever the row is sent again. None where the tickets must tell the rows apart."""

    def take(self, mask: np.ndarray) -> Self:
        """Keeps the rows that a mask or an index selects."""
        index = torch.from_numpy(mask)
        tickets, keys = None if self.tickets is None else self.tickets[mask], self.keys
        return type(self)(self.rows.take(index), tickets, None if keys is None else keys[index])


def read_labelled(reader: RowReader, answers: Sequence[str], used: UsedTable | None) -> LabelledRows:
    """Reads a whole table. Tickets come from its `ticket` column, or by id from the `answers` that predict wrote."""
    parts, missing, cells, values = [], MissingTargets(), [], 0
    has_ids = bool(reader.layout.id_column or reader.table.first(("id", asrs.ID)))
    with progress("reading") as bar:
        for shard in reader.shards():
            rows = reader.read(shard, None, missing).to(torch.device("cpu"))
            parts.append(rows)
            if reader.table.has(_TICKET) and not answers:
                cells += next(iter(reader.input_columns(shard, rows, _TICKET).values()))
            if (values := values + rows.preds.numel()) > _MOST_VALUES:
                raise ValueError(f"one update takes at most {_MOST_VALUES:,} outputs: split {reader.name} into parts")
            bar.update(len(shard.ids))
    missing.settle(reader.options)
    rows = Rows.join(parts)
    if len(answers) > 1 and not has_ids:
        raise ValueError(f"{reader.name} needs an id column, to find each row among several files of answers")
    tickets = _tickets_by_id(rows, answers) if answers else _own_tickets(cells)
    labelled = LabelledRows(rows, tickets, _keys(rows, has_ids, tickets, reader.name) if len(rows) else None)
    _refuse_calibration_rows(rows, used, reader.name)
    return labelled if rows.times is None else labelled.take(rows.times.argsort(kind="stable"))


def _own_tickets(cells: list[str]) -> np.ndarray | None:
    # A table of support tickets has a column of that name too.
    return strings(cell.strip() for cell in cells) if any(cell.strip().startswith("t1_") for cell in cells) else None


def _tickets_by_id(rows: Rows, paths: Sequence[str]) -> np.ndarray:
    assert rows.ids is not None
    found: dict[str, str | None] = dict.fromkeys(rows.ids)
    for path in paths:
        with table_at(path, TableOptions()) as table:
            for batch in table.batches():
                ids = next(iter(batch.written("id").values()))
                tickets = next(iter(batch.written(_TICKET).values())) if table.has(_TICKET) else [""] * len(ids)
                found.update((name, ticket) for name, ticket in zip(ids, tickets, strict=True) if name in found)
    if lacking := [name for name, ticket in found.items() if ticket is None]:
        raise ValueError(
            f"{len(lacking):,} rows are not among the answers, first the id {lacking[0]!r}: give --answers once for "
            "each file that predict wrote for them"
        )
    return strings(found[name] or "" for name in rows.ids)


def _keys(rows: Rows, has_ids: bool, tickets: np.ndarray | None, name: str) -> Tensor | None:
    keys = table_keys(rows, by_id=has_ids)
    equal = 0 if has_ids else len(rows) - len(keys.unique())
    have_tickets = tickets is not None and (tickets != "").all()
    # A few rows cannot show whether equal values are common, and then their tickets are the safer names.
    if have_tickets and not has_ids and (equal > _MOST_EQUAL * len(rows) or len(rows) < 1 / _MOST_EQUAL):
        return None
    if equal > _MOST_EQUAL * len(rows):
        raise ValueError(
            f"{equal:,} rows of {name} equal earlier ones, and nothing says whether they are labels that were sent "
            "twice. Name each row with an id column (--id-column), or give --answers"
        )
    return keys


def _refuse_calibration_rows(rows: Rows, used: UsedTable | None, name: str) -> None:
    if used and len(rows) and reuse.used_share(reuse.repeats(rows, used["sample"]), len(rows), used["sample"]):
        raise ValueError(f"{name} holds rows that fitted or calibrated: give update only the rows that came later")
