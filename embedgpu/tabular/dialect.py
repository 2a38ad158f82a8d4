"""How a CSV or TSV table is written: its separator, its quotes, and where its header stands."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from embedgpu.tabular.lines import Line
from embedgpu.tabular.names import plain
from embedgpu.tabular.numbers import is_number
from embedgpu.tabular.origin import TableOrigin

# Tab wins a tie, so that a table of one column may hold bare commas. MovieLens has "::".
_SEPARATORS = "\t", ",", ";", "|", "::"
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?[\s,;]*', re.IGNORECASE)
_ESCAPE_OR_BACKSLASH = re.compile(r'\\[\\"]?')
_EVEN = 0.9  # The share of rows of one length that tells a table from prose.
_STAND_IN = "\0"  # For a separator of several characters, which `csv` lacks. No line holds it.


def _with_every_backslash_escaped(text: str) -> str:
    """Spark escapes only a quote and a backslash, and `csv` would drop a backslash before anything else."""
    return _ESCAPE_OR_BACKSLASH.sub(lambda match: match[0].ljust(2, "\\"), text)


class Dialect(NamedTuple):
    separator: str
    has_backslashes: bool = False  # A quote inside a quoted cell is written \", as Spark does.

    def rows(self, texts: Iterable[str], strict: bool = False) -> Iterator[list[str]]:
        """The cells of each row. It takes no more lines from `texts` than the rows so far have."""
        options: dict[str, Any] = {"skipinitialspace": True, "strict": strict}
        if self.has_backslashes:
            texts = map(_with_every_backslash_escaped, texts)
            options["escapechar"] = "\\"
        if len(self.separator) == 1:
            return csv.reader(texts, delimiter=self.separator, **options)
        rows = csv.reader((text.replace(self.separator, _STAND_IN) for text in texts), delimiter=_STAND_IN, **options)
        return ([cell.replace(_STAND_IN, self.separator) for cell in row] for row in rows)


class Header(NamedTuple):
    dialect: Dialect
    names: list[str]
    start: int  # The number of lines before it.
    stop: int  # The number of lines before the first row. A quoted name may hold a line break.


def is_remark(line: Line) -> bool:
    """Whether a line above the header is blank or Excel's hint, and so no title."""
    return not line.text.strip() or bool(_EXCEL_HINT.fullmatch(line.text))


def _separators(head: Sequence[Line], given: str) -> Sequence[str]:
    if given:
        return [given]
    hint = _EXCEL_HINT.fullmatch(head[0].text)
    return [hint[1]] if hint else _SEPARATORS


def _header_at(head: Sequence[Line], start: int, dialect: Dialect) -> Header:
    texts = iter([line.text for line in head[start:]])
    names = next(dialect.rows(texts))
    return Header(dialect, names, start, len(head) - len(list(texts)))


def _is_row_of(header: Header, line: Header, head: Sequence[Line], wanted: set[str]) -> bool:
    """Whether a line that has wanted names is only a row of an earlier header, as with "text" in a column of kinds."""
    if line.dialect != header.dialect or len(line.names) != len(header.names) or not all(header.names[1:]):
        return False
    columns = [column for column, name in enumerate(line.names) if plain(name) in wanted]
    others = [row for row in line.dialect.rows(each.text for each in head[header.stop :]) if row != line.names]
    recurs = any(row[column : column + 1] == [line.names[column]] for row in others for column in columns)
    return len(line.names) > 1 and (recurs or any(map(is_number, line.names)))


def find_header(head: Sequence[Line], given: Dialect, expected: Sequence[Any]) -> Header:
    """The first line with most of the expected names. A lone name may be a title, so a line with several wins."""
    wanted = set(map(plain, expected))

    def shortfall(header: Header) -> tuple[int, int, int, int]:
        names = [plain(name) for name in header.names if name.strip()]
        return len(wanted.difference(names)), max(0, 2 - len(names)), header.start, -len(names)

    dialects = [given._replace(separator=separator) for separator in _separators(head, given.separator)]
    starts = [start for start, line in enumerate(head) if not is_remark(line)]
    candidates = (min((_header_at(head, start, dialect) for dialect in dialects), key=shortfall) for start in starts)
    best = next(candidates)
    for candidate in candidates:
        if shortfall(best)[:2] == (0, 0):
            break
        if shortfall(candidate) < shortfall(best) and not _is_row_of(best, candidate, head, wanted):
            best = candidate
    return best


