"""The compile-time constants of the dense step. They follow from the settings and the card, and never from the data.

Rate, epochs, temperature, dropout, batch and tile are arguments, so a search compiles once for each dim.
"""

from typing import NamedTuple

from embedgpu.backends.gpu.shape import STATIC_SHARED_BYTES, Card, count_chunks, power_of_two_from, shared_constants
from embedgpu.config.settings import Settings
from embedgpu.core.tables import row_stride
from embedgpu.planning.waves import Keys

KEY_TILE = 64
_PANEL = 64  # Columns.
_WIDEST_FUSED = 256  # A thread's sums then fill half of its registers.
_OLDEST_FUSED = 75  # Earlier cards lack the instructions.
_FEWEST_STAGES, _MOST_STAGES = 3, 4


class DenseShape(NamedTuple):
    """Each field is a macro of the kernels, in capitals."""

    keys: int
    histories: bool  # The keys are a catalogue's.
    dim: int
    row_stride: int
    width: int  # The halves that the products keep of a vector.
    lanes: int  # Of a subwarp.
    capability: int
    vector_atomics: bool
    cosine: bool
    objective: int
    loss: int
    corrected: bool
    subwords: bool
    adagrad: bool
    deterministic: bool
    lists_rows: bool  # A wave lists the rows that it touches.
    fused: bool  # The products are those of `fused.cuh`, which the next two are for, and not of `stored.cuh`.
    product_threads: int
    stages: int  # The tiles of keys in shared memory.
    threads: int = 256
    loads_in_flight: int = 8
    weighted: bool = True
    dropout: bool = True
    serial: bool = False

    @property
    def source(self) -> str:
        return "triples.cu" if self.keys == Keys.ENTITIES else "dense.cu"

    @property
    def chunks(self) -> int:
        return count_chunks(self.dim)

    @property
    def shared_bytes(self) -> int:
        return self.stages * _tile_bytes(self.width)

    @classmethod
    def of(cls, settings: Settings, card: Card) -> "DenseShape":
        keys, chunks = Keys.of(settings), count_chunks(settings.dim)
        panels_width = -(-settings.dim // _PANEL) * _PANEL
        stages = min(_MOST_STAGES, (card.shared_per_block - STATIC_SHARED_BYTES) // _tile_bytes(panels_width))
        fused = panels_width <= _WIDEST_FUSED and card.capability >= _OLDEST_FUSED and stages >= _FEWEST_STAGES
        fused = fused and keys is not Keys.TARGETS  # They need no products, and the others compile sooner.
        fused = fused and not settings.training_loss.has_catalogue  # Only scores that are stored can be masked.
        riders = 1 if keys is Keys.OUTPUTS and not settings.adagrad else 0  # Only plain SGD asks for an output's load.
        return cls(
            **shared_constants(settings, card),
            keys=keys,
            histories=keys is Keys.CATALOGUE,
            width=panels_width if fused else row_stride(4 * chunks + riders),
            lanes=min(32, max(4, power_of_two_from(chunks if chunks <= 8 else chunks / 2))),
            subwords=bool(settings.maxn) and settings.has_word_examples,
            lists_rows=settings.deterministic or settings.traits.caps_rows or keys is Keys.ENTITIES,
            fused=fused,
            product_threads=384 if panels_width <= 2 * _PANEL else 256,  # As many as the registers allow.
            stages=stages if fused else 0,
        )


def _tile_bytes(width: int) -> int:
    """sizeof(KeyTile)."""
    return KEY_TILE * (2 * width + 8) + 128
