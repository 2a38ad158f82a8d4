"""CSV and TSV. Each row stays as it was written, and gains a cell for each field."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from embedgpu.curation.records import ROW
from embedgpu.curation.tables import TableRecords
from embedgpu.curation.writers import Field, Output, Rows, TextWriter, Writer
from embedgpu.prediction.feeds import Feed
from embedgpu.system.streams import content_ending
from embedgpu.tabular.delimited import DelimitedTable

_LARGEST_PAGE = 1 << 22  # As Python's strings, its rows take several times as much.
_LIKE_A_FORMULA = re.compile(r"'*[=+\-@]")


def _label_cells(field: Field) -> list[str]:
    """By id. The last is for -1."""
    if not field.labels:
        return []
    labels = [name.decode(errors="replace") for name in field.labels.strings.as_list()]
    for number, label in enumerate(labels):
        if _LIKE_A_FORMULA.match(label) and not field.labels.are_numbers[number]:
            labels[number] = f"'{label}"
    return [*labels, ""]


class _RowSpeller:
    def __init__(self, table: DelimitedTable, output: str, fields: list[Field]) -> None:
        self._table, self._labels = table, list(map(_label_cells, fields))
        self._separator = table.dialect.separator
        ending = content_ending(output or table.path)
        if ending == ".tsv":
            self._separator = "\t"
        elif ending == ".csv" and self._separator == "\t":
            self._separator = ","

    def _cell(self, text: str) -> str:
        is_spark = self._table.dialect.has_backslashes
        if is_spark:
            text = text.replace("\\", "\\\\")
        if not any(mark in text for mark in (self._separator, '"', "\r", "\n")):
            return text
        return '"' + text.replace('"', '\\"' if is_spark else '""') + '"'

    def added_cells(self, columns: list[np.ndarray]) -> Iterator[tuple[str, ...]]:
        """For each row."""
        spelled = []
        for labels, column in zip(self._labels, columns, strict=True):
            if labels:
                spelled.append([labels[label] for label in column.tolist()])
            else:
                spelled.append(["" if math.isnan(score) else f"{score:g}" for score in column.tolist()])
        return zip(*spelled, strict=True)

    def row(self, cells: Iterable[str]) -> str:
        return self._separator.join(map(self._cell, cells)) + self._table.line_end

    def extended(self, text: str, cells: Iterable[str], added: Iterable[str]) -> str:
        """`text` is how the input spells the `cells`."""
        if self._separator != self._table.dialect.separator:
            return self.row([*cells, *added])
        return text + self._separator + self.row(added)


class Delimited(TableRecords):
    _table: DelimitedTable

    def __init__(self, table: DelimitedTable, text_fields: Sequence[str], id_field: str, *, has_mark: bool) -> None:
        """A result starts with a byte order mark if the input does, since Excel needs one."""
        super().__init__(table, text_fields, id_field, keeps_records=True)
        self._mark = "\ufeff" if has_mark else ""

    def feed(self) -> Feed:
        whole = super().feed()
        return whole._replace(loaders=lambda size: whole.loaders(min(size, _LARGEST_PAGE)))

    def _opening(self, header: str) -> bytes:
        return (self._mark + (header if self._table.layout.header else "")).encode(errors="surrogateescape")

    def writer(self, output: Output, fields: list[Field], *, filters: bool) -> Writer:
        table, speller = self._table, _RowSpeller(self._table, output.name, fields)
        for field in fields:
            if table.layout.header and field.name in map(str.strip, table.names):
                raise field.clash(table.path)

        def spell(rows: Rows) -> bytes:
            whole = rows.page.origin.records
            records = (whole[row] for row in np.arange(len(whole))[rows.in_batch].tolist())
            pairs = zip(records, speller.added_cells(rows.columns), strict=True)
            return "".join(speller.extended(record.text, record.cells, added) for record, added in pairs).encode()

        header = speller.extended(table.header_text, table.names, [field.name for field in fields])
        return TextWriter(output, spell, self._opening(header))

    def scores_writer(self, output: Output, fields: list[Field]) -> Writer:
        self._require_other_names(fields)
        speller = _RowSpeller(self._table, output.name, fields)

        def spell(rows: Rows) -> bytes:
            ids = self.ids(rows).strings() if self.id_field else map(str, rows.numbers.tolist())
            pairs = zip(ids, speller.added_cells(rows.columns), strict=True)
            return "".join(speller.row([own_id, *added]) for own_id, added in pairs).encode()

        header = speller.row([self.id_field or ROW, *(field.name for field in fields)])
        return TextWriter(output, spell, self._opening(header))
