"""The dense step: encode, score, loss, backward, update. `cuda_kernels/dense.cu` is the twin.

A thread owns some of a wave's groups of examples while they are encoded and their gradients finished, some parts of the
keys in between, and last some of the rows of the table. The threads meet after each stage.
"""

import numpy as np

from embedgpu.backends.cpu.bag_keys import finish_keys, match_keys, post_keys
from embedgpu.backends.cpu.dense_workspace import DenseWorkspace
from embedgpu.backends.cpu.features import list_features
from embedgpu.backends.cpu.keys import Part, backward, differentiate_scores, score
from embedgpu.backends.cpu.rows import ZERO, dot, keep_turning_part
from embedgpu.backends.cpu.schedule import ABANDONED, FEATURES_NEEDED, Barrier, end_of_wave, on_grid, wait_for_all
from embedgpu.backends.cpu.step import add_update, finish_gradient, input_rate, is_usable, project
from embedgpu.backends.cpu.targets import pull_to_targets
from embedgpu.backends.cpu.workspace import Update, Weights, Workspace, update_at
from embedgpu.backends.cpu.writing import apply_update
from embedgpu.compiled.intrinsics import observe, synchronize
from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.compiled.simd import LANES, load, splat, store
from embedgpu.config.objectives import TO_TARGET
from embedgpu.planning.job import Rule
from embedgpu.planning.sampling import Sampler, draw_stretch


@helper
def _post_examples(
    dense: DenseWorkspace, stride: int, rule: Rule, rate: np.float32, work: Workspace, out: Update, group: int
) -> None:
    """Hand a projected group to the other threads. Each input gets an update, which still lacks its direction."""
    size, bags = dense.layout.group, len(work.fingerprints)
    for example in range(size):
        number, weight = group * size + example, work.draws.weights[example]
        first, stop = work.bag_starts[size + example], work.bag_starts[size + example + 1]
        if not dense.layout.keys_are_bags:  # An output's weight is its example's.
            for answer in range(first, stop):
                weight *= max(ZERO, out.feature_weights[answer])
        if not is_usable(rule, work, example):
            weight = ZERO
        dense.answers[number, 0], dense.answers[number, 1] = first, stop
        dense.weights[number], dense.mean_squares[number] = weight, weight * work.mean_squares[example]
        step = input_rate(rule, work, example, rate * weight)
        add_update(work, example, (bags + example) * stride, ZERO, step, out, example)
    out.bag_updates[size, 2] = -1


@helper
def _post_inputs(dense: DenseWorkspace, stride: int, rule: Rule, out: Update, group: int) -> None:
    """Lay a group's inputs out for the products of its strip."""
    size = dense.layout.group
    for example in range(size):
        place, left = group % dense.layout.groups_per_strip * size + example, example * stride
        weight = splat(dense.weights[group * size + example])
        for column in range(0, stride, LANES):
            store(dense.inputs, place * stride + column, weight * load(out.vectors, left + column))
        for column in range(rule.dim):
            dense.columns[column * dense.pitch + place] = rule.inverse_temperature * out.vectors[left + column]


@helper
def _collect_gradients(
    dense: DenseWorkspace, stride: int, rule: Rule, rate: np.float32, out: Update, group: int
) -> float:
    """Add up what the parts found for a group's examples, and complete their updates. Returns the summed loss."""
    layout, total_loss = dense.layout, 0.0
    for example in range(layout.group):
        number, gradient = group * layout.group + example, out.bag_updates[example, 3]
        place = group % layout.groups_per_strip * layout.group + example
        if dense.weights[number] == 0:
            out.bag_updates[example, 1] = out.bag_updates[example, 0]
            continue
        loss = error = ZERO
        for column in range(0, stride, LANES):
            whole = splat(ZERO)
            for part in range(layout.parts):
                whole += load(dense.gradients, (part * dense.pitch + place) * stride + column)
            store(out.vectors, gradient + column, whole)
        for part in range(layout.parts):
            loss, error = loss + dense.losses[part, place], error + dense.errors[part, place]
        if rule.cosine:
            keep_turning_part(out.vectors, gradient, out.vectors, example * stride, stride)
        square = dot(out.vectors, gradient, gradient, stride)
        answers = dense.answers[number, 1] - dense.answers[number, 0]
        out.scales[example, 1] = finish_gradient(rule, rate, out, gradient, stride, square, error, answers)
        total_loss += dense.weights[number] * loss + ZERO * dense.mean_squares[number]  # A NaN must show.
    return on_grid(total_loss)


