"""The dense step for the triples of a graph. `cuda_kernels/triples.cu` is the twin.

An example has two softmaxes: one over entities for its tail, and one over relations. A thread owns some of the keys
while they are encoded, some of the wave's groups of examples from drawing to their gradients, and last some of the
rows. Every sum has a fixed order, so the number of threads does not change the result.
"""

from typing import NamedTuple

import numpy as np

from embedgpu.backends.cpu.dense_workspace import BLOCK
from embedgpu.backends.cpu.operator import act, act_backwards, penalty_gradient
from embedgpu.backends.cpu.products import Matrix
from embedgpu.backends.cpu.row_softmax import (
    GROUP,
    RowSoftmax,
    add_key_gradients,
    differentiate,
    encode_keys,
    post_answer,
    share_of_keys,
)
from embedgpu.backends.cpu.row_sums import RowSums, add_to_sum, step_elements
from embedgpu.backends.cpu.rows import ONE, ZERO, add_scaled, fill, prefetch_row
from embedgpu.backends.cpu.schedule import ABANDONED, Barrier, on_grid, wait_for_all
from embedgpu.backends.cpu.workspace import Weights
from embedgpu.compiled.intrinsics import observe
from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.compiled.simd import LANES, load, splat, store, total
from embedgpu.core.tables import aligned_zeros
from embedgpu.planning.catalogue import phase_of_wave
from embedgpu.planning.job import Job, Rule
from embedgpu.planning.sampling import Sampler
from embedgpu.planning.triples import draw_triple


class TripleWorkspace(NamedTuple):
    entities: RowSoftmax
    relations: RowSoftmax
    # For each example.
    rows: np.ndarray  # int64, flat (examples, 3): its head, relation and tail, or -1.
    gradients: np.ndarray  # Flat (examples, 3, stride): theirs, but for what they get as keys.
    answer_scores: np.ndarray
    # For each thread.
    key_grads: np.ndarray  # Flat (threads, BLOCK, stride)
    sums: RowSums

    @classmethod
    def empty(cls, job: Job, examples: int, stride: int, threads: int) -> "TripleWorkspace":
        relations = job.lexicon.first_output
        return cls(
            entities=RowSoftmax.empty(range(relations, job.table_rows), job.negatives, examples, stride),
            relations=RowSoftmax.empty(range(relations), relations, examples, stride),
            rows=np.zeros(3 * examples, np.int64),
            gradients=aligned_zeros(3 * examples * stride),
            answer_scores=aligned_zeros(examples),
            key_grads=aligned_zeros(threads * BLOCK * stride),
            sums=RowSums.empty(job.table_rows, stride, threads),
        )


@inlined
def _offsets(dense: TripleWorkspace, example: int, stride: int) -> tuple[int, int, int]:
    """Of an example's rows in the table. Where there is no example, they are safe to read."""
    rows = dense.rows[3 * example :]
    return max(0, rows[0]) * stride, max(0, rows[1]) * stride, max(0, rows[2]) * stride


@helper
def _encode_group(
    dense: TripleWorkspace, sampler: Sampler, weights: Weights, rule: Rule, tile: int, first: int
) -> None:
    table, stride, phase = weights.table, weights.stride, phase_of_wave(sampler.seed, tile)
    for example in range(first, first + GROUP):
        head, relation, tail = draw_triple(sampler, tile, example)
        dense.rows[3 * example], dense.rows[3 * example + 1], dense.rows[3 * example + 2] = head, relation, tail
        prefetch_row(table, head * stride, stride)
        prefetch_row(table, tail * stride, stride)
        post_answer(dense.entities, sampler.lexicon, phase, example, tail, ONE)
        post_answer(dense.relations, sampler.lexicon, phase, example, relation, rule.relation_weight)
    for example in range(first, first + GROUP):
        (at_head, at_relation, at_tail), scores = _offsets(dense, example, stride), splat(ZERO)
        for column in range(0, stride, LANES):
            head_part, tail_part = load(table, at_head + column), load(table, at_tail + column)
            query = act(head_part, load(table, at_relation + column))
            scores += query * tail_part
            store(dense.entities.queries, example * stride + column, query)
            store(dense.relations.queries, example * stride + column, act_backwards(head_part, tail_part))
        dense.answer_scores[example] = total(scores)


