"""The distinct values of a long column of integers or texts, on several threads.

Equal values end in the same bytes. So the rows are dealt out by those, and no two threads ever meet the same value.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from embedgpu.core.lists import offsets_of
from embedgpu.system.threads import available_cores, chunks, for_each, ordered_map
from embedgpu.tabular import arrays

FEWEST_DEALT = 1 << 22  # Rows.
_HANDS = 13  # A prime, so that round numbers do not all go to one.
_ROWS_AT_ONCE = 1 << 18


def _hands_of(values: Any) -> np.ndarray:
    if pa.types.is_integer(values.type):
        return (arrays.as_numpy(values) % _HANDS).astype(np.uint8)
    _, bounds, data = values.buffers()
    offsets = np.frombuffer(bounds, np.int64)[values.offset : values.offset + len(values) + 1]
    text, stops, keys = np.frombuffer(data, np.uint8), offsets[1:], np.diff(offsets)
    for back in range(1, 4) if len(text) else ():
        keys = 31 * keys + text[np.maximum(0, stops - back)] * (stops - back >= offsets[:-1])
    return (keys % _HANDS).astype(np.uint8)


def factorized(values: Any) -> tuple[Any, np.ndarray]:
    """Each value once, a null too, and each row's place among them. Texts must have offsets of 64 bits."""
    if len(values) < FEWEST_DEALT or values.null_count or available_cores() <= 2:
        encoded = values.dictionary_encode(null_encoding="encode")
        return encoded.dictionary, arrays.as_numpy(encoded.indices)
    parts, threads = list(chunks(len(values), _ROWS_AT_ONCE)), available_cores()
    hands = np.concatenate(list(ordered_map(lambda part: _hands_of(values[part]), parts, threads)))

    def encode(hand: int) -> Any:
        return values.filter(hands == hand).dictionary_encode()

    encoded, codes = list(ordered_map(encode, range(_HANDS), threads)), np.empty(len(values), np.int32)
    firsts = offsets_of(np.array([len(each.dictionary) for each in encoded])).tolist()

    def place(hand: int) -> None:
        codes[hands == hand] = arrays.as_numpy(encoded[hand].indices) + firsts[hand]

    for_each(place, range(_HANDS), threads)
    return pa.concat_arrays([each.dictionary for each in encoded]), codes
