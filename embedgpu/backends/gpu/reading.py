"""From raw texts to vectors on a GPU. The host only says where each text starts and stops."""

from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.base import Vectors
from embedgpu.backends.gpu.cutting import DeviceCutter
from embedgpu.backends.gpu.device import THREADS, WARP, Gpu, blocks_for
from embedgpu.backends.gpu.segments import planned
from embedgpu.core.encoder import Reading
from embedgpu.core.pooling import Pooling
from embedgpu.core.tables import row_stride
from embedgpu.core.texts import Texts
from embedgpu.core.tokenizer import Cutter

SEGMENT_BYTES = 2048
_FIXED_AT_COMPILING = ["separators", "ngrams", "minn", "maxn", "bucket", "pruned", "fasttext", "ends_lines"]
_FIXED_AT_COMPILING += ["unit_words", "in_pieces", "literal", "empty_tokens"]


# These two are the structs of `text.cu`.
class SummedRows(NamedTuple):
    table: Any
    summed: Any
    summed_sizes: Any
    summed_count: int


class _Partials(NamedTuple):
    sums: Any
    notes: Any


def text_constants(reading: Any, dim: int, pitch: int) -> dict[str, int]:
    lanes = WARP if reading.unit_words else min(WARP, 1 << (blocks_for(dim, 4) - 1).bit_length())
    shape = {"dim": dim, "pitch": pitch, "lanes": lanes, "threads": THREADS}
    return shape | {name: getattr(reading, name) for name in _FIXED_AT_COMPILING}


class GpuReader:
    def __init__(self, gpu: Gpu, rows: SummedRows, reading: Reading, dim: int, cutter: Cutter | None) -> None:
        self._gpu, self._rows, self._reading, self._dim = gpu, rows, gpu.upload_fields(reading), dim
        constants = text_constants(reading, dim, rows.table.shape[1])
        self._sum, self._join = (gpu.kernel("text.cu", name, constants) for name in ("sum_segments", "join_segments"))

        self._cutter = cutter
        self._device_cutter = DeviceCutter(gpu, cutter, reading.fasttext) if cutter and cutter.on_gpu else None

    def _in_pieces(self, texts: Texts, is_cut: bool) -> tuple[Texts, Any]:
        """The texts, cut if the model cuts them, and their bytes on the GPU."""
        cut = self._device_cutter.cut(texts) if self._device_cutter and not is_cut else None
        if cut:
            return cut
        if self._cutter and not is_cut:
            texts = self._cutter.cut(texts)
        return texts, self._gpu.upload(texts.data[texts.span])

    def embed(
        self, texts: Texts, pooling: Pooling, padded: bool = True, is_cut: bool = False
    ) -> tuple[Vectors, np.ndarray]:
        gpu, count, stride = self._gpu, texts.size, row_stride(self._dim) if padded else self._dim
        with gpu.active():
            # A copy from pinned memory reads it later, so the host's arrays are kept until the results are there.
            texts, data = self._in_pieces(texts, is_cut)
            batch, _plan = planned(gpu, texts, data, SEGMENT_BYTES, self._reading.fasttext)
            segments = batch.segments
            sums = gpu.empty((segments, 4 * blocks_for(self._dim, 4)), np.float32)
            partials = _Partials(sums, gpu.empty(segments, np.int64))
            out, contents = gpu.empty((count, stride), np.float32), gpu.empty(count, np.uint8)
            self._sum.launch(blocks_for(segments * WARP), THREADS, batch, self._reading, self._rows, partials)
            joined = batch, self._reading, self._rows, partials, pooling, out, stride, contents
            self._join.launch(blocks_for(count * WARP), THREADS, *joined)
            return Vectors(out, self._dim), contents.get()
