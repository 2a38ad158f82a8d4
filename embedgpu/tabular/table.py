"""What every format of table can do."""

import abc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from embedgpu.errors import DataError
from embedgpu.system.threads import available_cores, ordered_map
from embedgpu.tabular.columns import Column
from embedgpu.tabular.layout import Format
from embedgpu.tabular.names import describe_absence, positions_of
from embedgpu.tabular.origin import TableOrigin

BATCH_SIZE = 1 << 20  # In bytes.


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows that follow one another."""

    columns: dict[Any, Column]  # By the names that were asked for.
    places: np.ndarray  # Each row's line or row in the table.
    size: int  # About how many bytes of the decompressed input it stands for.
    records: Any = None  # The whole rows, with `keep_records`. Each format says in which form.
    # Only JSON Lines has these, and their cells are null. A problem goes on from "Line 7 of 'x' ".
    problems: dict[int, str] = field(default_factory=dict)  # By row.
    blanks: np.ndarray | None = None  # Which rows are blank lines.

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, name: Any) -> Column:
        return self.columns[name]


Loader = Callable[[], Batch]


class Table(abc.ABC):
    """An open table. A file's rows can be read once."""

    format: ClassVar[Format]
    origin: TableOrigin
    names: Sequence[Any]  # Of its columns. For JSON Lines, the keys of its first records.

    @abc.abstractmethod
    def loaders(self, names: Sequence[Any], size: int = BATCH_SIZE, keep_records: bool = False) -> Iterator[Loader]:
        """A function for each batch of about `size` bytes, which any thread may call. A bad record raises nothing.

        In JSON Lines each batch's places start at 1, since no one has counted the lines before it.
        """

    def can_read(self, name: Any) -> bool:
        """Whether a column can be read whole. In JSON Lines, only the fields of an object can."""
        return True

    def batches(self, names: Sequence[Any], size: int = BATCH_SIZE) -> Iterator[Batch]:
        """The named columns, about `size` bytes of the table at a time. A bad record is an error."""
        return (load() for load in self.loaders(names, size))

    def read(self, names: Sequence[Any]) -> dict[Any, Column]:
        """The named columns, whole."""
        batches = list(self._all_batches(names))
        if not batches:
            nothing = pa.nulls(0, pa.large_string())
            return {name: Column(nothing, name, self.origin, np.empty(0, np.int64)) for name in names}

        def joined(name: Any) -> Column:
            return batches[0][name].followed_by([batch[name] for batch in batches[1:]])

        threads = available_cores() if len(batches) > 1 else 1
        return dict(zip(names, ordered_map(joined, names, threads), strict=True))

    def _all_batches(self, names: Sequence[Any]) -> Iterator[Batch]:
        return self.batches(names, 16 * BATCH_SIZE)

    def _absence(self, name: Any) -> DataError:
        return self.origin.table_fault(describe_absence(name, self.names, "it has"))

    def _position(self, name: Any) -> int:
        """Where the one column of that name stands."""
        positions = positions_of(name, self.names)
        if not positions:
            raise self._absence(name)
        if len(positions) > 1:
            numbers = " and ".join(str(position + 1) for position in positions)
            raise self.origin.table_fault(f"has more than one column named {name!r}: columns {numbers}. Rename one.")
        return positions[0]
