"""The right-hand rows of a catalogue. An item's vector is its own row and its features' rows, and all of them learn.

A row is stepped once a wave, by the sum of its gradients, so a feature that half of the items have stays sound.
"""

import numpy as np

from embedgpu.backends.cpu.row_sums import RowSums, add_to_sum, step_row
from embedgpu.backends.cpu.rows import ONE, ZERO, add_scaled, keep_turning_part, scale_row, unit_factor
from embedgpu.backends.cpu.workspace import Weights
from embedgpu.compiled.jit import helper, inlined
from embedgpu.compiled.simd import LANES, load, splat, store, total
from embedgpu.planning.job import Rule
from embedgpu.planning.lexicon import Lexicon


@inlined
def compose_item(weights: Weights, lexicon: Lexicon, item: int, out: np.ndarray, target: int) -> None:
    """Put an item's unit vector in `out`."""
    stride, features = weights.stride, lexicon.item_features
    own, squares = (weights.rhs_offset + lexicon.first_output + item) * stride, splat(ZERO)
    for column in range(0, stride, LANES):
        value = load(weights.table, own + column)
        store(out, target + column, value)
        squares += value * value
    square = total(squares)
    if len(features.rows):
        for feature in range(features.starts[item], features.starts[item + 1]):
            row = (weights.rhs_offset + features.rows[feature]) * stride
            square = add_scaled(out, target, weights.table, row, features.weights[feature], stride)
    scale_row(out, target, stride, unit_factor(square))


@helper
def step_item(
    weights: Weights, lexicon: Lexicon, rule: Rule, rate: np.float32, sums: RowSums, wave: int, item: int,
    vectors: np.ndarray, gradient: int, spare: int,
) -> None:  # fmt: skip
    """`vectors` has its gradient as a key, and room for another row. Its gradient as an answer is in `sums`."""
    stride, row = weights.stride, lexicon.first_output + item
    if sums.summed_in[row] == wave:
        add_scaled(vectors, gradient, sums.gradients, row * stride, ONE, stride)
    compose_item(weights, lexicon, item, vectors, spare)
    keep_turning_part(vectors, gradient, vectors, spare, stride)
    step_row(weights, rule, rate, row, vectors, gradient)
    sums.stepped_in[row] = wave
    if len(lexicon.item_features.rows):
        for column in range(0, stride, LANES):
            store(sums.gradients, row * stride + column, load(vectors, gradient + column))


@helper
def step_features(
    weights: Weights, lexicon: Lexicon, rule: Rule, rate: np.float32, sums: RowSums, thread: int, threads: int
) -> None:
    """Step this thread's share of the features, by the gradients of the items that the wave has stepped."""
    stride, features, wave = weights.stride, lexicon.item_features, sums.waves[thread]
    for item in range(lexicon.outputs):
        own = lexicon.first_output + item
        if sums.stepped_in[own] == wave:
            for feature in range(features.starts[item], features.starts[item + 1]):
                row = int(np.int64(features.rows[feature]))
                if row % threads == thread:
                    add_to_sum(sums, wave, row, sums.gradients, own * stride, features.weights[feature], stride)
    for row in range(thread, lexicon.first_output, threads):
        if sums.summed_in[row] == wave:
            step_row(weights, rule, rate, row, sums.gradients, row * stride)
