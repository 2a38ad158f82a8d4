"""The dense step for whole histories, whose keys come from the catalogue. `cuda_kernels/catalogue.cuh` is the twin.

A thread owns some of the keys while they are encoded, some of the wave's groups of examples from drawing to their
gradients, and last some of the rows. Every sum has a fixed order, so the number of threads does not change the result.
"""

from typing import NamedTuple

import numpy as np

from embedgpu.backends.cpu.dense_workspace import BLOCK
from embedgpu.backends.cpu.items import compose_item, step_features, step_item
from embedgpu.backends.cpu.products import Matrix, add_product
from embedgpu.backends.cpu.row_sums import RowSums, add_to_sum
from embedgpu.backends.cpu.rows import (
    ONE,
    ZERO,
    add_scaled,
    dot,
    fill,
    keep_turning_part,
    prefetch_row,
    scale_row,
    unit_factor,
    weighted_sum,
)
from embedgpu.backends.cpu.schedule import ABANDONED, FEATURES_NEEDED, Barrier, on_grid, wait_for_all
from embedgpu.backends.cpu.workspace import LHS, ROWS_AHEAD, Update, Weights, Workspace, update_at
from embedgpu.backends.cpu.writing import apply_update
from embedgpu.compiled.intrinsics import observe, synchronize
from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.compiled.random import feature_bits
from embedgpu.compiled.simd import LANES, exp, least, lesser, load, splat, store, total
from embedgpu.core.tables import aligned_zeros
from embedgpu.planning.catalogue import chance_of_item, item_of_key, key_of_item, phase_of_wave, recency_weight
from embedgpu.planning.job import Rule
from embedgpu.planning.sampling import Sampler, draw_stretch

_MASKED = np.float32(-1e30)


