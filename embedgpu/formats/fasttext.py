"""fastText's `.bin` and `.ftz`. A classifier's ends with our trailer.

A word model's has none, since gensim refuses a file that goes on after its last matrix. It loads no classifiers.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from embedgpu.config.fasttext import Options, as_fasttext_uses, implied_settings
from embedgpu.config.objectives import OBJECTIVES
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.history import Epoch
from embedgpu.core.model_data import ModelData
from embedgpu.core.quantized import QuantizedTables
from embedgpu.formats import contents, matrices, trailer
from embedgpu.formats.binary import Cursor, packed_entries
from embedgpu.formats.contents import Contents, Damaged

MAGIC = struct.pack("<i", 793712314)
_VERSION = 12
_VERSION_WITHOUT_SUBWORD_CLASSIFIERS = 11
_INTEGERS = (
    "dim", "ws", "epoch", "min_count", "neg_search_limit", "ngrams", "loss", "objective", "bucket", "minn", "maxn",
)  # fmt: skip
_HEADER = struct.Struct("<i12id")  # The version, those integers, lrUpdateRate and t.
_SIZES = struct.Struct("<iiiqq")  # Symbols, words, labels, tokens, and the buckets left by pruning or -1.
HEADER_BYTES = len(MAGIC) + _HEADER.size + _SIZES.size
_NUMBERED = {"loss": (None, "hs", "ns", "softmax", "ova"), "objective": (None, "cbow", "skipgram", "supervised")}
_USUAL_RATE_UPDATE = 100
# The flags that the header lacks. It has a -bucket only for a model with n-grams.
_IN_TRAILER = "label", "min_count_label", "bucket", "lr", "seed", "deterministic"


def _description(model: ModelData, history: Sequence[Epoch]) -> dict[str, Any]:
    stored = model.settings.stored()
    return contents.describe({name: stored[name] for name in _IN_TRAILER}, model.dictionary, history, model.calibration)


def ftz_trailer_bytes(model: ModelData) -> int:
    return trailer.size_of(_description(model, []))


def encode(model: ModelData, threads: int) -> Iterator[Any]:
    """A quantised model is meant to be small, and keeps no history.

    One from a file without a trailer is written back as it was. A checksum would vouch for bytes that nothing verified.
    """
    parts = _as_fasttext_writes(matrices.without_list_if_smaller(model), threads)
    has_nothing_to_add = (
        model.origin.is_bare_fasttext and model.settings.label == Options.label and not model.calibration
    )
    if has_nothing_to_add or not model.settings.traits.is_classifier:
        return parts
    history = [] if isinstance(model.tables, QuantizedTables) else model.history
    return trailer.appended(parts, _description(model, history), threads)


def aligned_byte(file_size: int) -> int:
    """A byte that is aligned in memory if the floats of the input matrix are.

    After that matrix come only the header of the other, and a whole number of floats.
    """
    return file_size - matrices.matrix_bytes(0, 0)


def _as_fasttext_writes(model: ModelData, threads: int) -> Iterator[Any]:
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
        raise Damaged(f"it has fastText's format version {version}, which is later than {_VERSION}. Upgrade embedgpu")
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
    cursor = Cursor(data, len(MAGIC))
    stored = _read_settings(cursor)
    settings = contents.checked_settings(stored)
    size, words, labels, token_count, kept = cursor.unpack(_SIZES)
    symbols, counts, types = cursor.entries(size, words, labels)
    if not np.array_equal(types, np.arange(size) >= words):
        raise Damaged("its dictionary is damaged")
    dictionary, tables = matrices.read(cursor, Dictionary(symbols, counts, words, token_count), settings, kept)
    bare = Contents(stored, dictionary, tables, [])
    if not trailer.is_at(data, cursor.position):  # Like fastText, it ignores what another program has added.
        if cursor.remaining and not data[cursor.position :].any():
            raise Damaged("its end is filled with zeros, as after an unfinished copy or download")
        return bare
    ours = trailer.read(data, cursor.position, bare)
    if ours.stored.keys() != set(_IN_TRAILER) or (settings.ngram_rows and ours.stored["bucket"] != settings.bucket):
        raise Damaged("its stored settings are damaged")
    contents.checked_settings(stored | ours.stored)
    return ours._replace(stored=stored | ours.stored)
