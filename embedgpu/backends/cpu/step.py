"""From a tile's features to its loss and its update. It only reads the table. `cuda_kernels/step.cuh` is the twin."""

import numpy as np

from embedgpu.backends.cpu import losses
from embedgpu.backends.cpu.losses import IGNORED
from embedgpu.backends.cpu.rows import (
    ONE,
    ZERO,
    dot,
    dot_across,
    dot_with_four,
    prefetch_row,
    scale_row,
    unit_factor,
    weighted_sum,
)
from embedgpu.backends.cpu.workspace import LHS, RHS, ROWS_AHEAD, Update, Weights, Workspace
from embedgpu.compiled.jit import helper, inlined
from embedgpu.config.objectives import (
    FULL_SOFTMAX,
    HIERARCHICAL_SOFTMAX,
    HINGE,
    NEGATIVE_SAMPLING,
    ONE_VS_ALL,
    SAMPLED_SOFTMAX,
    SKIPGRAM,
    STARSPACE,
    SUPERVISED,
)
from embedgpu.planning.job import SMALLEST_SCORE_GRAD, Rule
from embedgpu.planning.sampling import Sampler

_CACHED_FLOATS = 1 << 17  # A smaller table stays in cache without prefetching.


@helper
def project(weights: Weights, rule: Rule, work: Workspace, out: Update) -> None:
    """Sum and normalise the rows of each bag, into `out.vectors`."""
    stride, size, fetched = weights.stride, len(work.answer_grads), 0
    features = work.bag_starts[-1] if len(weights.table) > _CACHED_FLOATS else 0
    for bag in range(len(work.fingerprints)):
        start, stop = work.bag_starts[bag], work.bag_starts[bag + 1]
        while fetched < min(stop + ROWS_AHEAD, features):
            prefetch_row(weights.table, out.offsets[fetched], stride)
            fetched += 1
        if rule.objective != STARSPACE and size <= bag < 2 * size:  # Each of its answers is scored on its own.
            continue
        square = weighted_sum(
            weights.table, out.offsets, out.feature_weights, start, stop, stride, out.vectors, bag * stride
        )
        if rule.cosine:
            factor = unit_factor(square)
        elif stop - start <= 1:
            factor = ONE
        else:
            factor = np.float32(stop - start) ** -rule.length_power
        if factor != 1:
            scale_row(out.vectors, bag * stride, stride, factor)
        work.mean_squares[bag] = square * factor * factor / np.float32(rule.dim)


@inlined
def _size_of(work: Workspace, bag: int) -> int:
    return work.bag_starts[bag + 1] - work.bag_starts[bag]


@inlined
def is_usable(rule: Rule, work: Workspace, example: int) -> bool:
    """It needs an input and an answer. To a one-vs-all classifier, a text without one is a negative for every label."""
    needs_no_answer = rule.objective == SUPERVISED and rule.loss == ONE_VS_ALL
    return _size_of(work, example) > 0 and (needs_no_answer or _size_of(work, len(work.answer_grads) + example) > 0)


@inlined
def _score(sampler: Sampler, stride: int, example: int, any_empty: bool, work: Workspace, out: Update) -> None:
    size, negatives = sampler.tile_size, sampler.negatives
    for first in range(0, negatives, 4):
        dot_with_four(out.vectors, example * stride, (2 * size + first) * stride, stride, work.scores, first)
    work.scores[negatives] = work.scores[negatives + 1] = work.scores[negatives + 2] = IGNORED
    fingerprint, rivals = work.fingerprints[size + example], work.fingerprints[2 * size :]
    if not sampler.every_output:
        for negative in range(negatives):
            work.scores[negative] = IGNORED if rivals[negative] == fingerprint else work.scores[negative]
    if any_empty:
        for negative in range(negatives):
            if _size_of(work, 2 * size + negative) == 0:
                work.scores[negative] = IGNORED


@inlined
def _correct_for_draws(sampler: Sampler, work: Workspace, example: int, inverse_temperature: np.float32) -> np.float32:
    """For -popularity. Corrects the negatives' scores, and returns the change to the answer's.

    A negative that is the answer is ignored, so the answer counts once more for each: without that, the commonest
    labels would gain without end.
    """
    twins = 0
    for negative in range(np.uint64(sampler.negatives)):
        twins += int(work.scores[negative] == IGNORED)
        work.scores[negative] -= work.corrections[np.uint64(sampler.tile_size) + negative]
    return np.log(np.float32(1 + twins)) / inverse_temperature - work.corrections[example]


