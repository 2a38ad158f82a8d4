"""`-tokenizer words` in compiled code. `folding.py` has the rule, and `cuda_kernels/fold.cu` is the twin."""

from typing import NamedTuple

import numpy as np

from embedgpu.compiled.intrinsics import store_word
from embedgpu.compiled.jit import bound, compiled, helper, inlined
from embedgpu.core.symbols import END_TOKEN, is_end_token, padded
from embedgpu.core.texts import ESCAPED_BYTES, TEXT_PADDING, Texts, bits_of, character_at, token_end, trimmed
from embedgpu.core.tokenizer import GpuCutter, Markup
from embedgpu.text.compiled_cutter import BoundCall, CompiledCutter
from embedgpu.text.folding import (
    CHANGES,
    CLASS_BITS,
    CODE_BITS,
    COMPOSES,
    CONTINUES,
    ENTRY_SHIFT,
    Characters,
    characters,
)

FIRST_JOINER, LAST_JOINER = 0x200C, 0x200D
_SPACE = 32
_ASCII_GROWTH = 3  # A punctuation mark gets a break on each side.
_USUAL_CLUSTER, _LONGEST_LIST = 256, 32  # In codes.
_LONGEST_SINGLE_TEXT = 1 << 16
_LACKS_CODES, _LACKS_BYTES = -1, -2


class Folding(NamedTuple):
    characters: Characters
    ascii: np.ndarray  # uint32, by byte: up to three bytes that it becomes, and their number. 0 needs a closer look.
    label_prefix: np.ndarray
    prefix_size: int  # -1 if a text has no labels.
    separators: int  # A bit for each byte up to the space.
    drops_labels: bool  # These three are as in `Markup`.
    has_end_token: bool
    keeps_byte_order_mark: bool

    @classmethod
    def of(cls, markup: Markup) -> "Folding":
        table, plain = characters(), np.zeros(256, np.uint32)
        for byte in range(128):
            entry = 2 * (table.traits[byte] >> ENTRY_SHIFT) + 1
            codes = table.codes[table.starts[entry] : table.starts[entry + 1]].tolist()
            spelled = b" " if byte in markup.spaces else bytes(codes)
            plain[byte] = int.from_bytes(spelled, "little") | len(spelled) << 24
        plain[[END_TOKEN[0], *markup.label_prefix[:1]]] = 0
        return cls(
            characters=table,
            ascii=plain,
            label_prefix=padded(markup.label_prefix),
            prefix_size=len(markup.label_prefix) if markup.has_labels else -1,
            separators=bits_of(markup.spaces + b"\0"),
            drops_labels=markup.drops_labels,
            has_end_token=markup.has_end_token,
            keeps_byte_order_mark=markup.keeps_byte_order_mark,
        )


@inlined
def _append(table: Characters, code: int, which: int, out: np.ndarray, count: int) -> int:
    """Add one of the two lists of a character's entry."""
    entry = table.traits[code] >> ENTRY_SHIFT
    if not entry:
        out[count] = code
        return count + 1
    for place in range(table.starts[2 * entry + which], table.starts[2 * entry + which + 1]):
        out[count] = table.codes[place]
        count += 1
    return count


@inlined
def _composite(table: Characters, first: int, second: int) -> int:
    """0 if there is none."""
    wanted, low, high = first << CODE_BITS | second, 0, table.pair_count - 1
    while low < high:
        middle = (low + high) // 2
        if table.pairs[middle] >> CODE_BITS < wanted:
            low = middle + 1
        else:
            high = middle
    return table.pairs[low] & (1 << CODE_BITS) - 1 if table.pairs[low] >> CODE_BITS == wanted else 0


@helper
def _compose(table: Characters, codes: np.ndarray, count: int, out: np.ndarray) -> int:
    """Unicode's canonical ordering and composition. A run of marks is read once for each class in it."""
    size = first = 0
    starter = last_class = -1  # In `out`: the latest character of class 0, and the class of the last one after it.
    while first < count:
        end, present = first + 1, table.traits[codes[first]] & CLASS_BITS
        while present and end < count and table.traits[codes[end]] & CLASS_BITS:
            present = min(present, table.traits[codes[end]] & CLASS_BITS)
            end += 1
        while present <= CLASS_BITS:
            following = CLASS_BITS + 1
            for place in range(first, end):
                code, traits = codes[place], table.traits[codes[place]]
                if traits & CLASS_BITS > present:
                    following = min(following, traits & CLASS_BITS)
                if traits & CLASS_BITS != present:
                    continue
                may_join = traits & COMPOSES and starter >= 0 and last_class < present
                composite = _composite(table, out[starter], code) if may_join else 0
                if composite:
                    out[starter] = composite
                else:
                    out[size] = code
                    starter, last_class = (starter, present) if present else (size, -1)
                    size += 1
            present = following
        first = end
    return size


@helper
def _fold_cluster(table: Characters, data: np.ndarray, position: int, stop: int, codes: np.ndarray) -> int:
    """Normalise, map, and normalise again. Leaves the result in codes[1], and returns its length."""
    loose, composed, count = codes[0], codes[1], 0
    while position < stop:
        if count + _LONGEST_LIST > len(loose):
            return _LACKS_CODES
        code, position = character_at(data, position, stop)
        count = _append(table, code, 0, loose, count)
    composed_count, count = _compose(table, loose, count, composed), 0
    for place in range(composed_count):
        if count + _LONGEST_LIST > len(loose):
            return _LACKS_CODES
        count = _append(table, composed[place], 1, loose, count)
    return _compose(table, loose, count, composed)


