"""The embedding tables: their regions, and their layout while training."""

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.config.specs import INT32_MAX
from embedgpu.core.dictionary import Dictionary
from embedgpu.errors import SettingsError
from embedgpu.system.mapping import release_pages
from embedgpu.system.memory import host_memory_limit, require_memory
from embedgpu.system.threads import chunks, for_each, ordered_map, usable_threads

ELEMENT = np.float32
ROW_ALIGNMENT = 16  # Elements: one cache line, so that two rows never share one.
_CHUNK = 1 << 18  # Elements that one thread handles at a time.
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
        return cls(words, dictionary.label_count, settings.ngram_rows, words * settings.traits.learns_words)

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
    remedy = "Convert it to safetensors on a larger machine: that format is not read into memory."
    require_memory(4 * sides * rows * dim, host_memory_limit(), what, "this machine", remedy)
    return np.empty((sides, rows, dim), ELEMENT)


def _joined(*parts: np.ndarray) -> np.ndarray:
    """Rows that come from a mapped file leave memory as they are copied, so the table is never held twice."""
    storage, filled = empty_storage(1, sum(map(len, parts)), parts[0].shape[1]), 0
    for piece in (rows[part] for rows in parts for part in chunks(len(rows), 8 * _CHUNK // rows.shape[1])):
        storage[0, filled : filled + len(piece)] = piece
        release_pages(piece)
        filled += len(piece)
    return storage


@dataclass(frozen=True, eq=False)
class Tables:
    """One table for both sides of a pair, or one for each."""

    _storage: np.ndarray  # (1 or 2, rows, columns >= dim); the extra columns are 0.
    dim: int
    regions: Regions

    @classmethod
    def zeros(cls, regions: Regions, settings: Settings) -> "Tables":
        if sum(regions) > INT32_MAX:
            raise SettingsError(f"The dictionary and -bucket come to more than {INT32_MAX:,} rows. Lower -bucket.")
        require_room(sum(regions), settings, host_memory_limit(), "this machine")
        storage = aligned_zeros(1 if settings.share_emb else 2, sum(regions), row_stride(settings.dim))
        return cls(storage, settings.dim, regions)

    def draw(self, settings: Settings) -> None:
        """Set the initial weights, which depend on the seed and not on the thread count."""
        drawn = self.rows_of_both[: len(self._storage) * self.rows, : self.dim]

        def fill(part: slice) -> None:
            generator = np.random.Generator(np.random.SFC64([settings.seed, part.start]))
            if settings.traits.starts_uniform:
                values, scale = generator.random(drawn[part].shape, ELEMENT), 2 / self.dim
                values -= 0.5
            else:
                values, scale = generator.standard_normal(drawn[part].shape, ELEMENT), settings.init_rand_sd
            with np.errstate(over="ignore"):
                np.multiply(values, scale, out=drawn[part])

        for_each(fill, chunks(len(drawn), _CHUNK // self.dim), usable_threads(settings.thread))
        if settings.traits.outputs:
            self.region("labels")[:] = self.region("outputs")[:] = 0

    def extended(self, regions: Regions, settings: Settings) -> "Tables":
        """A copy laid out for training. The last rows, or a whole side, that these tables lack are random."""
        tables = Tables.zeros(regions, settings)
        if tables.values.shape != self.values.shape:
            tables.draw(settings)
        tables.values[: len(self._storage), : sum(self.regions)] = self.values
        return tables

    def region(self, name: RegionName) -> np.ndarray:
        """Its rows in the left-hand table."""
        return self.values[0, self.regions.span(name)]

    def of_side(self, side: Side) -> Rows:
        return Rows.of(self._storage[side % len(self._storage)])

    def in_memory(self) -> "Tables":
        """A copy that needs no file."""
        return Tables(_joined(*self._storage).reshape(self._storage.shape), self.dim, self.regions)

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
        return self.rows if len(self._storage) > 1 or self.regions.outputs else 0

    @property
    def lhs(self) -> np.ndarray:
        return self.values[0, : self.rows]

    @property
    def rhs(self) -> np.ndarray:
        return self.rows_of_both[self.rhs_offset :, : self.dim]

    def are_finite(self, threads: int) -> bool:
        rows = self.rows_of_both
        parts = chunks(len(rows), 4 * _CHUNK // rows.shape[1])
        return all(ordered_map(lambda part: bool(np.isfinite(rows[part]).all()), parts, threads))


class TablesInPlace(Tables):
    """The two matrices of fastText's file, where they lie. Queries use them so, and other work gets a joined copy."""

    def __init__(self, inputs: np.ndarray, labels: np.ndarray, outputs: np.ndarray, regions: Regions) -> None:
        """`inputs` has the words' rows, and then the buckets'."""
        self._rows = Rows(inputs, labels, regions.words)
        self._parts: Mapping[str, np.ndarray] = dict(
            zip(regions._fields, (*self._rows.in_order(), outputs), strict=True)
        )
        vars(self).update(dim=inputs.shape[1], regions=regions)

    @functools.cached_property
    def _storage(self) -> np.ndarray:
        return _joined(*self._parts.values())

    def region(self, name: RegionName) -> np.ndarray:
        return self._parts[name]

    def of_side(self, side: Side) -> Rows:
        return self._rows

    def in_memory(self) -> Tables:
        return Tables(self._storage, self.dim, self.regions)