@inlined
def _fasttext_loss(
    sampler: Sampler, weights: Weights, rule: Rule, rate: np.float32, example: int, work: Workspace, out: Update
) -> tuple[np.float32, int]:
    """Like StarSpace's losses. Sampled answers leave score gradients as their weights, and the sum as their vector."""
    stride, negatives, bag = weights.stride, sampler.negatives, sampler.tile_size + example
    first, stop = work.bag_starts[bag], work.bag_starts[bag + 1]
    first_output = weights.rhs_offset + sampler.lexicon.first_output
    if rule.loss in (NEGATIVE_SAMPLING, HIERARCHICAL_SOFTMAX):
        for answer in range(first, stop):
            score = dot_across(weights.table, out.offsets[answer], out.vectors, example * stride, stride)
            turn = out.feature_weights[answer]
            out.feature_weights[answer] = -turn * losses.sigmoid(-turn * score)
        weighted_sum(weights.table, out.offsets, out.feature_weights, first, stop, stride, out.vectors, bag * stride)
        loss = losses.logistic_loss(out.feature_weights, first, stop)
        relief = rule.repeats * rate * work.mean_squares[example] * np.float32(rule.dim / 2)
        wanted = rule.negatives_per_answer * np.float32(stop - first)
        loss += losses.sampled_negatives(work.scores, negatives, wanted, relief)
    elif rule.loss == FULL_SOFTMAX:
        loss = losses.full_softmax(work.scores, negatives, out.rows[first:stop], first_output)
    elif rule.loss == ONE_VS_ALL:
        loss = losses.one_vs_all(work.scores, negatives, out.rows[first:stop], first_output)
    else:
        raise NotImplementedError("the step lacks this loss")
    count = 0
    for negative in range(negatives):  # Without a branch: the next one overwrites one that is negligible.
        work.picked[count], work.score_grads[count] = negative, work.scores[negative]
        count += int(abs(work.scores[negative]) > np.float32(SMALLEST_SCORE_GRAD))
    return loss, count


@inlined
def finish_gradient(
    rule: Rule, rate: np.float32, out: Update, gradient: int, stride: int, square: np.float32, error: np.float32,
    answers: int,
) -> np.float32:  # fmt: skip
    """Limit an input's gradient, and return its mean square. `error` is the L1 norm of its score gradients."""
    if rule.objective != STARSPACE:
        answers = max(1, answers)
        factor = ONE
        if rule.objective == SKIPGRAM:
            factor = losses.in_turn(rate * square / (error + np.float32(answers)), answers)
        if rule.loss == ONE_VS_ALL:
            factor *= losses.clipping(error, answers)
        if factor < 1:
            scale_row(out.vectors, gradient, stride, factor)
            square *= factor
        # An example that is wrong about many outputs alike has a long gradient, but no more curvature for it.
        square /= max(ONE, error / np.float32(2 * answers))
    return square / np.float32(rule.dim)


