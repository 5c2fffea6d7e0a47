"""The ways in which libraries hand over a data frame's rows one by one, with their names."""

import sqlite3
from contextlib import closing

import pyarrow as pa


def _from_a_database(frame):
    with closing(sqlite3.connect(":memory:")) as database:
        frame.to_sql("rows", database, index=False)
        database.row_factory = sqlite3.Row
        return database.execute("select * from rows").fetchall()


NAMED_ROWS = {
    "Series": lambda frame: [row for _, row in frame.iterrows()],
    "named tuples": lambda frame: list(frame.itertuples(index=False)),
    "tuples with the index": lambda frame: list(frame.itertuples()),
    "dicts": lambda frame: frame.to_dict("records"),
    "NumPy records": lambda frame: list(frame.to_records(index=False)),
    "Arrow structs": lambda frame: list(pa.RecordBatch.from_pandas(frame, preserve_index=False).to_struct_array()),
    "SQLite rows": _from_a_database,
}
