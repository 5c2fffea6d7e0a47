"""What the caller says about reading a table."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

SMALLEST_SHARD = 8


@dataclass(frozen=True)
class TableOptions:
    """Each field is the command's flag of the same name. What is None is found from the table."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    columns: str | None = None
    date_format: str | None = None
    id_column: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    label_separator: str | None = None
    group_column: str | None = None
    time_column: str | None = None
    split_by: str | None = None
    logits: str | None = None
    probabilities: str | None = None
    predictions: str | None = None
    lower: str | None = None
    upper: str | None = None
    targets: str | None = None
    features: str | None = None
    label_names: str | None = None
    drop_missing_targets: bool = False
    empty_labels: str | None = None
    skip_empty_texts: bool = False
    shard_rows: int | None = None
    batch_size: int = 32
    limit: int | None = 1
    device: str | None = None
    task: str | None = None
    """The task of the score that was asked for, which decides between several kinds of saved output."""
    inputs: str | None = None
    """That score's `inputs`. With `"quantiles"`, each target has a lower and an upper column."""


class TextReader(Protocol):
    """A model that makes the outputs from a table's texts."""

    names: list[str]

    @property
    def is_regressor(self) -> bool | None:
        """Whether the outputs are a regressor's. With None, the table decides."""

    def outputs(self, texts: list[str], kind: str, places: list[str]) -> "Tensor":
        """Gives the `kind` of output that a calibration takes. `places` name the texts in an error."""
