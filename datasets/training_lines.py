"""From a table's rows to training lines, in which text stays text."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from embedgpu.datasets.columns import Row
from embedgpu.datasets.lines import fault
from embedgpu.errors import DataError, SettingsError

log = logging.getLogger("embedgpu")
_WEIGHT_MARKER = "__weight__"
_INSIDE_MARKER = re.compile(r"(?<=__weight)(?=__)")
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_THOUSANDS_OR_DECIMAL = re.compile(r"\+?[1-9][0-9]{0,2}[.,][0-9]{3}")
_LARGEST_WEIGHT = 3.4e38  # Weights are trained as float32.
_MOST_COLLISION_WARNINGS = 5


@dataclass(frozen=True)
class LineFormat:
    """Which columns make a line, and how it is written."""

    text: tuple[str, ...]
    labels: tuple[str, ...] = ()
    label_separator: str | None = None
    weight: str | None = None
    label_prefix: str = "__label__"
    label_doc: bool = False

    def __post_init__(self) -> None:
        if self.label_separator is not None and not (self.labels and self.label_separator):
            raise SettingsError("-labelSep needs -labels, and cannot be empty.")
        if self.weight is not None and self.label_doc:
            raise SettingsError("-weight cannot go with -fileFormat labelDoc, whose lines have no weight of their own.")

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.text, *self.labels, *([] if self.weight is None else [self.weight]))


def _words(text: str) -> list[str]:
    # The reader drops a byte order mark at the start of a line, which could uncover a label.
    return text.replace("\ufeff", "").replace("\0", " ").split()


def _without_marker(token: str) -> str:
    return _INSIDE_MARKER.sub(r"\\", token)


class LineMaker:
    """Makes one table's lines, and counts what it had to skip or change."""

    def __init__(self, table: str, form: LineFormat) -> None:
        self._table, self._form, self.columns = table, form, form.columns
        self._escape = "/" if form.label_prefix.startswith("\\") else "\\"
        self._spellings: dict[str, str] = {}  # Each label token's first spelling in the table.
        self._collisions: set[str] = set()
        self._skipped: Counter[str] = Counter()
        self._doubtful_marks: set[str] = set()  # Decimal commas seen, and points that may group thousands.
        self._escaped = 0
        self._written = 0

    def _as_text(self, word: str) -> str:
        prefix, safe = self._form.label_prefix, _without_marker(word)
        if safe.startswith(prefix) or safe.lower().startswith(prefix):  # -normalizeText lowers the case first.
            safe = self._escape + safe
        self._escaped += safe != word
        return safe

    def _document(self, values: list[str]) -> str:
        text, prefix = " ".join(_words(" ".join(values))), self._form.label_prefix
        if _WEIGHT_MARKER in text or prefix in text or prefix in text.lower():
            return " ".join(map(self._as_text, text.split()))
        return text

    @staticmethod
    def _spelling(value: str) -> str:
        return " ".join(_words(value))

    def _label(self, spelling: str) -> str:
        token = _without_marker(self._form.label_prefix + spelling.replace(" ", "_"))
        first = self._spellings.setdefault(token, spelling)
        if first != spelling and token not in self._collisions:
            self._collisions.add(token)
            if len(self._collisions) <= _MOST_COLLISION_WARNINGS:
                log.warning(f"the labels {first!r} and {spelling!r} both become {token}")
        return token

    def _labels(self, row: Row) -> list[str]:
        values = [value for column in self._form.labels for value in row.cells[column]]
        if separator := self._form.label_separator:
            values = [part for value in values for part in value.split(separator)]
        spellings = map(self._spelling, values)
        return list(dict.fromkeys(self._label(spelling) for spelling in spellings if spelling))

    def _weight(self, row: Row, column: str) -> float:
        text = " ".join(row.cells[column]).strip()
        may_be_thousands = _THOUSANDS_OR_DECIMAL.fullmatch(text)
        if may_be_thousands and "," in text:
            advice = f"Write {text.replace(',', '.')} or {text.replace(',', '')}."
            raise fault(self._table, row.line, f"has the weight {text!r}, which can be read in two ways. {advice}")
        if not (_NUMBER.fullmatch(text) and 0 <= (weight := float(text.replace(",", "."))) <= _LARGEST_WEIGHT):
            problem = f"has {text[:40]!r} in {column!r}, but a weight must be a finite number, 0 or more."
            raise fault(self._table, row.line, problem)
        if may_be_thousands or "," in text:
            self._doubtful_marks.add("," if "," in text else ".")
            if len(self._doubtful_marks) > 1:
                problem = "so the column has both decimal commas and points that may group thousands. Keep one kind."
                raise fault(self._table, row.line, f"has the weight {text!r}, {problem}")
        return abs(weight)

    def _line(self, row: Row) -> str | None:
        form = self._form
        documents = [self._document(row.cells[column]) for column in form.text]
        # In labelDoc the first document is the query, and no other may slide into its place.
        if not (documents[0] if form.label_doc else any(documents)):
            self._skipped["with no text"] += 1
            return None
        documents, labels = list(filter(None, documents)), self._labels(row)
        if form.labels and not labels:
            self._skipped["with no label"] += 1
            return None
        if not form.label_doc:
            weight = [] if form.weight is None else [f"{_WEIGHT_MARKER}:{self._weight(row, form.weight):.9g}"]
            return " ".join([*weight, *labels, *documents])
        if len(form.text) > 1 and len(documents) + len(labels) == 1:
            self._skipped["with no second document"] += 1
            return None
        return "\t".join([*documents, *labels])

    def _texts(self, rows: Iterable[Row]) -> Iterator[tuple[int, str]]:
        """The lines, each with its place in the table."""
        return ((row.line, line) for row in rows if (line := self._line(row)) is not None)

    def lines(self, rows: Iterable[Row]) -> Iterator[bytes]:
        for number, line in self._texts(rows):
            self._written += 1
            try:
                yield f"{line}\n".encode()
            except UnicodeEncodeError:
                raise fault(self._table, number, "holds half of a Unicode surrogate pair.") from None
        if not self._written:
            raise DataError(f"'{self._table}' has no usable rows{self._skips()}.")

    def _skips(self) -> str:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in self._skipped.items())
        return f"; rows skipped: {counts}" if counts else ""

    def summary(self) -> str:
        escaped = f"; words escaped so as not to be labels or weights: {self._escaped:,}" if self._escaped else ""
        merged = f"; labels that merge several spellings: {len(self._collisions):,}" if self._collisions else ""
        return f"lines written: {self._written:,}{self._skips()}{escaped}{merged}"
