"""What the formats of tables share. `tabular` reads them all, and each format only says how its result is written."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from embedgpu.core.texts import Allocate, Texts, new_bytes
from embedgpu.curation.records import PROBLEMS_SHOWN, ROW, Census, Part, Records
from embedgpu.curation.writers import Field, Rows
from embedgpu.errors import DataError
from embedgpu.formats import cells
from embedgpu.prediction.feeds import Feed, Loader, Page
from embedgpu.tabular.columns import Column
from embedgpu.tabular.layout import Format
from embedgpu.text.arrow import texts_of
from embedgpu.text.source import Source


class TableRecords(Records):
    def __init__(self, table: Any, text_fields: Sequence[str], id_field: str, *, keeps_records: bool) -> None:
        """`table` is the open `Table` of a file. Unless it `keeps_records`, only the texts and ids can be written."""
        super().__init__(table.origin)
        self._table, self._text_fields, self.id_field = table, text_fields, id_field
        self.format, self._keeps_records = table.format, keeps_records
        self._names = list(dict.fromkeys(filter(None, [*text_fields, id_field])))  # Of the columns to read.
        self._size = Source.single(table.path).size  # About that of the table in bytes, or 0 if it is not known.

    def feed(self) -> Feed:
        def loaders(page_size: int) -> Iterator[Loader]:
            for load in self._table.loaders(self._names, page_size, keep_records=self._keeps_records):
                yield functools.partial(self._load, load)

        return Feed(loaders, self._size)

    def _load(self, load_batch: Any, allocate: Allocate) -> Page:
        batch = load_batch()
        return Page(texts_of(batch[self._text_fields[0]].texts(), allocate), batch)

    def texts(self, page: Page, field: str) -> Texts:
        if field == self._text_fields[0]:
            return super().texts(page, field)
        return texts_of(page.origin[field].take(page.rows).texts(), new_bytes)

    def part(self, page: Page) -> Part:
        batch, rows = page.origin, page.rows
        nulls = {field: batch[field].take(rows).nulls() for field in self._text_fields}
        are_good = ~functools.reduce(np.logical_or, nulls.values())
        count, good = len(are_good), int(np.count_nonzero(are_good))
        size = round(batch.size * count / len(batch))
        are_blank = np.zeros(count, bool) if batch.blanks is None else batch.blanks[rows]
        if good == count:
            return Part(page, are_good, are_blank, Census(size, good))
        blank, problems = int(are_blank.sum()), []
        for row in np.flatnonzero(~are_good & ~are_blank)[:PROBLEMS_SHOWN].tolist():
            lacking = next(field for field, are_null in nulls.items() if are_null[row])
            problems.append((row, batch.problems.get(rows.start + row, f"has no text in {lacking!r}.")))
        return Part(page, are_good, are_blank, Census(size, good, count - good - blank, blank, tuple(problems)))

    def ids(self, rows: Rows) -> Column:
        return rows.page.origin[self.id_field].take(rows.in_batch)

    def ids_as_json(self, rows: Rows) -> cells.Column:
        if not self.id_field:
            return super().ids_as_json(rows)
        ids = self.ids(rows)
        texts = texts_of(ids.texts(), new_bytes)
        return cells.of_json(texts) if pa.types.is_integer(ids.values.type) else cells.of_strings(texts, ids.nulls())

    @property
    def id_type(self) -> Any:
        """In Arrow."""
        return pa.large_string()

    def ids_as_arrow(self, rows: Rows) -> Any:
        ids = self.ids(rows)
        return pa.array(ids.strings(), self.id_type, mask=ids.nulls())

    def _require_other_names(self, fields: list[Field]) -> None:
        """Of fields that stand beside the id."""
        for field in fields:
            if field.name == (self.id_field or ROW):
                raise field.clash(self._table.path)


def no_such_id(table: Any, named: str) -> DataError:
    columns = ", ".join(name[:40] for name in table.names[:20])
    return DataError(f"'{table.path}' has no field '{named}'. Choose one with -id: {columns}.")


def find_id(table: Any, named: str) -> str:
    """The field with the ids: the one that is `named`, or else `id`. It is empty if the table has none."""
    if named and table.format is not Format.JSON_LINES and not table.has(named):  # There, any record may bring a key.
        raise no_such_id(table, named)
    return named or ("id" if table.has("id") else "")
