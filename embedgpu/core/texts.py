"""Raw texts, and the rules by which a device turns them into a model's rows without the host's reader."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.intrinsics import equal_bytes, load_word, trailing_zeros
from embedgpu.compiled.jit import compiled, inlined
from embedgpu.core.lists import offsets_of
from embedgpu.core.model_data import ModelData
from embedgpu.core.symbols import END_TOKEN, Lookup, padded

TEXT_PADDING = 64  # Line ends are searched so many bytes at a time.
LONGEST_NGRAM = 64  # In words or in characters, for a device.
NGRAM_MULTIPLIER = 116049371
# What a query holds: no feature at all; only word n-grams or fastText's end of a line; a known word or a subword;
# a row that is not finite.
EMPTY, UNKNOWN, KNOWN, DAMAGED = range(4)
_LF, _CR, _SPACE = b"\n\r "
Allocate = Callable[[int], np.ndarray]


class Texts(NamedTuple):
    """Text i is data[starts[i]:stops[i]], and they stand in order. `TEXT_PADDING` spare bytes follow the last."""

    data: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def between(cls, content: bytes | np.ndarray, offsets: np.ndarray, allocate: Allocate) -> "Texts":
        """A copy of texts that stand end to end."""
        first, size = int(offsets[0]), int(offsets[-1] - offsets[0])
        data, offsets = allocate(size + TEXT_PADDING), offsets.astype(np.int64) - first
        data[:size] = np.frombuffer(content, np.uint8, size, first)
        return cls(data, offsets[:-1], offsets[1:])

    @classmethod
    def of(cls, texts: Sequence[bytes], allocate: Allocate) -> "Texts":
        return cls.between(b"".join(texts), offsets_of(np.fromiter(map(len, texts), np.int64, len(texts))), allocate)

    @classmethod
    def of_lines(cls, data: np.ndarray, drops_cr: bool = False, drops_mark: bool = False) -> "Texts":
        """Lines that each end in LF, and then padding. They can lose a CR before it, and a byte order mark."""
        size = len(data) - TEXT_PADDING
        count = size // 64 + 1  # A guess, which saves a pass to count them.
        while True:
            lines = cls(data, np.empty(count, np.int64), np.empty(count, np.int64))
            if (count := _split(lines, size, drops_cr, drops_mark)) <= lines.size:
                return lines.take(slice(count))

    @property
    def size(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    @property
    def span(self) -> slice:
        """The part of `data` that holds them."""
        return slice(int(self.starts[0]), int(self.stops[-1])) if self.size else slice(0, 0)

    def take(self, which: slice | np.ndarray) -> "Texts":
        return Texts(self.data, self.starts[which], self.stops[which])

    def as_lines(self) -> np.ndarray:
        """For the host's reader. A line end within a text becomes a space."""
        out = np.empty(self.span.stop - self.span.start + self.size, np.uint8)
        return out[: _write_lines(self, out)]

    def as_list(self) -> list[bytes]:
        data = self.data.data
        return [bytes(data[start:stop]) for start, stop in zip(self.starts.tolist(), self.stops.tolist(), strict=True)]


@inlined
def _after_mark(data: np.ndarray, start: int, stop: int) -> int:
    return start + 3 if stop - start >= 3 and load_word(data, start) & np.uint64(0xFFFFFF) == 0xBFBBEF else start


@compiled
def _split(out: Texts, size: int, drops_cr: bool, drops_mark: bool) -> int:
    """Returns the number of lines, even if `out` has no room for all."""
    data, count, start = out.data, 0, 0
    for block in range(0, size, 64):
        ends = equal_bytes(data, block, _LF)
        while ends and block + trailing_zeros(ends) < size:
            end = block + trailing_zeros(ends)
            ends &= ends - np.uint64(1)
            if count < len(out.starts):
                out.starts[count] = _after_mark(data, start, end) if drops_mark else start
                out.stops[count] = end - int(drops_cr and end > start and data[end - 1] == _CR)
            count, start = count + 1, end + 1
    return count


@inlined
def trimmed(texts: Texts, text: int, fasttext: bool) -> tuple[int, int]:
    """Without the line ends that close it. fastText takes a byte order mark for letters, and other models drop it."""
    data, start, stop = texts.data, texts.starts[text], texts.stops[text]
    while stop > start and (data[stop - 1] == _LF or data[stop - 1] == _CR):
        stop -= 1
    return start if fasttext else _after_mark(data, start, stop), stop


@compiled
def _write_lines(texts: Texts, out: np.ndarray) -> int:
    size = 0
    for text in range(len(texts.starts)):
        start, stop = trimmed(texts, text, True)
        source, target = texts.data[start:stop], out[size:]
        for i in range(np.uint64(stop - start)):
            target[i] = _SPACE if source[i] == _LF or source[i] == _CR else source[i]
        target[stop - start] = _LF
        size += stop - start + 1
    return size


class Reading(NamedTuple):
    """How a model reads a query. `backends/cpu/reading.py` and `cuda_kernels/text.cu` both follow it."""

    lookup: Lookup
    marks: np.ndarray  # fastText's word for the end of a line, and then the prefix of labels.
    prefix_size: int
    separators: int  # A bit for each byte up to the space.
    word_count: int
    first_bucket: int
    end_row: int
    ngrams: int
    minn: int
    maxn: int
    bucket: int
    bucket_places: np.ndarray  # As in `Dictionary`.
    pruned: bool
    fasttext: bool  # A label is no feature. The word </s> has no subwords.
    ends_lines: bool  # That word is added to each text.
    unit_words: bool  # As in skipgram and cbow, a text is the mean of its words' unit vectors.
    literal: bool  # These two are as in `Spelling`.
    empty_tokens: bool

    @classmethod
    def of(cls, model: ModelData) -> "Reading | None":
        """None if the model's text needs the host's reader."""
        settings, dictionary, traits = model.settings, model.dictionary, model.settings.traits
        spelling, prefix = dictionary.spelling, os.fsencode(settings.label)
        if spelling.tokenizer or settings.use_weight or settings.normalize_text or settings.log_counts:
            return None
        if settings.maxn < 0 or max(settings.maxn, settings.ngrams) > LONGEST_NGRAM:
            return None
        separators = b" \t\n\r" + b"\v\f" * traits.ends_lines + b"\0" * (not traits.learns_words)
        return cls(
            lookup=dictionary.lookup,
            marks=padded(END_TOKEN + prefix),
            prefix_size=len(prefix),
            separators=sum(1 << byte for byte in separators),
            word_count=dictionary.word_count,
            first_bucket=len(dictionary),
            end_row=dictionary.end_row if traits.ends_lines else -1,
            ngrams=1 if traits.learns_words or not settings.ngram_rows else settings.ngrams,
            minn=max(1, settings.minn),
            maxn=settings.maxn,
            bucket=settings.ngram_rows,
            bucket_places=dictionary.bucket_places,
            pruned=len(dictionary.bucket_places) > 0,
            fasttext=traits.ends_lines,
            ends_lines=traits.is_classifier,
            unit_words=traits.learns_words,
            literal=spelling.literal,
            empty_tokens=spelling.empty_tokens and not traits.ends_lines,
        )
