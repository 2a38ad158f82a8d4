"""Reading documents or queries with their ids, from a list, a dictionary, a table, a file of lines or a folder."""

import contextlib
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from embedgpu.config.specs import suggestion
from embedgpu.core.model_data import ModelData
from embedgpu.errors import DataError, SettingsError
from embedgpu.prediction.candidates import lines_in
from embedgpu.prediction.ids import checked_ids
from embedgpu.system import folders, streams
from embedgpu.system.signatures import is_parquet
from embedgpu.tabular.cells import cells_of
from embedgpu.tabular.layout import Layout
from embedgpu.tabular.names import positions_of
from embedgpu.tabular.opening import Content, format_named, is_frame, open_table, text_of
from embedgpu.text import kinds
from embedgpu.text.source import Streamed

log = logging.getLogger("embedgpu.data")
_HEADER_LINES = 10  # Titles and remarks may stand above a header.
_USUAL_IDS = "id", "doc_id", "document_id", "corpus_id", "query_id", "qid"  # The first also finds BEIR's _id.
_HEADER_OR_RECORD = re.compile(r'(?i)(^|[\t,;|])"?text"? *([\t,;|]|$)|^\s*\{"')
_NAMES_OF_LISTS = {"document": "candidates", "query": "The queries", "text": "texts"}
_LAYOUT_KEYWORDS = "header", "separator", "escape", "encoding"


class Documents(NamedTuple):
    texts: list[Any]
    ids: list[Any] | None = None  # Their own, if they have any.


@dataclass(frozen=True)
class Columns:
    """What the user has said about a table."""

    field: str = ""  # The columns of text, separated by commas.
    id_field: str = ""
    layout: Layout = Layout()  # noqa: RUF009  # It is frozen.
    only_texts: bool = False  # They are examples, and not documents: they have no ids or titles, and a line is one.

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Columns":
        known = "field", "id_field", *_LAYOUT_KEYWORDS
        for name in keywords.keys() - known:
            raise SettingsError(f"Unknown keyword {name!r}.{suggestion(name, known)}")
        names = {name: keywords[name] for name in ("field", "id_field") if keywords.get(name) is not None}
        for name, value in names.items():
            if not isinstance(value, str):
                raise SettingsError(f"{name} must be a string, with commas between several columns, not {value!r}.")
        return cls(**names, layout=Layout(**{name: keywords[name] for name in _LAYOUT_KEYWORDS if name in keywords}))

    @property
    def describes_a_table(self) -> bool:
        return self != Columns(layout=Layout(encoding=self.layout.encoding), only_texts=self.only_texts)

    @property
    def fields(self) -> list[str]:
        return [name.strip() for name in self.field.split(",") if name.strip()]

    def chosen_among(self, names: Sequence[Any]) -> tuple[list[str], str]:
        """The columns of text, and that of the ids if there is one."""
        if self.only_texts and (self.fields or self.layout.header):
            return self.fields or ["text"], ""
        if not self.layout.header:
            id_field = self.id_field or ("1" if len(names) > 1 and "1" not in self.fields else "")
            return self.fields or [name for name in names if name != id_field], id_field
        id_field = self.id_field or next((name for name in _USUAL_IDS if positions_of(name, names)), "")
        return self.fields or (["title", "text"] if positions_of("title", names) else ["text"]), id_field


def _of_table(source: Any, columns: Columns, content: Content | None = None) -> Documents:
    expected = [*(columns.fields or ["text" if columns.layout.header else "2"]), *filter(None, [columns.id_field])]
    with open_table(source, expected, columns.layout, content=content) as table:
        fields, id_field = columns.chosen_among(table.names)
        cells = table.read(list(dict.fromkeys(filter(None, [*fields, id_field]))))
    texts = [" ".join(filter(None, row)) for row in zip(*(cells[name].strings() for name in fields), strict=True)]
    if not id_field or columns.only_texts:
        return Documents(texts)
    ids, gaps = cells[id_field], cells[id_field].gaps()
    if gaps.any():
        raise ids.origin.fault(ids.places[gaps.argmax()], f"has no id in {id_field!r}.")
    return Documents(texts, ids.ids().tolist())


def _of_values(values: list[Any], columns: Columns) -> Documents:
    """Texts, or records such as BEIR's {"title": ..., "text": ...}."""
    are_records = [isinstance(value, Mapping) for value in values]
    if not any(are_records):
        if columns != Columns(only_texts=columns.only_texts):
            raise SettingsError("field, id_field and the like describe a table, and these texts are in none.")
        return Documents(values)
    if not all(are_records):
        raise DataError("Some of the texts are dictionaries and others are not. Give them all in one form.")
    keys = dict.fromkeys(key for record in values for key in record)
    return _of_table({key: [record.get(key) for record in values] for key in keys}, columns)


def _is_ids_and_texts(path: str, head: str) -> bool:
    """Whether it is TSV without a header, whose rows each start with a short cell of their own, as MS MARCO's do."""
    rows = [line.split("\t") for line in head.split("\n") if line.strip()]
    rows = rows[:-1] if len(rows) > 1 and not head.endswith("\n") else rows  # The last may be cut.
    ids = {row[0] for row in rows if len(row) > 1 and len(row[0].split()) == 1}
    return streams.content_ending(path) == ".tsv" and 0 < len(ids) == len(rows)


