"""Which columns of a table hold its users, items, weights and times."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from embedgpu.errors import DataError
from embedgpu.tabular.layout import Layout
from embedgpu.tabular.names import ROW_NUMBERS, are_unnamed, plain, positions_of

ROLES = "user", "item", "weight", "time"
_USERS = "customer client member visitor account buyer shopper listener reviewer viewer reader session"
_ITEMS = "product movie film song track artist album book article video game recipe business listing"
_ID_ENDINGS = "ids idx index key code no num number uuid"


def _usual_names(role: str, synonyms: str, abbreviations: str) -> list[list[str]]:
    with_id = [f"{word}_id" for word in synonyms.split()]
    return [
        [role, f"{role}_id"],
        [f"{role}s", *with_id, *abbreviations.split()],
        [*synonyms.split(), f"{role}_name"],
        [f"{role}_{ending}" for ending in _ID_ENDINGS.split()],
    ]


# Of each role's lists, the first counts that has one of the table's names.
_USUAL_NAMES = {
    "user": _usual_names("user", _USERS, "uid"),
    "item": _usual_names("item", _ITEMS, "iid sku asin isbn"),
    "weight": [["weight"]],
    "time": [["time", "timestamp"], ["datetime", "ts", "event_time", "unix_time", "created_at"], ["date"]],
}
_ROLE_OF = {plain(name): role for role, lists in _USUAL_NAMES.items() for names in lists for name in names}
# These are never ids. They are weights only if the user says so, since a low rating may mean a dislike.
_AMOUNTS = {"rating", "ratings", "score", "stars", "count", "plays", "playcount", "clicks", "views", "quantity"}
_AMOUNTS |= {"amount", "value", "price", "confidence", "weights"}


def role_of(name: Any) -> str | None:
    """The role that a column of this name usually has."""
    return _ROLE_OF.get(plain(name))


def is_amount(name: Any) -> bool:
    return plain(name) in _AMOUNTS or role_of(name) == "weight"


def _usual_column(role: str, names: Sequence[Any]) -> Any:
    """The one of the names that is usual for a role, or None."""
    for usual in _USUAL_NAMES[role]:
        found = sorted({position for name in usual for position in positions_of(name, names)})
        if len(found) > 1:
            listing = " and ".join(repr(names[position]) for position in found)
            raise DataError(f"The columns {listing} could each hold the {role}s. Say which does with {role}=.")
        if found:
            return names[found[0]]
    return None


@dataclass(frozen=True)
class TableReading:
    """The keywords that say how to read a table."""

    columns: Mapping[str, Any] = field(default_factory=dict)  # By role. False says that no column has it.
    time_format: str = ""
    layout: Layout = field(default_factory=Layout)
    remembered: Mapping[str, Any] = field(default_factory=dict)  # The columns of `fit`, for tables that have them,
    remembered_times: Sequence[str] = ()  # and those of its times,
    remembered_format: str = ""  # with their format.

    @classmethod
    def of(cls, keywords: Mapping[str, Any], function: str) -> "TableReading":
        of_layout = {each.name for each in fields(Layout)}
        for name in keywords.keys() - {*ROLES, "time_format", *of_layout}:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
        given = {name: value for name, value in keywords.items() if value is not None}
        columns = {role: given[role] for role in ROLES if role in given}
        for role, name in columns.items():
            if name is False and role in ("weight", "time"):
                continue
            is_name = isinstance(name, str | tuple) or not isinstance(name, Iterable | bool)
            if not (is_name or (role == "time" and isinstance(name, list) and name)):
                raise DataError(f"{role}= must be the name of a column, not {type(name).__name__}.")
        layout = Layout(**{name: given[name] for name in of_layout & given.keys()})
        return cls(columns, given.get("time_format", ""), layout)

    @property
    def expected(self) -> list[Any]:
        """The names by which the header of a CSV can be told from a title above it."""
        return [*self._all_given, *filter(None, self.remembered.values()), *self.remembered_times, *_ROLE_OF]

    @property
    def _all_given(self) -> list[Any]:
        return [name for role in ROLES for name in self._given(role)]

    def _given(self, role: str) -> list[Any]:
        name = self.columns.get(role, False)
        if name is False:
            return []
        return name if isinstance(name, list) else [name]

    def find(self, role: str, names: Sequence[Any]) -> Any:
        """The column that is given for a role, or that has the name that `fit` had or a usual one. Otherwise None."""
        if role in self.columns:
            return None if self.columns[role] is False else self.columns[role]
        claimed = set(map(plain, self._all_given))
        free = [name for name in names if plain(name) not in claimed]
        if role in self.remembered:
            name = self.remembered[role]
            if not name:
                return None
            if positions_of(name, free) or positions_of(str(name).partition(".")[0], free):
                return name
        claimed = {plain(name) for name in self.remembered.values()}
        return _usual_column(role, [name for name in free if plain(name) not in claimed])

    def find_times(self, names: Sequence[Any]) -> list[Any]:
        """The columns to sort by, with the most significant first."""
        if "time" in self.columns:
            return self._given("time")
        if self.remembered_times and all(positions_of(name, names) for name in self.remembered_times):
            return list(self.remembered_times)
        time = self.find("time", names)
        if time is None:
            return []
        dates = [names[position] for position in positions_of("date", names)]
        return [*dates, time] if plain(time) == "time" else [time]  # Beside a date, it is the time of day.

    def find_ids(self, roles: Sequence[str], names: Sequence[Any]) -> dict[str, Any]:
        """The columns of one or both of "user" and "item". Only unnamed ones are taken by their place."""
        chosen = {role: self.find(role, names) for role in roles}
        claimed = {plain(name) for name in chosen.values() if name is not None}
        claimed |= set(map(plain, self._all_given)) | ROW_NUMBERS
        free = [name for name in names if plain(name) not in claimed and not (role_of(name) or is_amount(name))]
        missing = [role for role in roles if chosen[role] is None]
        is_only_choice = len(missing) == len(free) == 1
        if is_only_choice or (are_unnamed(names) and len(free) >= len(missing)):
            chosen |= zip(missing, free, strict=False)
        elif missing:
            raise DataError(
                f"It is unclear which of the columns {', '.join(map(repr, names[:20]))} "
                f"holds the {'s and which the '.join(missing)}s. Say so with {' and '.join(f'{r}=' for r in missing)}, "
                f"or rename {'them' if len(missing) > 1 else 'it'}. A file without a header needs header=False."
            )
        if len(set(chosen.values())) < len(chosen):
            raise DataError("user= and item= name the same column.")
        return chosen
