"""The embedding tables: their regions, and their layout while training."""

import enum
import functools
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, get_args

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.config.specs import INT32_MAX
from embedgpu.core.corpus import Bags
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.initial import Draw
from embedgpu.errors import SettingsError
from embedgpu.system.mapping import release_pages
from embedgpu.system.memory import host_memory_limit, require_memory
from embedgpu.system.threads import chunks, for_each, ordered_map, usable_threads

if TYPE_CHECKING:
    from embedgpu.core.pooling import Pooling

ELEMENT = np.float32
ROW_ALIGNMENT = 16  # Elements: one cache line, so that two rows never share one.
_CHUNK = 1 << 20  # Elements that one thread handles at a time.
RegionName = Literal["words", "labels", "buckets", "outputs"]


class Side(enum.IntEnum):
    """Of a pair. Inputs are on the left, and answers, negatives and candidates on the right."""

    LEFT = 0
    RIGHT = 1


class Regions(NamedTuple):
    """How many rows of each kind a table has, in their order. A symbol's row is its id in the dictionary."""

    words: int
    labels: int = 0
    buckets: int = 0  # Word and character n-grams are hashed into these.
    outputs: int = 0  # In skipgram and cbow, each word's right-hand vector.

    @classmethod
    def of(cls, dictionary: Dictionary, settings: Settings) -> "Regions":
        words = dictionary.word_count
        buckets = dictionary.pruning.rows if dictionary.pruning else settings.ngram_rows
        return cls(words, dictionary.label_count, buckets, words * settings.traits.learns_words)

    def span(self, name: RegionName) -> slice:
        start = sum(self[: self._fields.index(name)])
        return slice(start, start + getattr(self, name))

    def ids(self, name: RegionName) -> np.ndarray:
        return np.arange(self.span(name).start, self.span(name).stop)


class Rows(NamedTuple):
    """The rows that a side's bags are summed from. fastText's file keeps those of the labels apart."""

    table: np.ndarray  # float32 (rows, columns >= dim), contiguous; the extra columns are 0.
    apart: np.ndarray  # Rows that `table` lacks. Often there are none.
    first_apart: int

    @classmethod
    def of(cls, table: np.ndarray) -> "Rows":
        return cls(table, table[:0], 0)

    def in_order(self) -> tuple[np.ndarray, ...]:
        return self.table[: self.first_apart], self.apart, self.table[self.first_apart :]


