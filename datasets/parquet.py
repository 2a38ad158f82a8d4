"""The rows of a Parquet table."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from embedgpu.datasets.columns import Row, locate, missing_column
from embedgpu.errors import DataError
from embedgpu.text import arrow
from embedgpu.text.parquet import named_damage


def _values(name: str, column: str, cell: Any) -> list[str]:
    values = []
    for value in cell if isinstance(cell, list) else [cell]:
        if isinstance(value, dict | list | tuple):
            raise DataError(
                f"'{name}' has nested values in {column!r}, which must be text, a number or a list of them."
            )
        if isinstance(value, float) and value.is_integer():  # pandas makes floats of ids that have gaps.
            value = int(value)
        if value is not None and value == value:
            text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            values.append(json.dumps(value) if isinstance(value, bool) else text)
    return values


def parquet_rows(name: str, wanted: Sequence[str]) -> Iterator[Row]:
    """A row's number stands in the place of its line."""
    parquet, numbers = arrow.library("Reading Parquet", "pyarrow.parquet"), itertools.count(1)
    with named_damage(name):
        file = parquet.ParquetFile(name)
        header = file.schema_arrow.names
        stored = {column: header[at] for column, at in locate(name, 1, wanted, header).items()}
        for column in (column for column in wanted if column not in stored):
            raise missing_column(name, column, header, "it has")
        for batch in file.iter_batches(4096, columns=list(set(stored.values()))):
            for cells in batch.to_pylist():
                yield Row(next(numbers), {column: _values(name, column, cells[stored[column]]) for column in wanted})
