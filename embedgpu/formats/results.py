"""The lines that `predict` writes, compiled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled, helper
from embedgpu.core.symbols import Strings, pack_strings
from embedgpu.core.texts import Texts
from embedgpu.text.cells import encoded
from embedgpu.text.escaping import (
    CELL_GROWTH,
    STRING_GROWTH,
    constant,
    put,
    put_byte,
    put_cell,
    put_count,
    put_score,
    put_string,
)

_BYTES_PER_PLACE, _BYTES_PER_LINE = 80, 64  # At most, beside the texts and the names.
_TAB, _LF, _CLOSE = b"\t\n}"
_TEXT, _KNOWN, _UNKNOWN = map(
    constant, (b'{"text": ', b', "known": true, "predictions": [', b', "known": false, "predictions": [')
)
_INDEX, _LABEL, _SCORE = map(constant, (b', {"index": ', b', "label": ', b', "score": '))
_END = constant(b"]}\n")


class Names(NamedTuple):
    """Of the candidates."""

    strings: Strings
    are_numbers: np.ndarray
    indices: np.ndarray

    @classmethod
    def of(cls, names: Sequence[Any], indices: np.ndarray) -> "Names":
        strings = pack_strings(encoded(name if isinstance(name, bytes) else str(name)) for name in names)
        return cls(strings, np.array([type(name) in (int, float) for name in names], bool), indices)

    def room_for(self, ids: np.ndarray, growth: int) -> int:
        listed = ids[ids >= 0]
        sizes = self.strings.starts[listed + 1] - self.strings.starts[listed]
        return growth * int(sizes.sum()) + _BYTES_PER_PLACE * ids.size + _BYTES_PER_LINE * len(ids)


@helper
def put_name(names: Names, candidate: int, as_json: bool, out: np.ndarray, position: int) -> int:
    name = names.strings.data[names.strings.starts[candidate] : names.strings.starts[candidate + 1]]
    if names.are_numbers[candidate]:
        return put(name, out, position)
    return put_string(name, out, position) if as_json else put_cell(name, out, position)


@compiled
def _listings_as_tsv(
    texts: Texts, names: Names, ids: np.ndarray, scores: np.ndarray, known: np.ndarray, out: np.ndarray
) -> int:
    position = 0
    for row in range(len(ids)):
        position = put_cell(texts.data[texts.starts[row] : texts.stops[row]], out, position)
        for place in range(ids.shape[1]):
            candidate = np.int64(ids[row, place])
            if candidate < 0:
                position = put_byte(_TAB, out, put_byte(_TAB, out, put_byte(_TAB, out, position)))
                continue
            position = put_count(names.indices[candidate], out, put_byte(_TAB, out, position))
            position = put_name(names, int(candidate), False, out, put_byte(_TAB, out, position))
            position = put_score(scores[row, place], False, out, put_byte(_TAB, out, position))
        position = put_byte(_LF, out, position)
    return position


@compiled
def _listings_as_json(
    texts: Texts, names: Names, ids: np.ndarray, scores: np.ndarray, known: np.ndarray, out: np.ndarray
) -> int:
    position = 0
    for row in range(len(ids)):
        position = put_string(texts.data[texts.starts[row] : texts.stops[row]], out, put(_TEXT, out, position))
        position = put(_KNOWN if known[row] else _UNKNOWN, out, position)
        for place in range(ids.shape[1]):
            candidate = np.int64(ids[row, place])
            if candidate >= 0:
                position = put_count(names.indices[candidate], out, put(_INDEX[0 if place else 2 :], out, position))
                position = put_name(names, int(candidate), True, out, put(_LABEL, out, position))
                position = put_byte(_CLOSE, out, put_score(scores[row, place], True, out, put(_SCORE, out, position)))
        position = put(_END, out, position)
    return position


def listings(
    texts: Texts, names: Names, ids: np.ndarray, scores: np.ndarray, known: np.ndarray, as_json: bool
) -> np.ndarray:
    """Each text with its best candidates."""
    write, growth = (_listings_as_json, STRING_GROWTH) if as_json else (_listings_as_tsv, CELL_GROWTH)
    out = np.empty(growth * (texts.span.stop - texts.span.start) + names.room_for(ids, growth), np.uint8)
    return out[: write(texts, names, ids, scores, known, out)]
