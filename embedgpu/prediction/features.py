"""A text's features, listed by name in plain Python.

These are the encoder's steps, one after the other. They need no compiler, they say where each row came from, and the
fused readers are tested against them.
"""

import codecs
import math
import os
import re
from collections import Counter
from typing import NamedTuple

from embedgpu.core.encoder import NGRAM_MULTIPLIER, Encoder
from embedgpu.core.subwords import hash_of, named_ngrams
from embedgpu.core.symbols import END_TOKEN
from embedgpu.text.cutting import WordByWord
from embedgpu.text.huggingface import HuggingFace
from embedgpu.text.scan import LARGEST_QUERY_WEIGHT, WEIGHT_MARKER

_NUMBER = re.compile(rb"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|(?:inf|nan|infinity)$)", re.IGNORECASE)
_INTERCEPT = b"(the intercept)"
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


class Feature(NamedTuple):
    name: bytes  # The token or the word n-gram that it stands for. A character n-gram has its token's name.
    row: int
    weight: float = 1.0


class _Token(NamedTuple):
    name: bytes
    weight: float
    hashed: bytes  # What stands for it in word n-grams.
    is_marker: bool = False


def _normalized(name: bytes) -> bytes:
    is_number = name.isascii() and name.lower() == name.upper()
    return name.translate(_ZEROS) if is_number else name.lower()


class FeatureLister:
    """For any model but skipgram and cbow, whose texts are no sums of rows."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._markup = encoder, encoder.markup
        self._settings, self._dictionary = encoder.model.settings, encoder.model.dictionary
        tokenizer = encoder.tokenizer
        self._text_cutter = tokenizer.plain_cutter(self._markup) if isinstance(tokenizer, HuggingFace) else None
        self._cutter = WordByWord(tokenizer, self._markup) if tokenizer and not self._text_cutter else None
        self._to_spaces = bytes.maketrans(encoder.separators, b" " * len(encoder.separators))
        symbols = self._dictionary.symbols.as_list()
        if self._dictionary.spelling.literal:
            symbols = symbols[: self._dictionary.word_count]
        self._rows = {symbol: row for row, symbol in enumerate(symbols)}

    def _words(self, text: bytes) -> list[bytes]:
        if self._text_cutter:
            text = self._text_cutter.cut_one(text)
        if not self._markup.keeps_byte_order_mark:
            text = text.removeprefix(codecs.BOM_UTF8)
        words = text.rstrip(b"\r\n").translate(self._to_spaces).split(b" ")
        if self._markup.has_end_token:
            end = words.index(END_TOKEN) if self._markup.has_labels and END_TOKEN in words else None
            return [*filter(None, words[:end]), END_TOKEN]
        return words if self._dictionary.spelling.empty_tokens else list(filter(None, words))

    def _tokens(self, word: bytes) -> list[_Token]:
        """The word itself, or its pieces."""
        settings, name, weight = self._settings, word, 1.0
        if self._encoder.has_weight_markers and WEIGHT_MARKER in word:
            return [_Token(word, weight, word, is_marker=True)]
        if settings.use_weight:
            stem, separator, rest = word.partition(os.fsencode(settings.weight_sep)[:1])
            number = _NUMBER.match(rest)
            value = float(number[0]) if number else 0.0
            if separator and abs(value) < LARGEST_QUERY_WEIGHT:
                name, weight = stem, value
        if settings.normalize_text:
            name = _normalized(name)
        if self._cutter:
            pieces = self._cutter.spelled([name])[0][:-1].split(b"\0")
            return [_Token(piece, weight, piece) for piece in pieces if piece]
        return [_Token(name, weight, word)]

    def _is_label(self, token: _Token, row: int) -> bool:
        if self._settings.traits.ends_lines and row >= 0:
            return row >= self._dictionary.word_count
        return self._markup.has_labels and token.hashed.startswith(self._markup.label_prefix)

    def _word_ngrams(self, words: list[_Token]) -> list[Feature]:
        settings, places, features = self._settings, self._dictionary.bucket_places, []
        # A word's hash is a signed number of 32 bits.
        hashes = [(hash_of(word.hashed) ^ 1 << 31) - (1 << 31) for word in words]
        for first, state in enumerate(hashes):
            for last in range(first + 1, min(first + settings.ngrams, len(words))):
                state = (state * NGRAM_MULTIPLIER + hashes[last]) % 2**64
                place = int(places[state % settings.bucket]) - 1 if len(places) else state % settings.bucket
                if place >= 0:
                    name = b" ".join([word.name for word in words[first : last + 1]])
                    features.append(Feature(name, len(self._dictionary) + place))
        return features

    def _intercept(self, features: list[Feature]) -> list[Feature]:
        dictionary, places = self._dictionary, self._dictionary.bucket_places
        place = int(places[0]) - 1 if len(places) else 0
        has_label = any(dictionary.word_count <= feature.row < len(dictionary) for feature in features)
        if not features or has_label or place < 0:
            return []
        return [Feature(_INTERCEPT, len(dictionary) + place)] * self._settings.intercept_weight

    def features(self, text: bytes) -> list[Feature]:
        settings, dictionary = self._settings, self._dictionary
        features, words = [], []
        for token in [token for word in self._words(text) for token in self._tokens(word)]:
            row = -1 if token.is_marker else self._rows.get(token.name, -1)
            is_label = self._is_label(token, row)
            if row >= 0 and not (is_label and settings.traits.ends_lines):
                features.append(Feature(token.name, row, token.weight))
            if is_label:
                continue
            words.append(token)
            # With a negative -maxn, only unknown words have character n-grams.
            if not token.is_marker and row < (dictionary.word_count if settings.maxn > 0 else 0):
                ngrams = named_ngrams(token.name, settings, dictionary)
                features += [Feature(token.name, row, token.weight) for _, row in ngrams]
        if settings.ngrams > 1 and settings.ngram_rows:
            features += self._word_ngrams(words)
        if settings.intercept_weight:
            features += self._intercept(features)
        if not settings.log_counts:
            return features
        counts = Counter(feature.row for feature in features)
        return [
            Feature(name, row, weight * (1 + math.log(counts[row])) / counts[row]) for name, row, weight in features
        ]
