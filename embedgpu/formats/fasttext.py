"""fastText's `.bin` and `.ftz`. Nothing follows its last matrix, since gensim refuses a file that goes on."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from embedgpu.config.fasttext import as_fasttext_uses, implied_settings
from embedgpu.config.objectives import OBJECTIVES
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.model_data import ModelData
from embedgpu.formats import contents, matrices
from embedgpu.formats.binary import Cursor, packed_entries
from embedgpu.formats.contents import Contents, Damaged

MAGIC = struct.pack("<i", 793712314)
_VERSION = 12
_VERSION_WITHOUT_SUBWORD_CLASSIFIERS = 11
_INTEGERS = (
    "dim",
    "ws",
    "epoch",
    "min_count",
    "neg_search_limit",
    "ngrams",
    "loss",
    "objective",
    "bucket",
    "minn",
    "maxn",
)
_HEADER = struct.Struct("<i12id")  # The version, those integers, lrUpdateRate and t.
_SIZES = struct.Struct("<iiiqq")  # Symbols, words, labels, tokens, and the buckets left by pruning or -1.
HEADER_BYTES = len(MAGIC) + _HEADER.size + _SIZES.size
_NUMBERED = {"loss": (None, "hs", "ns", "softmax", "ova"), "objective": (None, "cbow", "skipgram", "supervised")}
_USUAL_RATE_UPDATE = 100


def encode(model: ModelData, threads: int) -> Iterator[Any]:
    dictionary, stored = model.dictionary, model.settings.stored() | {"bucket": model.settings.ngram_rows}
    integers = (_NUMBERED[name].index(stored[name]) if name in _NUMBERED else stored[name] for name in _INTEGERS)
    yield MAGIC + _HEADER.pack(_VERSION, *integers, _USUAL_RATE_UPDATE, stored["t"])
    sizes = len(dictionary), dictionary.word_count, dictionary.label_count, dictionary.token_count
    yield _SIZES.pack(*sizes, matrices.count_kept(dictionary))
    yield packed_entries(dictionary)
    yield from matrices.encode(model, threads)


def _read_settings(cursor: Cursor) -> dict[str, Any]:
    version, *integers, _, threshold = cursor.unpack(_HEADER)
    if version > _VERSION:
        raise Damaged(f"it has fastText's format version {version}, and only those up to {_VERSION} are known")
    stored: dict[str, Any] = dict(zip(_INTEGERS, integers, strict=True))
    for name, choices in _NUMBERED.items():
        if not 0 < stored[name] < len(choices):
            raise Damaged("its header is damaged")
        stored[name] = choices[stored[name]]
    if version == _VERSION_WITHOUT_SUBWORD_CLASSIFIERS and OBJECTIVES[stored["objective"]].is_classifier:
        stored["maxn"] = 0
    if stored["bucket"] <= 0:  # gensim marks a model without character n-grams so.
        stored["maxn"] = 0
    stored |= {"t": threshold, "ws": max(1, stored["ws"])}
    fixed = {"file_format": "fastText", "tokenizer": "space", "share_emb": True, "use_weight": False}
    return as_fasttext_uses(implied_settings(stored["objective"]) | stored | fixed)


def read(data: np.ndarray) -> Contents:
    stored = _read_settings(cursor := Cursor(data, len(MAGIC)))
    settings = contents.checked_settings(stored)
    size, words, labels, token_count, kept = cursor.unpack(_SIZES)
    if min(words, labels) < 0 or not 0 < size == words + labels:
        raise Damaged("its header is damaged")
    symbols, counts, types = cursor.entries(size)
    if not np.array_equal(types, np.arange(size) >= words):
        raise Damaged("its dictionary is damaged")
    dictionary, tables = matrices.read(cursor, Dictionary(symbols, counts, words, token_count), settings, kept)
    return Contents(stored, dictionary, tables, [])