class _Fit(NamedTuple):
    """How a separator cuts some rows."""

    width: int  # Of the widest row.
    cut_share: float  # Of rows with several cells.
    even_share: float  # Of rows with the commonest number of cells.
    quotes: int  # That are left in cells. The right separator makes most of them the edges of cells.

    @classmethod
    def of(cls, texts: Sequence[str], dialect: Dialect) -> "_Fit":
        rows = list(dialect.rows(texts))
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return cls(
            width=max(widths, default=1),
            cut_share=widths.total() / len(rows),
            even_share=max(widths.values(), default=0) / len(rows),
            quotes=sum(cell.count('"') for row in rows for cell in row),
        )


def _best_separator(origin: TableOrigin, texts: Sequence[str], given: Dialect, least_width: int, unlikely: str) -> str:
    """The one that cuts most rows, into enough cells. If none cuts half of them, spaces may, or else a tab."""
    fits = {each: _Fit.of(texts, given._replace(separator=each)) for each in _SEPARATORS}
    ranks = {each: (fit.width >= least_width, fit.cut_share) for each, fit in fits.items() if fit.cut_share >= 0.5}
    if least_width > 1 and not any(is_wide_enough for is_wide_enough, _ in ranks.values()):
        spaces = _Fit.of(texts[len(texts) // 2 :], given._replace(separator=" "))  # Below any title.
        if spaces.width >= least_width and spaces.even_share == 1:
            return " "
    best = [each for each, rank in ranks.items() if rank == max(ranks.values())]
    if not best or "\t" in best:
        return "\t"
    best = [each for each in best if each != unlikely] or best
    fewest_quotes = min(fits[each].quotes for each in best)
    best = [each for each in best if fits[each].quotes == fewest_quotes]
    best = [each for each in best if fits[each].even_share >= _EVEN] or best
    if len(best) > 1:
        raise origin.table_fault(f"can be cut into columns at {best[0]!r} or at {best[1]!r}. Give its -separator.")
    if least_width == 1 and fits[best[0]].even_share < _EVEN:
        problem = f"may be one column, or rows of unequal length that are cut at {best[0]!r}."
        raise origin.table_fault(f"{problem} Give its -separator, which for one column is tab.")
    return best[0]


def _first_row(head: Sequence[Line], filled: Sequence[Line], dialect: Dialect) -> Header:
    """Above it may stand a title, OpenKE's count of rows, or remarks that start with "# ", as in SNAP's graphs."""
    rows = [_header_at(head, line.number - 1, dialect) for line in filled]
    if 2 * sum(len(row.names) > 1 for row in rows) < len(rows) or rows[0].stop > rows[0].start + 1:
        return rows[0]
    for line, row in zip(filled, rows, strict=True):
        is_title = len(row.names) == 1 or (line.text.startswith("# ") and len(rows[0].names) == 1)
        if not is_title:
            return row
    return rows[0]


def number_columns(
    origin: TableOrigin, head: Sequence[Line], given: Dialect, expected: Sequence[Any], unlikely: str
) -> Header:
    """For a table without a header. Its columns are named 1, 2 and so on, and its first row says how many they are.

    The separator `unlikely` loses a tie.
    """
    filled = [line for line in head if not is_remark(line)]
    separators = _separators(head, given.separator)
    if len(separators) == 1:
        dialect = given._replace(separator=separators[0])
    else:
        least_width = max((int(name) for name in map(str, expected) if name.isdecimal()), default=1)
        texts = [line.text for line in filled]
        dialect = given._replace(separator=_best_separator(origin, texts, given, least_width, unlikely))
    first = _first_row(head, filled, dialect)
    names = [str(number + 1) for number in range(len(first.names))]
    return Header(dialect, names, first.start, first.start)
