"""The short way for a few texts: the CPU's compiled functions, bound once to buffers that are used again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from embedgpu.backends.base import Ranking
from embedgpu.backends.cpu.piece_reading import UNREAD, PieceReader
from embedgpu.backends.cpu.ranking import CpuScorer
from embedgpu.backends.cpu.reading import CpuReader
from embedgpu.backends.cpu.tree import CpuTreeScorer
from embedgpu.compiled.jit import bound
from embedgpu.core.encoder import DAMAGED
from embedgpu.core.tables import Side
from embedgpu.core.texts import TEXT_PADDING, Texts
from embedgpu.prediction.alphabet import Alphabet, find_familiar
from embedgpu.prediction.encoder import DeviceEncoder, refuse_damage
from embedgpu.prediction.ranking import Found, Ranker, settle

R = TypeVar("R")
MOST_TEXTS, MOST_BYTES = 64, 1 << 16  # More are worth the start of a pipeline.
_ROOM = 4 * MOST_BYTES  # Texts grow as they are cut. Longer ones get a buffer that is not kept.
_MOST_KEPT_PLACES = 1 << 18  # In the listings of all the calls that stay bound.
_PLACES_PER_CALL = 1 << 10  # What a call's other buffers count as.
_Key = tuple[int, int | None, float]  # The number of texts, and for a listing k and the threshold.


@dataclass(slots=True)
class _Call:
    """The steps for one number of texts and one kind of listing, and where they leave their results."""

    embed: Callable[[], None]
    vectors: np.ndarray
    contents: bytearray
    score: Any = None
    settle: Any = None
    are_familiar: Any = None
    found: Any = None


class _Shortcut:
    """It serves one thread at a time."""

    def __init__(self, owner: "Shortcuts", room: int, of_pieces: PieceReader | None = None) -> None:
        """With `of_pieces`, it takes texts that are not cut."""
        self._owner, self._reader = owner, of_pieces or owner.reader
        self._scratch: Any = of_pieces.scratch(room) if of_pieces else owner.reader.scratch()
        self._data, self._offsets = np.zeros(room + TEXT_PADDING, np.uint8), np.zeros(2 * MOST_TEXTS + 1, np.int64)
        self._bytes, self._stops = self._data.data, self._offsets[1:].data
        self._calls: dict[_Key, _Call] = {}
        self._kept_places = 0

    def _bind(self, count: int, k: int | None, threshold: float) -> _Call:
        encoder, ranker, alphabet = self._owner.encoder, self._owner.ranker, self._owner.alphabet
        texts = Texts(self._data, self._offsets[:count], self._offsets[1 : count + 1])
        vectors, contents = np.empty((count, encoder.dim), np.float32), bytearray(count)
        as_array = np.frombuffer(contents, np.uint8)
        pooling = encoder.output_pooling if k is None else encoder.pooling
        embed = bound(*self._reader.call(texts, pooling, self._scratch, vectors, as_array))
        if ranker is None or k is None:
            return _Call(embed, vectors, contents)
        assert isinstance(ranker.scorer, CpuScorer | CpuTreeScorer)
        uncut = texts  # The alphabet is about the texts as they came. They follow any that were cut.
        if encoder.cutter:
            uncut = Texts(self._data, self._offsets[count : 2 * count], self._offsets[count + 1 : 2 * count + 1])
        top_k = ranker.listing(k, threshold)
        out, known = Ranking.empty(count, top_k.k, has_answers=False), np.empty(count, bool)
        self._kept_places += out.top_ids.size + _PLACES_PER_CALL
        if self._kept_places > _MOST_KEPT_PLACES:
            self._calls, self._kept_places = {}, out.top_ids.size
        return _Call(
            embed,
            vectors,
            contents,
            score=bound(*ranker.scorer.call(vectors, top_k, out)),
            settle=bound(settle, as_array, ranker.needed, out.top_scores, out.top_ids, known),
            are_familiar=alphabet and bound(find_familiar, alphabet.kinds, uncut, np.empty(count, bool)),
            found=Found(out, known),
        )

    def embed(self, texts: list[bytes], key: _Key) -> _Call:
        call = self._calls.get(key)
        if call is None:
            call = self._bind(*key)
            self._calls[key] = call
        if len(texts) == 1:  # It saves a twentieth of a call.
            self._stops[0] = stop = len(texts[0])
            self._bytes[:stop] = texts[0]
        else:
            start = 0
            for number, text in enumerate(texts):
                self._stops[number] = stop = start + len(text)
                self._bytes[start:stop] = text
                start = stop
        call.embed()
        return call


class Shortcuts:
    """Any number of threads may ask at once, each about at most `MOST_TEXTS` texts of `size` bytes in all."""

    def __init__(
        self, encoder: DeviceEncoder, side: Side = Side.LEFT, ranker: Ranker | None = None,
        alphabet: Alphabet | None = None, **rules: Any,
    ) -> None:  # fmt: skip
        """`rules` are changes to the model's `Reading`."""
        self.encoder, self.ranker, self.alphabet = encoder, ranker, alphabet
        self._cutter: Any = encoder.cutter
        reader = encoder.reader(side, **rules)
        assert isinstance(reader, CpuReader)
        self.reader = reader
        self._idle: list[_Shortcut] = []
        self._idle_of_pieces: list[_Shortcut] = []

    def _cut(self, texts: list[bytes]) -> tuple[list[bytes], int]:
        texts = list(map(self._cutter.cut_one, texts))
        return texts, sum(map(len, texts))

    def _take(self, size: int) -> _Shortcut:
        try:
            return self._idle.pop() if size <= _ROOM else _Shortcut(self, size)
        except IndexError:
            return _Shortcut(self, _ROOM)

    def _embed_pieces(self, texts: list[bytes]) -> np.ndarray | None:
        """None if one of them needs the usual reader."""
        try:
            shortcut = self._idle_of_pieces.pop()
        except IndexError:
            shortcut = _Shortcut(self, MOST_BYTES, self.reader.of_pieces)
        call = shortcut.embed(texts, (len(texts), None, 0))
        vectors = None if UNREAD in call.contents else call.vectors.copy()
        self._idle_of_pieces.append(shortcut)
        return vectors

    def embed(self, texts: list[bytes], size: int) -> np.ndarray:
        vectors = self._embed_pieces(texts) if self.reader.of_pieces else None
        if vectors is not None:
            return vectors
        if self._cutter:
            texts, size = self._cut(texts)
        shortcut = self._take(size)
        call = shortcut.embed(texts, (len(texts), None, 0))
        if DAMAGED in call.contents:
            refuse_damage()
        vectors = call.vectors.copy()
        if size <= _ROOM:
            self._idle.append(shortcut)
        return vectors

    def rank(self, texts: list[bytes], size: int, k: int, threshold: float, finish: Callable[[Found], R]) -> R:
        """What `finish` is given is valid only until it returns."""
        spelled = texts
        if self._cutter:
            spelled, cut_size = self._cut(texts)
            if self.alphabet:
                spelled += texts
            size += cut_size
        shortcut = self._take(size)
        call = shortcut.embed(spelled, (len(texts), k, threshold))
        call.score()
        if not call.settle():
            refuse_damage()
        if self.alphabet and not call.are_familiar():
            call.found.forget(self.alphabet.foreign(Texts.of(texts)))
        result = finish(call.found)
        if size <= _ROOM:
            self._idle.append(shortcut)
        return result
