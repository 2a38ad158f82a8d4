"""Parquet. The result has the same columns, compressed in the same way, and one more for each field."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from embedgpu.curation import parquet_metadata
from embedgpu.curation.parquet_results import ArrowFields, ParquetResult, beside_ids
from embedgpu.curation.tables import TableRecords
from embedgpu.curation.writers import Field, Output, Rows, Writer
from embedgpu.tabular import arrays
from embedgpu.tabular.fields import find_path, follow
from embedgpu.tabular.names import plain
from embedgpu.tabular.parquet import ParquetTable

# By the reader's name for a codec. pyarrow reads Hadoop's LZ4, but cannot write it.
_CODECS = {"UNCOMPRESSED": "NONE", "GZIP": "GZIP", "BROTLI": "BROTLI", "ZSTD": "ZSTD", "LZ4": "LZ4", "LZ4_RAW": "LZ4"}


def _are_int96(table: ParquetTable) -> list[bool]:
    """For each column of timestamps, nested or not, whether it has the old form of Spark and Hive."""
    leaves = table.metadata.schema
    times = [leaf for leaf in leaves if leaf.physical_type == "INT96" or leaf.logical_type.type == "TIMESTAMP"]
    return [leaf.physical_type == "INT96" for leaf in times]


def _fields_to_write(table: ParquetTable) -> list[Any]:
    """The input's fields, but for INT96 beside other timestamps, since pyarrow writes all in one way.

    Those become microseconds in UTC, which Spark reads as the same type.
    """
    are_int96 = _are_int96(table)
    if all(are_int96) or not any(are_int96):
        stored = table.metadata.schema.to_arrow_schema()  # It has Polars' views of strings, which the reader removes.
        return [
            own if arrays.without_views(own.type) == read.type else read
            for own, read in zip(stored, table.schema, strict=True)
        ]
    remaining = iter(are_int96)

    def modern(kind: Any) -> Any:
        return pa.timestamp("us", "UTC") if pa.types.is_timestamp(kind) and next(remaining) else kind

    return [field.with_type(arrays.with_leaves(field.type, modern)) for field in table.schema]


def _own_columns(rows: Rows) -> list[Any]:
    """Some rows are copied out, since a slice would keep its whole batch in memory."""
    records = rows.page.origin.records[rows.page.rows]
    if rows.size < len(records):
        are_kept = np.zeros(len(records), bool)
        are_kept[rows.places] = True
        records = records.filter(are_kept)
    return records.columns


class Parquet(TableRecords):
    _table: ParquetTable

    def __init__(self, table: ParquetTable, text_fields: Sequence[str], id_field: str, *, keeps_records: bool) -> None:
        super().__init__(table, text_fields, id_field, keeps_records=keeps_records)
        self._size = table.unpacked_size

    @property
    def _codec(self) -> str:
        metadata = self._table.metadata
        return _CODECS.get(metadata.row_group(0).column(0).compression if metadata.num_row_groups else "", "SNAPPY")

    @property
    def id_type(self) -> Any:
        schema = self._table.schema
        path = find_path(self.id_field, schema.names, lambda position: schema[position].type)
        if path is None:
            raise self.origin.table_fault(f"has more than one column like {self.id_field!r}. Name one with -id.")
        return follow(pa.nulls(0, schema[path.position].type), path.steps).type

    def ids_as_arrow(self, rows: Rows) -> Any:
        return self.ids(rows).values

    def _refuse_what_cannot_be_added(self, fields: list[Field]) -> None:
        table = self._table
        is_from_spark = parquet_metadata.is_from_spark(table.metadata.metadata or {})
        fold = str.lower if is_from_spark else str  # Spark ignores the case of names.
        for field in fields:
            if fold(field.name) in map(fold, table.names):
                raise field.clash(table.path)
        for leaf in table.metadata.schema:
            if leaf.converted_type == "INTERVAL":  # pyarrow would write it as plain bytes.
                problem = f"has intervals in {leaf.path!r}, which cannot be copied unchanged."
                raise table.origin.table_fault(f"{problem} Save them as numbers or as text.")

    def writer(self, output: Output, fields: list[Field], *, filters: bool) -> Writer:
        self._refuse_what_cannot_be_added(fields)
        table, added = self._table, ArrowFields(fields)
        metadata, index, new = table.metadata.metadata or {}, None, list(added.schema)
        if filters:
            taken = [*table.names, *(field.name for field in fields)]
            index = parquet_metadata.range_index(metadata, taken, table.metadata.num_rows)
        if index:
            new.append(pa.field(index.column, pa.int64()))
        schema = pa.schema([*_fields_to_write(table), *new], parquet_metadata.updated(metadata, new, index))

        def table_of(rows: Rows) -> Any:
            columns = [*_own_columns(rows), *added.arrays(rows)]
            if index:
                columns.append(pa.array(index.start + index.step * rows.numbers))
            try:
                return pa.Table.from_arrays(columns, schema=schema)
            except pa.ArrowInvalid as error:
                raise self.origin.table_fault(f"has a column that cannot be copied unchanged: {error}.") from error

        # A text's dictionary and extremes would take time and serve nothing.
        others = [leaf.path for leaf in table.metadata.schema if plain(leaf.path) != plain(self._text_fields[0])]
        are_int96 = _are_int96(table)
        return ParquetResult(
            output,
            schema,
            table_of,
            self._codec,
            use_dictionary=others + added.labelled,
            write_statistics=others + added.scalar,
            use_deprecated_int96_timestamps=any(are_int96) and all(are_int96),
        )

    def scores_writer(self, output: Output, fields: list[Field]) -> Writer:
        self._require_other_names(fields)
        return beside_ids(self, output, fields, self._codec)
