"""The outputs' side of a dense wave. They are cut into parts, and one thread scores and updates those of a part.

Scores have a row for each output and a column for each example, so that all that is summed or compared over the
outputs is plain arithmetic on vectors.
"""

from typing import NamedTuple

import numpy as np

from embedgpu.backends.cpu import losses
from embedgpu.backends.cpu.products import HEIGHT, Matrix, add_product
from embedgpu.backends.cpu.rows import ONE, ZERO, dot, keep_turning_part, unit_factor
from embedgpu.backends.cpu.workspace import RHS, Update, Weights
from embedgpu.backends.cpu.writing import update_row
from embedgpu.compiled.jit import helper, inlined
from embedgpu.compiled.simd import LANES, exp, load, magnitude, splat, store, total
from embedgpu.config.objectives import FULL_SOFTMAX, ONE_VS_ALL
from embedgpu.core.tables import aligned_zeros
from embedgpu.planning.job import ADAGRAD_EPSILON, LOAD_BUDGET, REMEMBERED_WAVES, Rule

_BLOCK = 8 * HEIGHT  # Outputs whose rows and scores stay in cache through a product.
_NEGLIGIBLE = np.float32(1e-11)  # Smaller score gradients would lead to denormal numbers, which are slow.


class DenseWorkspace(NamedTuple):
    """Where the threads leave their results for one another. All is float32, and a row of `pitch` has the examples."""

    pitch: int  # An odd number of vectors, which spreads a column over the cache.
    # From the examples.
    inputs: np.ndarray  # Flat (examples, stride): each vector times its weight.
    columns: np.ndarray  # Flat (stride, pitch): the vectors times the inverse temperature, transposed.
    weights: np.ndarray  # 0 where there is no update.
    mean_squares: np.ndarray  # Times the weights.
    answers: np.ndarray  # int64 (examples, 3): the tile in the wave, and the range of its features.
    # From the outputs.
    outputs: np.ndarray  # Flat (outputs, stride): their vectors, as they are scored.
    scores: np.ndarray  # Flat (outputs, pitch). They become their gradients.
    # From each part.
    highest: np.ndarray  # (parts, pitch): each example's highest score,
    masses: np.ndarray  # the sum of its exponentials relative to that,
    errors: np.ndarray  # the L1 norm of its score gradients,
    losses: np.ndarray  # its loss, less the logarithm of a softmax's mass,
    gradients: np.ndarray  # and flat (parts, pitch, stride), its gradient.
    # Each part's scratch space.
    factors: np.ndarray  # (parts, pitch)
    chances: np.ndarray  # float64 (parts, pitch)
    output_grads: np.ndarray  # Flat (parts, block, stride)

    @classmethod
    def empty(cls, examples: int, outputs: int, parts: int, stride: int) -> "DenseWorkspace":
        pitch = LANES * (-(-examples // LANES) | 1)
        return cls(
            pitch=pitch,
            inputs=aligned_zeros(pitch * stride),
            columns=aligned_zeros(stride * pitch),
            weights=aligned_zeros(pitch),
            mean_squares=aligned_zeros(pitch),
            answers=np.zeros((pitch, 3), np.int64),
            outputs=aligned_zeros(outputs * stride),
            scores=aligned_zeros(outputs * pitch),
            **{name: aligned_zeros(parts, pitch) for name in ("highest", "masses", "errors", "losses", "factors")},
            gradients=aligned_zeros(parts * pitch * stride),
            chances=np.zeros((parts, pitch)),
            output_grads=aligned_zeros(parts * _BLOCK * stride),
        )


class OutputRange(NamedTuple):
    """One of the parts into which the outputs are cut."""

    number: int
    first: int
    stop: int
    first_row: int  # That of output 0.
    examples: int  # In this wave.


@inlined
def _clear(data: np.ndarray, start: int, count: int) -> None:
    for i in range(start, start + count, LANES):
        store(data, i, splat(ZERO))


@helper
def score(dense: DenseWorkspace, weights: Weights, rule: Rule, updates: Update, part: OutputRange) -> None:
    """Score the wave's examples against a part. In a softmax, also take the exponentials and their mass."""
    stride, pitch, examples = weights.stride, dense.pitch, np.uint64(part.examples)
    highest, masses, loss = dense.highest[part.number], dense.masses[part.number], dense.losses[part.number]
    for i in range(examples):
        highest[i], masses[i], loss[i] = losses.IGNORED, 0, 0
    for first in range(part.first, part.stop, _BLOCK):
        count = min(_BLOCK, part.stop - first)
        for output in range(first, first + count):
            row = (part.first_row + output) * stride
            factor = splat(unit_factor(dot(weights.table, row, row, stride)) if rule.cosine else ONE)
            for column in range(0, stride, LANES):
                store(dense.outputs, output * stride + column, factor * load(weights.table, row + column))
            _clear(dense.scores, output * pitch, part.examples)
        scores = Matrix(dense.scores, first * pitch, pitch, 1)
        outputs = Matrix(dense.outputs, first * stride, stride, 1)
        add_product(scores, outputs, Matrix(dense.columns, 0, pitch, 1), count, rule.dim, part.examples)
        for output in range(first, first + count):
            own = dense.scores[output * pitch :]
            for i in range(examples):
                highest[i] = own[i] if own[i] > highest[i] else highest[i]
    if rule.loss != FULL_SOFTMAX:
        return
    for i in range(part.examples):
        for row in updates.rows[dense.answers[i, 0], dense.answers[i, 1] : dense.answers[i, 2]]:
            if part.first <= row - part.first_row < part.stop:
                loss[i] -= dense.scores[(row - part.first_row) * pitch + i]
    for output in range(part.first, part.stop):
        for column in range(0, part.examples, LANES):
            mass = exp(load(dense.scores, output * pitch + column) + splat(-ONE) * load(highest, column))
            store(dense.scores, output * pitch + column, mass)
            store(masses, column, load(masses, column) + mass)


@inlined
def _softmax(dense: DenseWorkspace, part: OutputRange) -> None:
    factors = dense.factors[part.number]
    for first in range(0, part.examples, LANES):
        for i in range(np.uint64(first), np.uint64(first + LANES)):
            factors[i] = losses.IGNORED
        for highest in dense.highest:
            for i in range(np.uint64(first), np.uint64(first + LANES)):
                factors[i] = highest[i] if highest[i] > factors[i] else factors[i]
        lowered, mass = splat(-ONE) * load(factors, first), splat(ZERO)
        for other in range(len(dense.highest)):
            mass += load(dense.masses[other], first) * exp(load(dense.highest[other], first) + lowered)
        store(dense.errors[part.number], first, mass)
    for i in range(part.examples):
        answers, mass = np.float32(dense.answers[i, 2] - dense.answers[i, 1]), dense.errors[part.number, i]
        if part.number == 0:
            dense.losses[0, i] += answers * (factors[i] + np.log(mass))
        factor = answers * np.exp(dense.highest[part.number, i] - factors[i]) / mass
        factors[i] = ZERO if factor < _NEGLIGIBLE else factor
    for output in range(part.first, part.stop):
        score_grads = dense.scores[output * dense.pitch :]
        for i in range(np.uint64(part.examples)):
            score_grad = score_grads[i] * factors[i]
            score_grads[i] = ZERO if score_grad < _NEGLIGIBLE else score_grad


@helper
def differentiate_scores(dense: DenseWorkspace, rule: Rule, updates: Update, part: OutputRange) -> None:
    """Replace the part's scores with their gradients."""
    pitch, examples, is_ova = dense.pitch, np.uint64(part.examples), rule.loss == ONE_VS_ALL
    if rule.loss == FULL_SOFTMAX:
        _softmax(dense, part)
    elif is_ova:
        for output in range(part.first, part.stop):
            losses.sigmoids(dense.scores[output * pitch :], part.examples)
    else:
        raise NotImplementedError("the dense step lacks this loss")
    for i in range(part.examples):
        for row in updates.rows[dense.answers[i, 0], dense.answers[i, 1] : dense.answers[i, 2]]:
            place = (row - part.first_row) * pitch + i
            if part.first <= row - part.first_row < part.stop and not (is_ova and dense.scores[place] < 0):
                dense.scores[place] -= ONE  # In one-vs-all, a repeated answer counts once.
    if not is_ova:
        return
    chances = dense.chances[part.number]
    for first in range(part.first, part.stop, _BLOCK):  # One logarithm serves a block.
        for i in range(examples):
            chances[i] = 1
        for output in range(first, min(first + _BLOCK, part.stop)):
            score_grads = dense.scores[output * pitch :]
            for i in range(examples):
                chances[i] *= losses.chance_of_right(score_grads[i])
        for i in range(examples):
            dense.losses[part.number, i] -= np.log(chances[i])


@inlined
def _update_output(
    dense: DenseWorkspace, weights: Weights, rule: Rule, rate: np.float32, part: OutputRange, output: int, gradient: int
) -> None:
    """An output's load sums |score gradient| times each input's mean square. It bounds how far a step moves scores."""
    stride, row, errors, loads = weights.stride, part.first_row + output, dense.errors[part.number], splat(ZERO)
    for column in range(0, part.examples, LANES):
        sizes = magnitude(load(dense.scores, output * dense.pitch + column))
        store(errors, column, load(errors, column) + sizes)
        loads += sizes * load(dense.mean_squares, column)
    if rule.cosine:
        keep_turning_part(dense.output_grads, gradient, dense.outputs, output * stride, stride)
    state = weights.squares[row, RHS]
    if rule.adagrad:
        state += dot(dense.output_grads, gradient, gradient, stride) / np.float32(rule.dim)
        step = rate / np.sqrt(state + np.float32(ADAGRAD_EPSILON))
    else:
        moved = rate * rule.inverse_temperature * total(loads) * np.float32(rule.dim)
        state += (moved - state) / np.float32(REMEMBERED_WAVES)
        # The mean alone would let a rare label's answer overshoot, and the whole next wave would be wrong about it.
        step = rate / max(ONE, max(state, moved) / np.float32(LOAD_BUDGET))
    weights.squares[row, RHS] = state
    capped = weights.rhs_offset == 0
    update_row(weights, row * stride, dense.output_grads, gradient, step, capped, rule.max_norm)
    if len(weights.touched):
        weights.touched[row] = 1


@helper
def update_outputs(dense: DenseWorkspace, weights: Weights, rule: Rule, rate: np.float32, part: OutputRange) -> None:
    """Step the part's outputs, and leave its share of each example's gradient."""
    stride, pitch = weights.stride, dense.pitch
    gradients = Matrix(dense.gradients, part.number * pitch * stride, stride, 1)
    output_grads = Matrix(dense.output_grads, part.number * _BLOCK * stride, stride, 1)
    _clear(dense.gradients, gradients.start, part.examples * stride)
    _clear(dense.errors[part.number], 0, part.examples)
    for first in range(part.first, part.stop, _BLOCK):
        count, outputs = min(_BLOCK, part.stop - first), Matrix(dense.outputs, first * stride, stride, 1)
        add_product(gradients, Matrix(dense.scores, first * pitch, 1, pitch), outputs, part.examples, count, stride)
        _clear(dense.output_grads, output_grads.start, count * stride)
        score_grads = Matrix(dense.scores, first * pitch, pitch, 1)
        add_product(output_grads, score_grads, Matrix(dense.inputs, 0, stride, 1), count, part.examples, stride)
        for i in range(count):
            _update_output(dense, weights, rule, rate, part, first + i, output_grads.start + i * stride)
