"""The rows of a JSON Lines table."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from embedgpu.datasets.columns import Row, locate, missing_column
from embedgpu.datasets.lines import Line, fault

# Numbers keep their spelling, NaN is how Python writes a missing value, and objects keep repeated keys.
_DECODER = json.JSONDecoder(
    parse_int=str,
    parse_float=str,
    parse_constant=lambda word: None if word == "NaN" else word,
    object_pairs_hook=tuple,
    strict=False,
)


def _pairs(name: str, line: Line) -> tuple[tuple[str, Any], ...]:
    try:
        parsed = _DECODER.decode(line.text.strip())
    except json.JSONDecodeError as error:
        problem = f"is not JSON ({error.msg}: column {error.colno}). JSON Lines has one whole object on each line."
        raise fault(name, line.number, problem) from None
    except RecursionError:
        raise fault(name, line.number, "is nested too deeply.") from None
    if not isinstance(parsed, tuple):
        raise fault(name, line.number, "is not a JSON object.")
    return parsed


def _values(name: str, line: int, column: str, cell: Any) -> list[str]:
    values = []
    for value in cell if isinstance(cell, list) else [cell]:
        if isinstance(value, tuple | list):
            raise fault(name, line, f"has nested values in {column!r}, which must be text, a number or a list of them.")
        if value is not None:
            values.append(json.dumps(value) if isinstance(value, bool) else value)
    return values


def json_rows(name: str, lines: Iterable[Line], wanted: Sequence[str]) -> Iterator[Row]:
    """A key that a row lacks is an empty cell. One that every row lacks is an error."""
    keys: list[str] = []
    located: dict[str, int] = {}
    seen_keys: dict[str, None] = {}
    found: set[str] = set()
    for line in lines:
        if not line.text.strip():
            continue
        pairs = _pairs(name, line)
        if keys != (row_keys := [key for key, _ in pairs]):
            keys, located = row_keys, locate(name, line.number, wanted, row_keys)
            found.update(located)
            if not found.issuperset(wanted):
                seen_keys.update(dict.fromkeys(keys))
        cells = {column: _values(name, line.number, column, pairs[at][1]) for column, at in located.items()}
        yield Row(line.number, {column: cells.get(column, []) for column in wanted})
    for column in wanted:
        if column not in found:
            raise missing_column(name, column, seen_keys, "its rows have")
