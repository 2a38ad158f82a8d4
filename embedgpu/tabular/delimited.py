"""CSV and TSV. Python's `csv` parses them: unlike Arrow's and DuckDB's readers, it notices an unclosed quote.

Where whole columns are read, Arrow takes the rows before the first that has a quote or is otherwise in doubt.
"""

import csv
import itertools
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from embedgpu.errors import DataError
from embedgpu.system.streams import LONGEST_LINE, check_line_length, named_failure
from embedgpu.system.threads import available_cores, ordered_map
from embedgpu.tabular.columns import Column
from embedgpu.tabular.dialect import Dialect, find_header, is_remark, number_columns
from embedgpu.tabular.layout import Format, Layout, separator_named
from embedgpu.tabular.lines import Line, Record, TextTable
from embedgpu.tabular.names import describe_absence, positions_of
from embedgpu.tabular.plain_rows import plain_columns, whole_lines, without_lines
from embedgpu.tabular.table import Batch

log = logging.getLogger("embedgpu.data")
_HEAD_LINES, _HEAD_SIZE = 100, 1 << 22  # The header is looked for in these.
MOST_LINES = 10**6  # Of one record.
_CHECKED_LINES = 1 << 12
_LONG_RECORD = 1 << 16  # A shorter one is not worth checking against the limit.
_PLAIN_BLOCK = 1 << 22  # Bytes.
_LINE_ENDS = "\r\n"
_DRAWN = re.compile(r"[-+:|\s]*")
# What the shells of databases, Spark and pandas print under a table.
_FOOTER = re.compile(
    r"\((\d+) rows?( affected)?\)|\(\d+ row\(s\) affected\)|\[\d+ rows x \d+ columns\]|only showing top \d+ rows?"
    r"|\d+ (rows?|record\(s\)) (in set|selected)(, \d+ warnings?)?\.?( \([\w. ]+\))?|Time: [\d.,]+ ms( \(.*\))?"
)


def _head_of(lines: Iterator[Line]) -> list[Line]:
    head, size = [], 0
    for line in itertools.islice(lines, _HEAD_LINES):
        head.append(line)
        size += len(line.text)
        if size > _HEAD_SIZE:
            break
    return head


def _is_rule(cells: list[str]) -> bool:
    """Whether a row is the line of dashes that Markdown and database shells draw under a header."""
    return all(map(_DRAWN.fullmatch, cells)) and any("---" in cell for cell in cells)


def _is_footer(record: Record, width: int, rows_above: int) -> bool:
    """In a table of one column such a line may also be data, so there it must give the right number of rows."""
    footer = _FOOTER.fullmatch(record.text.strip())
    return footer is not None and (width > 1 or footer[1] == str(rows_above))


