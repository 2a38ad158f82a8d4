"""Reading relevance judgements: for each query, the grades of some documents."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from embedgpu.errors import DataError
from embedgpu.prediction.ids import key_of
from embedgpu.system import streams
from embedgpu.system.folders import require_readable
from embedgpu.system.signatures import is_parquet
from embedgpu.tabular.layout import Format, Layout
from embedgpu.tabular.names import positions_of
from embedgpu.tabular.opening import Content, is_frame, open_table, recognize, text_of

Qrels = dict[str, dict[str, int]]  # By the keys of a query's id and a document's.
Judgement = tuple[Any, Any, Any]  # A query's id, a document's, and a grade.
# BEIR's names come first, and then those of ir_datasets, PyTerrier and others.
_NAMES = (
    ("query-id", "qid", "query"),
    ("corpus-id", "doc-id", "document-id", "docno", "document"),
    ("score", "relevance", "grade", "label", "rel"),
)
_PLACES_BY_WIDTH = {3: (0, 1, 2), 4: (0, 2, 3)}
_ENDS_IN_GRADE = re.compile(r'\d[\s,;"]*$')
_FORMS = "A judgement is a query's id, a document's id and a grade. TREC's form has an unused field after the query."


def _rows(table: Any, names: Sequence[str]) -> Iterator[Judgement]:
    cells = table.read(names)
    for column in cells.values():
        gaps = column.gaps()
        if gaps.any():
            raise column.origin.fault(column.places[gaps.argmax()], f"has no value in the column {column.name!r}.")
    queries, documents, grades = (cells[name] for name in names)
    return zip(queries.ids().tolist(), documents.ids().tolist(), grades.numbers().tolist(), strict=True)


def _with_header(source: Any, content: Content | None = None) -> Iterator[Judgement]:
    with open_table(source, [names[0] for names in _NAMES], content=content) as table:
        chosen = [next((name for name in names if positions_of(name, table.names)), names[0]) for names in _NAMES]
        return _rows(table, chosen)


def _without_header(path: str, content: Content) -> Iterator[Judgement]:
    with open_table(path, ["3"], Layout(header=False), content=content) as table:
        if len(table.names) not in _PLACES_BY_WIDTH:
            raise DataError(f"'{path}' has {len(table.names)} columns. {_FORMS}")
        return _rows(table, [str(place + 1) for place in _PLACES_BY_WIDTH[len(table.names)]])


def _between_spaces(path: str, content: Content) -> list[Judgement]:
    """TREC's files have any amount of white space between their fields, and after them."""
    with streams.named_failure(path):
        text = b"".join(streams.utf8_chunks(path, content.stream)).decode(errors="surrogateescape")
    rows = {number: line.split() for number, line in enumerate(text.splitlines(), 1) if line.strip()}
    width, judgements = len(next(iter(rows.values()))), []
    for number, fields in rows.items():
        if len(fields) != width or width not in _PLACES_BY_WIDTH:
            raise DataError(f"Line {number:,} of '{path}' has {len(fields)} fields. {_FORMS}")
        query, document, grade = (fields[place] for place in _PLACES_BY_WIDTH[width])
        judgements.append((query, document, grade))
    return judgements


def _has_header(path: str, head: bytes) -> bool:
    if is_parquet(head) or recognize(path, head) is not Format.DELIMITED:
        return True
    lines = text_of(head, Layout()).strip().splitlines()
    names_grades = any(positions_of(name, re.split(r'[\t,;"]', line)) for name in _NAMES[2][:2] for line in lines[:9])
    return names_grades or not (lines and _ENDS_IN_GRADE.search(lines[0]))


def _of_file(path: str) -> Iterable[Judgement]:
    require_readable(path)
    with contextlib.ExitStack() as closing:
        content = Content.of(path, closing)
        if _has_header(path, content.head):
            return _with_header(path, content)
        first_line = text_of(content.head, Layout()).strip().splitlines()[0]
        if any(first_line.count(separator) >= 2 for separator in "\t,;|"):
            return _without_header(path, content)
        return _between_spaces(path, content)


def _judgements(source: Any) -> Iterable[Judgement]:
    if isinstance(source, str | os.PathLike):
        return _of_file(os.fspath(source))
    if isinstance(source, Mapping) and all(isinstance(grades, Mapping) for grades in source.values()):
        return ((query, document, grade) for query, grades in source.items() for document, grade in grades.items())
    if is_frame(source):
        return _with_header(source)
    raise DataError(f"qrels must be a path, a table or {{query: {{document: grade}}}}, not {type(source).__name__}.")


def _whole(grade: Any) -> int | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if float(grade).is_integer():
            return int(float(grade))
    return None


def read_qrels(source: Any) -> Qrels:
    """From BEIR's file or dictionary, TREC's file, or any table with such columns."""
    qrels: Qrels = {}
    for query, document, given in _judgements(source):
        grade = _whole(given)
        if grade is None:
            raise DataError(f"The grade of {document!r} for the query {query!r} is {given!r}, and no whole number.")
        earlier = qrels.setdefault(key_of(query), {}).setdefault(key_of(document), grade)
        if earlier != grade:
            raise DataError(f"{document!r} has two grades for the query {query!r}: {earlier} and {grade}.")
    if not qrels:
        raise DataError("The qrels hold no judgement.")
    return qrels
