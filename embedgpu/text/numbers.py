"""Decimal text to float32 and back, compiled. Model tables and token weights both use it."""

import math

import numpy as np

from embedgpu.compiled.intrinsics import float_bits, store_word
from embedgpu.compiled.jit import inlined

MAX_NUMBER_LENGTH = len("-0.000123456")
_MAX_POWER = 80
_POWERS_OF_TEN = np.array([float(10**power) for power in range(_MAX_POWER + 1)])
# Three ASCII digits, first digit in the lowest byte, and how many zeros end them.
_TRIPLES = np.array([int.from_bytes(b"%03d" % n, "little") for n in range(1000)], np.uint32)
_TRAILING_ZEROS = np.array([3 - len((b"%03d" % n).rstrip(b"0")) for n in range(1000)], np.int8)
_LEADING_ZEROS = np.uint64(int.from_bytes(b"0.000000", "little"))
_ZERO, _PLUS, _MINUS, _POINT, _LETTER_E = b"0+-.e"


@inlined
def is_digit(byte: int) -> bool:
    return _ZERO <= byte <= _ZERO + 9


@inlined
def _times_power_of_ten(value: float, power: int) -> float:
    # Negative powers are inexact, so divide by a positive one.
    return value * _POWERS_OF_TEN[power] if power >= 0 else value / _POWERS_OF_TEN[-power]


@inlined
def parse_number(text: np.ndarray, start: int, stop: int) -> tuple[np.float32, int]:
    """The longest decimal number at `start`, and where it ends. Without one: 0 and `start`."""
    position, negative = start, False
    if position < stop:
        negative = text[position] == _MINUS
        position += int(negative or text[position] == _PLUS)
    mantissa = power = digits = 0
    while position < stop and is_digit(text[position]):
        if mantissa < 10**17:
            mantissa = mantissa * 10 + (text[position] - _ZERO)
        else:
            power += 1
        digits += 1
        position += 1
    if position < stop and text[position] == _POINT:
        position += 1
        while position < stop and is_digit(text[position]):
            if mantissa < 10**17:
                mantissa = mantissa * 10 + (text[position] - _ZERO)
                power -= 1
            digits += 1
            position += 1
    if digits == 0:
        return np.float32(0), start
    if position + 1 < stop and text[position] | 0x20 == _LETTER_E:
        sign = text[position + 1]
        cursor = position + 1 + int(sign == _MINUS or sign == _PLUS)
        exponent = 0
        while cursor < stop and is_digit(text[cursor]):
            exponent = min(exponent * 10 + (text[cursor] - _ZERO), 10**6)
            cursor += 1
            position = cursor
        power += -exponent if sign == _MINUS else exponent
    value = _times_power_of_ten(float(mantissa), max(-_MAX_POWER, min(power, _MAX_POWER)))
    return np.float32(-value if negative else value), position


@inlined
def _six_digits(value: np.float32) -> tuple[int, int]:
    """A positive value as an integer of six digits, and the power of ten of the first."""
    binary_exponent = int(np.int64(float_bits(value) >> 23)) - 127
    if binary_exponent == -127:
        exponent = math.floor(math.log10(np.float64(value)))
    else:
        exponent = (binary_exponent * 1233) >> 12  # 1233 / 4096 is log10(2); this is at most one too low.
    digits = np.int64(np.rint(_times_power_of_ten(np.float64(value), 5 - exponent)))
    if digits >= 1_000_000:
        exponent += 1
        digits = np.int64(np.rint(_times_power_of_ten(np.float64(value), 5 - exponent)))
    return int(digits), exponent


@inlined
def format_number(value: np.float32, out: np.ndarray, position: int) -> int:
    """Write a finite value as C's %g does, and return where it ends. Up to 8 bytes after that are overwritten."""
    out[position] = _MINUS
    position += int(np.int64(float_bits(value) >> 31))
    if value == 0:
        out[position] = _ZERO
        return position + 1
    number, exponent = _six_digits(abs(value))
    high = np.uint32(number) // np.uint32(1000)
    low = np.uint32(number) - high * np.uint32(1000)
    digits = np.uint64(_TRIPLES[high]) | np.uint64(_TRIPLES[low]) << np.uint64(24)
    length = 6 - _TRAILING_ZEROS[low] if low else 3 - _TRAILING_ZEROS[high]
    if -4 <= exponent < 0:
        store_word(out, position, _LEADING_ZEROS)
        store_word(out, position + 1 - exponent, digits)
        return position + 1 - exponent + length
    plain = 0 <= exponent < 6
    whole = exponent + 1 if plain else 1
    store_word(out, position, digits)
    out[position + whole] = _POINT
    store_word(out, position + whole + 1, digits >> np.uint64(8 * whole))
    position += length + 1 if length > whole else whole
    if plain:
        return position
    out[position] = _LETTER_E
    out[position + 1] = _MINUS if exponent < 0 else _PLUS
    store_word(out, position + 2, np.uint64(_TRIPLES[abs(exponent)] >> 8))
    return position + 4
