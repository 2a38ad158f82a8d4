"""Parquet, read a batch and written a row group at a time."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from embedgpu.core.texts import Allocate
from embedgpu.errors import DataError
from embedgpu.formats.results import Names
from embedgpu.inference.feeds import Feed, Loader, Page
from embedgpu.records.base import Fields, Piece, Records, Verdicts
from embedgpu.text import arrow
from embedgpu.text.parquet import named_damage

ROW_GROUP_BYTES = 1 << 26
_READ_AT_ONCE = 1 << 20
_MOST_ROWS = 1 << 16  # In a batch. The file's sizes understate a column of repeated texts.


class Parquet(Records):
    unit = "row"

    def __init__(self, path: str, fields: Fields, names: Names) -> None:
        super().__init__(path)
        self._fields, self._arrow = fields, arrow.library("Reading Parquet")
        self._parquet = arrow.library("Reading Parquet", "pyarrow.parquet")
        with named_damage(self.path):
            self._file = self._parquet.ParquetFile(path, buffer_size=_READ_AT_ONCE, pre_buffer=False)
            schema, self._metadata = self._file.schema_arrow, self._file.metadata
        if schema.names.count(fields.text) != 1:
            raise DataError(
                f"'{path}' has no column '{fields.text}'. Choose one with -field: {', '.join(schema.names)}."
            )
        if clashes := [name for name in fields[1:] if name in schema.names]:
            raise fields.refuse_clash(clashes[0], path)
        labels = [name.decode(errors="replace") for name in names.strings.as_list()]
        self._labels = self._arrow.array(list(map(int, labels)) if names.are_numbers.all() else labels)
        self._schema = schema.append(self._arrow.field(fields.label, self._labels.type))
        self._schema = self._schema.append(self._arrow.field(fields.score, self._arrow.float32()))
        self._groups = [self._metadata.row_group(group) for group in range(self._metadata.num_row_groups)]
        self._stored_per_row = Path(path).stat().st_size / max(1, self._metadata.num_rows)

    def feed(self) -> Feed:
        size = sum(group.total_byte_size for group in self._groups)

        def loaders(page_size: int) -> Iterator[Loader]:
            rows = min(_MOST_ROWS, 1 + page_size * self._metadata.num_rows // max(1, size))
            with named_damage(self.path):
                for batch in self._file.iter_batches(rows):
                    yield functools.partial(self._load, batch)

        return Feed(loaders, size)

    def _load(self, batch: Any, allocate: Allocate) -> Page:
        texts = arrow.as_bytes(batch[self._fields.text], f"The column '{self._fields.text}' of '{self.path}'")
        return Page(arrow.texts_of(texts, allocate), batch)

    def finish(self, page: Page, verdicts: Verdicts) -> Piece:
        batch, arrays = page.origin[page.rows], self._arrow.array
        are_good = arrow.are_present(batch[self._fields.text])
        lacks_label = ~are_good | (verdicts.ids < 0)
        added = self._labels.take(arrays(verdicts.ids, mask=lacks_label)), arrays(verdicts.scores, mask=lacks_label)
        out = self._arrow.RecordBatch.from_arrays([*batch.columns, *added], schema=self._schema)
        out = out.filter(~lacks_label) if verdicts.filters else out
        problems = dict.fromkeys(
            np.flatnonzero(~are_good).tolist(), f"it has no text in the column '{self._fields.text}'"
        )
        return Piece(out, len(batch), len(out), round(len(batch) * self._stored_per_row), problems)

    def write(self, contents: Iterable[Any], file: IO[bytes]) -> None:
        """It is compressed as the input is. A text's dictionary and extremes would take time and serve nothing."""
        codec = self._groups[0].column(0).compression if self._groups else "SNAPPY"
        others = [column.path for column in self._file.schema if column.path != self._fields.text] + [*self._fields[1:]]
        options = {
            "compression": codec.replace("UNCOMPRESSED", "NONE"),
            "use_dictionary": others,
            "write_statistics": others,
        }
        with self._parquet.ParquetWriter(file, self._schema, **options) as writer:
            waiting, size = [], 0
            for batch in filter(len, contents):
                waiting.append(batch)
                if (size := size + batch.nbytes) >= ROW_GROUP_BYTES:
                    writer.write_table(self._arrow.Table.from_batches(waiting))
                    waiting, size = [], 0
            if waiting:
                writer.write_table(self._arrow.Table.from_batches(waiting))
