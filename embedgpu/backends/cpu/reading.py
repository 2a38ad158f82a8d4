"""From raw texts to vectors, in one pass and without listing their features. `cuda_kernels/text.cu` is the twin.

Tokens are taken a group at a time, and rows are summed a list at a time, so that their cache misses overlap. A word
with character n-grams has dozens of rows, so each thread keeps the sums of the words that it met last.
"""

from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.base import Vectors
from embedgpu.backends.cpu.piece_reading import UNREAD, PieceReader
from embedgpu.backends.cpu.rows import ZERO, dot, prefetch_row, scale_row
from embedgpu.compiled.intrinsics import multiply_high, prefetch
from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.compiled.simd import LANES, load, load_some, splat, store, total
from embedgpu.core.encoder import DAMAGED, EMPTY, KNOWN, LONGEST_NGRAM, NGRAM_MULTIPLIER, UNKNOWN, Reading
from embedgpu.core.pooling import Pooling, normalize
from embedgpu.core.subwords import list_ngrams, place_of
from embedgpu.core.symbols import END_TOKEN_SIZE, find_symbol, is_end_token, key_of, prefetch_symbol, token_hash
from embedgpu.core.tables import Rows, aligned_zeros, row_stride
from embedgpu.core.texts import Texts, token_end, trimmed
from embedgpu.core.tokenizer import Cutter
from embedgpu.text.wordpiece import WordPieceCutter

_TOKENS_PER_GROUP = 32
_ROWS_PER_LIST = 128
_REMEMBERED_BYTES, _MOST_REMEMBERED = 1 << 25, 1 << 16
_SCATTER = np.uint64(0x9E3779B97F4A7C15)
_NUL_ALONE = 1  # As separators.
# Of a token: it makes its text known; it takes part in word n-grams; it is a label with a row.
_IS_KNOWN, _IS_HASHED, _IS_LABEL = 1, 2, 4