@helper
def differentiate(
    sampler: Sampler, weights: Weights, rule: Rule, rate: np.float32, work: Workspace, out: Update
) -> float:
    """Score each example, and leave its gradient and its terms of the negatives' gradients. Returns the summed loss."""
    size, negatives, bags, stride = sampler.tile_size, sampler.negatives, len(work.fingerprints), weights.stride
    total_loss, any_empty = 0.0, False
    for negative in range(negatives):
        work.term_counts[negative] = work.term_sums[negative] = work.term_squares[negative] = 0
        any_empty |= _size_of(work, 2 * size + negative) == 0
    corrections, first_output = sampler.lexicon.corrections, weights.rhs_offset + sampler.lexicon.first_output
    if len(corrections):
        for bag in range(size, bags):
            if _size_of(work, bag):
                work.corrections[bag - size] = corrections[out.rows[work.bag_starts[bag]] - first_output]
    for example in range(size):
        work.answer_grads[example] = 0
        weight, left, right = work.draws.weights[example], example * stride, (size + example) * stride
        if weight == 0 or not is_usable(rule, work, example):
            continue
        _score(sampler, stride, example, any_empty, work, out)
        if rule.objective != STARSPACE:
            loss, count = _fasttext_loss(sampler, weights, rule, rate, example, work, out)
            answer_grad = ONE
            answer = work.mean_squares[example] + (work.scores[0] if negatives else ZERO)
        else:
            answer = dot(out.vectors, left, right, stride)
            if rule.loss == HINGE:
                loss, count, answer_grad = losses.hinge(
                    answer, work.scores, negatives, rule.margin, rule.max_violators, work.picked, work.score_grads
                )
            elif rule.loss == SAMPLED_SOFTMAX:
                if len(corrections):
                    answer += _correct_for_draws(sampler, work, example, rule.inverse_temperature)
                loss, count, answer_grad = losses.softmax(
                    answer, work.scores, negatives, rule.inverse_temperature, work.picked, work.score_grads
                )
            else:
                raise NotImplementedError("the step lacks this loss")
            # A softmax that is sure of its answer has a gradient of exactly 0, and still feeds Adagrad.
            answer_grad = min(answer_grad, np.float32(-1e-30))
        total_loss += weight * loss + ZERO * answer  # A NaN violates no margin, but must show.
        if not rule.learns or (count == 0 and (rule.objective == STARSPACE or sampler.every_output)):
            continue
        error = ZERO
        for i in range(count):
            negative, error = work.picked[i], error + abs(work.score_grads[i])
            work.picked[i] = (2 * size + negative) * stride
            if rate * abs(work.score_grads[i]) > np.float32(SMALLEST_SCORE_GRAD):
                slot = negative * (size + 1) + work.term_counts[negative]  # An odd pitch spreads over the cache.
                work.term_vectors[slot], work.term_factors[slot] = left, weight * work.score_grads[i]
                share = ONE if rule.objective == STARSPACE else abs(work.term_factors[slot])
                work.term_sums[negative] += share
                work.term_squares[negative] += share * work.mean_squares[example]
                work.term_counts[negative] += 1
        work.picked[count], work.score_grads[count], work.answer_grads[example] = right, answer_grad, answer_grad
        terms = count if sampler.every_output else count + 1  # Among all outputs, the answer is picked already.
        gradient = (bags + example) * stride
        square = weighted_sum(out.vectors, work.picked, work.score_grads, 0, terms, stride, out.vectors, gradient)
        answers = _size_of(work, size + example)
        work.mean_squares[bags + example] = finish_gradient(rule, rate, out, gradient, stride, square, error, answers)
    return total_loss


@inlined
def add_update(
    work: Workspace, bag: int, direction: int, mean_square: np.float32, rate: np.float32, out: Update, number: int
) -> int:
    """Write update `number`, which steps a bag against the vector at `direction`. Returns the next number."""
    out.bag_updates[number, 0], out.bag_updates[number, 1] = work.bag_starts[bag], work.bag_starts[bag + 1]
    out.bag_updates[number, 2], out.bag_updates[number, 3] = LHS if bag < len(work.answer_grads) else RHS, direction
    out.scales[number, 0], out.scales[number, 1] = rate, mean_square
    return number + 1


@inlined
def input_rate(rule: Rule, work: Workspace, example: int, rate: np.float32) -> np.float32:
    """The rate for each row of an example's input. In `supervised`, they share the gradient."""
    return rate / np.float32(_size_of(work, example)) if rule.objective == SUPERVISED else rate


@helper
def list_updates(sampler: Sampler, stride: int, rule: Rule, rate: np.float32, work: Workspace, out: Update) -> None:
    """Turn the gradients that `differentiate` left into updates: of each input and answer, then of each negative."""
    size, bags, count = sampler.tile_size, len(work.fingerprints), 0
    for example in range(size):
        if work.answer_grads[example] != 0:
            step, gradient = rate * work.draws.weights[example], bags + example
            input_step = input_rate(rule, work, example, step)
            count = add_update(work, example, gradient * stride, work.mean_squares[gradient], input_step, out, count)
            if not sampler.every_output:
                step *= work.answer_grads[example]
                count = add_update(work, size + example, example * stride, work.mean_squares[example], step, out, count)
    inputs, factors = work.term_vectors, work.term_factors
    for negative in range(sampler.negatives):
        bag, start = 2 * size + negative, negative * (size + 1)
        stop = start + work.term_counts[negative]
        if rule.serial:  # StarSpace's order.
            for term in range(start, stop):
                mean_square = work.mean_squares[inputs[term] // stride]
                count = add_update(work, bag, inputs[term], mean_square, rate * factors[term], out, count)
        elif start < stop:  # Its whole gradient as one update, in the place of its vector.
            square = weighted_sum(out.vectors, inputs, factors, start, stop, stride, out.vectors, bag * stride)
            step = rate
            if rule.loss == NEGATIVE_SAMPLING:
                step *= losses.in_turn(rate * square / work.term_sums[negative], stop - start)
            count = add_update(work, bag, bag * stride, work.term_squares[negative], step, out, count)
    out.bag_updates[count, 2] = -1
