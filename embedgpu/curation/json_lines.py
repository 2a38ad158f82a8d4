"""JSON Lines. A record gains its fields, and the rest of its bytes pass through as they are."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from embedgpu.core.symbols import pack_strings
from embedgpu.core.texts import Allocate, Texts
from embedgpu.curation.records import ROW, Part
from embedgpu.curation.tables import TableRecords, no_such_id
from embedgpu.curation.writers import Field, Output, Rows, TextWriter, Writer, json_keys, objects_writer
from embedgpu.formats import cells
from embedgpu.prediction.feeds import Page
from embedgpu.system.buffers import shared_buffers
from embedgpu.tabular.columns import describe_nesting
from embedgpu.tabular.json_lines import JsonLinesTable, JsonObjects, are_nested, have_value
from embedgpu.tabular.json_scan import unescaped
from embedgpu.tabular.origin import NOT_UTF8
from embedgpu.text.arrow import texts_in_place


class JsonLines(TableRecords):
    def __init__(self, table: JsonLinesTable, text_fields: Sequence[str], id_field: str) -> None:
        super().__init__(table, text_fields, id_field, keeps_records=True)
        self._buffers = shared_buffers()
        self._names = list(dict.fromkeys(text_fields))  # An id is copied as it stands, and makes no record bad.
        self._lacks_ids = bool(id_field and table.names) and not table.has(id_field)  # So far.

    def _load(self, load_batch: Any, allocate: Allocate) -> Page:
        """The texts are unescaped straight into the memory that the device reads."""
        batch = load_batch(allocate=allocate)
        return Page(texts_in_place(batch[self._text_fields[0]].texts(), allocate), batch)

    def part(self, page: Page) -> Part:
        if self._lacks_ids and page.origin.records.find(self.id_field, {}).lengths.any():
            self._lacks_ids = False
        return super().part(page)

    def require_what_was_named(self) -> None:
        if self._lacks_ids:
            raise no_such_id(self._table, self.id_field)

    def _written_ids(self, rows: Rows) -> Texts:
        return rows.page.origin.records.find(self.id_field, {}).take(rows.in_batch)

    def ids_as_json(self, rows: Rows) -> cells.Column:
        """As they were written. A record that is bad for its text keeps its id."""
        if not self.id_field:
            return super().ids_as_json(rows)
        return cells.of_json(self._written_ids(rows))

    def ids_as_arrow(self, rows: Rows) -> Any:
        """Strings, since no record shows which type the later ones have."""
        ids = self._written_ids(rows)
        if are_nested(ids).any():
            raise self.origin.table_fault(describe_nesting(self.id_field))
        try:
            return unescaped(ids, have_value(ids)).cast(self.id_type)
        except pa.ArrowInvalid:
            raise self.origin.table_fault(f"has a value in {self.id_field!r} that {NOT_UTF8}") from None

    def _nulls(self, objects: JsonObjects, fields: list[Field], rows: Rows) -> cells.Nulls:
        """A record may have a field already, but only with no value."""
        nulls = cells.Nulls(*np.zeros((2, len(fields), rows.size), np.int64))
        for column, field in enumerate(fields):
            values, found = objects.exactly(field.name)
            if found:
                if have_value(values).any():
                    raise field.clash(self._table.path)
                _, nulls.starts[column], nulls.stops[column] = values.take(rows.in_batch)
        return nulls

    def writer(self, output: Output, fields: list[Field], *, filters: bool) -> Writer:
        keys = pack_strings(json_keys([field.name for field in fields]))

        def spell(rows: Rows) -> np.ndarray:
            objects = rows.page.origin.records
            lines, nulls = objects.texts.take(rows.in_batch), self._nulls(objects, fields, rows)
            columns = rows.cells(fields, as_json=True)
            return cells.extended_objects(lines, rows.are_good, columns, keys, nulls, self._buffers.take)

        return TextWriter(output, spell)

    def scores_writer(self, output: Output, fields: list[Field]) -> Writer:
        self._require_other_names(fields)
        return objects_writer(output, self.id_field or ROW, self.ids_as_json, fields)
