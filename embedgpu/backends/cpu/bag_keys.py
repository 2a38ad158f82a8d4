"""Keys that are bags: a wave's own right sides, and after them any labels that are drawn.

The right sides count exactly, and equal ones are one key. A drawn label that is none of them counts as often as it
takes to stand for the absent labels. The sum over the keys is then an unbiased estimate of that over all labels.
"""

import numpy as np

from embedgpu.backends.cpu.dense_workspace import DenseWorkspace, Layout
from embedgpu.backends.cpu.rows import ZERO, dot, keep_turning_part
from embedgpu.backends.cpu.step import add_update
from embedgpu.backends.cpu.workspace import Update, Workspace
from embedgpu.compiled.intrinsics import float_bits
from embedgpu.compiled.jit import helper, inlined
from embedgpu.compiled.random import draw
from embedgpu.compiled.simd import LANES, load, store
from embedgpu.core.corpus import Corpus
from embedgpu.planning.job import Rule
from embedgpu.planning.sampling import Sampler

_ABSENT = np.float32(-1e30)  # The bias of a key that does not count. It is finite, since a part may have no other.


@inlined
def _key_of(layout: Layout, group: int, bag: int) -> int:
    """A group's bags are its left sides, its right sides, and its share of the drawn keys."""
    if bag < 2 * layout.group:
        return group * layout.group + bag - layout.group
    return layout.groups * layout.group + group * layout.drawn_per_group + bag - 2 * layout.group


@inlined
def _fingerprint(corpus: Corpus, spans: np.ndarray, bag: int) -> np.uint64:
    """Of the features before dropout, in any order. It is never 0."""
    total = np.uint64(0)
    for span in (0, 2):
        for position in range(spans[bag, span], spans[bag, span + 1]):
            row = int(np.int64(corpus.tokens[position])) if position >= 0 else -1 - position
            weight = corpus.weights[position] if len(corpus.weights) and position >= 0 else np.float32(1)
            total += draw(np.uint64(float_bits(weight)) << np.uint64(32), row)
    return total | np.uint64(1)


@helper
def post_keys(
    dense: DenseWorkspace, sampler: Sampler, stride: int, rate: np.float32, work: Workspace, out: Update, group: int
) -> None:
    """Hand a projected group's keys to the other threads. Each gets an update, which still lacks its direction."""
    layout, bags, noise = dense.layout, len(work.fingerprints), sampler.lexicon.noise
    first_drawn = layout.groups * layout.group
    for bag in range(layout.group, bags):
        key = _key_of(layout, group, bag)
        for column in range(0, stride, LANES):
            store(dense.keys, key * stride + column, load(out.vectors, bag * stride + column))
        add_update(work, bag, bag * stride, ZERO, rate, out, bag)
        dense.fingerprints[key], dense.biases[key] = 0, _ABSENT
        if work.bag_starts[bag] == work.bag_starts[bag + 1] or key - first_drawn >= sampler.negatives:
            continue
        dense.fingerprints[key], dense.biases[key] = _fingerprint(sampler.corpus, work.draws.spans, bag), 0
        if key >= first_drawn:
            output = -1 - work.draws.spans[bag, 0] - sampler.lexicon.first_output
            dense.biases[key] = -np.log(sampler.negatives * (noise[output + 1] - noise[output]) / noise[-1])
    out.bag_updates[bags, 2] = -1


@helper
def match_keys(dense: DenseWorkspace, thread: int, threads: int) -> None:
    """A key that equals an earlier right side gives way to it."""
    right_sides = dense.layout.groups * dense.layout.group
    for key in range(thread, dense.layout.keys, threads):
        own, first = dense.fingerprints[key], key
        for other in range(np.uint64(min(key, right_sides))):  # Without a branch, which lets LLVM use vectors.
            first = min(first, int(np.int64(other)) if dense.fingerprints[other] == own else key)
        if first != key:
            dense.biases[key] = _ABSENT
        if key < right_sides:
            dense.own_keys[key] = first


@helper
def finish_keys(dense: DenseWorkspace, stride: int, rule: Rule, out: Update, group: int) -> None:
    """Complete the updates of a group's keys."""
    layout = dense.layout
    for bag in range(layout.group, 2 * layout.group + layout.drawn_per_group):
        key, gradient = _key_of(layout, group, bag), bag * stride
        if dense.biases[key] == _ABSENT:
            out.bag_updates[bag, 1] = out.bag_updates[bag, 0]
            continue
        for column in range(0, stride, LANES):
            store(out.vectors, gradient + column, load(dense.key_grads, key * stride + column))
        if rule.cosine:
            keep_turning_part(out.vectors, gradient, dense.keys, key * stride, stride)
        out.scales[bag, 1] = dot(out.vectors, gradient, gradient, stride) / np.float32(rule.dim)
