"""One file of examples, or a data frame: whether it is a table, which columns count, and what is wrong with it."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.errors import DataError
from embedgpu.system.blocks import Block, copy_block, with_lf_ends
from embedgpu.system.signatures import is_parquet
from embedgpu.system.streams import HEAD_SIZE, content_ending
from embedgpu.system.threads import chunks
from embedgpu.tabular.layout import Format, Layout, separator_named
from embedgpu.tabular.names import describe_absence, positions_of
from embedgpu.tabular.opening import Content, open_table, text_of
from embedgpu.tabular.origin import TableOrigin
from embedgpu.text.input_files import is_pipe
from embedgpu.text.kinds import table_kind, tables_refused
from embedgpu.text.line_format import LineFormat, Lines, column_names, describe_skips, spelling_of
from embedgpu.text.source import Streamed

if TYPE_CHECKING:  # They import pyarrow, which plain lines do without.
    from embedgpu.tabular.table import Batch, Loader, Table
    from embedgpu.text.line_maker import LineMaker

_TEXT, _LABEL = "text", "label"  # The usual columns.
_FRAME_ROWS = 1 << 11  # In one block.
_LF = ord("\n")


def _layout(settings: Settings) -> Layout:
    list_separator = separator_named(settings.label_sep)
    return Layout(settings.separator, settings.encoding, settings.header, settings.escape, list_separator)


def _has_labels(text: str, settings: Settings) -> bool:
    return bool(re.search(rf"(?<!\S){re.escape(settings.label)}", text))


def is_table(path: str, head: bytes, settings: Settings) -> bool:
    """By its first bytes. Where those leave it open, the name and the flags decide."""
    if settings.lines or not head:
        return False
    text, ending = text_of(head, _layout(settings)), content_ending(path)
    start = b"".join(with_lf_ends(iter([text.encode()])))
    kind = table_kind(path, start, is_cut=len(head) >= HEAD_SIZE or not start.endswith(b"\n"))
    if is_parquet(head) or ending == ".parquet" or kind in tables_refused(settings.label_doc):
        return True
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if 2 * sum(line.startswith('{"') and line.endswith("}") for line in lines) > len(lines):  # The first is bad.
        return True
    if _has_labels(text, settings) and ending not in (".csv", ".tsv"):
        return False
    names_columns = bool(settings.field or settings.label_field) and ending != ".txt"
    return names_columns or bool(settings.separator) or not settings.header or ending in (".jsonl", ".ndjson")


@functools.cache
def _line_maker() -> LineMaker:
    from embedgpu.text.line_maker import LineMaker

    return LineMaker()


class Made(NamedTuple):
    """What became of one block."""

    lines: Lines
    places: np.ndarray  # Of its rows in the file. In JSON Lines and plain lines they start at 1 in each block.
    columns: frozenset[str] = frozenset()  # Those in which it has a value.


class ExampleFile:
    """It is read once. `opened` is for the thread that reads it, and the other methods for the one that waits."""

    def __init__(self, source: Any, label: str, settings: Settings, advice: str = "") -> None:
        """`source` is a path or a data frame. `label` is that of all its texts, and `advice` is for missing labels."""
        self._source, self._settings, self._advice = source, settings, advice
        self.origin = TableOrigin.of_text(source if isinstance(source, str) else "")
        self.form = LineFormat((), label_prefix=settings.label, label_doc=settings.label_doc)
        self.form = replace(self.form, common_label=spelling_of(label))
        self.names: list[Any] = []  # Of a table's columns.
        self.found: set[str] = set()  # The columns that have had a value.
        self.bad_records, self.first_problem = 0, ""
        self._skipped: Counter[str] = Counter()
        self._lines = self._rows = 0
        self._numbers_each_block = True

    @property
    def _needs_own_labels(self) -> bool:
        return self._settings.needs.items > 0 and not self.form.common_label

    def is_table(self) -> bool:
        """A pipe cannot be looked at, and may be one."""
        if not isinstance(self._source, str) or is_pipe(self._source):
            return not self._settings.lines
        with contextlib.ExitStack() as closing:
            return is_table(self._source, Content.of(self._source, closing).head, self._settings)

    def _table_form(self) -> LineFormat:
        settings = self._settings
        text = column_names("-field", settings.field or _TEXT)
        labels: tuple[str, ...] = ()
        if settings.label_field and not self.form.common_label:
            labels = column_names("-labelField", settings.label_field)
        elif self._needs_own_labels and not (settings.label_doc and (len(text) > 1 or not settings.mode.has_pairs)):
            labels = (_LABEL,)
        return replace(self.form, text=text, labels=labels, label_separator=separator_named(settings.label_sep))

    def _of_batch(self, load: Loader) -> Made:
        batch = load()
        columns = frozenset(name for name, column in batch.columns.items() if not column.nulls().all())
        return Made(_line_maker().of_batch(batch, self.form), batch.places, columns)

    def _loaders(self, table: Table, size: int) -> Iterator[Loader]:
        """A data frame comes as one batch, which is cut so that threads can share it."""

        def part(whole: Batch, rows: slice) -> Batch:
            columns = {name: column.take(rows) for name, column in whole.columns.items()}
            return replace(whole, columns=columns, places=whole.places[rows])

        for load in table.loaders(self.form.columns, size):
            if table.format is Format.FRAME:
                whole = load()
                yield from (functools.partial(part, whole, rows) for rows in chunks(len(whole), _FRAME_ROWS))
            else:
                yield load

    def _table_tasks(self, table: Table, size: int) -> Iterator[Callable[[], Made]]:
        settings = self._settings
        self.origin, self.names = table.origin, list(table.names)
        self._numbers_each_block = table.format is Format.JSON_LINES
        is_text_optional = self.form.labels and not (settings.field or settings.needs.words or settings.label_doc)
        if is_text_optional and not positions_of(_TEXT, self.names):
            self.form = replace(self.form, text=())
        # In JSON Lines a key may turn up late, and a dotted name is the table's own to find.
        for name in self.form.columns if table.format is not Format.JSON_LINES else ():
            if "." not in name and not name.isdigit() and not positions_of(name, self.names):
                raise self.absence(name)
        return (functools.partial(self._of_batch, load) for load in self._loaders(table, size))

    def _of_block(self, block: Block) -> Made:
        text = np.empty(sum(map(len, block)), np.uint8)
        copy_block(block, text.data)
        bounds = np.append(0, np.flatnonzero(text == _LF) + 1)
        lines = Lines(text, bounds, np.arange(len(bounds) - 1))
        return Made(_line_maker().of_plain_lines(lines, self.form) if self.form.common_label else lines, lines.rows + 1)

    def _plain_tasks(self, content: Content, size: int, cr_ends_line: bool) -> Iterator[Callable[[], Made]]:
        path, settings = self._source, self._settings
        start = text_of(content.head, _layout(settings))
        lacks_labels = self._needs_own_labels and not settings.label_doc and not _has_labels(start, settings)
        if self._advice and lacks_labels and start.strip():
            raise DataError(f"The lines of '{path}' have no token that starts with {settings.label!r}. {self._advice}")
        source = Streamed(path, (path,), content.stream, settings.encoding, refused=())
        return (functools.partial(self._of_block, block) for block in source.blocks_of(size, cr_ends_line))

    @contextlib.contextmanager
    def opened(self, size: int, cr_ends_line: bool) -> Iterator[Iterator[Callable[[], Made]]]:
        """A task for each block of about `size` bytes, which any thread may run."""
        source, settings = self._source, self._settings
        with contextlib.ExitStack() as closing:
            content = Content.of(source, closing) if isinstance(source, str) else None
            if content and not is_table(source, content.head, settings):
                if is_pipe(source) and (settings.field or settings.label_field) and content.head:
                    raise DataError(f"'{source}' holds plain lines, which have no -field or -labelField.")
                yield self._plain_tasks(content, size, cr_ends_line)
                return
            self.form = self._table_form()
            table = closing.enter_context(open_table(source, self.form.columns, _layout(settings), content=content))
            yield self._table_tasks(table, size)

    def count(self, made: Made) -> np.ndarray:
        """Take note of the next block. Returns the places of its rows in the file."""
        places = made.places + self._rows if self._numbers_each_block else made.places
        lines = made.lines
        if lines.problems and not self.bad_records:
            row = min(lines.problems)
            self.first_problem = str(self.origin.fault(places[row], lines.problems[row]))
        self.bad_records += len(lines.problems)
        self.found |= made.columns
        self._skipped += lines.skipped
        self._lines, self._rows = self._lines + len(lines.rows), self._rows + len(places)
        return places

    def absence(self, name: str) -> DataError:
        if not isinstance(self._source, str):
            advice = "Name its columns with field and label_field, or pass one of its columns."
        elif name in self.form.text:
            whole_lines = " If each whole line is a text, give -lines 1." if self.origin.is_text else ""
            advice = f"Name the text's column with -field.{whole_lines}"
        else:
            by_path = "To label whole files, give the input as in good=wiki/,random=crawl/"
            advice = f"Name the labels' column with -labelField. {self._advice or by_path}"
        return self.origin.table_fault(f"{describe_absence(name, self.names, 'it has')} {advice}")

    def require_usable(self) -> None:
        """After the last block. An empty file passes, since the programs that write shards leave some."""
        if self.bad_records > self._lines + self._skipped.total():
            raise DataError(f"{self.first_problem} Most of its records are bad: {self.bad_records:,}.")
        if self._lines or not self._skipped:
            return
        for name in self.form.columns:
            if name not in self.found and not positions_of(name, self.names):
                raise self.absence(name)
        raise self.origin.table_fault(f"has no usable rows{describe_skips(self._skipped)}.")
