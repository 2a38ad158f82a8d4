"""What every format of records can do."""

import abc
import logging
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import numpy as np

from embedgpu.errors import DataError
from embedgpu.formats.results import Names
from embedgpu.prediction.feeds import Feed, Page
from embedgpu.tabular.origin import TableOrigin

log = logging.getLogger("embedgpu.data")
PROBLEMS_SHOWN = 5  # For each file.


class Fields(NamedTuple):
    text: str
    label: str
    score: str

    def refuse_clash(self, name: str, path: str) -> DataError:
        flag = "labelField" if name == self.label else "scoreField"
        return DataError(f"The records of '{path}' already have a field '{name}'. Name another with -{flag}.")


class Labels(NamedTuple):
    """One label for each record of a part."""

    ids: np.ndarray  # -1 for none.
    scores: np.ndarray
    known: np.ndarray  # Whether the text has a feature that the model knows.
    filters: bool  # Only the records with a label are written.


class Piece(NamedTuple):
    """A part's results."""

    content: Any  # For `Records.write`.
    size: int  # The bytes of input that it stands for.
    good: int  # The records that have a text.
    unknown: int  # Those of them without a known feature.
    written: int
    bad: int = 0
    blank: int = 0  # Lines between records.
    problems: tuple[tuple[int, str], ...] = ()  # Of the first bad records, each with its row in the part.


class Records(abc.ABC):
    """One input file."""

    is_text = True  # Its result is bytes, which can be compressed.

    def __init__(self, origin: TableOrigin, names: Names) -> None:
        """`names` are those of the model's labels."""
        self.origin = origin
        self.names = names

    @abc.abstractmethod
    def feed(self) -> Feed: ...

    @abc.abstractmethod
    def finish(self, page: Page, labels: Labels) -> Piece:
        """Put a part's records together with their labels. Any thread may call it."""

    def opening(self) -> bytes:
        """What a result of text starts with."""
        return b""

    def write(self, contents: Iterable[Any], file: IO[bytes]) -> None:
        file.writelines(contents)


class Tally:
    """Counts the records of one file, and reports the bad ones."""

    def __init__(self, origin: TableOrigin) -> None:
        self._origin = origin
        self.good = self.unknown = self.written = self.bad = self._blank = 0
        self._first_problem = ""

    def add(self, piece: Piece) -> None:
        for row, problem in piece.problems[: max(0, PROBLEMS_SHOWN - self.bad)]:
            message = str(self._origin.fault(self.good + self.bad + self._blank + row + 1, problem))
            log.warning(message)
            self._first_problem = self._first_problem or message
        self.good += piece.good
        self.unknown += piece.unknown
        self.written += piece.written
        self.bad += piece.bad
        self._blank += piece.blank

    def require_a_good_record(self) -> None:
        if self.bad and not self.good:
            raise DataError(f"No record can be classified. {self._first_problem} -field names the field with the text.")
        if self._blank and not self.good:
            raise DataError(f"No record can be classified. {self._origin.table} has only blank lines.")
