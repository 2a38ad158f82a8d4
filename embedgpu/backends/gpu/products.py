"""The three matrix products of a dense wave: the scores, the inputs' gradients and the keys' gradients."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from embedgpu.backends.gpu.dense_shape import KEY_TILE, DenseShape
from embedgpu.backends.gpu.device import Gpu, blocks_for
from embedgpu.backends.gpu.source import Packed
from embedgpu.system.threads import chunks

_MOST_SCORE_BYTES = 1 << 30  # A wave with more is scored in strips of examples.
Layouts = dict[str, tuple[tuple[int, ...], Any]]  # Each array's shape and dtype.


def padded(count: int, unit: int = KEY_TILE) -> int:
    return -(-count // unit) * unit


class WaveCall(NamedTuple):
    """What the stages of one wave are launched with."""

    step: Packed
    wave: Packed
    examples: int  # In a recorded launch these two are the most that there may be.
    keys: int
    learns: bool
    to_bits: float  # What turns a score into a binary logarithm.


class Products(Protocol):
    can_be_recorded: bool  # Its launches serve a wave of any size, so that they can be replayed.
    layouts: Layouts  # Of the arrays in the workspace whose form it decides.

    def forward(self, call: WaveCall, arrays: dict[str, Any]) -> None:
        """Leave each input's weighted sum of the keys."""

    def backward(self, call: WaveCall) -> None:
        """Leave each key's weighted sum of the inputs, once those have been differentiated."""


class NoProducts:
    """For fixed targets, where no example meets another's key."""

    can_be_recorded = True

    def __init__(self) -> None:
        self.layouts: Layouts = dict.fromkeys(["scores", "input_halves", "key_halves"], ((0,), np.float16))
        self.layouts |= dict.fromkeys(["totals", "input_sums", "key_sums"], ((0,), np.float32))

    def forward(self, call: WaveCall, arrays: dict[str, Any]) -> None:
        pass

    def backward(self, call: WaveCall) -> None:
        pass


class FusedProducts:
    """See `fused.cuh`."""

    can_be_recorded = True

    def __init__(self, gpu: Gpu, shape: DenseShape, examples: int, keys: int) -> None:
        self._threads, self._blocks = shape.product_threads, gpu.multiprocessors
        self._sum_keys = gpu.kernel("dense.cu", "sum_keys", shape._asdict())
        self._sum_keys.reserve_shared_memory(shape.shared_bytes)
        self._group = group = shape.product_threads // 2
        self.layouts: Layouts = {"scores": ((0,), np.float16), "totals": ((0,), np.float32)}
        for name, queries, others in (("input", examples, keys), ("key", keys, examples)):
            pieces = self._count_blocks(queries, others) + blocks_for(queries, group)
            self.layouts[f"{name}_halves"] = (padded(padded(queries), group), shape.width), np.float16
            self.layouts[f"{name}_sums"] = (pieces * group, shape.chunks + 1, 4), np.float32

    def _count_blocks(self, queries: int, keys: int) -> int:
        return min(self._blocks, blocks_for(queries, self._group) * blocks_for(keys, KEY_TILE))

    def forward(self, call: WaveCall, arrays: dict[str, Any]) -> None:
        self._sum_keys.launch(self._count_blocks(call.examples, call.keys), self._threads, call.step, call.wave, 0)

    def backward(self, call: WaveCall) -> None:
        self._sum_keys.launch(self._count_blocks(call.keys, call.examples), self._threads, call.step, call.wave, 1)


class _Strip(NamedTuple):
    """Some examples of a wave, and their three products."""

    first: int
    examples: int
    score: Callable[[], None]
    sum_keys: Callable[[], None]
    sum_inputs: Callable[[], None]


class StoredProducts:
    """See `stored.cuh`. All three are done in `forward`, while a strip's scores are at hand."""

    can_be_recorded = False

    def __init__(self, gpu: Gpu, shape: DenseShape, examples: int, keys: int) -> None:
        self._gpu, self._threads = gpu, shape.threads
        self._weigh_scores = gpu.kernel(shape.source, "weigh_scores", shape._asdict())
        strips = blocks_for(examples, max(1, _MOST_SCORE_BYTES // (2 * padded(keys))))
        self._strip = blocks_for(examples, strips)
        self._strips: dict[int, list[_Strip]] = {}  # For each size of a wave.
        self.layouts: Layouts = {
            "scores": ((self._strip * padded(keys),), np.float16),
            "totals": ((examples, 4), np.float32),
            "input_halves": ((examples, shape.width), np.float16),
            "input_sums": ((examples, shape.width), np.float32),
            "key_halves": ((padded(keys), shape.width), np.float16),
            "key_sums": ((padded(keys), shape.width), np.float32),
        }

    def forward(self, call: WaveCall, arrays: dict[str, Any]) -> None:
        if call.examples not in self._strips:
            self._strips[call.examples] = list(self._plan_strips(call, arrays))
        for strip in self._strips[call.examples]:
            strip.score()
            self._weigh_scores.launch(strip.examples, self._threads, call.step, call.wave, strip.first)
            if call.learns:
                strip.sum_keys()
                strip.sum_inputs()

    def _plan_strips(self, call: WaveCall, arrays: dict[str, Any]) -> Iterator[_Strip]:
        product, columns = self._gpu.product, padded(call.keys)
        keys, key_sums = arrays["key_halves"][:columns], arrays["key_sums"][:columns]
        for rows in chunks(call.examples, self._strip):
            inputs = arrays["input_halves"][rows]
            scores = arrays["scores"][: len(inputs) * columns].reshape(len(inputs), columns)
            yield _Strip(
                first=rows.start,
                examples=len(inputs),
                score=product(scores, inputs, keys, factor=call.to_bits, transposes_right=True),
                sum_keys=product(arrays["input_sums"][rows], scores, keys),
                sum_inputs=product(key_sums, scores, inputs, transposes_left=True, adds=rows.start > 0),
            )

    def backward(self, call: WaveCall) -> None:
        pass
