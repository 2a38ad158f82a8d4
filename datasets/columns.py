"""Finding a table's columns by name."""

import csv
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

from embedgpu.config.specs import suggestion
from embedgpu.datasets.lines import fault
from embedgpu.errors import DataError, SettingsError

_MOST_LISTED, _LONGEST_LISTED = 20, 40


class Row(NamedTuple):
    line: int
    cells: dict[str, list[str]]  # By requested name. A cell of JSON may hold any number of values.


def parse_names(flag: str, text: str) -> tuple[str, ...]:
    """A flag's column names. One that holds a comma stands in double quotes."""
    names = tuple(name.strip() for name in next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), []))
    if not names or not all(names):
        raise SettingsError(f"{flag} needs column names separated by commas, not {text!r}.")
    return names


def _plain(name: str) -> str:
    return re.sub(r"[\s_\u200b\ufeff-]", "", unicodedata.normalize("NFKC", name)).casefold()


def positions_of(column: str, header: Sequence[str]) -> list[int]:
    """Where a name stands. Case and spacing count only if they tell two columns apart."""
    plain = _plain(column)
    alike = [position for position, name in enumerate(header) if _plain(name) == plain]
    return [position for position in alike if header[position].strip() == column] or alike


def locate(table: str, line: int, wanted: Sequence[str], header: Sequence[str]) -> dict[str, int]:
    """The position of each wanted column that the header has."""
    located = {}
    for column in wanted:
        positions = positions_of(column, header)
        if len(positions) > 1:
            numbers = " and ".join(str(position + 1) for position in positions)
            raise fault(table, line, f"has more than one column named {column!r}: columns {numbers}. Rename one.")
        if positions:
            located[column] = positions[0]
    return located


def missing_column(table: str, column: str, header: Collection[str], where: str) -> DataError:
    names = [name.strip() for name in header if name.strip()]
    listing = ", ".join(repr(name[:_LONGEST_LISTED]) for name in names[:_MOST_LISTED]) or "no names"
    more = " and more" * (len(names) > _MOST_LISTED)
    return DataError(f"'{table}' has no column {column!r}; {where} {listing}{more}.{suggestion(column, names)}")
