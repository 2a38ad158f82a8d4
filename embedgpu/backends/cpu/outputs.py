"""The outputs' side of a dense wave. They are cut into parts, and one thread scores and moves those of a part.

Scores have a row for each output and a column for each example, so that all that is summed or compared over the
outputs is plain arithmetic on vectors.
"""

from typing import NamedTuple

import numpy as np

from embedgpu.backends.cpu import losses
from embedgpu.backends.cpu.products import HEIGHT, Matrix, add_product
from embedgpu.backends.cpu.rows import dot, keep_turning_part, unit_factor
from embedgpu.backends.cpu.workspace import RHS, Update, Weights
from embedgpu.backends.cpu.writing import move_row
from embedgpu.compiled.jit import helper, inlined
from embedgpu.compiled.simd import LANES, exp, load, magnitude, splat, store, total
from embedgpu.config.objectives import FULL_SOFTMAX, ONE_VS_ALL
from embedgpu.core.tables import aligned_zeros
from embedgpu.planning.job import ADAGRAD_EPSILON, LOAD_BUDGET, REMEMBERED_WAVES, Rule

_BLOCK = 8 * HEIGHT  # Outputs whose rows and scores stay in cache through a product.
_NEGLIGIBLE = np.float32(1e-11)  # Smaller pulls would lead to denormal numbers, which are slow.
_ZERO, _ONE = np.float32(0), np.float32(1)


