"""How rows become training lines, in which text stays text, and the count of what was skipped or changed."""

import csv
import re
import string
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from embedgpu.core.symbols import END_TOKEN
from embedgpu.errors import SettingsError
from embedgpu.tabular.origin import TableOrigin
from embedgpu.text.scan import WEIGHT_MARKER

_WEIGHT_MARKER, _END_TOKEN = WEIGHT_MARKER.decode(), END_TOKEN.decode()
_INSIDE_MARKER = re.compile(r"(?<=__weight)(?=__)")
_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # As -normalizeText makes it.


def column_names(flag: str, text: str) -> tuple[str, ...]:
    """The names in a flag's value. One that holds a comma stands in double quotes."""
    names = tuple(name.strip() for name in next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), []))
    if not names or not all(names):
        raise SettingsError(f"{flag} needs column names separated by commas, not {text!r}.")
    return names


def spelling_of(value: str) -> str:
    """A name with single spaces between its words. `spacing.py` does the same to whole columns."""
    # The reader drops a byte order mark at the start of a line, which could uncover a label.
    return " ".join(value.replace("\ufeff", "").replace("\0", " ").split())


def _without_marker(token: str) -> str:
    return _INSIDE_MARKER.sub(r"\\", token) if _WEIGHT_MARKER in token else token


@dataclass(frozen=True)
class LineFormat:
    """Which columns make a line, and how it is written."""

    text: tuple[str, ...]
    labels: tuple[str, ...] = ()
    label_separator: str = ""
    weight: str = ""
    label_prefix: str = "__label__"
    label_doc: bool = False
    space: str = "_"  # What stands for one in a label, which must be one word.
    common_label: str = ""  # The label of every row, in the place of `labels`.

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.text, *self.labels, *filter(None, [self.weight]))

    @property
    def escape(self) -> str:
        return "/" if self.label_prefix.startswith("\\") else "\\"

    def as_text(self, word: str) -> str:
        """Spelled so that it is no label, no weight, and not fastText's end of a line."""
        safe, prefix = _without_marker(word), self.label_prefix
        is_label = safe.startswith(prefix) or safe[: len(prefix)].translate(_LOWER_CASE) == prefix
        return self.escape + safe if is_label or safe == _END_TOKEN else safe

    def without_spaces(self, spelling: str) -> str:
        return spelling.replace(" ", self.space)

    def label_token(self, spelling: str) -> str:
        return _without_marker(self.label_prefix + self.without_spaces(spelling))


@dataclass(eq=False)
class Lines:
    """The lines that were made of some rows."""

    text: np.ndarray  # Their bytes, end to end.
    bounds: np.ndarray  # Where each starts, and where the last one ends.
    rows: np.ndarray  # The row that each came from.
    skipped: Counter[str] = field(default_factory=Counter)  # By reason.
    problems: dict[int, str] = field(default_factory=dict)  # Of bad records, by row. They are not among the `skipped`.
    labels: dict[str, int] = field(default_factory=dict)  # The spelling of each, and its first row.
    escaped: int = 0  # Words.


def claim(spellings: dict[str, str], token: str, spelling: str, origin: TableOrigin, place: int) -> None:
    """Note which name a token stands for. Two names may not share one."""
    first = spellings.setdefault(token, spelling)
    if first != spelling:
        advice = "Rename one."
        if " " in first + spelling:
            advice = "Keep them apart with another -spaceAs of convert, such as %20, or spell them alike."
        raise origin.fault(place, f"has {spelling!r}, which like {first!r} would become {token}. {advice}")


def describe_skips(skipped: Counter[str]) -> str:
    counts = ", ".join(f"{count:,} {reason}" for reason, count in skipped.items())
    return f"; rows skipped: {counts}" if counts else ""


class Totals:
    """Of all the lines of an input."""

    def __init__(self) -> None:
        self.spellings: dict[str, str] = {}  # Each label's spelling in the table.
        self.skipped: Counter[str] = Counter()
        self.escaped = self.lines = 0

    def add(self, lines: Lines, form: LineFormat, origin: TableOrigin, places: np.ndarray) -> None:
        """`places` has the line or row in the table of each row that the lines were made of."""
        for spelling, row in lines.labels.items():
            claim(self.spellings, form.label_token(spelling), spelling, origin, places[row])
        self.skipped += lines.skipped
        self.escaped += lines.escaped
        self.lines += len(lines.rows)

    def describe(self) -> str:
        """It goes on from a sentence about the number of lines."""
        escaped = f"; words escaped so as not to be labels or weights: {self.escaped:,}" if self.escaped else ""
        return describe_skips(self.skipped) + escaped
