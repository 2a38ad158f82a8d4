"""From raw texts to vectors on a GPU. The host only says where each text starts and stops."""

from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.base import Vectors
from embedgpu.backends.gpu.device import THREADS, WARP, Gpu, Kernel, blocks_for
from embedgpu.compiled.jit import compiled
from embedgpu.core.encoder import Reading
from embedgpu.core.lists import offsets_of
from embedgpu.core.pooling import Pooling
from embedgpu.core.tables import row_stride
from embedgpu.core.texts import Texts, trimmed
from embedgpu.core.tokenizer import Cutter

SEGMENT_BYTES = 2048
FOLDED_BYTES = 128  # Of a segment of the tokenizer, which one thread takes alone.
_FIXED_AT_COMPILING = ["separators", "ngrams", "minn", "maxn", "bucket", "pruned", "fasttext", "ends_lines"]
_FIXED_AT_COMPILING += ["unit_words", "in_pieces", "literal", "empty_tokens"]


# These three are the structs of `text.cu` and `texts.cuh`.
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
def plan_segments(texts: Texts, fasttext: bool, origin: int, segment_bytes: int, out: np.ndarray) -> int:
    """Fill the plan of `Texts` in `texts.cuh`, and return the number of segments. Without data, none is trimmed."""
    segments = 0
    for text in range(len(texts.starts)):
        start, stop = trimmed(texts, text, fasttext) if len(texts.data) else (texts.starts[text], texts.stops[text])
        out[text, 0], out[text, 1], out[text, 2] = start - origin, stop - origin, segments
        segments += 1 if stop - start < segment_bytes else (stop - start) // segment_bytes + 1
    out[len(texts.starts), 2] = segments
    return segments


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
        self._folding = gpu.upload_fields(cutter.folding) if cutter and cutter.folding else None
        self._fold = gpu.kernel("fold.cu", "fold_segments") if self._folding else None

    def _planned(self, texts: Texts, data: Any, segment_bytes: int) -> tuple[_Texts, np.ndarray]:
        """`data` is their span on the GPU. Also gives, on the host, each text's first segment."""
        plan = self._gpu.buffers.take(8 * 3 * (texts.size + 1)).view(np.int64).reshape(-1, 3)
        segments = plan_segments(texts, self._reading.fasttext, texts.span.start, segment_bytes, plan)
        return _Texts(data, self._gpu.upload(plan), texts.size, segments), plan[:, 2]

    def _folded(self, texts: Texts, kernel: Kernel) -> tuple[Texts, Any] | None:
        """Where each text lies once it is cut, and those bytes on the GPU. None if the host must cut them."""
        gpu = self._gpu
        raw, first_segments = self._planned(texts, gpu.upload(texts.data[texts.span]), FOLDED_BYTES)
        counted = gpu.empty(raw.segments, np.int64)
        kernel.launch(blocks_for(raw.segments), THREADS, raw, self._folding, counted, gpu.empty(0, np.uint8))
        sizes = counted.get()
        if sizes.min(initial=0) < 0:
            return None
        offsets = offsets_of(sizes)
        data = gpu.empty(int(offsets[-1]) + 1, np.uint8)
        kernel.launch(blocks_for(raw.segments), THREADS, raw, self._folding, gpu.upload(offsets), data)
        edges = offsets[first_segments]
        return Texts(texts.data[:0], edges[:-1], edges[1:]), data

    def _in_pieces(self, texts: Texts, is_cut: bool) -> tuple[Texts, Any]:
        """The texts, cut if the model cuts them, and their bytes on the GPU."""
        folded = self._folded(texts, self._fold) if self._fold and not is_cut else None
        if folded:
            return folded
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
            batch, _plan = self._planned(texts, data, SEGMENT_BYTES)
            segments = batch.segments
            sums = gpu.empty((segments, 4 * blocks_for(self._dim, 4)), np.float32)
            partials = _Partials(sums, gpu.empty(segments, np.int64))
            out, contents = gpu.empty((count, stride), np.float32), gpu.empty(count, np.uint8)
            self._sum.launch(blocks_for(segments * WARP), THREADS, batch, self._reading, self._rows, partials)
            joined = batch, self._reading, self._rows, partials, pooling, out, stride, contents
            self._join.launch(blocks_for(count * WARP), THREADS, *joined)
            return Vectors(out, self._dim), contents.get()
