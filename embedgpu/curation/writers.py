"""What every format of results can do, and the formats of text that need no table."""

import abc
import contextlib
import json
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np

from embedgpu.core.symbols import pack_strings
from embedgpu.errors import DataError
from embedgpu.formats import cells
from embedgpu.formats.cells import Column
from embedgpu.formats.results import Names
from embedgpu.prediction.feeds import Page
from embedgpu.system.streams import compress, compression_named
from embedgpu.system.threads import Cores


class Field(NamedTuple):
    """One that records gain. Its column holds labels' ids, with -1 for none, or scores, with NaN, or vectors."""

    name: str
    flag: str  # The one that names it.
    labels: Names | None = None
    dim: int = 0

    def cells(self, column: np.ndarray, as_json: bool) -> Column:
        return cells.of_labels(self.labels, column, as_json) if self.labels else cells.of_scores(column, as_json)

    def clash(self, path: str) -> DataError:
        return DataError(f"The records of '{path}' already have a field '{self.name}'. Name another with -{self.flag}.")


class Rows(NamedTuple):
    """The records of a part that go to one result."""

    page: Page
    places: np.ndarray | slice  # In the page, in order.
    are_good: np.ndarray
    columns: list[np.ndarray]  # One for each field.

    @property
    def size(self) -> int:
        return len(self.are_good)

    @property
    def numbers(self) -> np.ndarray:
        """Their places in the file."""
        return np.arange(self.page.before, self.page.before + self.page.inputs.size)[self.places]

    @property
    def in_batch(self) -> np.ndarray | slice:
        """Their places in the batch of a table that the page was taken from."""
        return self.page.rows if isinstance(self.places, slice) else self.page.start + self.places

    def cells(self, fields: list[Field], as_json: bool) -> list[Column]:
        return [field.cells(column, as_json) for field, column in zip(fields, self.columns, strict=True)]


class Output(NamedTuple):
    """A result that is open for writing."""

    name: str  # Empty for standard output.
    file: IO[bytes]
    cores: Cores
    level: int = 0  # Of its compression. 0 is the codec's default.


class Writer(contextlib.AbstractContextManager):
    """The result is whole once its `with` block has ended without an error."""

    is_light = False  # Making its content takes little more than a copy.

    @abc.abstractmethod
    def content(self, rows: Rows) -> Any:
        """What `write` takes. Any thread may call this."""

    @abc.abstractmethod
    def write(self, content: Any) -> None: ...


class TextWriter(Writer):
    """Each part is compressed on the thread that made it."""

    def __init__(self, output: Output, spell: Callable[[Rows], Any], opening: bytes = b"") -> None:
        self._output, self._spell = output, spell
        self._compression = compression_named(output.name)
        self.is_light = not self._compression
        self._is_empty = True
        self.write(self._packed(opening))

    def _packed(self, text: Any) -> Any:
        return compress(text, self._compression, self._output.level) if self._compression and len(text) else text

    def content(self, rows: Rows) -> Any:
        return self._packed(self._spell(rows))

    def write(self, content: Any) -> None:
        if len(content):
            self._output.file.write(content)
            self._is_empty = False

    def __exit__(self, failure: object, *_: object) -> None:
        if self._compression and self._is_empty and not failure:
            self._output.file.write(compress(b"", self._compression))  # A compressed file is never empty.


def json_keys(names: list[str]) -> list[bytes]:
    """What stands before each value in an object that has had a member already."""
    return [b", %s: " % json.dumps(name).encode() for name in names]


def objects_writer(output: Output, id_name: str, ids: Callable[[Rows], Column], fields: list[Field]) -> TextWriter:
    """JSON Lines, with each record's id and the fields."""
    first, *others = json_keys([id_name, *(field.name for field in fields)])
    joints = pack_strings([b"{" + first.removeprefix(b", "), *others, b"}\n"])

    def spell(rows: Rows) -> np.ndarray:
        return cells.joined_rows([ids(rows), *rows.cells(fields, as_json=True)], joints)

    return TextWriter(output, spell)
