"""The keys' side of a dense wave. They are cut into parts, and one thread takes a part from scores to gradients.

Scores have a row for each key and a column for each example, so that all that is summed or compared over the keys is
plain arithmetic on vectors.
"""

from typing import NamedTuple

import numpy as np

from embedgpu.backends.cpu import losses
from embedgpu.backends.cpu.dense_workspace import BLOCK, DenseWorkspace
from embedgpu.backends.cpu.products import Matrix, add_product
from embedgpu.backends.cpu.rows import ONE, ZERO, dot, fill, keep_turning_part, unit_factor
from embedgpu.backends.cpu.workspace import RHS, Update, Weights
from embedgpu.backends.cpu.writing import update_row
from embedgpu.compiled.jit import helper, inlined
from embedgpu.compiled.simd import LANES, exp, load, magnitude, splat, store, total
from embedgpu.config.objectives import FULL_SOFTMAX, ONE_VS_ALL, SAMPLED_SOFTMAX
from embedgpu.planning.job import ADAGRAD_EPSILON, LOAD_BUDGET, REMEMBERED_WAVES, Rule

_NEGLIGIBLE = np.float32(1e-11)  # Smaller score gradients would lead to denormal numbers, which are slow.


class Part(NamedTuple):
    """Some of the keys, and the strip of examples that they are scored against."""

    number: int
    first: int
    stop: int
    first_row: int  # Key 0 is this row, if the keys are outputs.
    first_example: int
    examples: int


@inlined
def _count_answers(dense: DenseWorkspace, part: Part, i: int) -> int:
    """Of example `i` of the strip."""
    number = part.first_example + i
    return 1 if dense.layout.keys_are_bags else dense.answers[number, 1] - dense.answers[number, 0]