def row_stride(dim: int) -> int:
    return -(-dim // ROW_ALIGNMENT) * ROW_ALIGNMENT


def aligned_zeros(*shape: int) -> np.ndarray:
    size = int(np.prod(shape))
    memory = np.zeros(size + ROW_ALIGNMENT, ELEMENT)
    skip = -memory.ctypes.data // memory.itemsize % ROW_ALIGNMENT
    return memory[skip : skip + size].reshape(shape)


def training_bytes(rows: int, settings: Settings) -> int:
    """The tables, plus each row's Adagrad sums, damping and place in the sweep."""
    return (1 if settings.share_emb else 2) * rows * 4 * (row_stride(settings.dim) + 5)


def require_room(rows: int, settings: Settings, available: int | None, where: str) -> None:
    """Refuse tables that cannot fit."""
    remedies = ["lower -dim", "lower -bucket" if settings.ngram_rows else "", "raise -minCount"]
    remedies.append("" if settings.share_emb else "use -shareEmb 1")
    what = f"A table of {rows:,} rows x {settings.dim:,}" + ("" if settings.share_emb else " for each side")
    require_memory(
        training_bytes(rows, settings), available, what, where, f"To shrink it, {' or '.join(filter(None, remedies))}."
    )


def empty_storage(sides: int, rows: int, dim: int) -> np.ndarray:
    what = f"The model's table of {rows:,} rows x {dim:,}"
    remedy = "Convert it to safetensors on a larger machine, and load that with -mmap 1."
    require_memory(4 * sides * rows * dim, host_memory_limit(), what, "this machine", remedy)
    return np.empty((sides, rows, dim), ELEMENT)


def _joined(*parts: np.ndarray) -> np.ndarray:
    """Rows that come from a mapped file leave memory as they are copied, so the table is never held twice."""
    storage, filled = empty_storage(1, sum(map(len, parts)), parts[0].shape[1]), 0
    for piece in (rows[part] for rows in parts for part in chunks(len(rows), 2 * _CHUNK // rows.shape[1])):
        storage[0, filled : filled + len(piece)] = piece
        release_pages(piece)
        filled += len(piece)
    return storage


def _are_finite(rows: np.ndarray, threads: int) -> bool:
    parts = chunks(len(rows), _CHUNK // rows.shape[1])
    return all(ordered_map(lambda part: bool(np.isfinite(rows[part]).all()), parts, threads))


class DeviceRows(Protocol):
    """A trained table that is still on a device."""

    device: str  # As -device names it.

    def in_place(self, rows: slice) -> Any:
        """Padded rows, in the device's own memory."""

    def fill(self, first: int, out: np.ndarray) -> None:
        """Copy padded rows, from `first` on."""

    def values(self, rows: slice) -> np.ndarray:
        """Contiguous, and without their padding."""

    def sums(self, bags: Bags, pooling: "Pooling") -> np.ndarray: ...

    def are_finite(self) -> bool: ...


class Tables:
    """One table for both sides of a pair, or one for each.

    Their values may be `pending`: not drawn yet, or trained on a device. The host's memory is filled only when it is
    first needed, so a model that a GPU draws, trains and hands to a file is never held there.
    """

    def __init__(self, storage: np.ndarray, dim: int, regions: Regions, threads: int = 1) -> None:
        """`storage` has the shape (1 or 2, rows, columns >= dim), and the extra columns are 0."""
        self._memory, self.dim, self.regions, self._threads = storage, dim, regions, threads
        self.sides, self._lock = len(storage), threading.Lock()
        self.pending: Draw | DeviceRows | None = None

    @classmethod
    def zeros(cls, regions: Regions, settings: Settings) -> "Tables":
        if sum(regions) > INT32_MAX:
            raise SettingsError(f"The dictionary and -bucket come to more than {INT32_MAX:,} rows. Lower -bucket.")
        require_room(sum(regions), settings, host_memory_limit(), "this machine")
        storage = aligned_zeros(1 if settings.share_emb else 2, sum(regions), row_stride(settings.dim))
        return cls(storage, settings.dim, regions, usable_threads(settings.thread))

    def draw(self, settings: Settings) -> Draw:
        """Set the initial weights. fastText's outputs start as 0, and so do a graph's sums."""
        zeros = self.regions.span("labels") if settings.traits.outputs else slice(0, 0)
        sides = 1 if settings.loss_traits.has_operator else self.sides
        self.pending = Draw.of(settings, sides * self.rows, zeros)
        return self.pending

    def settle(self) -> None:
        """Bring pending values into the host's memory."""
        with self._lock:
            if pending := self.pending:
                rows = self._memory.reshape(self.shape)
                parts = chunks(len(rows), _CHUNK // rows.shape[1])
                for_each(lambda part: pending.fill(part.start, rows[part]), parts, self._threads)
                self.pending = None

    @property
    def _storage(self) -> np.ndarray:
        if self.pending:
            self.settle()
        return self._memory

    @property
    def on_device(self) -> DeviceRows | None:
        return None if isinstance(self.pending, Draw) else self.pending

    @property
    def shape(self) -> tuple[int, int]:
        """That of `rows_of_both`."""
        return self.sides * self._memory.shape[1], self._memory.shape[2]

    def stretches(self, name: RegionName, threads: int) -> Iterator[np.ndarray]:
        """A region's rows in contiguous parts. Threads prepare the next ones while the caller writes this one."""
        first, device = self.regions.span(name).start, self.on_device

        def stretch(part: slice) -> np.ndarray:
            if device:
                return device.values(slice(first + part.start, first + part.stop))
            return np.ascontiguousarray(self.region(name)[part])

        return ordered_map(stretch, chunks(getattr(self.regions, name), _CHUNK // self.dim), min(threads, 2))

    def extended(self, regions: Regions, settings: Settings) -> "Tables":
        """A copy laid out for training. The last rows, or a whole side, that these tables lack are random."""
        tables = Tables.zeros(regions, settings)
        if (tables.sides, sum(regions)) != (self.sides, sum(self.regions)):
            tables.draw(settings)
        for span, values in self.pieces():
            tables.values[: self.sides, span] = values
        return tables

    def pieces(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Ranges of rows, each with its part of `values`. No table is joined for them."""
        yield slice(0, sum(self.regions)), self.values

    def region(self, name: RegionName) -> np.ndarray:
        """Its rows in the left-hand table."""
        return self.values[0, self.regions.span(name)]

    def of_side(self, side: Side) -> Rows:
        return Rows.of(self._storage[side % self.sides])

    @property
    def values(self) -> np.ndarray:
        """Shape (1 or 2, rows, dim)."""
        return self._storage[:, :, : self.dim]

    @property
    def rows(self) -> int:
        """Those that a bag on the left can hold."""
        return self.regions.span("buckets").stop

    @property
    def rows_of_both(self) -> np.ndarray:
        """What training works on: the padded rows, numbered through both tables."""
        return self._storage.reshape(-1, self._storage.shape[2])

    @property
    def rhs_offset(self) -> int:
        """Where the right-hand rows start in `rows_of_both`."""
        return self.rows if self.sides > 1 or self.regions.outputs else 0

    @property
    def lhs(self) -> np.ndarray:
        return self.values[0, : self.rows]

    @property
    def rhs(self) -> np.ndarray:
        return self.rows_of_both[self.rhs_offset :, : self.dim]

    def are_finite(self, threads: int) -> bool:
        if device := self.on_device:
            return device.are_finite()
        return _are_finite(self.rows_of_both, threads)


class TablesInPlace(Tables):
    """The two matrices of fastText's file, where they lie. Queries use them so, and other work gets a joined copy."""

    def __init__(self, inputs: np.ndarray, labels: np.ndarray, outputs: np.ndarray, regions: Regions) -> None:
        """`inputs` has the words' rows, and then the buckets'."""
        self._matrices = inputs, labels, outputs
        super().__init__(inputs[None, :0], inputs.shape[1], regions)

    @functools.cached_property
    def _parts(self) -> Mapping[str, np.ndarray]:
        return dict(zip(Regions._fields, (*self.of_side(Side.LEFT).in_order(), self._matrices[2]), strict=True))

    @functools.cached_property
    def _storage(self) -> np.ndarray:
        return _joined(*self._parts.values())

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.regions), self.dim

    def region(self, name: RegionName) -> np.ndarray:
        return self._parts[name]

    def of_side(self, side: Side) -> Rows:
        return Rows(*self._matrices[:2], self.regions.words)

    def pieces(self) -> Iterator[tuple[slice, np.ndarray]]:
        for name in get_args(RegionName):
            yield self.regions.span(name), self.region(name)[None]

    @property
    def lhs(self) -> np.ndarray:
        inputs = self._matrices[0]
        return inputs if inputs.flags.aligned and not self.regions.labels else super().lhs

    @property
    def rhs(self) -> np.ndarray:
        return self._aligned_outputs if self.regions.outputs else super().rhs

    @functools.cached_property
    def _aligned_outputs(self) -> np.ndarray:
        return np.require(self.region("outputs"), requirements="A")

    def are_finite(self, threads: int) -> bool:
        return all(_are_finite(rows, threads) for rows in self._matrices)
