"""What every format of records can do."""

import abc
import logging
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import numpy as np

from embedgpu.errors import DataError
from embedgpu.formats.results import Names
from embedgpu.inference.feeds import Feed, Page

log = logging.getLogger("embedgpu.data")
_PLACES_SHOWN = 5  # For each file.


class Fields(NamedTuple):
    text: str
    label: str
    score: str

    def refuse_clash(self, name: str, path: str) -> DataError:
        flag = "labelField" if name == self.label else "scoreField"
        return DataError(f"The records of '{path}' already have a field '{name}'. Name another with -{flag}.")


class Verdicts(NamedTuple):
    """One label for each record of a part."""

    names: Names
    ids: np.ndarray  # -1 for none.
    scores: np.ndarray
    filters: bool  # Only the records with a label are written.


class Piece(NamedTuple):
    """A part's results."""

    content: Any  # For `Records.write`.
    records: int
    written: int
    size: int  # The bytes of input that it stands for.
    problems: dict[int, str]  # By place in the part.


class Records(abc.ABC):
    """One input file."""

    unit = "line"

    def __init__(self, path: str) -> None:
        self.path = path

    @abc.abstractmethod
    def feed(self) -> Feed: ...

    @abc.abstractmethod
    def finish(self, page: Page, verdicts: Verdicts) -> Piece:
        """On any thread."""

    def write(self, contents: Iterable[Any], file: IO[bytes]) -> None:
        file.writelines(contents)


class Tally:
    """Counts the records of one file, and reports the bad ones."""

    def __init__(self, records: Records) -> None:
        self._where = f"'{records.path}', {records.unit}"
        self.records = self.written = self.bad = 0
        self._first_problem = ""

    def add(self, piece: Piece) -> None:
        for place, problem in sorted(piece.problems.items())[: max(0, _PLACES_SHOWN - self.bad)]:
            log.warning(message := f"{self._where} {self.records + place + 1:,}: {problem}")
            self._first_problem = self._first_problem or message
        self.records, self.written = self.records + piece.records, self.written + piece.written
        self.bad += len(piece.problems)

    def require_a_good_record(self) -> None:
        if self.bad and self.bad == self.records:
            raise DataError(f"No record can be classified. {self._first_problem}.")