class _Scratch(NamedTuple):
    tokens: np.ndarray  # int64 (group, 3): start, stop and key.
    hashes: np.ndarray  # uint64: a ring of the latest tokens' hashes.
    rows: np.ndarray  # int32 (2, room): the text's and the word's rows that wait to be summed.
    words: np.ndarray  # int64 (remembered, 3): key, number of features, and flags.
    sums: np.ndarray  # float32 (remembered + 1, padded dim). The last is the text's.

    @classmethod
    def empty(cls, reading: Reading, dim: int) -> "_Scratch":
        stride = row_stride(dim)
        room = max(1, min(_MOST_REMEMBERED, _REMEMBERED_BYTES // (4 * stride)))
        remembered = room if reading.maxn or reading.unit_words else 0
        return cls(
            tokens=np.empty((_TOKENS_PER_GROUP, 3), np.int64),
            hashes=np.empty(LONGEST_NGRAM, np.uint64),
            rows=np.empty((2, _ROWS_PER_LIST + LONGEST_NGRAM + 2), np.int32),
            words=np.zeros((remembered, 3), np.int64),
            sums=aligned_zeros(remembered + 1, stride),
        )


@helper
def _add_rows(table: np.ndarray, dim: int, rows: np.ndarray, count: int, sums: np.ndarray, target: int) -> None:
    pitch, column = table.shape[1], 0
    while column + 4 * LANES <= dim:
        s0 = s1 = s2 = s3 = splat(ZERO)
        for i in range(np.uint64(count)):
            row = rows[i] * pitch + column
            s0, s1 = s0 + load(table, row), s1 + load(table, row + LANES)
            s2, s3 = s2 + load(table, row + 2 * LANES), s3 + load(table, row + 3 * LANES)
        for part in (s0, s1, s2, s3):
            store(sums, target + column, load(sums, target + column) + part)
            column += LANES
    while column < dim:
        part = splat(ZERO)
        for i in range(np.uint64(count)):
            part += load_some(table, rows[i] * pitch + column, dim - column)
        store(sums, target + column, load(sums, target + column) + part)
        column += LANES


@inlined
def _list_row(table: np.ndarray, dim: int, rows: np.ndarray, count: int, row: int) -> int:
    rows[np.uint64(count)] = row
    prefetch_row(table, row * table.shape[1], dim)
    prefetch(table, row * table.shape[1] + dim - 1)
    return count + 1


@inlined
def _look_up(reading: Reading, key: np.uint64, data: np.ndarray, start: int, stop: int) -> tuple[int, bool]:
    """The token's own row or -1, and whether it counts as a word in n-grams."""
    row = find_symbol(reading.lookup, key, data, start, stop)
    if reading.unit_words:
        # fastText's table has no rows for labels, so a label's id leads to one of the first buckets.
        bucket = row - reading.word_count
        return row if bucket < 0 else reading.first_bucket + bucket if bucket < reading.bucket else -1, True
    if reading.literal:
        return row if row < reading.word_count else -1, True
    if reading.fasttext and row >= 0:
        return (row, True) if row < reading.word_count else (-1, False)
    matched = 0
    while (
        matched < reading.prefix_size <= stop - start
        and data[start + matched] == reading.marks[END_TOKEN_SIZE + matched]
    ):
        matched += 1
    return row, matched < reading.prefix_size


@inlined
def _flags(reading: Reading, row: int, is_word: bool) -> int:
    is_known = row >= 0 and row != reading.end_row and row != reading.start_row
    return _IS_KNOWN * int(is_known) + _IS_HASHED * int(is_word) + _IS_LABEL * int(row >= reading.word_count)


@inlined
def _place_of(scratch: _Scratch, key: np.uint64) -> int:
    return int(np.int64(multiply_high((key ^ key >> np.uint64(32)) * _SCATTER, np.uint64(len(scratch.words)))))


@helper
def _remember(
    reading: Reading, table: np.ndarray, dim: int, key: np.uint64, data: np.ndarray, start: int, stop: int,
    scratch: _Scratch, place: int,
) -> None:  # fmt: skip
    """Sum a token's own row and those of its character n-grams."""
    sums, rows, stride = scratch.sums, scratch.rows[1], scratch.sums.shape[1]
    for column in range(0, stride, LANES):
        store(sums, place * stride + column, splat(ZERO))
    flags = features = count = 0
    while start <= stop:
        end = token_end(data, start, stop, _NUL_ALONE) if reading.in_pieces else stop
        if end > start or not reading.in_pieces:
            row, is_word = _look_up(reading, key_of(data, start, end), data, start, end)
            flags |= _flags(reading, row, is_word)
            if row >= 0:
                count = _list_row(table, dim, rows, count, row)
            has_subwords = not is_end_token(data, start, end) if reading.fasttext else row < reading.word_count
            for first in range(end - start + 2):
                if count >= _ROWS_PER_LIST:
                    _add_rows(table, dim, rows, count, sums, place * stride)
                    features, count = features + count, 0
                if not (reading.maxn and is_word and has_subwords):
                    break
                listed = list_ngrams(
                    data, start, end, first, reading.minn, reading.maxn, reading.bucket, reading.bucket_places, rows,
                    count,
                )  # fmt: skip
                while count < listed:
                    count = _list_row(table, dim, rows, count, reading.first_bucket + rows[count])
                    flags |= _IS_KNOWN
        start = end + 1
    _add_rows(table, dim, rows, count, sums, place * stride)
    features += count
    if reading.unit_words:
        square = dot(sums, place * stride, place * stride, stride)
        features, flags = (1, flags) if square != 0 else (0, 0)
        scale_row(sums, place * stride, stride, np.float32(1) / np.sqrt(square) if features else ZERO)
    scratch.words[place, 0], scratch.words[place, 1], scratch.words[place, 2] = np.int64(key), features, flags


@inlined
def _next_group(reading: Reading, data: np.ndarray, position: int, stop: int, scratch: _Scratch) -> tuple[int, int]:
    """List some tokens. Returns their number and where to go on, which is beyond `stop` once the text has ended."""
    count, stride = 0, scratch.sums.shape[1]
    while count < _TOKENS_PER_GROUP and position <= stop:
        end = token_end(data, position, stop, reading.separators)
        if reading.ends_lines and not reading.literal and is_end_token(data, position, end):
            return count, stop + 1
        if end > position or reading.empty_tokens:
            key = key_of(data, position, end)
            scratch.tokens[count, 0], scratch.tokens[count, 1], scratch.tokens[count, 2] = position, end, np.int64(key)
            count += 1
            if len(scratch.words):
                prefetch(scratch.words, 3 * _place_of(scratch, key))
                prefetch(scratch.sums, stride * _place_of(scratch, key))
            else:
                prefetch_symbol(reading.lookup, key)
        position = end + 1
    return count, position


@inlined
def _add_intercept(reading: Reading, table: np.ndarray, dim: int, sums: np.ndarray, target: int) -> int:
    """Returns the number of features that it counts as."""
    place = place_of(0, reading.bucket_places)
    if place < 0:
        return 0
    row, weight = (reading.first_bucket + place) * table.shape[1], splat(np.float32(reading.intercept))
    for column in range(0, dim, LANES):
        store(
            sums, target + column, load(sums, target + column) + weight * load_some(table, row + column, dim - column)
        )
    return reading.intercept


@inlined
def _sum_text(
    reading: Reading, table: np.ndarray, dim: int, data: np.ndarray, position: int, stop: int, scratch: _Scratch
) -> tuple[int, bool]:
    """Leaves the sum in the scratch space. Returns the number of features, and whether any is known."""
    sums, rows, stride, hashes = scratch.sums, scratch.rows[0], scratch.sums.shape[1], scratch.hashes
    target, features, count, hashed, all_flags, lacks_end = len(scratch.words) * stride, 0, 0, 0, 0, reading.ends_lines
    for column in range(0, stride, LANES):
        store(sums, target + column, splat(ZERO))
    while position <= stop or lacks_end:
        if position > stop:  # The word that ends a line is read from a text of its own.
            data, tokens, lacks_end = reading.marks, 1, False
            scratch.tokens[0, 0], scratch.tokens[0, 1] = 0, END_TOKEN_SIZE
            scratch.tokens[0, 2] = np.int64(key_of(data, 0, END_TOKEN_SIZE))
        else:
            tokens, position = _next_group(reading, data, position, stop, scratch)
        for token in range(np.uint64(tokens)):
            start, end, key = scratch.tokens[token, 0], scratch.tokens[token, 1], np.uint64(scratch.tokens[token, 2])
            if len(scratch.words):
                place = _place_of(scratch, key)
                if scratch.words[place, 0] != np.int64(key):
                    _remember(reading, table, dim, key, data, start, end, scratch, place)
                for column in range(0, stride, LANES):
                    store(sums, target + column, load(sums, target + column) + load(sums, place * stride + column))
                features, flags = features + scratch.words[place, 1], scratch.words[place, 2]
            else:
                row, is_word = _look_up(reading, key, data, start, end)
                flags = _flags(reading, row, is_word)
                if row >= 0:
                    count = _list_row(table, dim, rows, count, row)
            all_flags |= flags
            if reading.ngrams > 1 and flags & _IS_HASHED:
                state = hashes[hashed % LONGEST_NGRAM] = np.uint64(token_hash(data, start, end))
                power = np.uint64(1)
                for back in range(1, min(reading.ngrams, hashed + 1)):  # The n-grams that end here.
                    power *= np.uint64(NGRAM_MULTIPLIER)
                    state += power * hashes[(hashed - back) % LONGEST_NGRAM]
                    bucket = place_of(int(np.int64(state % np.uint64(reading.bucket))), reading.bucket_places)
                    if bucket >= 0:
                        count = _list_row(table, dim, rows, count, reading.first_bucket + bucket)
                        all_flags |= _IS_KNOWN * int(reading.maxn > 0)  # With subwords, it may be a word's own.
                hashed += 1
            if count >= _ROWS_PER_LIST:
                _add_rows(table, dim, rows, count, sums, target)
                features, count = features + count, 0
    _add_rows(table, dim, rows, count, sums, target)
    features += count
    if reading.intercept and features and not all_flags & _IS_LABEL:
        features += _add_intercept(reading, table, dim, sums, target)
    return features, all_flags & _IS_KNOWN != 0


@compiled
def embed_texts(
    texts: Texts, reading: Reading, table: np.ndarray, scratch: _Scratch, pooling: Pooling,
    out: np.ndarray, contents: np.ndarray,
) -> None:  # fmt: skip
    dim, text_sum = out.shape[1], scratch.sums[len(scratch.words)]
    for text in range(len(out)):
        start, stop = trimmed(texts, text, reading.fasttext)
        features, is_known = _sum_text(reading, table, dim, texts.data, start, stop, scratch)
        vector, faults = out[text], splat(ZERO)
        for column in range(0, dim, LANES):
            faults += load(text_sum, column) * splat(ZERO)
        for column in range(dim):
            vector[column] = text_sum[column]
        normalize(vector, features, pooling)
        contents[text] = DAMAGED if total(faults) != 0 else KNOWN if is_known else UNKNOWN if features else EMPTY


class CpuReader:
    def __init__(self, rows: Rows, reading: Reading, dim: int, cutter: Cutter | None) -> None:
        # Labels lie apart only in fastText's file, and there they are no features.
        self._reading = reading._replace(first_bucket=reading.first_bucket - len(rows.apart))
        self._table, self._dim, self._cutter = rows.table, dim, cutter
        self._idle: list[_Scratch] = []
        self.of_pieces = None  # A shorter way for most texts, if the model has one.
        if isinstance(cutter, WordPieceCutter) and not (reading.bucket or reading.fasttext):
            self.of_pieces = PieceReader(rows.table, reading, dim, cutter)

    def scratch(self) -> _Scratch:
        try:
            return self._idle.pop()
        except IndexError:
            return _Scratch.empty(self._reading, self._dim)

    def call(
        self, texts: Texts, pooling: Pooling, scratch: _Scratch, out: np.ndarray, contents: np.ndarray
    ) -> tuple[Any, ...]:
        """The compiled function that fills `out` and `contents`, and its arguments. The texts are cut already."""
        return embed_texts, texts, self._reading, self._table, scratch, pooling, out, contents

    def embed(
        self, texts: Texts, pooling: Pooling, padded: bool = True, is_cut: bool = False
    ) -> tuple[Vectors, np.ndarray]:
        if self.of_pieces and not is_cut:
            out, contents = self.of_pieces.embed(texts, pooling)
            unread = np.flatnonzero(contents == UNREAD)
            if len(unread):
                out[unread], contents[unread] = self._embed(texts.take(unread), pooling, is_cut=False)
        else:
            out, contents = self._embed(texts, pooling, is_cut=is_cut)
        return Vectors(out, self._dim), contents

    def _embed(self, texts: Texts, pooling: Pooling, *, is_cut: bool) -> tuple[np.ndarray, np.ndarray]:
        if self._cutter and not is_cut:
            texts = self._cutter.cut(texts)
        out, contents = np.empty((texts.size, self._dim), np.float32), np.empty(texts.size, np.uint8)
        scratch = self.scratch()
        function, *arguments = self.call(texts, pooling, scratch, out, contents)
        function(*arguments)
        self._idle.append(scratch)
        return out, contents