class _RecordReader:
    """Parses lines into records. One that `csv` refuses is read again, with Spark's quotes or as unquoted TSV."""

    def __init__(self, table: "DelimitedTable", lines: Iterator[Line], may_change_escape: bool) -> None:
        self._table, self._lines = table, lines
        self._may_change_escape = may_change_escape
        self._width = len(table.names)
        self._taken: list[Line] = []  # The lines of the record that is being parsed.
        self._put_back: deque[Line] = deque()
        self._first_backslashes = 0  # The first line that Spark's quotes would have changed.

    def _check_length(self, size: int) -> None:
        """Refuse the record that is being parsed if it is too long, as it becomes when a quote is never closed."""
        if len(self._taken) >= MOST_LINES:
            raise csv.Error  # As for any unclosed quote, since in TSV that may be only text.
        if len(self._taken) % _CHECKED_LINES == 0 or size > LONGEST_LINE:  # A check looks up the free memory.
            check_line_length(self._table.path, size, f"quoted cell (from line {self._taken[0].number:,})")

    def _feed(self) -> Iterator[str]:
        size = 0
        while line := (self._put_back.popleft() if self._put_back else next(self._lines, None)):
            size = size + len(line.text) if self._taken else 0
            self._taken.append(line)
            if size > _LONG_RECORD:
                self._check_length(size)
            yield line.text

    def _give_back(self) -> None:
        self._put_back.extendleft(reversed(self._taken))
        self._taken = []

    def _record(self, cells: list[str]) -> Record:
        """Make a record of the lines that were taken."""
        taken, self._taken = self._taken, []
        text = taken[0].text if len(taken) == 1 else "".join(line.text for line in taken)
        if self._may_change_escape and not self._first_backslashes and ("\\\\" in text or '\\"' in text):
            self._first_backslashes = taken[0].number
        return Record(taken[0].number, cells, text.rstrip(_LINE_ENDS))

    def _is_bare_row(self, line: Line) -> bool:
        """Many programs write TSV without quoting, and so does MovieLens. A quote that starts a cell is then text."""
        separator = self._table.dialect.separator
        return (separator == "\t" or len(separator) > 1) and line.text.count(separator) == self._width - 1

    def _swallows_rows(self) -> bool:
        return len(self._taken) > 1 and self._width > 1 and all(map(self._is_bare_row, self._taken))

    def _may_have_backslashes(self) -> bool:
        return self._may_change_escape and any('\\"' in line.text for line in self._taken)

    def _with_backslashes(self) -> Record | None:
        """Read the record again with Spark's quotes. If it is then whole, they hold for the rest of the table."""
        dialect = self._table.dialect._replace(has_backslashes=True)
        self._give_back()
        try:
            cells = next(dialect.rows(self._feed(), strict=True))
        except csv.Error:
            return None
        if len(cells) != self._width or self._swallows_rows():
            return None
        if self._first_backslashes:
            raise self._table.origin.fault(
                self._taken[0].number,
                f'writes a quote as \\", which changes what the backslashes on line {self._first_backslashes:,} mean. '
                "If Spark wrote the table, give -escape backslash, and otherwise -escape quote.",
            )
        self._table.dialect, self._may_change_escape = dialect, False
        return self._record(cells)

    def _unclosed_quote(self, error: csv.Error) -> DataError:
        if len(self._taken) >= MOST_LINES:
            problem = f"opens a quote that is not closed within {MOST_LINES:,} lines, which is the limit."
        elif "end of data" in str(error):
            problem = "opens a quote that is never closed."
        else:
            problem = f"opens a quote that is not closed at a cell's end; see line {self._taken[-1].number:,}."
        escaped = '\\"' if self._table.dialect.has_backslashes else '""'
        advice = f"Inside a quoted cell, write a quote as {escaped}."
        return self._table.origin.fault(self._taken[0].number, f"{problem} {advice}")

    def _read_again(self, failure: DataError | None) -> Record:
        """For a record that `csv` refused with `failure`, or whose cells are in doubt."""
        if self._may_have_backslashes():
            record = self._with_backslashes()
            if record is not None:
                return record
        is_bare = self._is_bare_row(self._taken[0])
        if failure and not is_bare:
            raise failure
        self._give_back()
        if is_bare:
            return self._record(next(self._feed()).rstrip(_LINE_ENDS).split(self._table.dialect.separator))
        return self._record(next(self._table.dialect.rows(self._feed())))

    def __iter__(self) -> Iterator[Record]:
        while True:
            failure = None
            try:
                for cells in self._table.dialect.rows(self._feed(), strict=True):
                    if self._swallows_rows() or (len(cells) != self._width and self._may_have_backslashes()):
                        break
                    yield self._record(cells)
                else:
                    return
            except csv.Error as error:
                failure = self._unclosed_quote(error)
            yield self._read_again(failure)


class _ShortRows:
    """Tells rows that leave out their empty last cells from rows that a line break in an unquoted cell has cut."""

    def __init__(self, width: int, wanted_width: int, full_rows: int) -> None:
        """`wanted_width` is the number of cells up to the last column that is read."""
        self._width, self._wanted_width = width, wanted_width
        self.count, self.first_line, self._full_rows = 0, 0, full_rows
        self._lack_wanted_cells = False
        self._all_join = True  # So far, short rows have always joined their neighbours to make a full row.
        self._joined_width = 0

    def add(self, record: Record) -> None:
        if len(record.cells) >= self._width:
            self._full_rows += 1
            self._all_join = self._all_join and not self._joined_width
            return
        self.count += 1
        self.first_line = self.first_line or record.line
        self._lack_wanted_cells = self._lack_wanted_cells or len(record.cells) < self._wanted_width
        self._joined_width = max(1, self._joined_width) + len(record.cells) - 1
        if self._joined_width == self._width:
            self._joined_width = 0

    @property
    def are_pieces(self) -> bool:
        """Whether they all join to make full rows, where chance is unlikely to have done that."""
        if not (self.count and self._full_rows and self._all_join) or self._joined_width:
            return False
        return self._lack_wanted_cells or self._full_rows > self.count


