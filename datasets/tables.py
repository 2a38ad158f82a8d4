"""Opening a table, and telling its kind by its content."""

import itertools
import re
from collections.abc import Iterator, Sequence

from embedgpu.datasets.columns import Row
from embedgpu.datasets.delimited import HEADER_SEARCH_LINES, delimited_rows
from embedgpu.datasets.json_lines import json_rows
from embedgpu.datasets.lines import read_lines
from embedgpu.datasets.parquet import parquet_rows
from embedgpu.errors import DataError, SettingsError
from embedgpu.text.parquet import holds_parquet

_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
_BLANK_OR_REMARK = re.compile(r"\s*($|# |//|```)")


def separator_named(word: str) -> str:
    return _NAMED_SEPARATORS.get(word.lower(), word)


def read_rows(
    name: str, wanted: Sequence[str], separator: str | None = None, encoding: str | None = None, has_header: bool = True
) -> Iterator[Row]:
    """The wanted cells of each row of a CSV, TSV, JSON Lines or Parquet file."""
    if holds_parquet(name):
        if separator or encoding or not has_header:
            raise SettingsError(f"'{name}' is Parquet, which takes no -separator, -encoding or -header 0.")
        return parquet_rows(name, wanted)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise SettingsError(f"-separator must be tab, or one character other than a quote, not {separator!r}.")
    rest = read_lines(name, encoding)
    head = list(itertools.islice(rest, HEADER_SEARCH_LINES))
    if not any(line.text.strip() for line in head):
        raise DataError(f"'{name}' is empty, or starts with {HEADER_SEARCH_LINES} blank lines.")
    lines = itertools.chain(head, rest)
    start = next((line.text for line in head if not _BLANK_OR_REMARK.match(line.text)), "")
    if has_header and re.match(r"\s*\[\s*([{\[]|$)", start):
        raise DataError(f"'{name}' is one JSON array. Make JSON Lines of it first, as with jq -c '.[]'.")
    if not (has_header and re.match(r'\s*\{\s*(["\'}]|$)', start)):
        return delimited_rows(name, lines, wanted, separator, has_header)
    if separator is not None:
        raise SettingsError(f"'{name}' is JSON Lines, which has no -separator.")
    return json_rows(name, lines, wanted)
