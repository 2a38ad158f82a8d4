"""From one example's scores to its loss and its score gradients. `cuda_kernels/losses.cuh` is the twin.

A score gradient is the derivative of the loss by one score. StarSpace's two losses list the negatives that take part in
`picked`, with theirs in `score_grads`, and return (loss, how many were picked, the answer's score gradient).
fastText's replace the scores with their gradients, and return the loss. A negative that must be ignored scores -inf.
"""

import numpy as np

from embedgpu.backends.cpu.rows import ONE, ZERO
from embedgpu.compiled.intrinsics import trailing_zeros
from embedgpu.compiled.jit import inlined
from embedgpu.compiled.simd import LANES, at_least, exp, load, splat, store, total
from embedgpu.planning.job import SCORE_BUDGET

IGNORED = np.float32(-np.inf)
_LEAST_CHANCE = np.float32(1e-6)
_MOST_ERROR_PER_ANSWER = np.float32(8)  # A softmax has at most 2.


@inlined
def hinge(
    answer: np.float32, scores: np.ndarray, count: int, margin: np.float32, limit: int,
    picked: np.ndarray, score_grads: np.ndarray,
) -> tuple[np.float32, int, np.float32]:  # fmt: skip
    loss, violators = ZERO, 0
    for first in range(0, count, LANES):
        violating = at_least(load(scores, first), splat(answer - margin))
        while violating and violators < limit:
            negative = first + trailing_zeros(violating)
            violating &= violating - np.uint64(1)
            excess = margin - answer + scores[negative]
            if excess > 0:
                loss += excess
                picked[violators] = negative
                violators += 1
    for i in range(violators):
        score_grads[i] = ONE / np.float32(violators)
    return loss / np.float32(count), violators, np.float32(-1)


@inlined
def softmax(
    answer: np.float32, scores: np.ndarray, count: int, inverse_temperature: np.float32,
    picked: np.ndarray, score_grads: np.ndarray,
) -> tuple[np.float32, int, np.float32]:  # fmt: skip
    answer *= inverse_temperature
    highest, rivals = answer, 0
    for negative in range(count):
        scores[negative] *= inverse_temperature
        highest = max(highest, scores[negative])
    for first in range(0, count, LANES):
        store(score_grads, first, exp(load(scores, first) + splat(-highest)))
    rival_mass = ZERO
    for negative in range(count):
        if scores[negative] != IGNORED:
            picked[rivals], score_grads[rivals] = negative, score_grads[negative]
            rival_mass += score_grads[rivals]
            rivals += 1
    mass = rival_mass + np.exp(answer - highest)
    for i in range(rivals):
        score_grads[i] /= mass
    return np.log(mass) + highest - answer, rivals, -rival_mass / mass


@inlined
def sigmoid(score: np.float32) -> np.float32:
    return ONE / (ONE + np.exp(-score))


@inlined
def sigmoids(scores: np.ndarray, count: int) -> None:
    for first in range(0, count, LANES):
        store(scores, first, exp(load(scores, first)))
    for i in range(np.uint64(count)):
        scores[i] = min(scores[i] / (ONE + scores[i]), ONE - _LEAST_CHANCE)


@inlined
def chance_of_right(score_grad: np.float32) -> np.float32:
    """The size of a logistic score gradient is the chance that the model gave to the wrong side."""
    return max(ONE - abs(score_grad), _LEAST_CHANCE)


@inlined
def logistic_loss(score_grads: np.ndarray, first: int, stop: int) -> np.float32:
    """One logarithm serves many scores."""
    loss = 0.0
    for start in range(first, stop, 2 * LANES):
        chance = np.float64(1)
        for i in range(np.uint64(start), np.uint64(min(stop, start + 2 * LANES))):
            chance *= chance_of_right(score_grads[i])
        loss -= np.log(chance)
    return np.float32(loss)


@inlined
def sampled_negatives(scores: np.ndarray, count: int, wanted: np.float32, relief: np.float32) -> np.float32:
    """The tile's negatives stand in for `wanted` of the example's own.

    fastText updates each negative before it scores the next, so the updates of an output that it draws many times
    grow weaker. At full size, the earlier ones would on average have lowered that score by `relief`.
    """
    usable = 0
    for i in range(count):
        usable += int(scores[i] != IGNORED)
    sigmoids(scores, count)
    weight = wanted / np.float32(max(1, usable))
    loss = weight * logistic_loss(scores, 0, count)
    for i in range(np.uint64(count)):
        scores[i] *= weight / (ONE + relief * scores[i])
    return loss


@inlined
def in_turn(moved: np.float32, steps: int) -> np.float32:
    """The factor on a sum of steps that fastText takes one after another, if the whole sum would move scores so far.

    Each step weakens the next, so a long sum grows only as its logarithm. It is never less than one step.
    """
    excess = moved / np.float32(SCORE_BUDGET)
    return max((ONE + np.log(excess)) / excess, ONE / np.float32(steps)) if excess > 1 else ONE


@inlined
def clipping(error: np.float32, answers: int) -> np.float32:
    """The factor on an input's gradient under one-vs-all. `error` is the L1 norm of its score gradients.

    A run starts out wrong about every output alike. The outputs must learn that, or it makes the inputs huge.
    """
    most = _MOST_ERROR_PER_ANSWER * np.float32(answers)
    return most / error if error > most else ONE


@inlined
def one_vs_all(scores: np.ndarray, count: int, answers: np.ndarray, first_output: int) -> np.float32:
    sigmoids(scores, count)
    for row in answers:
        if scores[row - first_output] >= 0:  # A repeated answer counts once.
            scores[row - first_output] -= ONE
    return logistic_loss(scores, 0, count)


@inlined
def full_softmax(scores: np.ndarray, count: int, answers: np.ndarray, first_output: int) -> np.float32:
    highest, loss, masses = IGNORED, ZERO, splat(ZERO)
    for i in range(np.uint64(count)):
        highest = max(highest, scores[i])
    for row in answers:
        loss += highest - scores[row - first_output]
    for i in range(count, count + LANES):
        scores[i] = IGNORED
    for first in range(0, count, LANES):
        mass = exp(load(scores, first) + splat(-highest))
        store(scores, first, mass)
        masses += mass
    for first in range(0, count, LANES):
        store(scores, first, load(scores, first) * splat(np.float32(len(answers)) / total(masses)))
    for row in answers:
        scores[row - first_output] -= ONE
    return loss + np.float32(len(answers)) * np.log(total(masses))
