"""A softmax over a stretch of the table's rows, such as a graph's entities. Its keys are all of them, or drawn ones.

Examples go in groups. A group's scores have a row for each key and a column for each example, so that all that is
summed over the keys is plain arithmetic on vectors. Answers are masked out of the products, and count exactly.
"""

from typing import NamedTuple

import numpy as np

from embedgpu.backends.cpu.dense_workspace import BLOCK
from embedgpu.backends.cpu.products import Matrix, add_product
from embedgpu.backends.cpu.rows import ONE, ZERO, fill
from embedgpu.backends.cpu.workspace import Weights
from embedgpu.compiled.jit import helper, inlined
from embedgpu.compiled.simd import LANES, exp, lesser, load, splat, store
from embedgpu.core.tables import aligned_zeros
from embedgpu.planning.catalogue import chance_of_item, item_of_key, key_of_item
from embedgpu.planning.lexicon import Lexicon

GROUP = 2 * LANES  # Examples.
_MASKED = np.float32(-1e30)


class RowSoftmax(NamedTuple):
    """All is flat float32 unless it says otherwise."""

    first_row: int
    row_stop: int
    # For each key.
    rows: np.ndarray  # int64, ascending: the row that was drawn, or `row_stop` if none was.
    biases: np.ndarray  # What makes it stand for the rows that were not drawn.
    keys: np.ndarray  # (keys, stride)
    # For each example.
    queries: np.ndarray  # (examples, stride),
    columns: np.ndarray  # and (groups, stride, GROUP): the same, transposed.
    scores: np.ndarray  # (groups, keys, GROUP). They become their gradients.
    answer_keys: np.ndarray  # int64, or -1 if the answer was not drawn.
    weights: np.ndarray
    answer_grads: np.ndarray  # The gradient of the answer's score,
    rivals: np.ndarray  # and (examples, stride): the sum of the other keys, each times that of its own.
    scratch: np.ndarray  # Its highest score, and then what normalises its exponentials.

    @classmethod
    def empty(cls, rows: range, keys: int, examples: int, stride: int) -> "RowSoftmax":
        return cls(
            first_row=rows.start,
            row_stop=rows.stop,
            rows=np.arange(rows.start, rows.start + keys),
            biases=np.zeros(keys, np.float32),
            keys=aligned_zeros(keys * stride),
            scores=aligned_zeros(examples * keys),
            answer_keys=np.zeros(examples, np.int64),
            **{name: aligned_zeros(examples * stride) for name in ("queries", "columns", "rivals")},
            **{name: aligned_zeros(examples) for name in ("weights", "answer_grads", "scratch")},
        )


@inlined
def _is_drawn(softmax: RowSoftmax) -> bool:
    return len(softmax.rows) < softmax.row_stop - softmax.first_row


@inlined
def share_of_keys(softmax: RowSoftmax, thread: int, threads: int) -> tuple[int, int]:
    return len(softmax.rows) * thread // threads, len(softmax.rows) * (thread + 1) // threads


@helper
def encode_keys(softmax: RowSoftmax, lexicon: Lexicon, weights: Weights, phase: int, thread: int, threads: int) -> None:
    first, stop = share_of_keys(softmax, thread, threads)
    for key in range(first, stop):
        if _is_drawn(softmax):
            item = item_of_key(lexicon, phase, key)
            softmax.rows[key] = softmax.first_row + item
            softmax.biases[key] = -np.log(chance_of_item(lexicon, item)) if item < lexicon.outputs else _MASKED
        source = min(softmax.rows[key], softmax.row_stop - 1) * weights.stride
        for column in range(0, weights.stride, LANES):
            store(softmax.keys, key * weights.stride + column, load(weights.table, source + column))


@inlined
def post_answer(softmax: RowSoftmax, lexicon: Lexicon, phase: int, example: int, row: int, weight: np.float32) -> None:
    """A negative row means that there is no example."""
    key = row - softmax.first_row
    if row >= 0 and _is_drawn(softmax):
        key = key_of_item(lexicon, phase, key)
    softmax.answer_keys[example], softmax.weights[example] = key, weight if row >= 0 else ZERO


