"""From raw texts to vectors on a GPU. The host only says where each text starts and stops."""

from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.base import Vectors
from embedgpu.backends.gpu.device import THREADS, WARP, Gpu, blocks_for
from embedgpu.compiled.jit import compiled
from embedgpu.core.encoder import Reading
from embedgpu.core.pooling import Pooling
from embedgpu.core.tables import row_stride
from embedgpu.core.texts import Texts, trimmed

SEGMENT_BYTES = 2048
_FIXED_AT_COMPILING = ["separators", "ngrams", "minn", "maxn", "bucket", "pruned", "fasttext", "ends_lines"]
_FIXED_AT_COMPILING += ["unit_words", "literal", "empty_tokens"]


# These three are the structs of `text.cu`.
class _Texts(NamedTuple):
    data: Any
    plan: Any
    count: int  # type: ignore[assignment]
    segments: int


class SummedRows(NamedTuple):
    table: Any
    summed: Any
    summed_sizes: Any
    summed_count: int


class _Partials(NamedTuple):
    sums: Any
    notes: Any


@compiled
def plan_segments(texts: Texts, fasttext: bool, origin: int, out: np.ndarray) -> int:
    """Fill the plan of `Texts` in `text.cu`, and return the number of segments."""
    segments = 0
    for text in range(len(texts.starts)):
        start, stop = trimmed(texts, text, fasttext)
        out[text, 0], out[text, 1], out[text, 2] = start - origin, stop - origin, segments
        segments += (stop - start) // SEGMENT_BYTES + 1
    out[len(texts.starts), 2] = segments
    return segments


def text_constants(reading: Any, dim: int, pitch: int) -> dict[str, int]:
    lanes = WARP if reading.unit_words else min(WARP, 1 << (blocks_for(dim, 4) - 1).bit_length())
    shape = {"dim": dim, "pitch": pitch, "lanes": lanes, "threads": THREADS}
    return shape | {name: getattr(reading, name) for name in _FIXED_AT_COMPILING}


class GpuReader:
    def __init__(self, gpu: Gpu, rows: SummedRows, reading: Reading, dim: int) -> None:
        self._gpu, self._rows, self._reading, self._dim = gpu, rows, gpu.upload_fields(reading), dim
        constants = text_constants(reading, dim, rows.table.shape[1])
        self._sum, self._join = (gpu.kernel("text.cu", name, constants) for name in ("sum_segments", "join_segments"))

    def embed(self, texts: Texts, pooling: Pooling, padded: bool = True) -> tuple[Vectors, np.ndarray]:
        gpu, count, span, stride = self._gpu, texts.size, texts.span, row_stride(self._dim) if padded else self._dim
        with gpu.active():
            plan = gpu.buffers.take(8 * 3 * (count + 1)).view(np.int64).reshape(-1, 3)
            segments = plan_segments(texts, self._reading.fasttext, span.start, plan)
            batch = _Texts(gpu.upload(texts.data[span]), gpu.upload(plan), count, segments)
            sums = gpu.empty((segments, 4 * blocks_for(self._dim, 4)), np.float32)
            partials = _Partials(sums, gpu.empty(segments, np.int64))
            out, contents = gpu.empty((count, stride), np.float32), gpu.empty(count, np.uint8)
            self._sum.launch(blocks_for(segments * WARP), THREADS, batch, self._reading, self._rows, partials)
            self._join.launch(blocks_for(count * WARP), THREADS, batch, partials, pooling, out, stride, contents)
            return Vectors(out, self._dim), contents.get()
