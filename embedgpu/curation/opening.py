"""Telling what an input of `classify` holds, and opening it. Plain lines do not import pyarrow."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from embedgpu.core.model_data import ModelData
from embedgpu.curation.base import Fields, Records
from embedgpu.curation.lines import PlainLines
from embedgpu.errors import DataError, SettingsError
from embedgpu.formats.results import Names
from embedgpu.system import streams
from embedgpu.system.signatures import is_parquet
from embedgpu.tabular.layout import Format, Layout
from embedgpu.tabular.opening import Content, format_named, open_table, text_of
from embedgpu.text import kinds
from embedgpu.text.source import Source, Streamed, is_plain

_AS_LINES = "If each whole line is a text, give -lines 1."


class RecordOptions(NamedTuple):
    """What the user has said about the records."""

    fields: Fields  # With an empty `text`, the field is `text`, and the input may also be plain lines.
    layout: Layout = Layout()
    as_lines: bool = False  # Whatever the input looks like.
    filters: bool = False

    @property
    def describes_a_table(self) -> bool:
        return bool(self.fields.text) or self.layout != Layout(encoding=self.layout.encoding)


def _is_table(path: str, head: bytes, options: RecordOptions) -> bool:
    if options.as_lines:
        return False
    if options.describes_a_table or is_parquet(head):
        return True
    text = text_of(head, options.layout).encode(errors="replace")
    if kinds.table_kind(path, text, is_cut=len(head) == streams.HEAD_SIZE):
        return True
    # fastText's own lines are often saved under the name of a table.
    named = format_named(path)
    return named is not None and not (named is Format.DELIMITED and text.startswith(b"__label__"))


def _check_output_name(path: str, output: str, form: Format | None) -> None:
    """`form` is None for plain lines, whose result has a tab between a label and its score."""
    wanted = format_named(output)
    if Path(output).name != Path(path).name and wanted not in (None, form or Format.DELIMITED):
        raise SettingsError(f"The output has the format of '{path}', so it should not be named '{output}'.")


def _table_records(table: Any, output: str, head: bytes, options: RecordOptions, names: Names) -> Records:
    from embedgpu.curation.delimited import Delimited
    from embedgpu.curation.json_lines import JsonLines
    from embedgpu.curation.parquet import Parquet

    fields = options.fields._replace(text=options.fields.text or "text")
    if table.format is Format.JSON_LINES:
        return JsonLines(table, names, fields)
    if table.format not in (Format.PARQUET, Format.DELIMITED):
        raise DataError(f"'{table.path}' is {table.format.value}, which has no place for a label. {_AS_LINES}")
    if not table.has(fields.text):
        advice = "" if table.format is Format.PARQUET else f" If it has no header, give -header 0 too. {_AS_LINES}"
        columns = ", ".join(name[:40] for name in table.names[:20])
        raise DataError(f"'{table.path}' has no column '{fields.text}'. Choose one with -field: {columns}.{advice}")
    if table.format is Format.PARQUET:
        return Parquet(table, names, fields, filters=options.filters)
    return Delimited(table, names, fields, output, has_mark=streams.marked_encoding(head) is not None)


@contextlib.contextmanager
def open_records(path: str, output: str, options: RecordOptions, names: Names, model: ModelData) -> Iterator[Records]:
    """A file, or standard input for `-`. `output` is the name of its result, and `names` are the model's labels."""
    with contextlib.ExitStack() as closing:
        content = Content.of(path, closing)
        if _is_table(path, content.head, options):
            expected = [options.fields.text or "text"]
            table = closing.enter_context(open_table(path, expected, options.layout, content=content))
            _check_output_name(path, output, table.format)
            yield _table_records(table, output, content.head, options, names)
            return
        _check_output_name(path, output, None)
        if not options.layout.encoding and is_plain(path):
            yield PlainLines(Source(path, (path,), refused=()), names, model)
        else:
            yield PlainLines(Streamed(path, (path,), content.stream, options.layout.encoding, refused=()), names, model)
