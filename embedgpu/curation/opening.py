"""Telling what a file of records holds, and opening it. Plain lines do not import pyarrow."""

import contextlib
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

from embedgpu.core.model_data import ModelData
from embedgpu.curation.lines import PlainLines
from embedgpu.curation.records import Records
from embedgpu.errors import DataError, SettingsError
from embedgpu.system import streams
from embedgpu.system.signatures import is_parquet
from embedgpu.system.threads import Cores
from embedgpu.tabular.layout import Format, Layout
from embedgpu.tabular.opening import Content, format_named, open_table, text_of
from embedgpu.text import kinds
from embedgpu.text.source import Source, Streamed, is_plain

_AS_LINES = "If each whole line is a text, give -lines 1."


class RecordOptions(NamedTuple):
    """What the user has said about the records."""

    fields: tuple[str, ...] = ("",)  # Each model's text. With an empty one it is `text`, or the whole line.
    layout: Layout = Layout()
    as_lines: bool = False  # Whatever the input looks like.
    only_ids: bool = False  # The results have ids in the place of the records.
    only_texts: bool = False  # The results have neither.
    id_field: str = ""
    # The kinds of table that a file's content must show, if its name is not to count. See `kinds.table_kind`.
    tables: Container[str] | None = None

    @property
    def text_fields(self) -> list[str]:
        return [field or "text" for field in self.fields]

    @property
    def describes_a_table(self) -> bool:
        return any(self.fields) or bool(self.id_field) or self.layout != Layout(encoding=self.layout.encoding)

    def check(self) -> None:
        if self.as_lines and self.describes_a_table:
            raise SettingsError("Plain lines have no -field, -id, -separator, -header or -escape. Leave out -lines.")


def _is_table(path: str, head: bytes, options: RecordOptions) -> bool:
    is_empty_shard = not head and format_named(path) is Format.DELIMITED  # It has not even a header.
    if options.as_lines or is_empty_shard:
        return False
    if options.describes_a_table or is_parquet(head):
        return True
    named = format_named(path)
    if named is Format.PARQUET or (named is Format.JSON_LINES and options.tables is None):
        return True
    text = text_of(head, options.layout).encode(errors="replace")
    if named is Format.JSON_LINES and text.lstrip()[:1] in (b"", b"{"):
        return True
    kind = kinds.table_kind(path, text, is_cut=len(head) == streams.HEAD_SIZE)
    if options.tables is not None:
        return kind in options.tables
    # fastText's own lines are often saved under the name of a table.
    return bool(kind) or (named is not None and not text.startswith(b"__label__"))


def check_output_name(path: str, output: str, form: Format | None) -> None:
    """`form` is None for plain lines, whose result has a tab between a label and its score."""
    wanted = format_named(output)
    if Path(output).name != Path(path).name and wanted not in (None, form or Format.DELIMITED):
        raise SettingsError(f"The output has the format of '{path}', so it should not be named '{output}'.")


def _table_records(table: Any, head: bytes, options: RecordOptions, cores: Cores) -> Records:
    from embedgpu.curation.tables import find_id

    if table.format not in (Format.JSON_LINES, Format.PARQUET, Format.DELIMITED):
        raise DataError(f"'{table.path}' is {table.format.value}, which has no place for a label. {_AS_LINES}")
    fields = options.text_fields
    id_field = find_id(table, options.id_field) if options.only_ids else ""
    if table.format is Format.JSON_LINES:
        from embedgpu.curation.json_lines import JsonLines

        return JsonLines(table, fields, id_field)
    for field in fields:
        if not table.has(field):
            advice = "" if table.format is Format.PARQUET else f" If it has no header, give -header 0 too. {_AS_LINES}"
            columns = ", ".join(name[:40] for name in table.names[:20])
            raise DataError(f"'{table.path}' has no column '{field}'. Choose one with -field: {columns}.{advice}")
    if table.format is Format.PARQUET:
        from embedgpu.curation.parquet import Parquet

        table.cores = cores
        return Parquet(table, fields, id_field, keeps_records=not (options.only_ids or options.only_texts))
    from embedgpu.curation.delimited import Delimited

    return Delimited(table, fields, id_field, has_mark=streams.marked_encoding(head) is not None)


def open_records(
    path: str, content: Content, options: RecordOptions, model: ModelData, cores: Cores, closing: contextlib.ExitStack
) -> Records:
    """`content` is that of the file, or of standard input for `-`."""
    if _is_table(path, content.head, options):
        table = closing.enter_context(open_table(path, options.text_fields, options.layout, content=content))
        return _table_records(table, content.head, options, cores)
    if not options.layout.encoding and is_plain(path):
        return PlainLines(Source(path, (path,), refused=()), model)
    return PlainLines(Streamed(path, (path,), content.stream, options.layout.encoding, refused=()), model)
