"""Where the stages of the CPU's dense step leave their results for one another."""

from typing import NamedTuple

import numpy as np

from embedgpu.backends.cpu.products import HEIGHT
from embedgpu.compiled.simd import LANES
from embedgpu.core.tables import aligned_zeros

BLOCK = 8 * HEIGHT  # Keys whose rows and scores stay in cache through a product.


class Layout(NamedTuple):
    """A wave is drawn and updated in groups of examples, and scored in strips of groups."""

    group: int  # Examples.
    groups: int  # In a full wave.
    groups_per_strip: int
    keys_are_bags: bool  # They are the right sides, followed by those that are drawn. Otherwise they are the outputs.
    drawn_per_group: int
    keys: int
    parts: int  # Into which the keys are cut.


class DenseWorkspace(NamedTuple):
    """All is float32 unless it says otherwise. A row of `pitch` has the examples of a strip."""

    layout: Layout
    pitch: int  # An odd number of vectors, which spreads a column over the cache.
    # For each example of the wave.
    weights: np.ndarray  # 0 where there is no update.
    mean_squares: np.ndarray  # Times the weights.
    answers: np.ndarray  # int64 (examples, 2): the range of its right side's features in its group.
    own_keys: np.ndarray  # int64: among bags, the key that is its answer.
    target_losses: np.ndarray  # float64, for each group whose keys are fixed targets.
    # For each key.
    keys: np.ndarray  # Flat (keys, stride): its vector, as it is scored.
    biases: np.ndarray  # Among bags: what is added to its scores,
    fingerprints: np.ndarray  # and uint64, a number that equal ones share.
    key_grads: np.ndarray  # Flat (keys, stride) for bags. Outputs are updated at once, and need a block for each part.
    # From the examples of a strip.
    inputs: np.ndarray  # Flat (pitch, stride): each vector times its weight.
    columns: np.ndarray  # Flat (stride, pitch): the vectors times the inverse temperature, transposed.
    scores: np.ndarray  # Flat (keys, pitch). They become their gradients.
    # From each part.
    highest: np.ndarray  # (parts, pitch): each example's highest score,
    masses: np.ndarray  # the sum of its exponentials relative to that,
    errors: np.ndarray  # the L1 norm of its score gradients,
    losses: np.ndarray  # its loss, less the logarithm of a softmax's mass,
    gradients: np.ndarray  # and flat (parts, pitch, stride), its gradient.
    # Each part's scratch space.
    factors: np.ndarray  # (parts, pitch)
    chances: np.ndarray  # float64 (parts, pitch)

    @classmethod
    def empty(cls, layout: Layout, stride: int) -> "DenseWorkspace":
        examples, parts = layout.group * layout.groups + LANES, layout.parts
        pitch = LANES * (-(-layout.group * layout.groups_per_strip // LANES) | 1)
        bags = layout.keys if layout.keys_are_bags else 0
        return cls(
            layout=layout,
            pitch=pitch,
            weights=aligned_zeros(examples),
            mean_squares=aligned_zeros(examples),
            answers=np.zeros((examples, 2), np.int64),
            own_keys=np.zeros(examples, np.int64),
            target_losses=np.zeros(layout.groups),
            keys=aligned_zeros(layout.keys * stride),
            biases=aligned_zeros(bags),
            fingerprints=np.zeros(bags, np.uint64),
            key_grads=aligned_zeros((bags or parts * BLOCK) * stride),
            inputs=aligned_zeros(pitch * stride),
            columns=aligned_zeros(stride * pitch),
            scores=aligned_zeros(layout.keys * pitch),
            **{name: aligned_zeros(parts, pitch) for name in ("highest", "masses", "errors", "losses", "factors")},
            gradients=aligned_zeros(parts * pitch * stride),
            chances=np.zeros((parts, pitch)),
        )