@inlined
def _encode(
    dense: DenseWorkspace, sampler: Sampler, weights: Weights, rule: Rule, rate: np.float32, work: Workspace,
    out: Update, first_tile: int, examples: int, group: int,
) -> int:  # fmt: skip
    """Draw and pool one group of a wave. Returns what `list_features` does."""
    layout = dense.layout
    draw_stretch(sampler, first_tile, group * layout.group, examples, group * layout.drawn_per_group, work.draws)
    features = list_features(sampler, weights, rule, work, out)
    if features:
        return features
    project(weights, rule, work, out)
    if rule.loss == TO_TARGET:
        dense.target_losses[group] = pull_to_targets(sampler, weights.stride, rule, rate, work, out)
        return 0
    _post_examples(dense, weights.stride, rule, rate, work, out, group)
    if layout.keys_are_bags:
        post_keys(dense, sampler, weights.stride, rate, work, out, group)
    return 0


@inlined
def _train_strip(
    dense: DenseWorkspace, first_row: int, weights: Weights, rule: Rule, rate: np.float32, updates: Update,
    barrier: Barrier, thread: int, first: int, stop: int,
) -> float:  # fmt: skip
    """Score, loss and backward for the groups from `first` to `stop`. Returns this thread's share of the loss."""
    layout, loss = dense.layout, 0.0
    if rule.loss == TO_TARGET:  # Each group has done all that as it was encoded.
        for group in range(first + thread, stop, barrier.threads):
            loss += dense.target_losses[group]
        return loss
    strip = first_row, first * layout.group, (stop - first) * layout.group
    for group in range(first + thread, stop, barrier.threads):
        _post_inputs(dense, weights.stride, rule, update_at(updates, group), group)
    wait_for_all(barrier)
    for number in range(thread, layout.parts, barrier.threads):
        score(dense, weights, rule, updates, _part(dense, number, strip))
    wait_for_all(barrier)
    for number in range(thread, layout.parts, barrier.threads):
        differentiate_scores(dense, rule, updates, _part(dense, number, strip))
        if rule.learns:
            backward(dense, weights, rule, rate, _part(dense, number, strip))
    wait_for_all(barrier)
    for group in range(first + thread, stop, barrier.threads):
        loss += _collect_gradients(dense, weights.stride, rule, rate, update_at(updates, group), group)
    return loss


@inlined
def _part(dense: DenseWorkspace, number: int, strip: tuple[int, int, int]) -> Part:
    keys, parts = dense.layout.keys, dense.layout.parts
    return Part(number, keys * number // parts, keys * (number + 1) // parts, *strip)


@compiled
def train_waves(
    dense: DenseWorkspace, sampler: Sampler, weights: Weights, rule: Rule, work: Workspace, updates: Update,
    barrier: Barrier, thread: int, first: int,
) -> tuple[int, int]:  # fmt: skip
    """As `train_tiles` does in waves."""
    layout, per_epoch, threads = dense.layout, sampler.pair_tiles + sampler.word_tiles, barrier.threads
    first_row = 0 if layout.keys_are_bags else weights.rhs_offset + sampler.lexicon.first_output
    while first < barrier.stop:
        tiles = end_of_wave(barrier, first, per_epoch) - first
        examples, rate = tiles * sampler.tile_size, np.float32(rule.start_rate - first * rule.rate_drop)
        groups = layout.groups if layout.keys_are_bags else tiles  # Each group brings its share of the keys.
        for group in range(thread, groups, threads):
            out = update_at(updates, group)
            features = _encode(dense, sampler, weights, rule, rate, work, out, first, examples, group)
            if features:
                synchronize(barrier.counters, FEATURES_NEEDED, features)
                break
        if thread == 0:  # A short wave must not count the examples of the one before.
            for number in range(groups * layout.group, len(dense.mean_squares)):
                dense.mean_squares[number] = 0
        wait_for_all(barrier)
        features = observe(barrier.counters, FEATURES_NEEDED)
        if features or observe(barrier.counters, ABANDONED):
            return first, features
        if layout.keys_are_bags:
            match_keys(dense, thread, threads)
        for start in range(0, groups, layout.groups_per_strip):
            stop = min(groups, start + layout.groups_per_strip)
            loss = _train_strip(dense, first_row, weights, rule, rate, updates, barrier, thread, start, stop)
            barrier.losses[thread, first // per_epoch - barrier.first_epoch] += loss
        if rule.learns and layout.keys_are_bags:
            for group in range(thread, groups, threads):
                finish_keys(dense, weights.stride, rule, update_at(updates, group), group)
        wait_for_all(barrier)
        if rule.learns and not observe(barrier.counters, ABANDONED):
            for group in range(groups):
                apply_update(weights, rule, work.copies, update_at(updates, group), thread, threads)
        wait_for_all(barrier)
        first += tiles
    return barrier.stop, 0
