"""Reads newly labelled rows for an update: which answer each got, and what tells it from all other rows."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from conformal_torch.core.console import progress
from conformal_torch.core.keys import id_key
from conformal_torch.core.rows import Rows, strings
from conformal_torch.io.missing_targets import MissingTargets
from conformal_torch.io.options import TableOptions
from conformal_torch.io.row_reader import RowReader, Shard, table_at
from conformal_torch.rules.counted_rows import Marks
from conformal_torch.rules.tickets import is_ticket

_TICKET = "ticket"
_MOST_EQUAL = 0.05  # Up to this share of rows may equal others, and count once, without moving the coverage.
_MOST_VALUES = 1 << 27


class LabelledRows(NamedTuple):
    """Rows in time order, with what an online predictor needs of them."""

    rows: Rows
    tickets: np.ndarray | None
    """None if no ticket was given. One is empty where the row's answer had none."""
    marks: Marks
    have_keys: bool
    """Whether the marks tell the rows apart. Otherwise the tickets must."""

    def take(self, mask: np.ndarray) -> Self:
        """Keeps the rows that a mask or an index selects."""
        tickets = None if self.tickets is None else self.tickets[mask]
        return type(self)(self.rows.take(torch.from_numpy(mask)), tickets, self.marks.take(mask), self.have_keys)


def read_labelled(reader: RowReader, answers: Sequence[str]) -> LabelledRows:
    """Reads a whole table. Tickets come from its `ticket` column, or by id from the `answers` that predict wrote."""
    parts, missing, cells, values = [], MissingTargets(), [], 0
    with progress("reading") as bar:
        for shard in reader.shards():
            rows = reader.read(shard, None, missing).to(torch.device("cpu"))
            parts.append(rows)
            if reader.table.has(_TICKET) and not answers:
                cells += ticket_cells(reader, shard, rows).tolist()
            if (values := values + rows.preds.numel()) > _MOST_VALUES:
                raise ValueError(f"one update takes at most {_MOST_VALUES:,} outputs: split {reader.name} into parts")
            bar.update(len(shard.ids))
    missing.settle(reader.options)
    rows = Rows.join(parts)
    if not len(rows):
        raise ValueError(f"none of the rows of {reader.name} is left to update with")
    if len(answers) > 1 and not reader.has_ids:
        raise ValueError(f"{reader.name} needs an id column, to find each row among several files of answers")
    tickets = _tickets_by_id(rows, answers) if answers else strings(cells) if any(map(is_ticket, cells)) else None
    marks = Marks.of(rows, reader.layout.task, has_ids=reader.has_ids)
    labelled = LabelledRows(rows, tickets, marks, reader.has_ids or _differ_in_values(marks, tickets, reader.name))
    return labelled if rows.times is None else labelled.take(rows.times.argsort(kind="stable"))


def has_tickets(reader: RowReader) -> bool:
    """Says, from the first rows alone, whether the `ticket` column is that of answers. Their earliest have none."""
    if not reader.table.has(_TICKET):
        return False
    (cells,) = reader.table.head.written(_TICKET).values()
    return any(map(is_ticket, cells)) or not any(cells)


def ticket_cells(reader: RowReader, shard: Shard, rows: Rows) -> np.ndarray:
    """Gives the `ticket` column of the `rows` that were read from `shard`."""
    (cells,) = reader.input_columns(shard, rows, _TICKET).values()
    return strings(cells)


def _tickets_by_id(rows: Rows, paths: Sequence[str]) -> np.ndarray:
    assert rows.ids is not None
    spellings: dict[str, dict[str, str]] = {id_key(name): {} for name in rows.ids}
    for path in paths:
        with table_at(path, TableOptions()) as table:
            for batch in table.batches():
                ids = next(iter(batch.written("id").values()))
                tickets = next(iter(batch.written(_TICKET).values())) if table.has(_TICKET) else [""] * len(ids)
                for name, ticket in zip(ids, tickets, strict=True):
                    spellings.get(id_key(name), {})[name] = ticket
    # Another spelling stands in only where it is the one candidate, and no row's own: 007 and 7 may be two rows.
    found, own = {}, set(rows.ids)
    for name in rows.ids:
        tickets_of = spellings[id_key(name)]
        candidates = [name] if name in tickets_of else [each for each in tickets_of if each not in own]
        found[name] = tickets_of[candidates[0]] if len(candidates) == 1 else None
    if lacking := [name for name, ticket in found.items() if ticket is None]:
        raise ValueError(
            f"{len(lacking):,} rows are not among the answers, first the id {lacking[0]!r}: give --answers once for "
            "each file that predict wrote for them"
        )
    return strings(found[name] or "" for name in rows.ids)


def _differ_in_values(marks: Marks, tickets: np.ndarray | None, name: str) -> bool:
    """Says whether their values can name rows without ids. It raises if neither those nor tickets can."""
    rows = len(marks.values)
    equal, have_tickets = rows - len(np.unique(marks.values)), tickets is not None and (tickets != "").all()
    # A few rows cannot show whether equal values are common, and then their tickets are the safer names.
    if have_tickets and (equal > _MOST_EQUAL * rows or rows < 1 / _MOST_EQUAL):
        return False
    if equal > _MOST_EQUAL * rows:
        raise ValueError(
            f"{equal:,} rows of {name} equal earlier ones, and nothing says whether they are labels that were sent "
            "twice. Name each row with an id column (--id-column)"
        )
    return True