@inlined
def _score(softmax: RowSoftmax, group: int, dim: int, stride: int) -> None:
    keys = len(softmax.rows)
    columns, first_score = Matrix(softmax.columns, group * stride * GROUP, GROUP, 1), group * keys * GROUP
    for i in range(GROUP):
        for column in range(dim):
            value = softmax.queries[np.uint64((group * GROUP + i) * stride + column)]
            softmax.columns[np.uint64(columns.start + column * GROUP + i)] = value
    for first in range(0, keys, BLOCK):
        count = min(BLOCK, keys - first)
        for key in range(first, first + count):
            fill(softmax.scores, first_score + key * GROUP, GROUP, softmax.biases[key])
        scores = Matrix(softmax.scores, first_score + first * GROUP, GROUP, 1)
        add_product(scores, Matrix(softmax.keys, first * stride, stride, 1), columns, count, dim, GROUP)


@inlined
def _set_answers(softmax: RowSoftmax, group: int, value: np.float32) -> None:
    for i in range(GROUP):
        key = softmax.answer_keys[group * GROUP + i]
        if key >= 0:
            softmax.scores[(group * len(softmax.rows) + key) * GROUP + i] = value


@inlined
def _normalize(softmax: RowSoftmax, answer_scores: np.ndarray, group: int, lane: int) -> float:
    """Turn the scores of a vector of examples into their gradients. Returns their summed loss."""
    first, start = group * GROUP + lane, group * len(softmax.rows) * GROUP + lane
    stop, negative, loss = start + len(softmax.rows) * GROUP, splat(-ONE), 0.0
    lowered = negative * load(answer_scores, first)
    for place in range(start, stop, GROUP):
        lowered = lesser(lowered, negative * load(softmax.scores, place))
    masses = exp(load(answer_scores, first) + lowered)
    for place in range(start, stop, GROUP):
        each = exp(load(softmax.scores, place) + lowered)
        store(softmax.scores, place, each)
        masses += each
    store(softmax.scratch, first, negative * lowered)
    store(softmax.answer_grads, first, masses)
    for example in range(first, first + LANES):
        mass, weight = softmax.answer_grads[example], softmax.weights[example]
        surprise = softmax.scratch[example] + np.log(mass) - answer_scores[example]
        softmax.answer_grads[example], softmax.scratch[example] = weight * (np.exp(-surprise) - ONE), weight / mass
        loss += float(weight * surprise)
    factors = load(softmax.scratch, first)
    for place in range(start, stop, GROUP):
        store(softmax.scores, place, factors * load(softmax.scores, place))
    return loss


@helper
def differentiate(softmax: RowSoftmax, answer_scores: np.ndarray, group: int, dim: int, stride: int) -> float:
    """From a group's queries to `scores`, `answer_grads` and `rivals`. Returns its summed loss."""
    keys, loss = len(softmax.rows), 0.0
    _score(softmax, group, dim, stride)
    _set_answers(softmax, group, _MASKED)
    for lane in range(0, GROUP, LANES):
        loss += _normalize(softmax, answer_scores, group, lane)
    _set_answers(softmax, group, ZERO)
    rivals = Matrix(softmax.rivals, group * GROUP * stride, stride, 1)
    fill(softmax.rivals, rivals.start, GROUP * stride, ZERO)
    for first in range(0, keys, BLOCK):
        score_grads = Matrix(softmax.scores, (group * keys + first) * GROUP, 1, GROUP)
        vectors = Matrix(softmax.keys, first * stride, stride, 1)
        add_product(rivals, score_grads, vectors, GROUP, min(BLOCK, keys - first), stride)
    return loss


@inlined
def add_key_gradients(softmax: RowSoftmax, groups: int, first: int, count: int, stride: int, out: Matrix) -> None:
    """Of `count` keys from `first` on, once every group has been differentiated."""
    for group in range(groups):
        score_grads = Matrix(softmax.scores, (group * len(softmax.rows) + first) * GROUP, GROUP, 1)
        add_product(out, score_grads, Matrix(softmax.queries, group * GROUP * stride, stride, 1), count, GROUP, stride)