class CatalogueWorkspace(NamedTuple):
    """All is flat float32 unless it says otherwise. A row of `pitch` has the keys."""

    pitch: int  # An odd number of vectors, which spreads a column over the cache.
    # For each key.
    items: np.ndarray  # int64: the item that was drawn, or the number of items if none was.
    biases: np.ndarray  # What makes it stand for the items that were not drawn.
    keys: np.ndarray  # (keys, stride): its unit vector,
    columns: np.ndarray  # and (stride, pitch): those times the inverse temperature, transposed.
    # For each example.
    inputs: np.ndarray  # (examples, stride)
    scores: np.ndarray  # (examples, pitch). They become their gradients.
    answers: np.ndarray  # int64 (examples, 2): the range of its answers among its group's features.
    # For each thread.
    key_grads: np.ndarray  # (threads, BLOCK + 1, stride)
    sums: RowSums

    @classmethod
    def empty(cls, examples: int, keys: int, stride: int, threads: int, sums: RowSums) -> "CatalogueWorkspace":
        pitch = LANES * (-(-keys // LANES) | 1)
        return cls(
            pitch=pitch,
            items=np.zeros(keys, np.int64),
            biases=np.full(pitch, _MASKED),
            keys=aligned_zeros(keys * stride),
            columns=aligned_zeros(stride * pitch),
            inputs=aligned_zeros(examples * stride),
            scores=aligned_zeros(examples * pitch),
            answers=np.zeros((examples, 2), np.int64),
            key_grads=aligned_zeros(threads * (BLOCK + 1) * stride),
            sums=sums,
        )


@helper
def _encode_keys(
    dense: CatalogueWorkspace, sampler: Sampler, weights: Weights, rule: Rule, phase: int, first: int, stop: int
) -> None:
    lexicon, stride = sampler.lexicon, weights.stride
    for key in range(first, stop):
        dense.items[key] = item_of_key(lexicon, phase, key)
    for key in range(first, stop):
        ahead = min(dense.items[min(key + 4, stop - 1)], lexicon.outputs - 1)
        prefetch_row(weights.table, (weights.rhs_offset + lexicon.first_output + ahead) * stride, stride)
        item = dense.items[key]
        dense.biases[key] = _MASKED
        if item < lexicon.outputs:
            dense.biases[key] = -np.log(chance_of_item(lexicon, item))
            compose_item(weights, lexicon, item, dense.keys, key * stride)
    for start in range(first, stop, LANES):
        for column in range(rule.dim):
            for key in range(np.uint64(start), np.uint64(min(stop, start + LANES))):
                value = dense.keys[key * np.uint64(stride) + np.uint64(column)]
                dense.columns[np.uint64(column * dense.pitch) + key] = rule.inverse_temperature * value


@inlined
def _list(
    sampler: Sampler, weights: Weights, position: int, first_row: int, factor: np.float32, out: Update, at: int
) -> None:
    corpus = sampler.corpus
    out.rows[at] = first_row + corpus.tokens[position]
    out.offsets[at] = out.rows[at] * weights.stride
    out.feature_weights[at] = factor * corpus.weights[position] if len(corpus.weights) else factor


@helper
def _list_histories(
    dense: CatalogueWorkspace, sampler: Sampler, weights: Weights, rule: Rule, work: Workspace, out: Update, first: int
) -> int:
    """List each example's input, and then its answers. Returns 0, or if they do not fit, how many there may be."""
    spans, size, most, count = work.draws.spans, len(work.draws.weights), 0, 0
    for bag in range(2 * size):
        most += spans[bag, 1] - spans[bag, 0] + spans[bag, 3] - spans[bag, 2]
    if most + ROWS_AHEAD > len(out.rows):
        return most
    for example in range(size):
        key, words = work.draws.dropout_keys[example], spans[example, 1] - spans[example, 0]
        out.bag_updates[example, 0] = count
        for place in range(words):
            _list(sampler, weights, spans[example, 0] + place, 0, ONE, out, count)
            count += int(feature_bits(key, place) >= rule.drop_lhs)
        start, stop = spans[example, 2], spans[example, 3]
        for position in range(start, stop):
            _list(sampler, weights, position, 0, recency_weight(sampler.recency, stop - position), out, count)
            count += int(feature_bits(key, words + position - start) >= rule.drop_lhs)
        out.bag_updates[example, 1] = dense.answers[first + example, 0] = count
        start, stop = spans[size + example, 0], spans[size + example, 1]
        for position in range(start, stop):
            factor = recency_weight(sampler.recency, position - start + 1)
            _list(sampler, weights, position, weights.rhs_offset, factor, out, count)
            # An answer's bits are among the lowest, and an input's among the highest, so no item is both.
            count += int(0xFFFFFFFF - feature_bits(key, words + position - start) >= rule.drop_rhs)
        dense.answers[first + example, 1] = count
    return 0


@helper
def _pool_inputs(dense: CatalogueWorkspace, weights: Weights, out: Update, first: int, size: int) -> None:
    stride = weights.stride
    for example in range(size):
        if example + 1 < size:
            for feature in range(out.bag_updates[example + 1, 0], out.bag_updates[example + 1, 1]):
                prefetch_row(weights.table, out.offsets[feature], stride)
        start, stop, vector = out.bag_updates[example, 0], out.bag_updates[example, 1], (first + example) * stride
        square = weighted_sum(
            weights.table, out.offsets, out.feature_weights, start, stop, stride, dense.inputs, vector
        )
        scale_row(dense.inputs, vector, stride, unit_factor(square))


@inlined
def _score_answer(
    dense: CatalogueWorkspace, sampler: Sampler, weights: Weights, rule: Rule, out: Update, number: int, answer: int
) -> np.float32:
    """It leaves the answer's unit vector at the start of `out.vectors`."""
    stride, lexicon = weights.stride, sampler.lexicon
    compose_item(weights, lexicon, out.rows[answer] - weights.rhs_offset - lexicon.first_output, out.vectors, 0)
    sums = splat(ZERO)
    for column in range(0, stride, LANES):
        sums += load(out.vectors, column) * load(dense.inputs, number * stride + column)
    return rule.inverse_temperature * total(sums)


@helper
def _differentiate(
    dense: CatalogueWorkspace, sampler: Sampler, weights: Weights, rule: Rule, weight: np.float32, out: Update,
    number: int, gradient: int,
) -> np.float32:  # fmt: skip
    """Turn an example's scores, and its answers' weights, into their gradients. Returns its loss.

    The answers' part of the input's gradient is added to `out.vectors` at `gradient`.
    """
    row, first, stop = number * dense.pitch, dense.answers[number, 0], dense.answers[number, 1]
    lowest = splat(-_MASKED)
    for column in range(row, row + dense.pitch, LANES):
        lowest = lesser(lowest, splat(-ONE) * load(dense.scores, column))
    highest = -least(lowest)
    mass = wanted = ZERO
    for answer in range(first, stop):
        score = _score_answer(dense, sampler, weights, rule, out, number, answer)
        if score > highest:
            mass *= np.exp(highest - score)
            highest = score
        mass += np.exp(score - highest)
        wanted += out.feature_weights[answer]
    masses = splat(ZERO)
    for column in range(row, row + dense.pitch, LANES):
        each = exp(load(dense.scores, column) + splat(-highest))
        store(dense.scores, column, each)
        masses += each
    mass += total(masses)
    weight *= np.sqrt(wanted)  # A user with many answers counts more, but not in proportion.
    scale_row(dense.scores, row, dense.pitch, weight / mass)
    loss = highest + np.log(mass)
    for answer in range(first, stop):
        score = _score_answer(dense, sampler, weights, rule, out, number, answer)
        target = out.feature_weights[answer] / wanted
        loss -= target * score
        out.feature_weights[answer] = weight * (np.exp(score - highest) / mass - target)
        add_scaled(out.vectors, gradient, out.vectors, 0, out.feature_weights[answer], weights.stride)
    return weight * loss


@helper
def _train_group(
    dense: CatalogueWorkspace, sampler: Sampler, weights: Weights, rule: Rule, rate: np.float32, phase: int,
    work: Workspace, out: Update, first: int,
) -> float:  # fmt: skip
    """From a listed group to the updates of its inputs. Returns its summed loss."""
    stride, pitch, keys, lexicon = weights.stride, dense.pitch, len(dense.items), sampler.lexicon
    spans, size, loss = work.draws.spans, len(work.draws.weights), 0.0
    _pool_inputs(dense, weights, out, first, size)
    for number in range(first, first + size):
        for column in range(0, pitch, LANES):
            store(dense.scores, number * pitch + column, load(dense.biases, column))
    scores, inputs = Matrix(dense.scores, first * pitch, pitch, 1), Matrix(dense.inputs, first * stride, stride, 1)
    add_product(scores, inputs, Matrix(dense.columns, 0, pitch, 1), size, rule.dim, keys)
    gradients = Matrix(out.vectors, stride, stride, 1)
    fill(out.vectors, gradients.start, size * stride, ZERO)
    for example in range(size):
        number, answers = first + example, dense.answers[first + example]
        if out.bag_updates[example, 0] == out.bag_updates[example, 1] or answers[0] == answers[1]:
            out.bag_updates[example, 1], answers[1] = out.bag_updates[example, 0], answers[0]
            fill(dense.scores, number * pitch, pitch, ZERO)
            continue
        for answer in range(answers[0], answers[1]):
            prefetch_row(weights.table, out.offsets[answer], stride)
        for position in range(spans[example, 1], spans[size + example, 1]):  # From the first item to the last answer.
            key = key_of_item(lexicon, phase, sampler.corpus.tokens[position] - lexicon.first_output)
            if key >= 0:
                dense.scores[number * pitch + key] = _MASKED
        weight, gradient = work.draws.weights[example], gradients.start + example * stride
        loss += float(_differentiate(dense, sampler, weights, rule, weight, out, number, gradient))
    if not rule.learns:
        return on_grid(loss)
    for start in range(0, keys, BLOCK):
        score_grads = Matrix(dense.scores, first * pitch + start, pitch, 1)
        vectors = Matrix(dense.keys, start * stride, stride, 1)
        add_product(gradients, score_grads, vectors, size, min(BLOCK, keys - start), stride)
    for example in range(size):
        gradient = gradients.start + example * stride
        keep_turning_part(out.vectors, gradient, dense.inputs, (first + example) * stride, stride)
        out.bag_updates[example, 2], out.bag_updates[example, 3] = LHS, gradient
        out.scales[example, 0] = rate
        out.scales[example, 1] = dot(out.vectors, gradient, gradient, stride) / np.float32(rule.dim)
    out.bag_updates[size, 2] = -1
    return on_grid(loss)


@helper
def _update_items(
    dense: CatalogueWorkspace, sampler: Sampler, weights: Weights, rule: Rule, rate: np.float32, updates: Update,
    size: int, examples: int, thread: int, first: int, stop: int,
) -> None:  # fmt: skip
    """Step the items of these keys, and the answers between them. The keys are in the order of their items."""
    stride, lexicon, sums, wave = weights.stride, sampler.lexicon, dense.sums, dense.sums.waves[thread]
    first_row = weights.rhs_offset + lexicon.first_output
    lowest = dense.items[first] if first else 0
    end = dense.items[stop] if stop < len(dense.items) else lexicon.outputs
    for number in range(examples):
        for answer in range(dense.answers[number, 0], dense.answers[number, 1]):
            item = updates.rows[number // size, answer] - first_row
            if lowest <= item < end:
                factor = updates.feature_weights[number // size, answer]
                add_to_sum(sums, wave, lexicon.first_output + item, dense.inputs, number * stride, factor, stride)
    key_grads = Matrix(dense.key_grads, thread * (BLOCK + 1) * stride, stride, 1)
    spare, inputs = key_grads.start + BLOCK * stride, Matrix(dense.inputs, 0, stride, 1)
    for start in range(first, stop, BLOCK):
        count = min(BLOCK, stop - start)
        fill(dense.key_grads, key_grads.start, count * stride, ZERO)
        add_product(key_grads, Matrix(dense.scores, start, 1, dense.pitch), inputs, count, examples, stride)
        for key in range(start, start + count):
            item, gradient = dense.items[key], key_grads.start + (key - start) * stride
            if item < end:
                step_item(weights, lexicon, rule, rate, sums, wave, item, dense.key_grads, gradient, spare)
    for number in range(examples):
        for answer in range(dense.answers[number, 0], dense.answers[number, 1]):
            item = updates.rows[number // size, answer] - first_row
            if lowest <= item < end and sums.stepped_in[lexicon.first_output + item] != wave:
                fill(dense.key_grads, key_grads.start, stride, ZERO)
                step_item(weights, lexicon, rule, rate, sums, wave, item, dense.key_grads, key_grads.start, spare)


@compiled
def train_histories(
    dense: CatalogueWorkspace, sampler: Sampler, weights: Weights, rule: Rule, work: Workspace, updates: Update,
    barrier: Barrier, thread: int, first: int,
) -> tuple[int, int]:  # fmt: skip
    """As `train_tiles` does in waves. A wave is one tile."""
    threads, size, keys = barrier.threads, len(work.draws.weights), len(dense.items)
    first_key, key_stop = keys * thread // threads, keys * (thread + 1) // threads
    for tile in range(first, barrier.stop):
        epoch, place = divmod(tile, sampler.pair_tiles)
        examples = min(sampler.tile_size, sampler.pairs - place * sampler.tile_size)
        groups, phase = -(-examples // size), phase_of_wave(sampler.seed, tile)
        rate, loss = np.float32(rule.start_rate - tile * rule.rate_drop), 0.0
        _encode_keys(dense, sampler, weights, rule, phase, first_key, key_stop)
        wait_for_all(barrier)
        for group in range(thread, groups, threads):
            out = update_at(updates, group)
            draw_stretch(sampler, tile, group * size, examples, 0, work.draws)
            features = _list_histories(dense, sampler, weights, rule, work, out, group * size)
            if features:
                synchronize(barrier.counters, FEATURES_NEEDED, features)
                break
            loss += _train_group(dense, sampler, weights, rule, rate, phase, work, out, group * size)
        wait_for_all(barrier)
        features = observe(barrier.counters, FEATURES_NEEDED)
        if features or observe(barrier.counters, ABANDONED):
            return tile, features
        barrier.losses[thread, epoch - barrier.first_epoch] += loss
        if not rule.learns:
            continue
        dense.sums.waves[thread] += 1
        _update_items(dense, sampler, weights, rule, rate, updates, size, examples, thread, first_key, key_stop)
        for group in range(groups):
            apply_update(weights, rule, work.copies, update_at(updates, group), thread, threads)
        wait_for_all(barrier)
        if len(sampler.lexicon.item_features.rows):
            step_features(weights, sampler.lexicon, rule, rate, dense.sums, thread, threads)
            wait_for_all(barrier)
    return barrier.stop, 0
