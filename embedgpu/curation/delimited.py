"""CSV and TSV. Each row stays as it was written, and gains two cells."""

import re
from collections.abc import Iterable

from embedgpu.curation.base import Fields
from embedgpu.curation.tables import LabelledRows, TableRecords
from embedgpu.formats.results import Names
from embedgpu.system.streams import content_ending
from embedgpu.tabular.delimited import DelimitedTable
from embedgpu.tabular.table import Batch

_LIKE_A_FORMULA = re.compile(r"'*[=+\-@]")


class Delimited(TableRecords):
    _table: DelimitedTable

    def __init__(self, table: DelimitedTable, names: Names, fields: Fields, output: str, *, has_mark: bool) -> None:
        """`output` is the result's name. It starts with a byte order mark if the input does, since Excel needs one."""
        super().__init__(table, names, fields)
        for name in (fields.label, fields.score):
            if table.layout.header and name in map(str.strip, table.names):
                raise fields.refuse_clash(name, table.path)
        self._has_mark = has_mark
        self._separator = table.dialect.separator
        ending = content_ending(output or table.path)
        if ending == ".tsv":
            self._separator = "\t"
        elif ending == ".csv" and self._separator == "\t":
            self._separator = ","
        self._labels = [name.decode(errors="replace") for name in names.strings.as_list()]
        for number, label in enumerate(self._labels):
            if _LIKE_A_FORMULA.match(label) and not names.are_numbers[number]:
                self._labels[number] = f"'{label}"

    def _cell(self, text: str) -> str:
        is_spark = self._table.dialect.has_backslashes
        if is_spark:
            text = text.replace("\\", "\\\\")
        if not any(mark in text for mark in (self._separator, '"', "\r", "\n")):
            return text
        return '"' + text.replace('"', '\\"' if is_spark else '""') + '"'

    def _row(self, text: str, cells: Iterable[str], added: Iterable[str]) -> str:
        """`text` is how the input spells the `cells`."""
        if self._separator != self._table.dialect.separator:
            text = self._separator.join(map(self._cell, cells))
        return self._separator.join([text, *map(self._cell, added)]) + self._table.line_end

    def opening(self) -> bytes:
        text = "\ufeff" if self._has_mark else ""
        if self._table.layout.header:
            text += self._row(self._table.header_text, self._table.names, [self._fields.label, self._fields.score])
        return text.encode(errors="surrogateescape")

    def _content(self, batch: Batch, labelled: LabelledRows) -> bytes:
        records = [batch.records[row] for row in labelled.rows.tolist()]
        lines = []
        for record, label, score in zip(records, labelled.ids.tolist(), labelled.scores.tolist(), strict=True):
            added = ("", "") if label < 0 else (self._labels[label], f"{score:g}")
            lines.append(self._row(record.text, record.cells, added))
        return "".join(lines).encode()
