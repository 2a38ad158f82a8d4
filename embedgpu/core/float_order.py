"""float32 as unsigned integers in the same order, which can be binned, or packed with another key for one sort."""

import numpy as np

_SIGN = np.uint32(1 << 31)


def ordered_bits(values: np.ndarray) -> np.ndarray:
    bits = (values.astype(np.float32, copy=False) + np.float32(0)).view(np.uint32)  # -0 becomes 0.
    return np.where(bits & _SIGN, ~bits, bits | _SIGN)


def float_of(ordered: int) -> np.float32:
    bits = np.uint32(ordered)
    return (bits ^ _SIGN if bits & _SIGN else ~bits).view(np.float32)