def _table_columns(path: str, head: bytes, columns: Columns) -> Columns | None:
    """How to read a file as a table, or None if it holds plain text."""
    if columns.describes_a_table or is_parquet(head):
        return columns
    text = text_of(head, columns.layout)
    if kinds.table_kind(path, text.encode(errors="replace"), is_cut=len(head) >= streams.HEAD_SIZE):
        return columns
    if format_named(path) and any(map(_HEADER_OR_RECORD.search, text.splitlines()[:_HEADER_LINES])):
        return columns
    if _is_ids_and_texts(path, text):
        log.info(f"'{path}' is read as ids and texts without a header. If it has one, give -field and -id")
        return replace(columns, layout=Layout("tab", columns.layout.encoding, header=False))
    return None


def _of_file(path: str, columns: Columns, model: ModelData) -> Documents:
    folders.require_readable(path)
    if model.settings.lines and columns.describes_a_table:
        raise SettingsError("Plain lines have no -field, -id, -separator, -header or -escape. Leave out -lines.")
    with contextlib.ExitStack() as closing:
        content = Content.of(path, closing)
        as_table = None if model.settings.lines else _table_columns(path, content.head, columns)
        if as_table:
            return _of_table(path, as_table, content)
        if format_named(path) and not model.settings.lines:
            log.warning(f"each line of '{path}' is read as one text. If it is a table, give -field, or -header 0")
        return Documents(lines_in(Streamed(path, (path,), content.stream, columns.layout.encoding), model))


def _whole_text(path: str, content: Content, encoding: str) -> str | None:
    """None for a file that holds no text."""
    with streams.named_failure(path):
        chunks = streams.as_stream(streams.utf8_chunks(path, content.stream, encoding or None))
        head, text = streams.peeked(chunks, streams.HEAD_SIZE)
        try:
            kinds.require_text(head)
        except OSError:
            return None
        return b"".join(streams.chunks_of(text)).decode(errors="surrogateescape").replace("\r\n", "\n").strip()


def _of_folder(path: str, columns: Columns, model: ModelData) -> Documents:
    """A table gives its rows. Without `-lines`, any other text is one document, with its relative path as id."""
    listing = folders.list_files(path)
    parts, not_text = {}, []
    for file in listing.files:
        if model.settings.lines or columns.only_texts:
            parts[file.path] = _of_file(file.path, columns, model)
            continue
        with contextlib.ExitStack() as closing:
            content = Content.of(file.path, closing)
            if format_named(file.path):
                as_table = _table_columns(file.path, content.head, columns) or columns
                parts[file.path] = _of_table(file.path, as_table, content)
            elif (text := _whole_text(file.path, content, columns.layout.encoding)) is not None:
                parts[file.path] = Documents([text], [Path(file.name).as_posix()])
            else:
                not_text.append(file.path)
    if listing.passed_over:
        log.info(f"passed over {folders.describe(listing.passed_over)}")
    if not_text:
        log.warning(f"left out what is not plain text: {folders.describe(not_text)}")
    if columns.describes_a_table and not any(map(format_named, parts)):
        raise SettingsError(f"-field, -id and the like describe a table, and no file of '{path}' is named as one.")
    without_ids = [name for name, part in parts.items() if part.ids is None and part.texts]
    ids = [each for part in parts.values() for each in part.ids or ()]
    if without_ids and ids:
        raise DataError(f"'{without_ids[0]}' has no column of ids, but other documents have ids. Name it with -id.")
    return Documents([text for part in parts.values() for text in part.texts], ids or None)


def _is_by_id(source: Any) -> bool:
    """Whether it maps ids to texts or records, and not names to columns."""
    if not isinstance(source, Mapping):
        return False
    return any(isinstance(value, str | bytes | Mapping) for value in source.values()) or not source


def read_documents(source: Any, ids: Any, columns: Columns, model: ModelData, noun: str = "document") -> Documents:
    """`ids` are given apart from the `source`, or None. `noun` says what is read, for messages."""
    if isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        found = _of_folder(path, columns, model) if folders.is_tree(path) else _of_file(path, columns, model)
    elif _is_by_id(source):
        if columns.id_field:
            raise SettingsError("The keys of a dictionary are its ids, so it takes no id_field.")
        found = Documents(_of_values(list(source.values()), columns).texts, list(source))
    elif is_frame(source):
        found = _of_table(source, columns)
    else:
        found = _of_values(list(cells_of(source, _NAMES_OF_LISTS[noun])), columns)
    if ids is not None and found.ids is not None:
        raise SettingsError(f"Each {noun} has an id already, so ids cannot be given too.")
    ids = found.ids if ids is None else ids
    if ids is None:
        return found
    ids = checked_ids(ids, noun)
    if len(ids) != len(found.texts):
        raise DataError(f"There are {len(ids):,} ids for {len(found.texts):,} texts.")
    return Documents(found.texts, ids)
