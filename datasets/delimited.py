"""The rows of a CSV or TSV table, below the header that names the wanted columns."""

import csv
import itertools
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from embedgpu.datasets.columns import Row, locate, missing_column, positions_of
from embedgpu.datasets.lines import Line, fault
from embedgpu.errors import DataError

log = logging.getLogger("embedgpu")
# Tab wins a tie, so that a table of one column may hold bare commas.
_SEPARATORS = "\t,;|"
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?[\s,;]*', re.IGNORECASE)
HEADER_SEARCH_LINES = 100
_LONGEST_CELL = 2**31 - 1


class _Header(NamedTuple):
    line: int
    last_line: int  # A quoted name may hold a line break.
    separator: str
    names: list[str]
    missing: list[str]

    @property
    def named_columns(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def _possible_headers(head: list[Line], separators: str, wanted: Sequence[str]) -> Iterator[_Header]:
    for start, separator in itertools.product(range(len(head)), separators):
        reader = csv.reader((line.text for line in head[start:]), delimiter=separator, skipinitialspace=True)
        names = next(reader)
        missing = [column for column in wanted if not positions_of(column, names)]
        yield _Header(head[start].number, head[start + reader.line_num - 1].number, separator, names, missing)


def _find_header(name: str, head: list[Line], separators: str, wanted: Sequence[str]) -> _Header:
    """The first line that names every wanted column. A lone name may be a title, so a line with several wins."""
    header = min(
        _possible_headers(head, separators, wanted),
        key=lambda each: (len(each.missing), -min(each.named_columns, 2), each.line, -each.named_columns),
    )
    if header.missing:
        error = missing_column(name, header.missing[0], header.names, f"line {header.line} has")
        raise DataError(f"{error} If it has no header, give -header 0.") if header.missing[0].isdigit() else error
    if any(line.text.strip() and not _EXCEL_HINT.fullmatch(line.text) for line in head[: header.line - 1]):
        log.info(f"the header is on line {header.line}; the lines above it are skipped")
    return header


def _numbered_header(name: str, head: list[Line], separators: str, wanted: Sequence[str]) -> _Header:
    """For a table without one. The separator is the first that cuts most rows into as many cells as the first row."""
    texts = [line.text for line in head if line.text.strip()]

    def widths(separator: str) -> list[int]:
        return list(map(len, csv.reader(texts, delimiter=separator, skipinitialspace=True)))

    separator = max(separators, key=lambda each: (found := widths(each)).count(found[0]) * (found[0] > 1))
    names = [str(number + 1) for number in range(widths(separator)[0])]
    for column in (column for column in wanted if column not in names):
        raise missing_column(name, column, names, "with -header 0, its columns are")
    return _Header(0, 0, separator, names, [])


def _records(name: str, lines: Iterator[Line], separator: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line and its cells."""
    taken: list[Line] = []
    put_back: deque[Line] = deque()

    def feed() -> Iterator[str]:
        while line := (put_back.popleft() if put_back else next(lines, None)):
            taken.append(line)
            yield line.text

    def is_bare_row(line: Line) -> bool:
        return separator == "\t" and line.text.count("\t") == width - 1

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True):
                if len(taken) > 1 and width > 1 and all(map(is_bare_row, taken)):
                    break
                yield taken[0].number, cells
                taken.clear()
            else:
                return
        except csv.Error as error:
            if not is_bare_row(taken[0]):
                problem = "opens a quote that is never closed."
                if "end of data" not in str(error):
                    problem = f"opens a quote that is not closed at a cell's end; see line {taken[-1].number:,}."
                raise fault(name, taken[0].number, f'{problem} Inside a quoted cell, write a quote as "".') from None
        # Many programs write TSV without quoting, and then a quote that starts a cell is only text.
        yield taken[0].number, taken[0].text.split("\t")
        put_back.extendleft(reversed(taken[1:]))
        taken.clear()


def delimited_rows(
    name: str, lines: Iterable[Line], wanted: Sequence[str], separator: str | None, has_header: bool
) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    lines = iter(lines)
    head = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    hint = _EXCEL_HINT.fullmatch(head[0].text)
    separators = separator or (hint[1] if hint else _SEPARATORS)
    header = (_find_header if has_header else _numbered_header)(name, head, separators, wanted)
    model = "the header" if has_header else "the first row"
    located, width = locate(name, header.line, wanted, header.names), len(header.names)
    body = itertools.chain(head[header.last_line or bool(hint) :], lines)
    first_width, short_rows, first_short_line = 0, 0, 0
    for line, cells in _records(name, body, header.separator, width):
        if not "".join(cells).strip():
            continue
        if has_header and width > 1 and cells == header.names:
            log.info(f"line {line:,} repeats the header and is skipped")
            continue
        first_width = first_width or len(cells)
        # Some programs end every row with a separator. In a single row, it shows that the cells have shifted.
        if len(cells) > width and (len(cells) != first_width or "".join(cells[width:]).strip()):
            advice = f"Put quotes around a cell that holds {header.separator!r}."
            raise fault(name, line, f"has {len(cells)} cells, but {model} has {width}. {advice}")
        if len(cells) < width:
            short_rows, first_short_line = short_rows + 1, first_short_line or line
        yield Row(line, {column: cells[at : at + 1] for column, at in located.items()})
    if short_rows:
        log.warning(
            f"rows with fewer cells than {model}: {short_rows:,}, the first on line {first_short_line:,}; "
            "their last cells count as empty"
        )
