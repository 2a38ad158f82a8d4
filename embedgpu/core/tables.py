"""The embedding tables, and their layout while training."""

from dataclasses import dataclass

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.system.memory import host_memory_limit, require_memory
from embedgpu.system.threads import chunks, for_each, ordered_map, usable_threads

ROW_ALIGNMENT = 16  # Floats: one cache line, so that two rows never share one.
_CHUNK = 1 << 18  # Floats that one thread handles at a time.


def row_stride(dim: int) -> int:
    return -(-dim // ROW_ALIGNMENT) * ROW_ALIGNMENT


def aligned_zeros(*shape: int) -> np.ndarray:
    size = int(np.prod(shape))
    memory = np.zeros(size + ROW_ALIGNMENT, np.float32)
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
    remedy = f"To shrink it, {' or '.join(filter(None, remedies))}."
    require_memory(training_bytes(rows, settings), available, what, where, remedy)


@dataclass(frozen=True, eq=False)
class Tables:
    """One table for both sides of a pair, or one for each."""

    storage: np.ndarray  # float32 (1 or 2, rows, columns >= dim); the extra columns are 0.
    dim: int
    outputs: int = 0  # The last rows of a single table: the right-hand vectors of the words in skipgram and cbow.

    @classmethod
    def zeros(cls, rows: int, settings: Settings, outputs: int = 0) -> "Tables":
        require_room(rows + outputs, settings, host_memory_limit(), "this machine")
        storage = aligned_zeros(1 if settings.share_emb else 2, rows + outputs, row_stride(settings.dim))
        return cls(storage, settings.dim, outputs)

    @classmethod
    def random(cls, rows: int, settings: Settings, outputs: int = 0) -> "Tables":
        tables = cls.zeros(rows, settings, outputs)
        tables.draw(settings)
        return tables

    def draw(self, settings: Settings) -> None:
        """Fill all rows but the outputs with weights that depend on the seed, and not on the thread count."""
        every_row = self.rows_of_both[: len(self.storage) * self.rows, : settings.dim]

        def fill(part: slice) -> None:
            generator = np.random.Generator(np.random.SFC64([settings.seed, part.start]))
            if settings.is_fasttext:
                values, scale = generator.random(every_row[part].shape, np.float32), 2 / settings.dim
                values -= 0.5
            else:
                values, scale = generator.standard_normal(every_row[part].shape, np.float32), settings.init_rand_sd
            with np.errstate(over="ignore"):
                np.multiply(values, scale, out=every_row[part])

        for_each(fill, chunks(len(every_row), _CHUNK // settings.dim), usable_threads(settings.thread))

    def extended(self, rows: int, settings: Settings) -> "Tables":
        """A copy laid out for training. Rows, or a whole side, that these tables lack are random."""
        complete = rows == self.rows and self.shared == settings.share_emb
        tables = Tables.zeros(rows, settings, self.outputs) if complete else Tables.random(rows, settings)
        tables.storage[: len(self.storage), : self.rows + self.outputs, : self.dim] = self.storage[:, :, : self.dim]
        return tables

    @property
    def shared(self) -> bool:
        return len(self.storage) == 1

    @property
    def rows(self) -> int:
        """Of the left-hand table."""
        return self.storage.shape[1] - self.outputs

    @property
    def rhs_offset(self) -> int:
        """Where the right-hand table starts in `rows_of_both`."""
        return 0 if self.shared and not self.outputs else self.rows

    @property
    def rows_of_both(self) -> np.ndarray:
        return self.storage.reshape(-1, self.storage.shape[2])

    @property
    def lhs(self) -> np.ndarray:
        return self.storage[0, : self.rows, : self.dim]

    @property
    def rhs(self) -> np.ndarray:
        return self.storage[-1, -self.outputs :, : self.dim]

    def are_finite(self, threads: int) -> bool:
        rows = self.rows_of_both
        parts = chunks(len(rows), 4 * _CHUNK // rows.shape[1])
        return all(ordered_map(lambda part: bool(np.isfinite(rows[part]).all()), parts, threads))
