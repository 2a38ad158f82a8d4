"""Fixed targets: an example's only key is a given unit vector, which is read and never written.

The loss is 1 less the cosine between the two. `pull_to_targets` in `cuda_kernels/dense.cu` is the twin.
"""

import numpy as np

from embedgpu.backends.cpu.rows import ONE, ZERO, dot, dot_across
from embedgpu.backends.cpu.schedule import on_grid
from embedgpu.backends.cpu.step import add_update
from embedgpu.backends.cpu.workspace import Update, Workspace
from embedgpu.compiled.jit import helper
from embedgpu.compiled.simd import LANES, load, splat, store
from embedgpu.planning.job import Rule
from embedgpu.planning.sampling import Sampler


@helper
def pull_to_targets(sampler: Sampler, stride: int, rule: Rule, rate: np.float32, work: Workspace, out: Update) -> float:
    """From a projected group to its updates. Returns its summed loss."""
    targets, size, total_loss, updates = sampler.lexicon.targets, len(work.draws.weights), 0.0, 0
    for example in range(size):
        weight, vector, gradient = work.draws.weights[example], example * stride, (2 * size + example) * stride
        if weight == 0 or work.bag_starts[example] == work.bag_starts[example + 1]:
            continue
        target = int(np.int64(sampler.corpus.tokens[work.draws.spans[size + example, 0]])) * stride
        cosine = dot_across(targets, target, out.vectors, vector, stride)
        for column in range(0, stride, LANES):  # Only the part of the pull that turns the vector counts.
            own = load(out.vectors, vector + column)
            store(out.vectors, gradient + column, splat(cosine) * own + splat(-ONE) * load(targets, target + column))
        add_update(work, example, gradient, ZERO, rate * weight, out, updates)
        out.scales[updates, 1] = dot(out.vectors, gradient, gradient, stride) / np.float32(rule.dim)
        total_loss += weight * (ONE - cosine)
        updates += 1
    out.bag_updates[updates, 2] = -1
    return on_grid(total_loss)