@inlined
def _answer_key(dense: DenseWorkspace, updates: Update, part: Part, i: int, answer: int) -> int:
    number = part.first_example + i
    if dense.layout.keys_are_bags:
        return dense.own_keys[number]
    return updates.rows[number // dense.layout.group, dense.answers[number, 0] + answer] - part.first_row


@inlined
def _encode_output(dense: DenseWorkspace, weights: Weights, rule: Rule, row: int, key: int) -> None:
    stride = weights.stride
    factor = splat(unit_factor(dot(weights.table, row * stride, row * stride, stride)) if rule.cosine else ONE)
    for column in range(0, stride, LANES):
        store(dense.keys, key * stride + column, factor * load(weights.table, row * stride + column))


@helper
def score(dense: DenseWorkspace, weights: Weights, rule: Rule, updates: Update, part: Part) -> None:
    """In a softmax, this also takes the exponentials and their mass."""
    stride, pitch, examples = weights.stride, dense.pitch, np.uint64(part.examples)
    highest, masses, loss = dense.highest[part.number], dense.masses[part.number], dense.losses[part.number]
    for i in range(examples):
        highest[i], masses[i], loss[i] = losses.IGNORED, 0, 0
    for first in range(part.first, part.stop, BLOCK):
        count = min(BLOCK, part.stop - first)
        for key in range(first, first + count):
            if not dense.layout.keys_are_bags:
                _encode_output(dense, weights, rule, part.first_row + key, key)
            fill(dense.scores, key * pitch, part.examples, dense.biases[key] if dense.layout.keys_are_bags else ZERO)
        scores, keys = Matrix(dense.scores, first * pitch, pitch, 1), Matrix(dense.keys, first * stride, stride, 1)
        add_product(scores, keys, Matrix(dense.columns, 0, pitch, 1), count, rule.dim, part.examples)
        for key in range(first, first + count):
            own = dense.scores[key * pitch :]
            for i in range(examples):
                highest[i] = own[i] if own[i] > highest[i] else highest[i]
    if rule.loss == ONE_VS_ALL:
        return
    for i in range(part.examples):
        for answer in range(_count_answers(dense, part, i)):
            key = _answer_key(dense, updates, part, i, answer)
            if part.first <= key < part.stop:
                loss[i] -= dense.scores[key * pitch + i]
    for key in range(part.first, part.stop):
        for column in range(0, part.examples, LANES):
            mass = exp(load(dense.scores, key * pitch + column) + splat(-ONE) * load(highest, column))
            store(dense.scores, key * pitch + column, mass)
            store(masses, column, load(masses, column) + mass)


@inlined
def _softmax(dense: DenseWorkspace, part: Part) -> None:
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
        answers, mass = np.float32(_count_answers(dense, part, i)), dense.errors[part.number, i]
        if part.number == 0:
            dense.losses[0, i] += answers * (factors[i] + np.log(mass))
        factor = answers * np.exp(dense.highest[part.number, i] - factors[i]) / mass
        factors[i] = ZERO if factor < _NEGLIGIBLE else factor
    for key in range(part.first, part.stop):
        score_grads = dense.scores[key * dense.pitch :]
        for i in range(np.uint64(part.examples)):
            score_grad = score_grads[i] * factors[i]
            score_grads[i] = ZERO if score_grad < _NEGLIGIBLE else score_grad


@helper
def differentiate_scores(dense: DenseWorkspace, rule: Rule, updates: Update, part: Part) -> None:
    """Replace the part's scores with their gradients."""
    pitch, examples, is_ova = dense.pitch, np.uint64(part.examples), rule.loss == ONE_VS_ALL
    if rule.loss in (FULL_SOFTMAX, SAMPLED_SOFTMAX):
        _softmax(dense, part)
    elif is_ova:
        for key in range(part.first, part.stop):
            losses.sigmoids(dense.scores[key * pitch :], part.examples)
    else:
        raise NotImplementedError("the dense step lacks this loss")
    for i in range(part.examples):
        for answer in range(_count_answers(dense, part, i)):
            key = _answer_key(dense, updates, part, i, answer)
            place = key * pitch + i
            if part.first <= key < part.stop and not (is_ova and dense.scores[place] < 0):
                dense.scores[place] -= ONE  # In one-vs-all, a repeated answer counts once.
    if not is_ova:
        return
    chances = dense.chances[part.number]
    for first in range(part.first, part.stop, BLOCK):  # One logarithm serves a block.
        for i in range(examples):
            chances[i] = 1
        for key in range(first, min(first + BLOCK, part.stop)):
            score_grads = dense.scores[key * pitch :]
            for i in range(examples):
                chances[i] *= losses.chance_of_right(score_grads[i])
        for i in range(examples):
            dense.losses[part.number, i] -= np.log(chances[i])


@inlined
def _update_output(
    dense: DenseWorkspace, weights: Weights, rule: Rule, rate: np.float32, part: Part, key: int, gradient: int
) -> None:
    """An output's load sums |score gradient| times each input's mean square. It bounds how far a step moves scores."""
    stride, row, errors, loads = weights.stride, part.first_row + key, dense.errors[part.number], splat(ZERO)
    for column in range(0, part.examples, LANES):
        sizes = magnitude(load(dense.scores, key * dense.pitch + column))
        store(errors, column, load(errors, column) + sizes)
        loads += sizes * load(dense.mean_squares, column)
    if rule.cosine:
        keep_turning_part(dense.key_grads, gradient, dense.keys, key * stride, stride)
    state = weights.squares[row, RHS]
    if rule.adagrad:
        state += dot(dense.key_grads, gradient, gradient, stride) / np.float32(rule.dim)
        step = rate / np.sqrt(state + np.float32(ADAGRAD_EPSILON))
    else:
        moved = rate * rule.inverse_temperature * total(loads) * np.float32(rule.dim)
        state += (moved - state) / np.float32(REMEMBERED_WAVES)
        # The mean alone would let a rare label's answer overshoot, and the whole next wave would be wrong about it.
        step = rate / max(ONE, max(state, moved) / np.float32(LOAD_BUDGET))
    weights.squares[row, RHS] = state
    capped = weights.rhs_offset == 0
    update_row(weights, row * stride, dense.key_grads, gradient, step, capped, rule.max_norm)
    if len(weights.touched):
        weights.touched[row] = 1


@helper
def backward(dense: DenseWorkspace, weights: Weights, rule: Rule, rate: np.float32, part: Part) -> None:
    """Leave the part's share of each example's gradient, and add the strip's share to each key's.

    Against outputs a wave is one strip, so they are updated here, while their rows are in cache.
    """
    stride, pitch, are_bags = weights.stride, dense.pitch, dense.layout.keys_are_bags
    gradients = Matrix(dense.gradients, part.number * pitch * stride, stride, 1)
    fill(dense.gradients, gradients.start, part.examples * stride, ZERO)
    fill(dense.errors[part.number], 0, part.examples, ZERO)
    for first in range(part.first, part.stop, BLOCK):
        count, keys = min(BLOCK, part.stop - first), Matrix(dense.keys, first * stride, stride, 1)
        add_product(gradients, Matrix(dense.scores, first * pitch, 1, pitch), keys, part.examples, count, stride)
        key_grads = Matrix(dense.key_grads, (first if are_bags else part.number * BLOCK) * stride, stride, 1)
        if part.first_example == 0:
            fill(dense.key_grads, key_grads.start, count * stride, ZERO)
        score_grads = Matrix(dense.scores, first * pitch, pitch, 1)
        add_product(key_grads, score_grads, Matrix(dense.inputs, 0, stride, 1), count, part.examples, stride)
        if not are_bags:
            for i in range(count):
                _update_output(dense, weights, rule, rate, part, first + i, key_grads.start + i * stride)
