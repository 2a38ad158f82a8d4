"""N-Triples and N-Quads, as a table of the columns subject, predicate and object, or 1, 2 and 3."""

import re
from collections.abc import Iterator
from typing import Any

from embedgpu.tabular.layout import Format
from embedgpu.tabular.lines import Record, TextTable

_IRI = r"<[^<>]*+>"
_NODE = rf"{_IRI}|_:[^\s<>\".]++(?:\.++[^\s<>\".]++)*+"
_LITERAL = rf'"(?:[^"\\]++|\\.)*+"(?:@[A-Za-z0-9-]++|\^\^{_IRI})?'
_STATEMENT = re.compile(rf"\s*+({_NODE})\s*+({_IRI})\s*+({_NODE}|{_LITERAL})\s*+(?:(?:{_NODE})\s*+)?\.\s*+(?:#.*\s*)?")
_NUMBERED = {"1": 0, "2": 1, "3": 2}


class NTriplesTable(TextTable):
    """A term stays as it is written, with its brackets or quotes, so that a literal never merges with a node."""

    format = Format.N_TRIPLES
    names = "subject", "predicate", "object"

    def _position(self, name: Any) -> int:
        return _NUMBERED[name] if name in _NUMBERED else super()._position(name)

    def _records(self, wanted_width: int) -> Iterator[Record]:
        for number, text in self._lines:
            statement = _STATEMENT.fullmatch(text)
            if statement:
                yield Record(number, list(statement.groups()), text.rstrip("\r\n"))
            elif text.strip() and not text.lstrip().startswith("#"):
                raise self.origin.fault(number, "is not N-Triples: a subject, a predicate, an object and a full stop.")
