"""The short way for a single text: the CPU's own compiled functions, bound once to buffers that are used again."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from embedgpu.backends.base import Ranking
from embedgpu.backends.cpu.ranking import CpuScorer
from embedgpu.backends.cpu.reading import CpuReader
from embedgpu.backends.cpu.tree import CpuTreeScorer
from embedgpu.compiled.jit import bound
from embedgpu.core.tables import Side
from embedgpu.core.texts import DAMAGED, TEXT_PADDING, Texts
from embedgpu.prediction.batches import has_weight_markers
from embedgpu.prediction.encoder import DeviceEncoder, refuse_damage
from embedgpu.prediction.predictor import Predictor
from embedgpu.prediction.ranking import Found, Ranker, settle
from embedgpu.text.cells import encoded

LONGEST_TEXT = 1 << 16
_LISTINGS_KEPT = 8
_TEXT = (str, bytes)


def single_text(texts: Any, predictor: Predictor, device: str | None) -> bytes | None:
    """Its bytes, if it can take the short way."""
    text = texts[0] if type(texts) is list and len(texts) == 1 else texts
    if not isinstance(text, _TEXT) or len(text) > LONGEST_TEXT or not (reading := predictor.reading):
        return None
    if predictor.resolve(device).startswith("gpu") or (reading.literal and not reading.word_count):
        return None
    text = encoded(text)
    return None if len(text) > LONGEST_TEXT or (has_weight_markers(reading) and b"__weight__" in text) else text


class Shortcut:
    """It serves one thread at a time, and its results are valid until the next call."""

    def __init__(
        self, encoder: DeviceEncoder, side: Side = Side.LEFT, longest: int = LONGEST_TEXT, **rules: Any
    ) -> None:
        """`rules` are changes to the model's `Reading`."""
        reader, settings = encoder.reader(side, **rules), encoder.model.settings
        assert isinstance(reader, CpuReader)
        texts = Texts(np.zeros(longest + TEXT_PADDING, np.uint8), np.zeros(1, np.int64), np.zeros(1, np.int64))
        self.texts = texts  # It holds the latest text.
        self._bytes, self._stops = texts.data.data, texts.stops.data
        self._vector, self._contents = np.empty((1, settings.dim), np.float32), np.empty(1, np.uint8)
        self._embed = bound(*reader.call(texts, settings, reader.scratch(), self._vector, self._contents))

    def embed(self, text: bytes) -> np.ndarray:
        self._bytes[: len(text)], self._stops[0] = text, len(text)
        self._embed()
        return refuse_damage() if self._contents[0] == DAMAGED else self._vector


class RankingShortcut(Shortcut):
    def __init__(self, ranker: Ranker, longest: int = LONGEST_TEXT, **rules: Any) -> None:
        super().__init__(ranker.encoder, Side.LEFT, longest, **rules)
        self._bound = functools.lru_cache(_LISTINGS_KEPT)(
            functools.partial(_bind, ranker, self._vector, self._contents)
        )

    def rank(self, text: bytes, k: int, threshold: float) -> Found:
        score, is_sound, found = self._bound(k, threshold)
        self.embed(text)
        score()
        return found if is_sound() else refuse_damage()


def _bind(
    ranker: Ranker, vector: np.ndarray, contents: np.ndarray, k: int, threshold: float
) -> tuple[Callable[[], None], Callable[[], bool], Found]:
    assert isinstance(ranker.scorer, CpuScorer | CpuTreeScorer)
    listing = ranker.listing(k, threshold)
    out, known = Ranking.empty(1, listing.k, False), np.empty(1, bool)
    score = bound(*ranker.scorer.call(vector, listing, out))
    return score, bound(settle, contents, ranker.needed, out.top_scores, out.top_ids, known), Found(out, known)