class DelimitedTable(TextTable):
    format = Format.DELIMITED

    def __init__(self, path: str, chunks: Iterable[bytes], layout: Layout, expected: Sequence[Any]) -> None:
        """`chunks` is the text as UTF-8. The header is the first line that has most of the `expected` names."""
        csv.field_size_limit(max(LONGEST_LINE, csv.field_size_limit()))
        self._chunks, self._head_chunks, self._plain_rows = iter(chunks), [b""], 0
        super().__init__(path, self._keeping_the_head())
        self.layout = layout
        head = _head_of(self._lines)
        if all(map(is_remark, head)):
            raise self.origin.table_fault(f"is empty, or starts with {_HEAD_LINES} blank lines.")
        given = Dialect(separator_named(layout.separator), has_backslashes=layout.escape == "backslash")
        if layout.header:
            header = find_header(head, given, expected)
        else:
            header = number_columns(self.origin, head, given, expected, unlikely=layout.list_separator)
        self.dialect, self.names = header.dialect, header.names
        self.header_text = "".join(line.text for line in head[header.start : header.stop]).rstrip(_LINE_ENDS)
        self.line_end = "\r\n" if head[header.start].text.endswith("\r\n") else "\n"
        self._first_line = header.start + 1
        self._has_titles = not all(map(is_remark, head[: header.start]))
        self._lines = itertools.chain(head[header.stop :], self._lines)
        self._lines_above = header.stop
        self._has_rule = any(_is_rule(line.text.split(self.dialect.separator)) for line in head)
        self._all_chunks, self._head_chunks = itertools.chain(self._head_chunks, self._chunks), []

    def _keeping_the_head(self) -> Iterator[bytes]:
        for chunk in self._chunks:
            if self._head_chunks:
                self._head_chunks.append(chunk)
            yield chunk

    def _all_batches(self, names: Sequence[Any]) -> Iterator[Batch]:
        separator = self.dialect.separator
        if len(self.names) > 1 and len(separator) == 1 and separator.isascii() and not self._has_rule:
            with named_failure(self.path):
                yield from self._plain_batches({name: self._position(name) for name in names})
        yield from super()._all_batches(names)

    def _plain_batches(self, positions: dict[Any, int]) -> Iterator[Batch]:
        """It leaves the lines from the first block on that is not plain."""
        first_name = self.names[0] if self.layout.header else ""
        cut = ordered_map(
            lambda block: (block, plain_columns(block, self.dialect.separator, len(self.names), first_name)),
            without_lines(whole_lines(self._all_chunks, _PLAIN_BLOCK), self._lines_above),
            available_cores(),
        )
        self._lines = iter([])
        for block, cells in cut:
            first = self._lines_above + self._plain_rows + 1
            if cells is None:
                self._lines = self._read_lines(itertools.chain([block], (later for later, _ in cut)), first)
                return
            places = np.arange(first, first + len(cells[0]))
            columns = {
                name: Column(cells[at], name, self.origin, places, is_untyped=True) for name, at in positions.items()
            }
            self._plain_rows += len(places)
            yield Batch(columns, places, len(block))

    def has(self, name: Any) -> bool:
        """Whether `name` finds a column."""
        return bool(positions_of(name, self.names))

    def _absence(self, name: Any) -> DataError:
        if not self.layout.header:
            problem = describe_absence(name, self.names, "with -header 0, its columns are")
            return self.origin.table_fault(f"{problem} If it has more, give its -separator.")
        problem = describe_absence(name, self.names, f"line {self._first_line} has")
        return self.origin.table_fault(
            f"{problem} If it has no header, give -header 0." if str(name).isdigit() else problem
        )

    def _data_rows(self) -> Iterator[Record]:
        """Without blank rows, repeats of the header, the line under it, and footers."""
        width, has_header = len(self.names), self.layout.header
        rule = None
        rows = self._plain_rows
        for record in _RecordReader(self, self._lines, may_change_escape=not self.layout.escape):
            line, cells, text = record
            if not any(map(str.strip, cells)) or text == rule:
                continue
            if has_header and width > 1 and cells == self.names:
                log.info(f"line {line:,} repeats the header and is skipped")
            elif has_header and not rows and _is_rule(cells) and (width > 1 or len(text) >= len(self.header_text)):
                log.info(f"line {line:,} only underlines the header; it and its repeats are skipped")
                rule = text
            elif (len(cells) < width or width == 1) and _is_footer(record, width, rows):
                log.info(f"line {line:,} is a footer and is skipped")
            else:
                rows += 1
                yield record

    def _records(self, wanted_width: int) -> Iterator[Record]:
        width, separator = len(self.names), self.dialect.separator
        model = "the header" if self.layout.header else "the first row"
        if self._has_titles:
            log.info(f"{model} is on line {self._first_line}; the lines above it are skipped")
        first_width = width if self._plain_rows else 0
        short_rows = _ShortRows(width, wanted_width, self._plain_rows)
        for record in self._data_rows():
            line, cells, text = record
            first_width = first_width or len(cells)
            short_rows.add(record)
            spare = len(cells) - width
            if spare < 0:
                record = Record(line, cells + [""] * -spare, text + separator * -spare)
            elif spare:
                # Some programs end every row with a separator. In a single row, it shows that the cells have shifted.
                if len(cells) != first_width or any(map(str.strip, cells[width:])):
                    advice = f"Put quotes around a cell that holds {separator!r}."
                    raise self.origin.fault(line, f"has {len(cells)} cells, but {model} has {width}. {advice}")
                record = Record(line, cells[:width], text.rsplit(separator, spare)[0])
            yield record
        if short_rows.are_pieces:
            problem = f"has fewer cells than {model}, and the lines below it have the rest."
            raise self.origin.fault(short_rows.first_line, f"{problem} Put quotes around a cell with a line break.")
        if short_rows.count:
            log.info(
                f"rows with fewer cells than {model}: {short_rows.count:,}, the first on line "
                f"{short_rows.first_line:,}; their last cells are empty"
            )
