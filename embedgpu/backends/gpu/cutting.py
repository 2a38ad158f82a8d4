"""A tokenizer on a GPU. One pass measures each segment's pieces, and a second writes them."""

from typing import Any

import numpy as np

from embedgpu.backends.gpu.device import THREADS, Gpu, blocks_for
from embedgpu.backends.gpu.segments import planned
from embedgpu.core.lists import expand_ranges, offsets_of
from embedgpu.core.texts import Texts, shortened
from embedgpu.core.tokenizer import Cutter

CUT_BYTES = 128  # Of a segment, which one thread takes alone.
_MOST_SPLICED = 256  # With more texts that only the host can cut, it cuts the whole batch.


class DeviceCutter:
    def __init__(self, gpu: Gpu, cutter: Cutter, keeps_byte_order_mark: bool) -> None:
        assert cutter.on_gpu
        self._gpu, self._cutter, self._keeps_mark = gpu, cutter, keeps_byte_order_mark
        source, tables, self._max_characters, self._max_pieces = cutter.on_gpu
        self._tables, self._cut = gpu.upload_fields(tables), gpu.kernel(source, "cut_segments")
        self._truncate = gpu.kernel(source, "truncate_texts") if self._max_pieces else None

    def cut(self, texts: Texts) -> tuple[Texts, Any] | None:
        """Where each text lies once it is cut, and those bytes on the GPU. None if the host must cut them."""
        gpu, kept = self._gpu, shortened(texts, self._max_characters)
        raw, first_segments = planned(gpu, kept, gpu.upload(kept.data[kept.span]), CUT_BYTES, self._keeps_mark)
        counted = gpu.empty(raw.segments, np.int64)
        self._cut.launch(blocks_for(raw.segments), THREADS, raw, self._tables, counted, gpu.empty(0, np.uint8))
        sizes = counted.get()
        left_out = np.unique(np.searchsorted(first_segments, np.flatnonzero(sizes < 0), "right") - 1)
        if len(left_out) > _MOST_SPLICED:
            return None
        by_host = [self._cutter.cut_one(text) for text in texts.take(left_out).as_list()]
        firsts = first_segments[left_out]
        sizes[expand_ranges(firsts, first_segments[left_out + 1] - firsts)] = 0
        sizes[firsts] = list(map(len, by_host))
        offsets = offsets_of(sizes)
        data = gpu.empty(int(offsets[-1]) + 1, np.uint8)
        self._cut.launch(blocks_for(raw.segments), THREADS, raw, self._tables, gpu.upload(offsets), data)
        for start, text in zip(offsets[firsts].tolist(), by_host, strict=True):
            data[start : start + len(text)].set(np.frombuffer(text, np.uint8))
        edges = offsets[first_segments]
        return Texts(texts.data[:0], edges[:-1], self._stops(data, edges)), data

    def _stops(self, data: Any, edges: np.ndarray) -> np.ndarray:
        if not self._truncate:
            return edges[1:]
        starts, stops = self._gpu.upload(edges[:-1]), self._gpu.upload(edges[1:])
        self._truncate.launch(blocks_for(len(stops)), THREADS, data, starts, stops, len(stops), self._max_pieces)
        return stops.get()
