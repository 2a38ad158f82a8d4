"""Noticing that a file which is to be read as plain lines holds something else."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Container

import numpy as np

from embedgpu.errors import DataError
from embedgpu.system.signatures import PARQUET, SPREADSHEET_OR_ZIP, UNREADABLE
from embedgpu.system.streams import HEAD_SIZE, content_ending

_LF = ord("\n")
_CONTROL_BYTES = [*range(1, 9), *range(14, 32)]  # Not NUL or white space.
_NOT_TEXT = {
    SPREADSHEET_OR_ZIP: "a spreadsheet or a zip archive; save or unpack it as text first",
    **UNREADABLE,
    PARQUET: "Parquet, and plain lines are needed here; make them with `embedgpu convert`",
    rb'(?s).{7}\0.{0,24}\{"embedgpu_corpus"': "a prepared corpus, which serves only as an uncompressed training file",
    rb'(?s).{7}\0.{0,24}\{"embedgpu_index"': "a saved index, which serves only as uncompressed candidates",
}
_JSON_START = re.compile(r'(\[\s*)?\{\s*"([^"\\]|\\.)*"\s*:')
_COLUMN_NAME = re.compile(r"(?i)(\w+_)?(id|text|labels?|title|body|content|sentence|review|comment|category|url)")
_LABEL_TOKEN = re.compile(r"(?<!\S)__label__")
_SHORT_CELL = re.compile(r"[\w.:/-]*")
_LOGGED_TIME = re.compile(r"\S*\d:\d\d,\d{3} ")  # Its comma stands before the milliseconds.
_SAMPLE_ROWS = 200
_ROWS_THAT_CONVINCE = 20  # Without a header or a telling name.
_MOST = 0.9


def _is_unmarked_utf16(head: bytes) -> bool:
    """Whether ASCII characters, a line end among them, stand as pairs of bytes that all have one byte order."""
    little = np.frombuffer(head, "<u2", len(head) // 2)
    orders = [units[(units > 0) & (units < 128)] for units in (little, little.byteswap())]
    fewer, more = sorted(orders, key=len)
    return len(more) >= max(4, len(little) // 10, 10 * len(fewer)) and _LF in more


def require_text(head: bytes) -> None:
    """Raise `OSError` if a file that starts so holds no text."""
    for signature, kind in _NOT_TEXT.items():
        if re.match(signature, head):
            raise OSError(f"it is {kind}")
    if _is_unmarked_utf16(head):
        raise OSError("it looks like UTF-16 without a byte order mark; save it as UTF-8")
    # Text can have NUL, which is white space to both tools, and a few other control bytes as marks.
    controls = np.bincount(np.frombuffer(head, np.uint8), minlength=256)[_CONTROL_BYTES]
    if b"\0" in head and controls.sum() > len(head) // 50 and np.count_nonzero(controls) > len(controls) // 2:
        raise OSError("it is a binary file, and not text")


def _is_json(text: str, is_cut: bool) -> bool:
    """Whether it starts with an object, or a list of texts or objects, alone on its line, and goes on so."""
    text = text.lstrip()
    if not text.startswith(("{", "[")):
        return False
    try:
        first, end = json.JSONDecoder(strict=False).raw_decode(text)
    except (ValueError, RecursionError):
        return is_cut and bool(_JSON_START.match(text))
    is_record = isinstance(first, dict) or any(isinstance(each, str | dict) for each in first)
    rest_of_line, *lines = text[end:].split("\n")
    are_records = [line.lstrip()[0] in "{[" for line in lines if line.strip()]
    return bool(first) and is_record and not rest_of_line.strip() and 2 * sum(are_records) >= len(are_records) - 1


def _first_rows(text: str, separator: str, is_cut: bool) -> list[list[str]]:
    quote = None if separator == "\t" else '"'
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, quotechar=quote)
    rows: list[list[str]] = []
    with contextlib.suppress(csv.Error):
        rows.extend(itertools.islice(filter(None, reader), _SAMPLE_ROWS))
    return rows[:-1] if is_cut and len(rows) < _SAMPLE_ROWS else rows


def _is_delimited(text: str, separator: str, is_named_csv: bool, is_cut: bool) -> bool:
    """Whether its rows have equally many cells, and a header, the file's name or their number rules out chance."""
    rows = _first_rows(text, separator, is_cut)
    if not rows or (len(rows) == 1 and not is_named_csv and len(text) < HEAD_SIZE // 4):
        return False
    names = [cell.strip() for cell in rows[0]]
    has_header = any(map(_COLUMN_NAME.fullmatch, names)) and all(len(name.split()) <= 3 for name in names)
    width, count = Counter(map(len, rows)).most_common(1)[0]
    if count < _MOST * len(rows):
        return False
    if width == 1:
        return is_named_csv and has_header and len(names[0].split()) == 1
    has_labels = bool(_LABEL_TOKEN.search(text))
    if separator == "\t":  # A tab is white space, so only a header shows that some columns are not text.
        return has_header and not has_labels
    # Prose has a space after its commas, and may end its lines with one.
    is_prose = all(any(cell[:1] in ("", " ") for cell in row[1:]) for row in rows[:_ROWS_THAT_CONVINCE])
    if has_header:
        return is_named_csv or not is_prose
    if is_named_csv:
        return not is_prose
    # Plain lines can hold as many commas each, as in labels that are coordinates, or as many bars, before weights.
    starts_with_a_cell = all(_SHORT_CELL.fullmatch(row[0]) for row in rows) or text.startswith('"')
    is_regular = count == len(rows) >= _ROWS_THAT_CONVINCE
    is_text = is_prose or has_labels or bool(_LOGGED_TIME.match(text))
    return is_regular and starts_with_a_cell and separator != "|" and not is_text


def table_kind(name: str, head: bytes, is_cut: bool) -> str | None:
    """JSON, CSV or TSV, if a text that starts so holds such records. `is_cut` says that it may go on in mid-record."""
    text = head.decode(errors="replace")
    if _is_json(text, is_cut):
        return "JSON"
    is_named_csv = content_ending(name) == ".csv"
    if any(_is_delimited(text, separator, is_named_csv, is_cut) for separator in ",;|"):
        return "CSV"
    return "TSV" if _is_delimited(text, "\t", is_named_csv=False, is_cut=is_cut) else None


def require_lines(name: str, head: bytes, refused: Container[str]) -> None:
    """Refuse a text that holds one of the `refused` kinds of table. Its keys and other columns would become words."""
    if not refused:
        return
    if content_ending(name) == ".parquet":
        raise DataError(f"'{name}' is named as Parquet but holds text, which starts {head[:40]!r}.")
    kind = table_kind(name, head, is_cut=len(head) >= HEAD_SIZE or not head.endswith(b"\n"))
    if kind in refused:
        raise DataError(
            f"'{name}' looks like {kind}, and plain lines are needed here. `embedgpu convert -text COLUMN` makes "
            "lines of its records, and `embedgpu classify -field COLUMN` labels them. "
            "If each whole line is a text, give -lines 1, or in Python lines=True."
        )


def tables_refused(tabs_separate_documents: bool = True) -> tuple[str, ...]:
    """The kinds of table that are no plain lines. Where tabs separate documents, TSV is the right format."""
    return ("JSON", "CSV") if tabs_separate_documents else ("JSON", "CSV", "TSV")
