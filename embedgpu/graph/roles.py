"""Which columns of a table hold its heads, relations, tails and weights."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from embedgpu.errors import DataError
from embedgpu.tabular.layout import Layout
from embedgpu.tabular.names import ROW_NUMBERS, are_unnamed, plain, positions_of

log = logging.getLogger("embedgpu.data")
ROLES = "head", "relation", "tail", "weight"
LAYOUT_KEYWORDS = "separator", "encoding", "header", "escape"
# For each role, the first name counts that a table has.
_WORDS = {
    "head": "head subject source src from h lhs node1 entity1",
    "relation": "relation predicate rel relationship relation_type edge_type property r",
    "tail": "tail object target dst destination to t rhs node2 entity2",
}
_ENDINGS = "", "_label", "_name", "_id", "_node", "_node_id", "_entity"
_USUAL_NAMES = {role: [word + end for word in words.split() for end in _ENDINGS] for role, words in _WORDS.items()}
_USUAL_NAMES["weight"] = ["weight"]
_ROLE_OF = {plain(name): role for role, names in _USUAL_NAMES.items() for name in names}
USUAL_SPELLINGS = {
    case(name) for names in _USUAL_NAMES.values() for name in names for case in (str.lower, str.title, str.upper)
}
_AMOUNTS = {"count", "score", "rating", "value", "weights", "strength", "confidence", "time", "timestamp", "date"}
_CELL = re.compile(r'[^\t,;|"]+')
_MOST_TITLES = 10  # Lines above a header.


@dataclass(frozen=True)
class TripleReading:
    """The keywords that say how to read a table."""

    columns: Mapping[str, Any] = field(default_factory=dict)  # By role. False says that no column has it.
    layout: Mapping[str, Any] = field(default_factory=dict)  # Those of `Layout` that were given.
    remembered: Mapping[str, Any] = field(default_factory=dict)  # The columns of `fit`, for tables that have them.
    is_first: bool = False  # No fitted graph can tell yet whether its columns are in order.

    @classmethod
    def of(cls, keywords: Mapping[str, Any], function: str, remembered: Mapping[str, Any] = {}) -> "TripleReading":
        for name in keywords.keys() - {*ROLES, *LAYOUT_KEYWORDS}:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
        given = {name: value for name, value in keywords.items() if value is not None}
        columns = {role: given.pop(role) for role in ROLES if role in given}
        for role, name in columns.items():
            is_name = isinstance(name, str | int) and not isinstance(name, bool)
            if not (is_name or (name is False and role in ("relation", "weight"))):
                raise DataError(f"{role}= must be the name or the number of a column, not {type(name).__name__}.")
        return cls(columns, given, remembered, is_first=function == "fit")

    @property
    def names(self) -> dict[str, str]:
        """The columns that were given by a name, and not by their place."""
        return {role: name for role, name in self.columns.items() if isinstance(name, str) and not name.isdecimal()}

    def is_header(self, cells: Sequence[Any]) -> bool:
        """Whether a row has a name that was given, or the usual names of two roles."""
        found = {plain(cell) for cell in cells if isinstance(cell, str)}
        if self.names.values() and found >= set(map(plain, self.names.values())):
            return True
        if self.remembered and found >= set(map(plain, self.remembered.values())):
            return True
        return len({_ROLE_OF[name] for name in found & _ROLE_OF.keys() if len(name) > 1 or found >= {"h", "t"}}) > 1

    def layout_of(self, text: str) -> Layout:
        """For a CSV that starts so. The files of graphs often have no header."""
        return Layout(**{"header": bool(self.names) or self._has_header(text), **self.layout})

    def _has_header(self, text: str) -> bool:
        """It is the first line, or stands under titles, which have fewer cells than it has."""
        lines = [line for line in text.splitlines() if line.strip() and not line.startswith(("#", "sep="))]
        most_cells = 0
        for line in lines[: _MOST_TITLES + 1]:
            cells = _CELL.findall(line)
            if len(cells) > most_cells and self.is_header(cells if most_cells else [*cells, *line.split()]):
                return True
            most_cells = max(most_cells, len(cells))
        return False

    @property
    def expected(self) -> list[Any]:
        """The names by which the header of a CSV can be told from a title above it."""
        return [*self.names.values(), *self.remembered.values(), *_ROLE_OF]

    def _named(self, names: Sequence[Any]) -> dict[str, Any]:
        chosen = dict(self.columns)
        if not chosen and all(positions_of(name, names) for name in self.remembered.values()):
            chosen = dict(self.remembered)
        for role in ROLES:
            claimed = {plain(name) for name in chosen.values() if name is not False}
            usual = [name for name in _USUAL_NAMES[role] if plain(name) not in claimed and positions_of(name, names)]
            if usual and role not in chosen:
                chosen[role] = names[positions_of(usual[0], names)[0]]
        return chosen

    def find(self, names: Sequence[Any]) -> tuple[dict[str, Any], bool]:
        """The column of each role that has one, and whether the relation's was only taken by its place."""
        named = self._named(names)
        chosen = {role: name for role, name in named.items() if name is not False}
        taken = set(map(plain, chosen.values()))
        if len(taken) < len(chosen):
            raise DataError("Two of head=, relation=, tail= and weight= name the same column.")
        free = [name for name in names if plain(name) not in taken | ROW_NUMBERS]
        missing = [role for role in ("head", "tail") if role not in chosen]
        by_place = [name for name in free if plain(name) not in _AMOUNTS]
        may_have_relation = "relation" not in named and "weight" not in chosen
        if may_have_relation and len(missing) == 2 and len(by_place) == 3:
            missing.insert(1, "relation")
        is_clear = len(by_place) == len(missing) or not (missing or may_have_relation)
        if not (is_clear or (are_unnamed(names) and "relation" in named and len(by_place) >= len(missing))):
            raise DataError(
                f"It is unclear what the columns {', '.join(map(repr, names[:20]))} hold. Say so with head=, relation= "
                "and tail=. For a plain network give relation=False, and weight= if its edges have weights."
            )
        chosen |= zip(missing, by_place, strict=False)
        unused = [name for name in free if name not in chosen.values()]
        if unused:
            log.info(f"the columns {', '.join(map(repr, unused[:20]))} are not used")
        return {role: chosen[role] for role in ROLES if role in chosen}, "relation" in missing
