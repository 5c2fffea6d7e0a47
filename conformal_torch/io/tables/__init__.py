"""Reads tables as people save them: JSON Lines, CSV, TSV, Parquet and xlsx. Imports no torch."""

from conformal_torch.io.tables.batch import Batch
from conformal_torch.io.tables.errors import TableError
from conformal_torch.io.tables.table import Table, open_table

__all__ = ["Batch", "Table", "TableError", "open_table"]
