"""The steps from a text to its vector, stated once for every device and every way of asking.

    text ──tokenizer──▶ pieces ──reading──▶ features ──sum of their rows──▶ ──pooling──▶ vector

A device takes the steps one at a time, from bags that the host's reader has listed, or fused in one pass over the text.
"""

import functools
import os
from typing import NamedTuple

import numpy as np

from embedgpu.core.model_data import ModelData
from embedgpu.core.pooling import MEAN, Pooling
from embedgpu.core.symbols import END_TOKEN, Lookup, padded
from embedgpu.core.texts import bits_of
from embedgpu.core.tokenizer import Cutter, Markup
from embedgpu.system.threads import usable_threads

LONGEST_NGRAM = 64  # In words or in characters, for a device.
NGRAM_MULTIPLIER = 116049371
# What a query holds: no feature at all; only word n-grams or fastText's end of a line; a known word or a subword;
# a row that is not finite.
EMPTY, UNKNOWN, KNOWN, DAMAGED = range(4)
_LONG_WORD = 32  # In characters. It stands for the longest n-gram where a negative -maxn sets no limit.


class Reading(NamedTuple):
    """From a query's pieces to its features. `backends/cpu/reading.py` and `cuda_kernels/text.cu` follow it."""

    lookup: Lookup
    marks: np.ndarray  # fastText's word for the end of a line, and then the prefix of labels.
    prefix_size: int
    separators: int  # A bit for each byte up to the space.
    word_count: int
    first_bucket: int
    end_row: int  # These two rows do not make a text known.
    start_row: int
    ngrams: int
    minn: int
    maxn: int
    bucket: int
    bucket_places: np.ndarray  # As in `Dictionary`.
    pruned: bool
    intercept: int  # See `Settings.intercept_weight`.
    fasttext: bool  # A label is no feature. The word </s> has no subwords.
    ends_lines: bool  # That word is added to each text.
    unit_words: bool  # As in skipgram and cbow, a text is the mean of its words' unit vectors.
    in_pieces: bool  # Each of those words is the sum of its pieces, which NUL parts.
    literal: bool  # These two are as in `Spelling`.
    empty_tokens: bool


class Encoder:
    """What a model does to a text. Nothing here depends on a device."""

    def __init__(self, model: ModelData) -> None:
        self.model, self.dim = model, model.settings.dim
        self.tokenizer = model.dictionary.spelling.tokenizer
        self.pooling = Pooling.of(model.settings)
        # Of the vectors that a user gets. Scores are always those of `pooling`.
        self.output_pooling = MEAN if model.settings.cosine and not model.settings.unit_length else self.pooling

    @functools.cached_property
    def is_fusable(self) -> bool:
        """Whether a device can read the raw text. Otherwise the host's reader lists its features."""
        settings = self.model.settings
        if settings.use_weight or settings.normalize_text or settings.log_counts:
            return False
        return settings.maxn >= 0 and max(settings.maxn, settings.ngrams) <= LONGEST_NGRAM

    @functools.cached_property
    def has_weight_markers(self) -> bool:
        """Whether `__weight__` means anything in a text. Only the host's reader knows it."""
        return not (self.model.dictionary.spelling.literal or self.model.settings.traits.ends_lines)

    @property
    def sums_rows(self) -> bool:
        """Otherwise a text is the mean of its words' unit vectors, as in skipgram and cbow."""
        return not self.model.settings.traits.learns_words

    @property
    def subwords_per_byte(self) -> int:
        settings = self.model.settings
        longest = _LONG_WORD if settings.maxn < 0 else settings.maxn
        return max(0, longest - settings.minn + 1) if longest else 0

    @property
    def separators(self) -> bytes:
        """The bytes that end a word."""
        traits = self.model.settings.traits
        return b" \t\n\r" + (b"\v\f" if traits.ends_lines else b"") + (b"" if traits.learns_words else b"\0")

    @property
    def end_row(self) -> int:
        """The row of fastText's word for the end of a line, or -1."""
        return self.model.dictionary.end_row if self.model.settings.traits.ends_lines else -1

    @property
    def markup(self) -> Markup:
        traits = self.model.settings.traits
        return Markup(
            spaces=self.separators.replace(b"\0", b""),
            label_prefix=os.fsencode(self.model.settings.label),
            has_labels=not self.model.dictionary.spelling.literal,
            drops_labels=traits.learns_words,
            has_end_token=traits.is_classifier,
            keeps_byte_order_mark=traits.ends_lines,
        )

    @functools.cached_property
    def cutter(self) -> Cutter | None:
        return (
            self.tokenizer.cutter(self.markup, usable_threads(self.model.settings.thread)) if self.tokenizer else None
        )

    @property
    def host_cutter(self) -> Cutter | None:
        """The cutter, if no GPU can do its work."""
        return self.cutter if self.cutter and not self.cutter.on_gpu else None

    @functools.cached_property
    def reading(self) -> Reading:
        settings, dictionary, traits = self.model.settings, self.model.dictionary, self.model.settings.traits
        prefix = os.fsencode(settings.label)
        return Reading(
            lookup=dictionary.lookup,
            marks=padded(END_TOKEN + prefix),
            prefix_size=len(prefix),
            separators=bits_of(self.separators),
            word_count=dictionary.word_count,
            first_bucket=len(dictionary),
            end_row=self.end_row,
            start_row=dictionary.start_row,
            ngrams=1 if traits.learns_words or not settings.ngram_rows else settings.ngrams,
            minn=max(1, settings.minn),
            maxn=settings.maxn,
            bucket=settings.ngram_rows,
            bucket_places=dictionary.bucket_places,
            pruned=len(dictionary.bucket_places) > 0,
            intercept=settings.intercept_weight,
            fasttext=traits.ends_lines,
            ends_lines=traits.is_classifier,
            unit_words=traits.learns_words,
            in_pieces=traits.learns_words and self.tokenizer is not None,
            literal=dictionary.spelling.literal,
            empty_tokens=dictionary.spelling.empty_tokens and not traits.ends_lines,
        )
