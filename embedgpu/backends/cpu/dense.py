"""Training against every output, in waves. `cuda_kernels/dense.cu` is the twin.

A thread owns some of a wave's tiles while their inputs are projected and their gradients finished, some parts of the
outputs in between, and last some of the rows of the inputs. The threads meet after each of these phases.
"""

import numpy as np

from embedgpu.backends.cpu.features import list_features
from embedgpu.backends.cpu.outputs import DenseWorkspace, OutputRange, differentiate_scores, score, update_outputs
from embedgpu.backends.cpu.rows import ZERO, dot, keep_turning_part
from embedgpu.backends.cpu.schedule import ABANDONED, FEATURES_NEEDED, Barrier, end_of_wave, on_grid, wait_for_all
from embedgpu.backends.cpu.step import add_update, finish_gradient, input_rate, is_usable, project
from embedgpu.backends.cpu.workspace import Update, Weights, Workspace, update_at
from embedgpu.backends.cpu.writing import apply_update
from embedgpu.compiled.intrinsics import observe, synchronize
from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.compiled.simd import LANES, load, splat, store
from embedgpu.planning.job import Rule
from embedgpu.planning.sampling import Sampler, draw_tile


@helper
def _post_inputs(
    dense: DenseWorkspace, stride: int, rule: Rule, rate: np.float32, work: Workspace, out: Update, tile: int
) -> None:
    """Hand a projected tile to the other threads. Each example gets an update, which still lacks its direction."""
    size = len(work.answer_grads)
    for example in range(size):
        number, weight = tile * size + example, work.draws.weights[example]
        first, stop = work.bag_starts[size + example], work.bag_starts[size + example + 1]
        for answer in range(first, stop):
            weight *= max(ZERO, out.feature_weights[answer])
        if not is_usable(rule, work, example):
            weight = ZERO
        dense.answers[number, 0], dense.answers[number, 1], dense.answers[number, 2] = tile, first, stop
        dense.weights[number], dense.mean_squares[number] = weight, weight * work.mean_squares[example]
        left, right = example * stride, (size + example) * stride
        for column in range(0, stride, LANES):
            store(dense.inputs, number * stride + column, splat(weight) * load(out.vectors, left + column))
        for column in range(rule.dim):
            dense.columns[column * dense.pitch + number] = rule.inverse_temperature * out.vectors[left + column]
        add_update(work, example, right, ZERO, input_rate(rule, work, example, rate * weight), out, example)
    out.bag_updates[size, 2] = -1


@helper
def _collect_gradients(
    dense: DenseWorkspace, stride: int, rule: Rule, rate: np.float32, size: int, out: Update, tile: int
) -> float:
    """Add up what the parts found for a tile's examples, and complete their updates. Returns the summed loss."""
    total_loss = 0.0
    for example in range(size):
        number, gradient = tile * size + example, (size + example) * stride
        if dense.weights[number] == 0:
            out.bag_updates[example, 1] = out.bag_updates[example, 0]
            continue
        loss = error = ZERO
        for column in range(0, stride, LANES):
            whole = splat(ZERO)
            for part in range(len(dense.losses)):
                whole += load(dense.gradients, (part * dense.pitch + number) * stride + column)
            store(out.vectors, gradient + column, whole)
        for part in range(len(dense.losses)):
            loss, error = loss + dense.losses[part, number], error + dense.errors[part, number]
        if rule.cosine:
            keep_turning_part(out.vectors, gradient, out.vectors, example * stride, stride)
        square = dot(out.vectors, gradient, gradient, stride)
        answers = dense.answers[number, 2] - dense.answers[number, 1]
        out.scales[example, 1] = finish_gradient(rule, rate, out, gradient, stride, square, error, answers)
        total_loss += dense.weights[number] * loss + ZERO * dense.mean_squares[number]  # A NaN must show.
    return on_grid(total_loss)


@inlined
def _part(sampler: Sampler, weights: Weights, number: int, parts: int, tiles: int) -> OutputRange:
    first, stop = sampler.lexicon.outputs * number // parts, sampler.lexicon.outputs * (number + 1) // parts
    first_row = weights.rhs_offset + sampler.lexicon.first_output
    return OutputRange(number, first, stop, first_row, tiles * sampler.tile_size)


@compiled
def train_waves(
    dense: DenseWorkspace, sampler: Sampler, weights: Weights, rule: Rule, work: Workspace, updates: Update,
    barrier: Barrier, thread: int, first: int,
) -> tuple[int, int]:  # fmt: skip
    """As `train_tiles` does in waves. The sampler draws no negatives."""
    per_epoch, size, stride = sampler.pair_tiles + sampler.word_tiles, sampler.tile_size, weights.stride
    parts = len(dense.losses)
    while first < barrier.stop:
        tiles = end_of_wave(barrier, first, per_epoch) - first
        rate = np.float32(rule.start_rate - first * rule.rate_drop)
        for tile in range(thread, tiles, barrier.threads):
            out = update_at(updates, tile)
            draw_tile(sampler, first + tile, work.draws)
            features = list_features(sampler, weights, rule, work, out)
            if features:
                synchronize(barrier.counters, FEATURES_NEEDED, features)
                break
            project(weights, rule, work, out)
            _post_inputs(dense, stride, rule, rate, work, out, tile)
        if thread == 0:  # A short wave must not count the examples of the one before.
            for number in range(tiles * size, dense.pitch):
                dense.mean_squares[number] = 0
        wait_for_all(barrier)
        features = observe(barrier.counters, FEATURES_NEEDED)
        if features or observe(barrier.counters, ABANDONED):
            return first, features
        for number in range(thread, parts, barrier.threads):
            score(dense, weights, rule, updates, _part(sampler, weights, number, parts, tiles))
        wait_for_all(barrier)
        for number in range(thread, parts, barrier.threads):
            part = _part(sampler, weights, number, parts, tiles)
            differentiate_scores(dense, rule, updates, part)
            if rule.learns:
                update_outputs(dense, weights, rule, rate, part)
        wait_for_all(barrier)
        for tile in range(thread, tiles, barrier.threads):
            loss = _collect_gradients(dense, stride, rule, rate, size, update_at(updates, tile), tile)
            barrier.losses[thread, first // per_epoch - barrier.first_epoch] += loss
        wait_for_all(barrier)
        if rule.learns and not observe(barrier.counters, ABANDONED):
            for tile in range(tiles):
                apply_update(weights, rule, work.copies, update_at(updates, tile), thread, barrier.threads)
        wait_for_all(barrier)
        first += tiles
    return barrier.stop, 0
