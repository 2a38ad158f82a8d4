"""What every format of records can do: give its texts to the pipeline, and make writers for their results."""

import abc
import logging
from typing import NamedTuple

import numpy as np

from embedgpu.core.texts import Texts
from embedgpu.curation.writers import Field, Output, Rows, Writer
from embedgpu.errors import DataError
from embedgpu.formats import cells
from embedgpu.prediction.feeds import Feed, Page
from embedgpu.tabular.layout import Format
from embedgpu.tabular.origin import TableOrigin

log = logging.getLogger("embedgpu.data")
PROBLEMS_SHOWN = 5  # For each file.
ROW = "row"  # The field that stands for an id, where records have none: a record's place in its file, from 0.


class Census(NamedTuple):
    """Of a part."""

    size: int  # The bytes of input that it stands for.
    good: int
    bad: int = 0
    blank: int = 0
    problems: tuple[tuple[int, str], ...] = ()  # Of the first bad records, each with its row in the part.


class Part(NamedTuple):
    """Records that follow one another."""

    page: Page
    are_good: np.ndarray  # Which have a text.
    are_blank: np.ndarray  # Which are lines between records.
    census: Census

    def rows(self, columns: list[np.ndarray], are_wanted: np.ndarray | None = None) -> Rows:
        """By default, all."""
        if are_wanted is None:
            return Rows(self.page, slice(None), self.are_good, columns)
        places = np.flatnonzero(are_wanted)
        return Rows(self.page, places, self.are_good[places], [column[places] for column in columns])

    def records(self, columns: list[np.ndarray]) -> Rows:
        """Without the blank lines."""
        return self.rows(columns, ~self.are_blank if self.census.blank else None)


class Records(abc.ABC):
    """One input file."""

    format: Format | None = None  # That of a table.
    id_field = ""  # Empty if the records have no ids, or none are wanted.

    def __init__(self, origin: TableOrigin) -> None:
        self.origin = origin

    @abc.abstractmethod
    def feed(self) -> Feed:
        """Of the texts in the first field."""

    def texts(self, page: Page, field: str) -> Texts:
        """Those of any field that was asked for."""
        assert isinstance(page.inputs, Texts)
        return page.inputs

    @abc.abstractmethod
    def part(self, page: Page) -> Part: ...

    def require_what_was_named(self) -> None:  # noqa: B027
        """After the last part, for a format that does not declare its fields."""

    def ids_as_json(self, rows: Rows) -> cells.Column:
        return cells.of_counts(rows.numbers)

    @abc.abstractmethod
    def writer(self, output: Output, fields: list[Field], *, filters: bool) -> Writer:
        """Of whole records that gain the fields. With `filters`, it gets only some."""

    @abc.abstractmethod
    def scores_writer(self, output: Output, fields: list[Field]) -> Writer:
        """Of each record's id and the fields, in the input's format."""


class BadRecords:
    """Reports the first bad records of one file."""

    def __init__(self, origin: TableOrigin, *, is_quiet: bool) -> None:
        self._origin, self._is_quiet = origin, is_quiet
        self._rows = self._good = self._bad = 0
        self._first_problem = ""

    def add(self, part: Census) -> None:
        for row, problem in part.problems[: max(0, PROBLEMS_SHOWN - self._bad)]:
            message = str(self._origin.fault(self._rows + row + 1, problem))
            if not self._is_quiet:
                log.warning(message)
            self._first_problem = self._first_problem or message
        self._rows += part.good + part.bad + part.blank
        self._good += part.good
        self._bad += part.bad

    def require_a_good_one(self) -> None:
        if self._bad and not self._good:
            raise DataError(f"No record has a text. {self._first_problem} -field names the field with the text.")
        if self._rows and not self._good:
            raise DataError(f"No record has a text. {self._origin.table} has only blank lines.")