@helper
def _backward_group(dense: TripleWorkspace, weights: Weights, rule: Rule, first: int) -> None:
    """From the gradients of the two queries to those of the three rows."""
    table, stride, regularization = weights.table, weights.stride, splat(rule.regularization)
    for example in range(first, first + GROUP):
        (at_head, at_relation, at_tail), out = _offsets(dense, example, stride), 3 * example * stride
        # Both softmaxes give the answer the same score.
        of_answer = splat(dense.entities.answer_grads[example] + dense.relations.answer_grads[example])
        for column in range(0, stride, LANES):
            head, tail = load(table, at_head + column), load(table, at_tail + column)
            relation = load(table, at_relation + column)
            of_query = load(dense.entities.rivals, example * stride + column) + of_answer * tail
            other_relations = load(dense.relations.rivals, example * stride + column)
            of_head = act_backwards(relation, of_query) + act_backwards(other_relations, tail)
            of_relation, of_tail = act_backwards(head, of_query), act(head, other_relations + of_answer * relation)
            store(dense.gradients, out + column, of_head + regularization * penalty_gradient(head))
            store(dense.gradients, out + stride + column, of_relation + regularization * penalty_gradient(relation))
            store(dense.gradients, out + 2 * stride + column, of_tail + regularization * penalty_gradient(tail))


@helper
def _update_rows(
    dense: TripleWorkspace, softmax: RowSoftmax, weights: Weights, rate: np.float32, groups: int,
    is_scored: bool, thread: int, threads: int,
) -> None:  # fmt: skip
    """Step a thread's keys, and the examples' rows that lie between them."""
    stride, sums, wave = weights.stride, dense.sums, dense.sums.waves[thread]
    first, stop = share_of_keys(softmax, thread, threads)
    if first == stop:
        return
    lowest = softmax.rows[first] if first else softmax.first_row
    end = softmax.rows[stop] if stop < len(softmax.rows) else softmax.row_stop
    for place in range(3 * groups * GROUP):
        if lowest <= dense.rows[place] < end:
            add_to_sum(sums, wave, dense.rows[place], dense.gradients, place * stride, ONE, stride)
    key_grads = Matrix(dense.key_grads, thread * BLOCK * stride, stride, 1)
    for start in range(first, stop, BLOCK):
        count = min(BLOCK, stop - start)
        fill(dense.key_grads, key_grads.start, count * stride, ZERO)
        if is_scored:
            add_key_gradients(softmax, groups, start, count, stride, key_grads)
        for key in range(start, start + count):
            row, gradient = softmax.rows[key], key_grads.start + (key - start) * stride
            if row < end:
                if sums.summed_in[row] == wave:
                    add_scaled(dense.key_grads, gradient, sums.gradients, row * stride, ONE, stride)
                step_elements(weights, rate, row, dense.key_grads, gradient)
                sums.stepped_in[row] = wave
    for row in dense.rows[: 3 * groups * GROUP]:
        if lowest <= row < end and sums.stepped_in[row] != wave:
            step_elements(weights, rate, row, sums.gradients, row * stride)
            sums.stepped_in[row] = wave


@compiled
def train_triples(
    dense: TripleWorkspace, sampler: Sampler, weights: Weights, rule: Rule, barrier: Barrier, thread: int, first: int
) -> tuple[int, int]:
    """As `train_tiles` does in waves. A wave is one tile."""
    threads, scores_relations = barrier.threads, bool(rule.relation_weight > 0)
    for tile in range(first, barrier.stop):
        epoch, place = divmod(tile, sampler.pair_tiles)
        groups = -(-min(sampler.tile_size, sampler.pairs - place * sampler.tile_size) // GROUP)
        for softmax in (dense.entities, dense.relations):
            encode_keys(softmax, sampler.lexicon, weights, phase_of_wave(sampler.seed, tile), thread, threads)
        wait_for_all(barrier)
        for group in range(thread, groups, threads):
            _encode_group(dense, sampler, weights, rule, tile, group * GROUP)
            loss = differentiate(dense.entities, dense.answer_scores, group, rule.dim, weights.stride)
            if scores_relations:
                loss += differentiate(dense.relations, dense.answer_scores, group, rule.dim, weights.stride)
            _backward_group(dense, weights, rule, group * GROUP)
            barrier.losses[thread, epoch - barrier.first_epoch] += on_grid(loss)
        wait_for_all(barrier)
        if observe(barrier.counters, ABANDONED):
            return tile, 0
        if rule.learns:
            rate = np.float32(rule.start_rate - tile * rule.rate_drop)
            dense.sums.waves[thread] += 1
            _update_rows(dense, dense.entities, weights, rate, groups, True, thread, threads)
            _update_rows(dense, dense.relations, weights, rate, groups, scores_relations, thread, threads)
            wait_for_all(barrier)
    return barrier.stop, 0
