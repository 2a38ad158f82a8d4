"""Writing results as Parquet, CSV or TSV, a batch at a time."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from embedgpu.errors import SettingsError
from embedgpu.system import atomic, streams
from embedgpu.system.paths import FilePath
from embedgpu.tabular.layout import Format
from embedgpu.tabular.opening import format_named

_LIKE_A_FORMULA = r"^('*[=+\-@\t\r])"


def check_name(path: FilePath) -> None:
    named = format_named(os.fspath(path))
    is_parquet = named is Format.PARQUET and not streams.compression_named(path)
    if not (is_parquet or named is Format.DELIMITED or atomic.is_stream(path)):
        raise SettingsError(f"The lists are written as .parquet, .csv or .tsv, so they should not be named '{path}'.")


def type_of_ids(ids: np.ndarray) -> Any:
    return pa.string() if ids.dtype == object else pa.int64()


def id_column(ids: np.ndarray, kind: Any) -> Any:
    return pa.array(list(map(str, ids)) if kind == pa.string() else ids, kind)


@contextlib.contextmanager
def _parquet_writer(file: IO[bytes], schema: Any) -> Iterator[Callable[[Any], None]]:
    with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        yield writer.write_table


@contextlib.contextmanager
def _csv_writer(file: IO[bytes], schema: Any, path: FilePath) -> Iterator[Callable[[Any], None]]:
    """An id that a spreadsheet would take for a formula gets a leading quote."""
    separator, compression = "\t" if streams.content_ending(path) == ".tsv" else ",", streams.compression_named(path)

    def write_bytes(data: Any) -> None:
        file.write(streams.compress(data, compression) if compression else data)

    def write_rows(table: Any) -> None:
        columns = [
            pc.replace_substring_regex(column, _LIKE_A_FORMULA, r"'\1") if column.type == pa.string() else column
            for column in table.columns
        ]
        text = pa.BufferOutputStream()
        csv.write_csv(
            pa.table(columns, schema=schema), text, csv.WriteOptions(include_header=False, delimiter=separator)
        )
        write_bytes(memoryview(text.getvalue()))

    write_bytes(f"{separator.join(schema.names)}\n".encode())
    yield write_rows


@contextlib.contextmanager
def table_writer(path: FilePath, schema: Any) -> Iterator[Callable[[Any], None]]:
    """A function that writes a table of Arrow's. The file takes its place only if the block ends well."""
    is_parquet = format_named(os.fspath(path)) is Format.PARQUET
    with (
        atomic.replacing(path) as file,
        _parquet_writer(file, schema) if is_parquet else _csv_writer(file, schema, path) as write_rows,
    ):
        yield write_rows
