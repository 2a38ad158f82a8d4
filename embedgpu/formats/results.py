"""The lines that `predict` and `search` write, compiled."""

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
_TAB, _LF, _OPEN, _CLOSE = b"\t\n{}"
_TEXT, _KNOWN, _UNKNOWN = map(
    constant, (b', "text": ', b', "known": true, "predictions": [', b', "known": false, "predictions": [')
)
_ID, _INDEX, _LABEL, _SCORE = map(constant, (b', "id": ', b', {"index": ', b', "label": ', b', "score": '))
_END = constant(b"]}\n")
_COMMA_SIZE = 2  # The first member of an object or a list goes without.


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
        listed = ids[(ids >= 0) & (ids < self.strings.size)]
        sizes = self.strings.starts[listed + 1] - self.strings.starts[listed]
        return growth * int(sizes.sum()) + _BYTES_PER_PLACE * ids.size + _BYTES_PER_LINE * len(ids)


_NONE = Names.of([], np.empty(0, np.int64))


class _Shown(NamedTuple):
    """What a line has beside its text and its scores. Names that are empty are not written."""

    names: Names
    candidate_ids: Names
    text_ids: Names


@helper
def put_name(names: Names, candidate: int, as_json: bool, out: np.ndarray, position: int) -> int:
    name = names.strings.data[names.strings.starts[candidate] : names.strings.starts[candidate + 1]]
    if names.are_numbers[candidate]:
        return put(name, out, position)
    return put_string(name, out, position) if as_json else put_cell(name, out, position)


@compiled
def _listings_as_tsv(
    texts: Texts, shown: _Shown, ids: np.ndarray, scores: np.ndarray, known: np.ndarray, out: np.ndarray
) -> int:
    position, has_names = 0, len(shown.names.are_numbers) > 0
    for row in range(len(ids)):
        if len(shown.text_ids.are_numbers):
            position = put_byte(_TAB, out, put_name(shown.text_ids, row, False, out, position))
        position = put_cell(texts.data[texts.starts[row] : texts.stops[row]], out, position)
        for place in range(ids.shape[1]):
            candidate = np.int64(ids[row, place])
            if candidate < 0:
                for _ in range(3 if has_names else 2):
                    position = put_byte(_TAB, out, position)
                continue
            position = put_byte(_TAB, out, position)
            if len(shown.candidate_ids.are_numbers):
                position = put_name(shown.candidate_ids, int(candidate), False, out, position)
            else:
                position = put_count(shown.names.indices[candidate], out, position)
            if has_names:
                position = put_name(shown.names, int(candidate), False, out, put_byte(_TAB, out, position))
            position = put_score(scores[row, place], False, out, put_byte(_TAB, out, position))
        position = put_byte(_LF, out, position)
    return position


@compiled
def _listings_as_json(
    texts: Texts, shown: _Shown, ids: np.ndarray, scores: np.ndarray, known: np.ndarray, out: np.ndarray
) -> int:
    position, has_text_ids = 0, len(shown.text_ids.are_numbers) > 0
    for row in range(len(ids)):
        position = put_byte(_OPEN, out, position)
        if has_text_ids:
            position = put_name(shown.text_ids, row, True, out, put(_ID[_COMMA_SIZE:], out, position))
        position = put(_TEXT[0 if has_text_ids else _COMMA_SIZE :], out, position)
        position = put_string(texts.data[texts.starts[row] : texts.stops[row]], out, position)
        position = put(_KNOWN if known[row] else _UNKNOWN, out, position)
        for place in range(ids.shape[1]):
            candidate = np.int64(ids[row, place])
            if candidate < 0:
                continue
            position = put(_INDEX[0 if place else _COMMA_SIZE :], out, position)
            position = put_count(shown.names.indices[candidate], out, position)
            if len(shown.candidate_ids.are_numbers):
                position = put_name(shown.candidate_ids, int(candidate), True, out, put(_ID, out, position))
            if len(shown.names.are_numbers):
                position = put_name(shown.names, int(candidate), True, out, put(_LABEL, out, position))
            position = put_byte(_CLOSE, out, put_score(scores[row, place], True, out, put(_SCORE, out, position)))
        position = put(_END, out, position)
    return position


def listings(
    texts: Texts, names: Names, ids: np.ndarray, scores: np.ndarray, known: np.ndarray, as_json: bool, *,
    candidate_ids: Names | None = None, text_ids: Names | None = None,
) -> np.ndarray:  # fmt: skip
    """Each text with its best candidates. In TSV, a candidate's own id takes the place of its index."""
    write, growth = (_listings_as_json, STRING_GROWTH) if as_json else (_listings_as_tsv, CELL_GROWTH)
    shown = _Shown(names, candidate_ids or _NONE, text_ids or _NONE)
    size = growth * (texts.span.stop - texts.span.start) + names.room_for(ids, growth)
    if candidate_ids:
        size += candidate_ids.room_for(ids, growth)
    if text_ids:
        size += text_ids.room_for(np.arange(len(ids)), growth)
    out = np.empty(size, np.uint8)
    return out[: write(texts, shown, ids, scores, known, out)]