@inlined
def _write(code: int, out: np.ndarray, size: int) -> int:
    if code < 0x80 or code >> 8 == ESCAPED_BYTES >> 8:
        out[size] = code & 0xFF
        return size + 1
    length = 2 if code < 0x800 else 3 if code < 0x10000 else 4
    for place in range(length - 1, 0, -1):
        out[size + place] = 0x80 | code & 0x3F
        code >>= 6
    out[size] = (0xF00 >> length | code) & 0xFF
    return size + length


@inlined
def _separates(folding: Folding, byte: int) -> bool:
    return byte <= _SPACE and folding.separators >> byte & 1 != 0


@inlined
def _is_label(folding: Folding, data: np.ndarray, start: int, stop: int) -> bool:
    matched = 0
    while matched < folding.prefix_size <= stop - start and data[start + matched] == folding.label_prefix[matched]:
        matched += 1
    return matched == folding.prefix_size


@inlined
def _copy(data: np.ndarray, start: int, stop: int, out: np.ndarray, size: int) -> int:
    for place in range(np.uint64(stop - start)):
        out[np.uint64(size) + place] = data[np.uint64(start) + place]
    return size + stop - start


@inlined
def _cluster_end(table: Characters, data: np.ndarray, position: int, stop: int) -> int:
    while position < stop:
        code, after = character_at(data, position, stop)
        if not table.traits[np.uint64(code)] & CONTINUES:
            break
        position = after
    return position


@inlined
def _fold_text(
    folding: Folding, data: np.ndarray, start: int, stop: int, codes: np.ndarray, out: np.ndarray, size: int
) -> int:
    table, first, position = folding.characters, size, start
    joiners = -1  # Where those begin that end the output so far. They go unless more of the piece follows.
    while position < stop:
        byte = data[np.uint64(position)]
        plain = folding.ascii[byte]
        if plain and data[np.uint64(position + 1)] < 0x80 and joiners < 0:
            store_word(out, size, np.uint64(plain))
            size += int(np.int64(plain)) >> 24
            position += 1
            continue
        if _separates(folding, byte):
            size = _write(_SPACE if byte else 0, out, size if joiners < 0 else joiners)
            position, joiners = position + 1, -1
            continue
        if byte < 0x80 and (position == start or _separates(folding, data[position - 1])):
            end = token_end(data, position, stop, folding.separators)
            is_label = _is_label(folding, data, position, end)
            if is_label or (folding.has_end_token and is_end_token(data, position, end)):
                if not (is_label and folding.drops_labels):
                    size = _copy(data, position, end, out, size)
                position = end
                continue
        code, after = character_at(data, position, stop)
        end = _cluster_end(table, data, after, stop)
        if end == after and not table.traits[np.uint64(code)] & CHANGES:
            size = _copy(data, position, end, out, size)
            position, joiners = end, -1
            continue
        count = _fold_cluster(table, data, position, end, codes)
        if count < 0:
            return count
        position = end
        if size + 4 * count + _ASCII_GROWTH * (stop - position) + TEXT_PADDING > len(out):
            return _LACKS_BYTES
        for place in range(count):
            code = codes[1, place]
            if not FIRST_JOINER <= code <= LAST_JOINER:
                size = _write(code, out, joiners if code == 0 and joiners >= 0 else size)
                joiners = -1
            elif size > first and out[size - 1] > _SPACE:
                joiners = size if joiners < 0 else joiners
                size = _write(code, out, size)
    return size if joiners < 0 else joiners


@compiled
def _fold(folding: Folding, texts: Texts, codes: np.ndarray, out: np.ndarray, offsets: np.ndarray) -> int:
    """Returns the number of bytes, or which buffer is too small."""
    size = offsets[0] = 0
    for text in range(len(texts.starts)):
        start, stop = trimmed(texts, text, folding.keeps_byte_order_mark)
        if size + _ASCII_GROWTH * (stop - start) + TEXT_PADDING > len(out):
            return _LACKS_BYTES
        size = _fold_text(folding, texts.data, start, stop, codes, out, size)
        if size < 0:
            break
        offsets[text + 1] = size
    return size


class Folder(CompiledCutter):
    """A `Cutter`, for a label prefix that is ASCII and that no piece can start with."""

    def __init__(self, markup: Markup) -> None:
        super().__init__(_LONGEST_SINGLE_TEXT)
        self._folding = Folding.of(markup)
        self.on_gpu = GpuCutter("fold.cu", self._folding)

    def cut(self, texts: Texts) -> Texts:
        out = np.empty((_ASCII_GROWTH + 1) * (texts.span.stop - texts.span.start + TEXT_PADDING), np.uint8)
        codes, offsets = np.empty((2, _USUAL_CLUSTER), np.int32), np.empty(texts.size + 1, np.int64)
        while True:
            size = _fold(self._folding, texts, codes, out, offsets)
            if size == _LACKS_CODES:
                codes = np.empty((2, 8 * codes.shape[1]), np.int32)
            elif size == _LACKS_BYTES:
                out = np.empty(2 * len(out), np.uint8)
            else:
                return Texts(out[: size + TEXT_PADDING], offsets[:-1], offsets[1:])

    def _bound(self) -> BoundCall:
        texts = Texts.of([bytes(_LONGEST_SINGLE_TEXT)])
        out, codes = np.empty(_ASCII_GROWTH * len(texts.data), np.uint8), np.empty((2, _USUAL_CLUSTER), np.int32)
        call = bound(_fold, self._folding, texts, codes, out, np.empty(2, np.int64))
        return call, texts.data.data, texts.stops.data, out.data
