"""Results in Parquet: the fields as Arrow's columns, beside ids or beside the input's own columns."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from embedgpu.curation.records import ROW, Records
from embedgpu.curation.tables import TableRecords
from embedgpu.curation.writers import Field, Output, Rows, Writer
from embedgpu.errors import SettingsError
from embedgpu.formats.results import Names
from embedgpu.tabular.parquet_writer import ParallelWriter


def _label_array(names: Names) -> Any:
    """Numbers, if all labels are such as fit one of Arrow's types, and otherwise strings."""
    labels = [name.decode(errors="replace") for name in names.strings.as_list()]
    if names.are_numbers.all():
        with contextlib.suppress(ValueError, OverflowError):
            return pa.array(list(map(json.loads, labels)))
    return pa.array(labels)


class ArrowFields:
    def __init__(self, fields: list[Field]) -> None:
        self._labels = [_label_array(field.labels) if field.labels else None for field in fields]
        self.schema = []
        for field, labels in zip(fields, self._labels, strict=True):
            kind = pa.list_(pa.float32(), field.dim) if field.dim else pa.float32()
            self.schema.append(pa.field(field.name, kind if labels is None else labels.type))
        self.labelled = [field.name for field in fields if field.labels]
        self.scalar = [field.name for field in fields if not field.dim]

    def arrays(self, rows: Rows) -> list[Any]:
        arrays = []
        for column, labels in zip(rows.columns, self._labels, strict=True):
            if labels is not None:
                arrays.append(labels.take(pa.array(column, mask=column < 0)))
            elif column.ndim == 1:
                arrays.append(pa.array(column, mask=np.isnan(column)))
            else:
                arrays.append(pa.FixedSizeListArray.from_arrays(pa.array(column.ravel()), column.shape[1]))
        return arrays


def _checked_level(codec: str, level: int, name: str) -> int | None:
    if not level:
        return None
    if codec == "NONE" or not pa.Codec.supports_compression_level(codec):
        raise SettingsError(f"-compressLevel does not apply to '{name}', whose codec is {codec.title()}.")
    highest = pa.Codec.maximum_compression_level(codec)
    if level > highest:
        raise SettingsError(f"-compressLevel must be at most {highest} for {codec.title()}, not {level}.")
    return level


class ParquetResult(Writer):
    def __init__(
        self, output: Output, schema: Any, table_of: Callable[[Rows], Any], codec: str, **options: Any
    ) -> None:
        """`options` are those of pyarrow's writer."""
        self._table_of = table_of
        level = _checked_level(codec, output.level, output.name or "-")
        self._writer = ParallelWriter(
            output.file, schema, output.cores, compression=codec, compression_level=level, **options
        )

    def content(self, rows: Rows) -> Any:
        return self._table_of(rows) if rows.size else None

    def write(self, content: Any) -> None:
        if content is not None:
            self._writer.write(content)

    def __exit__(self, *failure: Any) -> None:
        self._writer.__exit__(*failure)


def beside_ids(records: Records, output: Output, fields: list[Field], codec: str = "SNAPPY") -> Writer:
    """A result with each record's id and the fields, for records of any format."""
    added = ArrowFields(fields)
    with_ids = records if isinstance(records, TableRecords) and records.id_field else None
    id_field = pa.field(records.id_field, with_ids.id_type) if with_ids else pa.field(ROW, pa.int64())
    schema = pa.schema([id_field, *added.schema])

    def table_of(rows: Rows) -> Any:
        ids = with_ids.ids_as_arrow(rows) if with_ids else pa.array(rows.numbers)
        return pa.Table.from_arrays([ids, *added.arrays(rows)], schema=schema)

    described = [id_field.name, *added.scalar]
    return ParquetResult(output, schema, table_of, codec, use_dictionary=added.labelled, write_statistics=described)
