"""ComplEx, the operator by which a relation acts on an entity. `cuda_kernels/operator.cuh` is the twin.

These take one vector of a row at a time, in which each two neighbouring lanes are a complex number.
"""

from typing import Any

import numpy as np

from embedgpu.compiled.jit import inlined
from embedgpu.compiled.simd import complex_product, conjugate, modulus, splat


@inlined
def act(head: Any, relation: Any) -> Any:
    """The vector that is compared with the tails."""
    return complex_product(head, relation)


@inlined
def act_backwards(known: Any, tail: Any) -> Any:
    """The vector whose product with any x is that of act(x, known), or of act(known, x), with `tail`."""
    return complex_product(conjugate(known), tail)


@inlined
def penalty_gradient(numbers: Any) -> Any:
    """Of N3, which is the sum of the cubed moduli."""
    return splat(np.float32(3)) * modulus(numbers) * numbers
