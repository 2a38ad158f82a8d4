"""N-Triples and N-Quads, as a table of the columns subject, predicate and object, or 1, 2 and 3."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from embedgpu.tabular.layout import Format
from embedgpu.tabular.lines import Record, loaders_of, read_lines
from embedgpu.tabular.origin import TableOrigin
from embedgpu.tabular.table import BATCH_SIZE, Loader, Table

_IRI = r"<[^<>]*+>"
_NODE = rf"{_IRI}|_:[^\s<>\".]++(?:\.++[^\s<>\".]++)*+"
_LITERAL = rf'"(?:[^"\\]++|\\.)*+"(?:@[A-Za-z0-9-]++|\^\^{_IRI})?'
_STATEMENT = re.compile(rf"\s*+({_NODE})\s*+({_IRI})\s*+({_NODE}|{_LITERAL})\s*+(?:(?:{_NODE})\s*+)?\.\s*+(?:#.*\s*)?")
_NUMBERED = {"1": 0, "2": 1, "3": 2}


class NTriplesTable(Table):
    """A term stays as it is written, with its brackets or quotes, so that a literal never merges with a node."""

    format = Format.N_TRIPLES
    names = "subject", "predicate", "object"

    def __init__(self, path: str, chunks: Iterable[bytes]) -> None:
        """`chunks` is the text as UTF-8."""
        self.origin = TableOrigin.of_text(path)
        self._path = path
        self._lines = read_lines(path, chunks)

    def has(self, name: Any) -> bool:
        return name in _NUMBERED or super().has(name)

    def _records(self) -> Iterator[Record]:
        for number, text in self._lines:
            statement = _STATEMENT.fullmatch(text)
            if statement:
                yield Record(number, list(statement.groups()), text.rstrip("\r\n"))
            elif text.strip() and not text.lstrip().startswith("#"):
                raise self.origin.fault(number, "is not N-Triples: a subject, a predicate, an object and a full stop.")

    def loaders(self, names: Sequence[Any], size: int = BATCH_SIZE, keep_records: bool = False) -> Iterator[Loader]:
        positions = {name: _NUMBERED[name] if name in _NUMBERED else self._position(name) for name in names}
        return loaders_of(self._path, self._records(), positions, size, keep_records)
