"""The rule by which a column is found by its name."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from embedgpu.config.specs import suggestion

_MOST_LISTED, _LONGEST_LISTED = 20, 40
_SPACING = re.compile(r"[\s_\u200b\ufeff-]")
ROW_NUMBERS = {"", "index", "unnamed:0"}  # What pandas makes of an index.
_GENERATED = re.compile(r"(?:column_?|f|_c)?([0-9]+)")


def plain(name: Any) -> str:
    """A name without its case, spaces, underscores and hyphens."""
    return _SPACING.sub("", unicodedata.normalize("NFKC", str(name))).casefold()


def positions_of(name: Any, names: Sequence[Any]) -> list[int]:
    """Where a name stands among a table's. Case and spacing count only if they tell two columns apart."""
    wanted = plain(name)
    alike = [position for position, each in enumerate(names) if plain(each) == wanted]
    exact = [position for position in alike if names[position] == name]
    trimmed = [position for position in alike if str(names[position]).strip() == name]
    return exact or trimmed or alike


def are_unnamed(names: Sequence[Any]) -> bool:
    """Whether a library has only numbered the columns."""
    matches = [_GENERATED.fullmatch(str(name)) for name in names]
    numbers = [int(match[1]) if match else -1 for match in matches]
    return numbers in (list(range(len(names))), list(range(1, len(names) + 1)))


def dotted_splits(name: Any) -> Iterator[tuple[str, str]]:
    """Each way to read a name as that of an object and of a field in it, with the longest name for the object first."""
    if isinstance(name, str):
        for dot in reversed([position for position, letter in enumerate(name) if letter == "."]):
            yield name[:dot], name[dot + 1 :]


def describe_absence(name: Any, names: Iterable[Any], where: str) -> str:
    """The end of a message that starts with the table. `where` introduces its names, as in "line 1 has"."""
    present = [str(each).strip() for each in names if str(each).strip()]
    listing = ", ".join(repr(each[:_LONGEST_LISTED]) for each in present[:_MOST_LISTED]) or "no names"
    if len(present) > _MOST_LISTED:
        listing += " and more"
    return f"has no column {name!r}; {where} {listing}.{suggestion(str(name), present)}"
