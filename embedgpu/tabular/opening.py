"""Telling a table's format, and opening it. pyarrow is imported only once a table is opened."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from embedgpu.errors import DataError
from embedgpu.system import streams
from embedgpu.system.blocks import has_plain_lines
from embedgpu.system.signatures import SPREADSHEET_OR_ZIP, UNREADABLE, is_parquet
from embedgpu.tabular.cells import library_of
from embedgpu.tabular.layout import Format, Layout

if TYPE_CHECKING:
    from embedgpu.tabular.table import Table

_BY_ENDING = {
    **dict.fromkeys((".parquet", ".pq"), Format.PARQUET),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), Format.JSON_LINES),
    **dict.fromkeys((".csv", ".tsv"), Format.DELIMITED),
    **dict.fromkeys((".nt", ".nq"), Format.N_TRIPLES),
}
_DETECTED = Layout()
_REMARK = re.compile(r"\s*($|#( |$)|//|```)")
_OBJECT_START = re.compile(r"""\s*\{\s*(["'}]|$)""")
_ARRAY = re.compile(r"\s*\[\s*[{\[]")
_STATEMENT = re.compile(r'\s*(<[^<>\s]+>|_:\S+)\s+<[^<>\s]+>\s+(<|_:|").*\.\s*$')
_NOT_TABLES = {
    SPREADSHEET_OR_ZIP: "a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    **UNREADABLE,
    rb"ARROW1\0|\xff{4}.{2}\0\0": "in Arrow's own format. Save it as Parquet",
    rb"Obj\x01": "Avro. Save it as Parquet",
    rb"SQLite format 3\0": "a database. Export a table as CSV",
    rb"(?i)\s*<(!doctype html|html|\?xml)": "HTML or XML, and no table. If it was downloaded, that may have failed",
    rb"(?i)\s*<table\b[^>]*>\s*\n": "a table in HTML. Save it as CSV",
    rb"(?m)(\s*#.*\n)*\s*@(prefix|base) ": "Turtle. Save it as N-Triples",
}


def format_named(path: str) -> Format | None:
    """The format that a name's ending stands for, before that of its compression."""
    return _BY_ENDING.get(streams.content_ending(path))


def text_of(head: bytes, layout: Layout) -> str:
    """A file's first bytes, decoded well enough to tell what it holds."""
    encoding = streams.marked_encoding(head) or streams.check_encoding(layout.encoding or "utf-8")
    return head.decode(encoding, "replace").lstrip("\ufeff")


def recognize(path: str, head: bytes, layout: Layout = _DETECTED) -> Format:
    """The format that a file's first decompressed bytes show, or else its name. What is no table is refused."""
    if is_parquet(head):
        return Format.PARQUET
    named = format_named(path)
    if named is Format.PARQUET:
        start = head[:40].decode(errors="replace")
        raise DataError(f"'{path}' is not Parquet: " + (f"it starts with {start!r}." if head else "it is empty."))
    for signature, kind in _NOT_TABLES.items():
        if re.match(signature, head):
            raise DataError(f"'{path}' is {kind}.")
    text = text_of(head, layout)
    lines = [line for line in re.split("[\r\n]+", text) if not _REMARK.match(line)]
    if lines and _STATEMENT.match(lines[0]):
        return Format.N_TRIPLES
    if lines and layout.header:
        objects = sum(line.startswith('{"') and line.rstrip().endswith("}") for line in lines)
        if _OBJECT_START.match(lines[0]) or (named is None and 2 * objects > len(lines)):
            return Format.JSON_LINES
        first_line, _, rest = text.strip().partition("\n")
        is_one_bad_record = first_line.rstrip().endswith("]") and rest.lstrip().startswith("{")
        if _ARRAY.match(text) and not is_one_bad_record:
            raise DataError(f"'{path}' is one JSON array. Make JSON Lines of it first, as with jq -c '.[]'.")
    return named or Format.DELIMITED


def is_frame(source: Any) -> bool:
    """Whether it is a table of pandas', Polars' or Arrow's, an array with named fields, or a dictionary of columns."""
    if isinstance(source, Mapping) or getattr(getattr(source, "dtype", None), "names", None):
        return True
    kind = type(source)
    if library_of(source):
        return hasattr(kind, "columns") or hasattr(kind, "schema")
    return hasattr(kind, "__arrow_c_stream__")


def _seekable(path: str, stream: Any, closing: contextlib.ExitStack) -> Any:
    """Parquet is read from its end, so a pipe or a compressed file is copied to a temporary file first."""
    if streams.is_plain_file(path):
        import pyarrow

        return closing.enter_context(pyarrow.OSFile(os.fsencode(path)))
    copy = closing.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    return copy


class Content(NamedTuple):
    """A file's decompressed bytes."""

    head: bytes  # Enough to show what it holds.
    stream: Any  # From the start.
    raw: Any  # The file itself.

    @classmethod
    def of(cls, path: str, closing: contextlib.ExitStack) -> "Content":
        """Unlike `streams.open_input`, it does not take the caller's later failures, as in writing, for its own."""
        with streams.named_failure(path):
            raw = sys.stdin.buffer if path == "-" else closing.enter_context(Path(path).open("rb"))  # noqa: SIM115
            return cls(*streams.peeked(streams.decompressed(raw), streams.HEAD_SIZE), raw)


def _open_file(
    path: str, content: Content, expected: Sequence[Any], layout: Layout, closing: contextlib.ExitStack
) -> "Table":
    head, stream, _ = content
    form = recognize(path, head, layout)
    layout.refuse_unused(f"'{path}'", form)
    if form is Format.PARQUET:
        from embedgpu.tabular.parquet import ParquetTable

        return ParquetTable(path, _seekable(path, stream, closing))
    chunks = streams.utf8_chunks(path, stream, layout.encoding or None)
    if form is Format.JSON_LINES:
        from embedgpu.tabular.json_lines import JsonLinesTable

        table = JsonLinesTable(path, chunks, is_plain=not layout.encoding and has_plain_lines(path))
        if "\n" not in text_of(head, layout).strip():
            table.refuse_whole_table(expected)
        return table
    if form is Format.N_TRIPLES:
        from embedgpu.tabular.ntriples import NTriplesTable

        return NTriplesTable(path, chunks)
    from embedgpu.tabular.delimited import DelimitedTable

    return DelimitedTable(path, chunks, layout, expected)


@contextlib.contextmanager
def open_table(
    source: Any, expected: Sequence[Any] = (), layout: Layout = _DETECTED, *, content: Content | None = None
) -> Iterator["Table"]:
    """Open a data frame, a file that may be compressed, or standard input for `-`.

    The header of a CSV is the first line with most of the `expected` names. `content` is for a caller that has opened
    the file already.
    """
    if is_frame(source):
        from embedgpu.tabular.frames import Frame

        layout.refuse_unused("The table", Format.FRAME)
        yield Frame(source)
        return
    if not isinstance(source, str | os.PathLike):
        raise DataError(
            f"A table must be a path, a data frame or a dictionary of columns, not {type(source).__name__}."
        )
    path = os.fsdecode(source)
    with contextlib.ExitStack() as closing:
        with streams.named_failure(path):
            table = _open_file(path, content or Content.of(path, closing), expected, layout, closing)
        yield table
