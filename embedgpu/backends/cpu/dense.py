"""Training against every output, in waves. `cuda_kernels/dense.cu` is the twin.

A thread owns some of a wave's tiles while their inputs are projected and their gradients finished, some parts of the
outputs in between, and last some of the rows that the inputs move. The threads meet after each of these phases.
"""

import numpy as np

from embedgpu.backends.cpu.features import list_features
from embedgpu.backends.cpu.outputs import DenseWorkspace, Part, move_outputs, score, take_pulls
from embedgpu.backends.cpu.rows import dot, keep_turning_part
from embedgpu.backends.cpu.schedule import ABANDONED, FEATURES_NEEDED, Barrier, end_of_wave, on_grid, wait_for_all
from embedgpu.backends.cpu.step import add_left_move, finish_gradient, is_usable, project
from embedgpu.backends.cpu.workspace import Update, Weights, Workspace, update_at
from embedgpu.backends.cpu.writing import apply_update
from embedgpu.compiled.intrinsics import observe, synchronize
from embedgpu.compiled.jit import compiled, helper
from embedgpu.compiled.simd import LANES, load, splat, store
from embedgpu.planning.job import Rule
from embedgpu.planning.sampling import Sampler, draw_tile


@helper
def _post_inputs(
    board: DenseWorkspace, width: int, rule: Rule, rate: np.float32, work: Workspace, out: Update, tile: int
) -> None:
    """Put a projected tile on the board. Each example gets a move, which still lacks its direction."""
    size = len(work.answer_pulls)
    for example in range(size):
        number, weight = tile * size + example, work.draws.weights[example]
        first, stop = work.bag_starts[size + example], work.bag_starts[size + example + 1]
        for answer in range(first, stop):
            weight *= max(np.float32(0), out.feature_weights[answer])
        if not is_usable(rule, work, example):
            weight = np.float32(0)
        board.answers[number, 0], board.answers[number, 1], board.answers[number, 2] = tile, first, stop
        board.weights[number], board.energies[number] = weight, weight * work.energies[example]
        for column in range(0, width, LANES):
            store(board.inputs, number * width + column, splat(weight) * load(out.vectors, example * width + column))
        for column in range(rule.dim):
            board.columns[column * board.pitch + number] = rule.sharpness * out.vectors[example * width + column]
        add_left_move(rule, work, example, (size + example) * width, np.float32(0), rate * weight, out, example)
    out.moves[size, 2] = -1


@helper
def _collect_gradients(
    board: DenseWorkspace, width: int, rule: Rule, rate: np.float32, size: int, out: Update, tile: int
) -> float:
    """Add up what the parts found for a tile's examples, and complete their moves. Returns the summed loss."""
    total_loss = 0.0
    for example in range(size):
        number, gradient = tile * size + example, (size + example) * width
        if board.weights[number] == 0:
            out.moves[example, 1] = out.moves[example, 0]
            continue
        loss = error = np.float32(0)
        for column in range(0, width, LANES):
            whole = splat(np.float32(0))
            for part in range(len(board.losses)):
                whole += load(board.gradients, (part * board.pitch + number) * width + column)
            store(out.vectors, gradient + column, whole)
        for part in range(len(board.losses)):
            loss, error = loss + board.losses[part, number], error + board.errors[part, number]
        if rule.cosine:
            keep_turning_part(out.vectors, gradient, out.vectors, example * width, width)
        square = dot(out.vectors, gradient, gradient, width)
        answers = board.answers[number, 2] - board.answers[number, 1]
        out.forces[example, 1] = finish_gradient(rule, rate, out, gradient, width, square, error, answers)
        total_loss += board.weights[number] * loss + np.float32(0) * board.energies[number]  # A NaN must show.
    return on_grid(total_loss)


@compiled
def train_waves(
    board: DenseWorkspace, sampler: Sampler, weights: Weights, rule: Rule, work: Workspace, updates: Update, crew: Barrier,
    thread: int, first: int,
) -> tuple[int, int]:  # fmt: skip
    """As `train_tiles` does in waves. The sampler draws no negatives."""
    per_epoch, size, width = sampler.pair_tiles + sampler.word_tiles, sampler.tile_size, weights.width
    outputs, parts = sampler.lexicon.outputs, len(board.losses)
    first_row = weights.rhs_offset + sampler.lexicon.first_output
    while first < crew.stop:
        tiles, rate = end_of_wave(crew, first, per_epoch) - first, np.float32(rule.start_rate - first * rule.rate_drop)
        for tile in range(thread, tiles, crew.threads):
            out = update_at(updates, tile)
            draw_tile(sampler, first + tile, work.draws)
            features = list_features(sampler, weights, rule, work, out)
            if features:
                synchronize(crew.counters, FEATURES_NEEDED, features)
                break
            project(weights, rule, work, out)
            _post_inputs(board, width, rule, rate, work, out, tile)
        for number in range(tiles * size, board.pitch if thread == 0 else 0):
            board.energies[number] = 0
        wait_for_all(crew)
        features = observe(crew.counters, FEATURES_NEEDED)
        if features or observe(crew.counters, ABANDONED):
            return first, features
        for scoring in (True, False):
            for number in range(thread, parts, crew.threads):
                part = Part(number, outputs * number // parts, outputs * (number + 1) // parts, first_row, tiles * size)
                if scoring:
                    score(board, weights, rule, updates, part)
                else:
                    take_pulls(board, rule, updates, part)
                    if rule.learns:
                        move_outputs(board, weights, rule, rate, part)
            wait_for_all(crew)
        for tile in range(thread, tiles, crew.threads):
            loss = _collect_gradients(board, width, rule, rate, size, update_at(updates, tile), tile)
            crew.losses[thread, first // per_epoch - crew.first_epoch] += loss
        wait_for_all(crew)
        for tile in range(tiles if rule.learns and not observe(crew.counters, ABANDONED) else 0):
            apply_update(weights, rule, work.copies, update_at(updates, tile), thread, crew.threads)
        wait_for_all(crew)
        first += tiles
    return crew.stop, 0
