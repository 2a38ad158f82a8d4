"""From raw texts to vectors for a static model, whose only features are WordPiece's pieces.

The pieces are never spelled out and looked up again, and one that a text repeats is read from the table once.
"""

from typing import Any, NamedTuple

import numpy as np

from embedgpu.backends.cpu.rows import ZERO
from embedgpu.compiled.jit import compiled, inlined
from embedgpu.compiled.simd import LANES, load, load_some, splat, store, total
from embedgpu.core.encoder import DAMAGED, EMPTY, KNOWN, Reading
from embedgpu.core.pooling import SMALLEST_NORM, Pooling
from embedgpu.core.symbols import gather_strings
from embedgpu.core.tables import aligned_zeros, row_stride
from embedgpu.core.texts import Texts, after_characters
from embedgpu.text.wordpiece import Room, WordPieceCutter, list_pieces
from embedgpu.text.wordpiece_tables import Cutting

UNREAD = DAMAGED + 1  # As what a text holds: a label, or something that only the library can cut.


class _Pieces(NamedTuple):
    rows: np.ndarray  # int32, by id: its row, or -1.
    max_characters: int
    max_pieces: int


class _Scratch(NamedTuple):
    room: Room
    counts: np.ndarray  # int32, by id. All are 0 between two texts.
    sums: np.ndarray  # float32: a text's, and then a weight for each distinct piece.


@inlined
def _gather(pieces: _Pieces, scratch: _Scratch, count: int, stride: int) -> tuple[int, int]:
    """Turn a text's ids into its distinct rows, with their counts as weights. Returns their number and their sum."""
    ids, counts, distinct, rows, features = scratch.room.ids, scratch.counts, np.uint64(0), np.uint64(0), 0
    for place in range(np.uint64(count)):  # Without a branch: the next one overwrites one that is a repeat.
        piece = ids[distinct] = np.uint32(ids[place])
        distinct += np.uint64(counts[piece] == 0)
        counts[piece] += 1
    for place in range(distinct):
        piece = np.uint32(ids[place])
        if pieces.rows[piece] >= 0:
            ids[rows], scratch.sums[np.uint64(stride) + rows] = pieces.rows[piece], counts[piece]
            rows, features = rows + np.uint64(1), features + counts[piece]
        counts[piece] = 0
    return int(np.int64(rows)), features


@inlined
def _sum_rows(table: np.ndarray, dim: int, rows: np.ndarray, count: int, sums: np.ndarray, stride: int) -> None:
    pitch, column, weights = table.shape[1], 0, sums[stride:]
    while column + 4 * LANES <= dim:
        s0 = s1 = s2 = s3 = splat(ZERO)
        for i in range(np.uint64(count)):
            row, weight = rows[i] * pitch + column, splat(weights[i])
            s0, s1 = s0 + weight * load(table, row), s1 + weight * load(table, row + LANES)
            s2, s3 = s2 + weight * load(table, row + 2 * LANES), s3 + weight * load(table, row + 3 * LANES)
        for part in (s0, s1, s2, s3):
            store(sums, column, part)
            column += LANES
    while column < dim:
        part = splat(ZERO)
        for i in range(np.uint64(count)):
            part += splat(weights[i]) * load_some(table, rows[i] * pitch + column, dim - column)
        store(sums, column, part)
        column += LANES


@compiled
def embed_pieces(
    texts: Texts, cutting: Cutting, pieces: _Pieces, table: np.ndarray, scratch: _Scratch, pooling: Pooling,
    out: np.ndarray, contents: np.ndarray,
) -> None:  # fmt: skip
    dim, sums = out.shape[1], scratch.sums
    stride = -(-dim // LANES) * LANES
    for text in range(len(out)):
        stop = after_characters(texts.data, texts.starts[text], texts.stops[text], pieces.max_characters)
        count = list_pieces(cutting, texts.data, texts.starts[text], stop, scratch.room)
        rows, features = _gather(pieces, scratch, max(0, min(count, pieces.max_pieces)), stride)
        _sum_rows(table, dim, scratch.room.ids, rows, sums, stride)
        squares = splat(ZERO)
        for column in range(0, dim, LANES):
            squares += load(sums, column) * load(sums, column)
        length, vector = np.sqrt(total(squares)), out[text]
        divisor = max(length, SMALLEST_NORM) if pooling.cosine else float(max(features, 1)) ** pooling.length_power
        for column in range(dim):
            vector[column] = sums[column] / np.float32(divisor)
        # The usual reader decides whether a length that is not finite means damage.
        contents[text] = UNREAD if count < 0 or not np.isfinite(length) else KNOWN if features else EMPTY


class PieceReader:
    """It has the `scratch` and the `call` of `CpuReader`, but takes texts that are not cut."""

    def __init__(self, table: np.ndarray, reading: Reading, dim: int, cutter: WordPieceCutter) -> None:
        data, starts = cutter.cutting.names  # Each ends in a space.
        rows = reading.lookup.find(gather_strings(data, starts[:-1], starts[1:] - 1).keyed())
        rows[rows >= reading.word_count] = -1
        self._table, self._dim, self._cutter = table, dim, cutter
        self._pieces = _Pieces(rows, cutter.max_characters, cutter.max_pieces)
        self._idle: list[_Scratch] = []

    def scratch(self, longest_text: int) -> _Scratch:
        try:
            scratch = self._idle.pop()
        except IndexError:
            pieces = len(self._pieces.rows)
            sums = aligned_zeros(row_stride(self._dim) + pieces)
            return _Scratch(self._cutter.room(longest_text), np.zeros(pieces, np.int32), sums)
        return scratch._replace(room=self._cutter.room(longest_text, scratch.room))

    def call(
        self, texts: Texts, pooling: Pooling, scratch: _Scratch, out: np.ndarray, contents: np.ndarray
    ) -> tuple[Any, ...]:
        return embed_pieces, texts, self._cutter.cutting, self._pieces, self._table, scratch, pooling, out, contents

    def embed(self, texts: Texts, pooling: Pooling) -> tuple[np.ndarray, np.ndarray]:
        out, contents = np.empty((texts.size, self._dim), np.float32), np.empty(texts.size, np.uint8)
        scratch = self.scratch(texts.lengths.max(initial=0))
        function, *arguments = self.call(texts, pooling, scratch, out, contents)
        function(*arguments)
        self._idle.append(scratch)
        return out, contents