class DenseWorkspace(NamedTuple):
    """Where the threads leave their results for one another. All is float32, and a row of `pitch` has the examples."""

    pitch: int  # An odd number of vectors, which spreads a column over the cache.
    # From the examples.
    inputs: np.ndarray  # Flat (examples, width): each vector times its weight.
    columns: np.ndarray  # Flat (width, pitch): the vectors times the sharpness, transposed.
    weights: np.ndarray  # 0 where there is no update.
    energies: np.ndarray  # Times the weights.
    answers: np.ndarray  # int64 (examples, 3): the tile in the wave, and the range of its features.
    # From the outputs.
    outputs: np.ndarray  # Flat (outputs, width): their vectors, as they are scored.
    scores: np.ndarray  # Flat (outputs, pitch). They become the pulls.
    # From each part.
    highest: np.ndarray  # (parts, pitch): each example's highest score,
    masses: np.ndarray  # the sum of its exponentials relative to that,
    errors: np.ndarray  # the sum of its pulls' sizes,
    losses: np.ndarray  # its loss, less the logarithm of a softmax's mass,
    gradients: np.ndarray  # and flat (parts, pitch, width), its gradient.
    # Each part's scratch space.
    factors: np.ndarray  # (parts, pitch)
    chances: np.ndarray  # float64 (parts, pitch)
    pushes: np.ndarray  # Flat (parts, block, width)

    @classmethod
    def empty(cls, examples: int, outputs: int, parts: int, width: int) -> "DenseWorkspace":
        pitch = LANES * (-(-examples // LANES) | 1)
        return cls(
            pitch=pitch,
            inputs=aligned_zeros(pitch * width),
            columns=aligned_zeros(width * pitch),
            weights=aligned_zeros(pitch),
            energies=aligned_zeros(pitch),
            answers=np.zeros((pitch, 3), np.int64),
            outputs=aligned_zeros(outputs * width),
            scores=aligned_zeros(outputs * pitch),
            **{name: aligned_zeros(parts, pitch) for name in ("highest", "masses", "errors", "losses", "factors")},
            gradients=aligned_zeros(parts * pitch * width),
            chances=np.zeros((parts, pitch)),
            pushes=aligned_zeros(parts * _BLOCK * width),
        )


class Part(NamedTuple):
    number: int
    first: int  # Its range of outputs.
    stop: int
    first_row: int  # That of output 0.
    examples: int  # In this wave.


@inlined
def _clear(data: np.ndarray, start: int, count: int) -> None:
    for i in range(start, start + count, LANES):
        store(data, i, splat(_ZERO))


@helper
def score(board: DenseWorkspace, weights: Weights, rule: Rule, updates: Update, part: Part) -> None:
    """In a softmax, it also takes the exponentials and their mass within the part."""
    width, pitch, examples = weights.width, board.pitch, np.uint64(part.examples)
    highest, masses, loss = board.highest[part.number], board.masses[part.number], board.losses[part.number]
    for i in range(examples):
        highest[i], masses[i], loss[i] = losses.IGNORED, 0, 0
    for first in range(part.first, part.stop, _BLOCK):
        count = min(_BLOCK, part.stop - first)
        for output in range(first, first + count):
            row = (part.first_row + output) * width
            factor = splat(unit_factor(dot(weights.table, row, row, width)) if rule.cosine else _ONE)
            for column in range(0, width, LANES):
                store(board.outputs, output * width + column, factor * load(weights.table, row + column))
            _clear(board.scores, output * pitch, part.examples)
        scores, outputs = Matrix(board.scores, first * pitch, pitch, 1), Matrix(board.outputs, first * width, width, 1)
        add_product(scores, outputs, Matrix(board.columns, 0, pitch, 1), count, rule.dim, part.examples)
        for output in range(first, first + count):
            own = board.scores[output * pitch :]
            for i in range(examples):
                highest[i] = own[i] if own[i] > highest[i] else highest[i]
    if rule.loss != FULL_SOFTMAX:
        return
    for i in range(part.examples):
        for row in updates.rows[board.answers[i, 0], board.answers[i, 1] : board.answers[i, 2]]:
            if part.first <= row - part.first_row < part.stop:
                loss[i] -= board.scores[(row - part.first_row) * pitch + i]
    for output in range(part.first, part.stop):
        for column in range(0, part.examples, LANES):
            mass = exp(load(board.scores, output * pitch + column) + splat(-_ONE) * load(highest, column))
            store(board.scores, output * pitch + column, mass)
            store(masses, column, load(masses, column) + mass)


@inlined
def _softmax(board: DenseWorkspace, part: Part) -> None:
    factors = board.factors[part.number]
    for first in range(0, part.examples, LANES):
        for i in range(np.uint64(first), np.uint64(first + LANES)):
            factors[i] = losses.IGNORED
        for highest in board.highest:
            for i in range(np.uint64(first), np.uint64(first + LANES)):
                factors[i] = highest[i] if highest[i] > factors[i] else factors[i]
        lowered, mass = splat(-_ONE) * load(factors, first), splat(_ZERO)
        for other in range(len(board.highest)):
            mass += load(board.masses[other], first) * exp(load(board.highest[other], first) + lowered)
        store(board.errors[part.number], first, mass)
    for i in range(part.examples):
        answers, mass = np.float32(board.answers[i, 2] - board.answers[i, 1]), board.errors[part.number, i]
        if part.number == 0:
            board.losses[0, i] += answers * (factors[i] + np.log(mass))
        factor = answers * np.exp(board.highest[part.number, i] - factors[i]) / mass
        factors[i] = _ZERO if factor < _NEGLIGIBLE else factor
    for output in range(part.first, part.stop):
        pulls = board.scores[output * board.pitch :]
        for i in range(np.uint64(part.examples)):
            pull = pulls[i] * factors[i]
            pulls[i] = _ZERO if pull < _NEGLIGIBLE else pull


@helper
def take_pulls(board: DenseWorkspace, rule: Rule, updates: Update, part: Part) -> None:
    """Replace the part's scores with the derivatives of the loss by them."""
    pitch, examples, is_ova = board.pitch, np.uint64(part.examples), rule.loss == ONE_VS_ALL
    if rule.loss == FULL_SOFTMAX:
        _softmax(board, part)
    elif is_ova:
        for output in range(part.first, part.stop):
            losses.sigmoids(board.scores[output * pitch :], part.examples)
    else:
        raise NotImplementedError("the dense step lacks this loss")
    for i in range(part.examples):
        for row in updates.rows[board.answers[i, 0], board.answers[i, 1] : board.answers[i, 2]]:
            place = (row - part.first_row) * pitch + i
            if part.first <= row - part.first_row < part.stop and not (is_ova and board.scores[place] < 0):
                board.scores[place] -= _ONE  # In one-vs-all, a repeated answer counts once.
    chances = board.chances[part.number]
    for first in range(part.first, part.stop if is_ova else 0, _BLOCK):  # One logarithm serves a block.
        for i in range(examples):
            chances[i] = 1
        for output in range(first, min(first + _BLOCK, part.stop)):
            pulls = board.scores[output * pitch :]
            for i in range(examples):
                chances[i] *= losses.chance_of_right(pulls[i])
        for i in range(examples):
            board.losses[part.number, i] -= np.log(chances[i])


@inlined
def _move(
    board: DenseWorkspace, weights: Weights, rule: Rule, rate: np.float32, part: Part, output: int, push: int
) -> None:
    """An output's load is the sum of its pulls' sizes, each times its example's energy. It bounds how far a step
    moves scores."""
    width, row, errors, loads = weights.width, part.first_row + output, board.errors[part.number], splat(_ZERO)
    for column in range(0, part.examples, LANES):
        sizes = magnitude(load(board.scores, output * board.pitch + column))
        store(errors, column, load(errors, column) + sizes)
        loads += sizes * load(board.energies, column)
    if rule.cosine:
        keep_turning_part(board.pushes, push, board.outputs, output * width, width)
    state = weights.squares[row, RHS]
    if rule.adagrad:
        state += dot(board.pushes, push, push, width) / np.float32(rule.dim)
        step = rate / np.sqrt(state + np.float32(ADAGRAD_EPSILON))
    else:
        moved = rate * rule.sharpness * total(loads) * np.float32(rule.dim)
        state += (moved - state) / np.float32(REMEMBERED_WAVES)
        # The mean alone would let a rare label's answer overshoot, and the whole next wave would be wrong about it.
        step = rate / max(_ONE, max(state, moved) / np.float32(LOAD_BUDGET))
    weights.squares[row, RHS] = state
    capped = weights.rhs_offset == 0
    move_row(weights, row * width, board.pushes, push, step, capped, rule.max_norm)
    if len(weights.touched):
        weights.touched[row] = 1


@helper
def move_outputs(board: DenseWorkspace, weights: Weights, rule: Rule, rate: np.float32, part: Part) -> None:
    """It also leaves the part's share of each example's gradient."""
    width, pitch = weights.width, board.pitch
    gradients = Matrix(board.gradients, part.number * pitch * width, width, 1)
    pushes = Matrix(board.pushes, part.number * _BLOCK * width, width, 1)
    _clear(board.gradients, gradients.start, part.examples * width)
    _clear(board.errors[part.number], 0, part.examples)
    for first in range(part.first, part.stop, _BLOCK):
        count, outputs = min(_BLOCK, part.stop - first), Matrix(board.outputs, first * width, width, 1)
        add_product(gradients, Matrix(board.scores, first * pitch, 1, pitch), outputs, part.examples, count, width)
        _clear(board.pushes, pushes.start, count * width)
        pulls = Matrix(board.scores, first * pitch, pitch, 1)
        add_product(pushes, pulls, Matrix(board.inputs, 0, width, 1), count, part.examples, width)
        for i in range(count):
            _move(board, weights, rule, rate, part, first + i, pushes.start + i * width)
