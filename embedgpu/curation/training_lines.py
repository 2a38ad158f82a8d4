"""From a table's rows to training lines, in which text stays text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from embedgpu.config.specs import FLOAT32_MAX
from embedgpu.errors import DataError
from embedgpu.tabular.numbers import DecimalMarks

if TYPE_CHECKING:  # They import pyarrow.
    from embedgpu.tabular.columns import Column
    from embedgpu.tabular.origin import TableOrigin
    from embedgpu.tabular.table import Batch

_WEIGHT_MARKER = "__weight__"
_INSIDE_MARKER = re.compile(r"(?<=__weight)(?=__)")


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

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.text, *self.labels, *filter(None, [self.weight]))


class Row(NamedTuple):
    origin: TableOrigin
    place: int
    cells: dict[str, list[str]]  # By column. A cell may hold any number of values.


def rows_of(batch: Batch, columns: Sequence[str]) -> Iterator[Row]:
    origin = batch[columns[0]].origin
    for place, *cells in zip(batch.places.tolist(), *(batch[column].lists() for column in columns), strict=True):
        yield Row(origin, place, dict(zip(columns, cells, strict=True)))


def _words(text: str) -> list[str]:
    # The reader drops a byte order mark at the start of a line, which could uncover a label.
    return text.replace("\ufeff", "").replace("\0", " ").split()


def spelling_of(value: str) -> str:
    """A name with single spaces between its words."""
    return " ".join(_words(value))


def _without_marker(token: str) -> str:
    return _INSIDE_MARKER.sub(r"\\", token) if _WEIGHT_MARKER in token else token


class LineMaker:
    """Makes one table's lines, and counts what it had to skip or change."""

    def __init__(self, table: str, form: LineFormat) -> None:
        self._table, self._form, self.columns = table, form, form.columns
        self._escape = "/" if form.label_prefix.startswith("\\") else "\\"
        self._spellings: dict[str, str] = {}  # Each label's spelling in the table.
        self._skipped: Counter[str] = Counter()
        self._decimal_marks = DecimalMarks()
        self._escaped = 0
        self._written = 0

    def _as_text(self, word: str) -> str:
        prefix, safe = self._form.label_prefix, _without_marker(word)
        if safe.startswith(prefix) or safe.lower().startswith(prefix):  # -normalizeText lowers the case first.
            safe = self._escape + safe
        if safe != word:
            self._escaped += 1
        return safe

    def _document(self, values: list[str]) -> str:
        text, prefix = " ".join(_words(" ".join(values))), self._form.label_prefix
        if _WEIGHT_MARKER in text or prefix in text or prefix in text.lower():
            return " ".join(map(self._as_text, text.split()))
        return text

    def _without_spaces(self, spelling: str) -> str:
        return spelling.replace(" ", self._form.space)

    @staticmethod
    def _claim(spellings: dict[str, str], token: str, spelling: str, row: Row) -> None:
        """Note which name a token stands for. Two names may not share one."""
        first = spellings.setdefault(token, spelling)
        if first != spelling:
            advice = "Rename one."
            if " " in first + spelling:
                advice = "Keep them apart with another -spaceAs, such as %20, or spell them alike."
            raise row.origin.fault(row.place, f"has {spelling!r}, which like {first!r} would become {token}. {advice}")

    def _label_token(self, spelling: str) -> str:
        return _without_marker(self._form.label_prefix + self._without_spaces(spelling))

    def _label(self, spelling: str, row: Row) -> str:
        token = self._label_token(spelling)
        self._claim(self._spellings, token, spelling, row)
        return token

    def _labels(self, row: Row) -> list[str]:
        values = [value for column in self._form.labels for value in row.cells[column]]
        if self._form.label_separator:
            values = [part for value in values for part in value.split(self._form.label_separator)]
        spellings = map(spelling_of, values)
        return list(dict.fromkeys(self._label(spelling, row) for spelling in spellings if spelling))

    def _weights(self, column: Column) -> list[float]:
        weights = column.numbers(self._decimal_marks)
        are_sound = (weights >= 0) & (weights <= FLOAT32_MAX)  # Weights are trained as float32.
        if not are_sound.all():
            raise column.fault(int(are_sound.argmin()), "but a weight must be a finite number, 0 or more.")
        return list(np.abs(weights).tolist())  # Without the sign of -0.

    def _line(self, row: Row) -> str | None:
        """A row's line without its weight, or None if the row is skipped."""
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
            return " ".join([*labels, *documents])
        if len(form.text) > 1 and len(documents) + len(labels) == 1:
            self._skipped["with no second document"] += 1
            return None
        return "\t".join([*documents, *labels])

    def _texts(self, batches: Iterable[Batch]) -> Iterator[str]:
        form = self._form
        for batch in batches:
            lines = list(map(self._line, rows_of(batch, (*form.text, *form.labels))))
            if not form.weight:
                yield from filter(None, lines)
                continue
            usable = [position for position, line in enumerate(lines) if line]
            for position, weight in zip(usable, self._weights(batch[form.weight].take(usable)), strict=True):
                yield f"{_WEIGHT_MARKER}:{weight:.9g} {lines[position]}"

    def lines(self, batches: Iterable[Batch]) -> Iterator[bytes]:
        """The lines of a table, whose batches have the `columns`."""
        for line in self._texts(batches):
            self._written += 1
            yield f"{line}\n".encode(errors="surrogateescape")  # A flag's value may hold any bytes.
        if not self._written:
            raise DataError(f"'{self._table}' has no usable rows{self._skips()}.")

    def _skips(self) -> str:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in self._skipped.items())
        return f"; rows skipped: {counts}" if counts else ""

    def summary(self) -> str:
        escaped = f"; words escaped so as not to be labels or weights: {self._escaped:,}" if self._escaped else ""
        return f"lines written: {self._written:,}{self._skips()}{escaped}"
