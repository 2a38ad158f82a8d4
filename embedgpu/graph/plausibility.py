"""Refusing a table without names whose columns or rows are hardly what their places say."""

import re

import numpy as np

from embedgpu.core.counting import counts_of
from embedgpu.errors import DataError
from embedgpu.graph.roles import USUAL_SPELLINGS
from embedgpu.tabular.ids import IdColumn

_FEWEST_IDS = 10  # With fewer in a column, nothing can be told.
_MOST_COMPARED = 1 << 16  # Rows.
_RELATED = 0.25  # Two columns that share more of their ids hold the same kind of thing.
_LONELY_SHARE = 0.01
# Their lines look like edges, but some are counts or lists of nodes.
_OTHER_FORMATS = {"Pajek's": r"(?im)^\*vertices\s+\d", "Matrix Market's": r"^%%MatrixMarket"}


def refuse_other_formats(text: str, table: str) -> None:
    for name, pattern in _OTHER_FORMATS.items():
        if re.search(pattern, text):
            raise DataError(f"{table} is in {name} format. Save its edges as a table, with one on each row.")


def _overlap(first: set[str], second: set[str]) -> float:
    return len(first & second) / len(first | second)


def _is_fraction(text: str) -> bool:
    try:
        return not float(text).is_integer()
    except ValueError:
        return False


def check_order(columns: list[IdColumn], names: list[object], table: str) -> None:
    """Three columns that were taken for heads, relations and tails. A weighted edge list has as many."""
    step = max(1, len(columns[0].codes) // _MOST_COMPARED)
    heads, middle, tails = (set(map(str, each.names[np.unique(each.codes[::step])].tolist())) for each in columns)
    is_odd = 2 * sum(map(_is_fraction, tails - heads)) > len(tails)
    if len(middle) > _FEWEST_IDS:
        of_ends, of_middle = _overlap(heads, tails), max(_overlap(heads, middle), _overlap(middle, tails))
        is_odd |= of_middle > max(of_ends, _RELATED)
        is_odd |= of_ends < _RELATED and len(middle) > 2 * min(len(heads), len(tails))
    if is_odd:
        second, third = names[1:]
        raise DataError(
            f"The columns of {table} do not look like heads, relations and tails. Give weight={third!r} if the last "
            f"has weights, and otherwise name the relations' column, as in relation={second!r} or relation={third!r}."
        )


def check_later_rows(columns: list[IdColumn], table: str) -> None:
    """Files that were joined can leave a header among the facts. Its cells are usual names that no fact has."""
    are_named = []
    for each in sorted(columns, key=lambda column: len(column.names)):  # The fewest names settle it soonest.
        if each.names.dtype != object or USUAL_SPELLINGS.isdisjoint(each.names):
            return
        are_named.append(np.array([name in USUAL_SPELLINGS for name in each.names])[each.codes])
    if are_named[0].any() and all(np.array_equal(are_named[0], other) for other in are_named[1:]):
        cells = [each.names[each.codes[are_named[0].argmax()]] for each in columns]
        raise DataError(
            f"{table} starts without a header, but its row {', '.join(map(repr, cells))} looks like one. "
            "Remove that row, or give header=False if it is a fact."
        )


def check_first_row(columns: list[IdColumn], table: str) -> None:
    """The cells of a header stand nowhere else, which is rare for those of a fact."""
    first_cells = [each.names[each.codes[0]] for each in columns]
    are_lonely = np.ones(len(columns[0].codes), bool)
    for each in columns:
        counts = counts_of(each.codes, len(each.names))
        if counts[each.codes[0]] > 1:
            return
        are_lonely &= (counts == 1)[each.codes]
    if not all(isinstance(cell, str) and any(map(str.isalpha, cell)) for cell in first_cells):
        return
    stands_twice = sum(int((each.names == cell).sum()) for each in columns for cell in first_cells) > len(columns)
    if not stands_twice and len(are_lonely) > _FEWEST_IDS and are_lonely[1:].mean() < _LONELY_SHARE:
        raise DataError(
            f"The first row of {table}, {', '.join(map(repr, first_cells))}, may be a header. "
            "Give header=True if it is, and header=False if it is a fact."
        )
