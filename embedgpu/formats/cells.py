"""The cells that `classify` and `embed` give to records, and the lines that hold them, compiled."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled, inlined
from embedgpu.core.symbols import Strings
from embedgpu.core.texts import Allocate, Texts
from embedgpu.formats.results import Names, put_name
from embedgpu.text.escaping import STRING_GROWTH, constant, put, put_byte, put_count, put_score, put_string

_NUMBER_BYTES = 24  # At most, with what writing one overwrites.
_LF, _CLOSE = b"\n}"
_NULL = constant(b"null")


# A column of cells is `Strings`. A cell without a value is `null` in JSON, and otherwise empty.


def _room(size: int, count: int) -> Strings:
    return Strings(np.empty(size, np.uint8), np.zeros(count + 1, np.int64))


@inlined
def _put_nothing(as_json: bool, out: np.ndarray, position: int) -> int:
    return put(_NULL, out, position) if as_json else position


@compiled
def _spell_labels(names: Names, ids: np.ndarray, as_json: bool, out: Strings) -> None:
    for row in range(len(ids)):
        if ids[row] < 0:
            out.starts[row + 1] = _put_nothing(as_json, out.data, out.starts[row])
        else:
            out.starts[row + 1] = put_name(names, int(np.int64(ids[row])), as_json, out.data, out.starts[row])


def of_labels(names: Names, ids: np.ndarray, as_json: bool) -> Strings:
    """-1 is no label."""
    sizes = np.diff(names.strings.starts)
    out = _room(STRING_GROWTH * int(sizes.take(ids).sum()) + len(_NULL) * len(ids), len(ids))
    _spell_labels(names, ids, as_json, out)
    return out


@compiled
def _spell_scores(scores: np.ndarray, as_json: bool, out: Strings) -> None:
    for row in range(len(scores)):
        if np.isnan(scores[row]):
            out.starts[row + 1] = _put_nothing(as_json, out.data, out.starts[row])
        else:
            out.starts[row + 1] = put_score(scores[row], as_json, out.data, out.starts[row])


def of_scores(scores: np.ndarray, as_json: bool) -> Strings:
    """NaN is no score."""
    out = _room(_NUMBER_BYTES * len(scores), len(scores))
    _spell_scores(scores, as_json, out)
    return out


@compiled
def _spell_counts(counts: np.ndarray, out: Strings) -> None:
    for row in range(len(counts)):
        out.starts[row + 1] = put_count(counts[row], out.data, out.starts[row])


def of_counts(counts: np.ndarray) -> Strings:
    out = _room(_NUMBER_BYTES * len(counts), len(counts))
    _spell_counts(counts, out)
    return out


@compiled
def _spell_json(values: Texts, are_null: np.ndarray, as_strings: bool, out: Strings) -> None:
    for row in range(len(are_null)):
        value = values.data[values.starts[row] : values.stops[row]]
        if are_null[row]:
            out.starts[row + 1] = put(_NULL, out.data, out.starts[row])
        elif as_strings:
            out.starts[row + 1] = put_string(value, out.data, out.starts[row])
        else:
            out.starts[row + 1] = put(value, out.data, out.starts[row])


def of_json_values(values: Texts, are_null: np.ndarray, as_strings: bool) -> Strings:
    """Without `as_strings`, they are JSON already."""
    out = _room(STRING_GROWTH * int(values.lengths.sum()) + len(_NULL) * values.size, values.size)
    _spell_json(values, are_null, as_strings, out)
    return out


class _Grid(NamedTuple):
    """Columns of cells in one array. A cell is data[starts[column, row]:starts[column, row + 1]]."""

    data: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, columns: Sequence[Strings]) -> "_Grid":
        contents = [column.data[: column.starts[-1]] for column in columns]
        firsts = np.cumsum([0, *map(len, contents[:-1])])
        return cls(np.concatenate(contents), np.stack([column.starts for column in columns]) + firsts[:, None])


@inlined
def _put_cell(grid: _Grid, column: int, row: int, out: np.ndarray, position: int) -> int:
    return put(grid.data[grid.starts[column, row] : grid.starts[column, row + 1]], out, position)


@inlined
def _put_joint(joints: Strings, place: int, out: np.ndarray, position: int) -> int:
    return put(joints.data[joints.starts[place] : joints.starts[place + 1]], out, position)


@compiled
def _join(grid: _Grid, joints: Strings, out: np.ndarray) -> None:
    position, columns = 0, len(grid.starts)
    for row in range(grid.starts.shape[1] - 1):
        for column in range(columns):
            position = _put_cell(grid, column, row, out, _put_joint(joints, column, out, position))
        position = _put_joint(joints, columns, out, position)


def joined_rows(columns: Sequence[Strings], joints: Strings) -> np.ndarray:
    """A line for each row. `joints` are what stands before each cell, and after the last."""
    grid = _Grid.of(columns)
    out = np.empty(len(grid.data) + columns[0].size * int(joints.starts[-1]), np.uint8)
    _join(grid, joints, out)
    return out


@compiled
def _copy_lines(lines: Texts, out: np.ndarray) -> None:
    position = 0
    for row in range(len(lines.starts)):
        position = put_byte(_LF, out, put(lines.data[lines.starts[row] : lines.stops[row]], out, position))


def unchanged(lines: Texts, allocate: Allocate) -> np.ndarray:
    out = allocate(int(lines.lengths.sum()) + lines.size)
    _copy_lines(lines, out)
    return out


class Nulls(NamedTuple):
    """For each column and line, where the object has that member already, as a null. Otherwise the span is empty."""

    starts: np.ndarray
    stops: np.ndarray


@inlined
def _next_null(nulls: Nulls, row: int, start: int) -> int:
    """The column whose null comes first from `start` on, or -1."""
    first = -1
    for column in range(len(nulls.starts)):
        place = nulls.starts[column, row]
        if start <= place < nulls.stops[column, row] and (first < 0 or place < nulls.starts[first, row]):
            first = column
    return first


@compiled
def _extend(lines: Texts, are_good: np.ndarray, grid: _Grid, keys: Strings, nulls: Nulls, out: np.ndarray) -> int:
    position = 0
    for row in range(len(are_good)):
        start = lines.starts[row]
        if are_good[row]:
            column = _next_null(nulls, row, start)
            while column >= 0:
                position = put(lines.data[start : nulls.starts[column, row]], out, position)
                position = _put_cell(grid, column, row, out, position)
                start = nulls.stops[column, row]
                column = _next_null(nulls, row, start)
            brace = lines.stops[row]
            while lines.data[brace] != _CLOSE:
                brace -= 1
            position = put(lines.data[start:brace], out, position)
            for column in range(len(nulls.starts)):
                if nulls.starts[column, row] == nulls.stops[column, row]:
                    position = _put_cell(grid, column, row, out, _put_joint(keys, column, out, position))
            start = brace
        position = put_byte(_LF, out, put(lines.data[start : lines.stops[row]], out, position))
    return position


def extended_objects(
    lines: Texts, are_good: np.ndarray, columns: Sequence[Strings], keys: Strings, nulls: Nulls, allocate: Allocate
) -> np.ndarray:
    """The lines, of which each good one is an object of JSON and gets the cells. `keys` go before the new ones."""
    grid = _Grid.of(columns)
    out = allocate(int(lines.lengths.sum()) + len(grid.data) + lines.size * (int(keys.starts[-1]) + 1))
    return out[: _extend(lines, are_good, grid, keys, nulls, out)]
