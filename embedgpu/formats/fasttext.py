"""fastText's unquantised `.bin`. Nothing follows its last matrix, since gensim refuses a file that goes on."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from embedgpu.config.fasttext import as_fasttext_uses, implied_settings
from embedgpu.config.objectives import OBJECTIVES
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.model_data import ModelData
from embedgpu.core.tables import RegionName, Regions, Tables, TablesInPlace
from embedgpu.formats import contents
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
_MATRIX = struct.Struct("<?qq")  # Whether it is quantised, rows, columns.
_NUMBERED = {"loss": (None, "hs", "ns", "softmax", "ova"), "objective": (None, "cbow", "skipgram", "supervised")}
_USUAL_RATE_UPDATE = 100


def _matrix(tables: Tables, threads: int, *names: RegionName) -> Iterator[Any]:
    yield _MATRIX.pack(False, sum(getattr(tables.regions, name) for name in names), tables.dim)
    for name in names:
        yield from (rows.data.cast("B") for rows in tables.stretches(name, threads))


def encode(model: ModelData, threads: int) -> Iterator[Any]:
    dictionary, stored = model.dictionary, model.settings.stored() | {"bucket": model.settings.ngram_rows}
    integers = (_NUMBERED[name].index(stored[name]) if name in _NUMBERED else stored[name] for name in _INTEGERS)
    yield MAGIC + _HEADER.pack(_VERSION, *integers, _USUAL_RATE_UPDATE, stored["t"])
    yield _SIZES.pack(len(dictionary), dictionary.word_count, dictionary.label_count, dictionary.token_count, -1)
    yield packed_entries(dictionary)
    yield from _matrix(model.tables, threads, "words", "buckets")
    yield from _matrix(model.tables, threads, "outputs" if model.settings.traits.learns_words else "labels")


def _read_matrix(cursor: Cursor, needed: int, dim: int) -> np.ndarray:
    """Like fastText, it asks only for the rows that queries can reach."""
    _, rows, columns = cursor.unpack(_MATRIX)
    if rows < needed or (rows and columns != dim):
        raise Damaged(f"a matrix does not have the {needed} rows of {dim} that its header calls for")
    if cursor.remaining < 4 * rows * dim:
        raise Damaged("it is cut short in a matrix")
    cursor.position += 4 * rows * dim
    return cursor.data[cursor.position - 4 * rows * dim : cursor.position].view("<f4").reshape(rows, dim)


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
    size, words, labels, token_count, pruned = cursor.unpack(_SIZES)
    if min(words, labels) < 0 or not 0 < size == words + labels:
        raise Damaged("its header is damaged")
    symbols, counts, types = cursor.entries(size)
    if pruned >= 0 or cursor.peek(1) == b"\1":
        raise Damaged("it is quantised, which is left out. Give the unquantised .bin that it was made from")
    if not np.array_equal(types, np.arange(size) >= words):
        raise Damaged("its dictionary is damaged")
    inputs = _read_matrix(cursor, words + settings.ngram_rows, settings.dim)
    outputs = _read_matrix(cursor, 0 if settings.traits.learns_words else labels, settings.dim)
    dictionary = Dictionary(symbols, counts, words, token_count)
    regions = Regions.of(dictionary, settings)

    def filled_up(rows: np.ndarray, count: int) -> np.ndarray:
        """gensim leaves the outputs out, and a word model has no rows for its labels."""
        return rows[:count] if len(rows) >= count else np.pad(rows, ((0, count - len(rows)), (0, 0)))

    label_rows = filled_up(outputs[:0] if settings.traits.learns_words else outputs, labels)
    tables = TablesInPlace(inputs[: words + regions.buckets], label_rows, filled_up(outputs, regions.outputs), regions)
    return Contents(stored, dictionary, tables, [])
