"""Cutting texts into segments of equal size, so that a long text is as parallel as many short ones."""

from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.gpu.device import Gpu
from embedgpu.compiled.jit import compiled
from embedgpu.core.texts import Texts, trimmed


class Segments(NamedTuple):
    """The struct `Texts` of `texts.cuh`."""

    data: Any
    plan: Any
    count: int  # type: ignore[assignment]
    segments: int


@compiled
def plan_segments(texts: Texts, fasttext: bool, origin: int, segment_bytes: int, out: np.ndarray) -> int:
    """Fill the plan, and return the number of segments. Without data, no text is trimmed."""
    segments = 0
    for text in range(len(texts.starts)):
        start, stop = trimmed(texts, text, fasttext) if len(texts.data) else (texts.starts[text], texts.stops[text])
        out[text, 0], out[text, 1], out[text, 2] = start - origin, stop - origin, segments
        segments += 1 if stop - start < segment_bytes else (stop - start) // segment_bytes + 1
    out[len(texts.starts), 2] = segments
    return segments


def planned(gpu: Gpu, texts: Texts, data: Any, segment_bytes: int, fasttext: bool) -> tuple[Segments, np.ndarray]:
    """`data` is their span on the GPU. Also gives, on the host, each text's first segment."""
    plan = gpu.buffers.take(8 * 3 * (texts.size + 1)).view(np.int64).reshape(-1, 3)
    segments = plan_segments(texts, fasttext, texts.span.start, segment_bytes, plan)
    return Segments(data, gpu.upload(plan), texts.size, segments), plan[:, 2]
