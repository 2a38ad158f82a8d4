"""StarSpace's binary model, followed by the settings that it does not store."""

import os
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from embedgpu.config.objectives import Tool
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.model_data import ModelData
from embedgpu.core.tables import Regions, Side, Tables, empty_storage
from embedgpu.formats import contents, rows, trailer
from embedgpu.formats.binary import Cursor, packed_entries
from embedgpu.formats.contents import Contents, Damaged

MAGIC = b"STARSPACE-2018-2\0"
_INTEGERS = (
    "dim", "epoch", "min_count", "min_count_label", "max_neg_samples", "neg_search_limit", "ngrams", "bucket",
    "train_mode",
)  # fmt: skip
_FIXED_PART = struct.Struct("<9i??c")
_LENGTH = struct.Struct("<Q")
_SIZES = struct.Struct("<iiiiq")  # batchSize, symbols, words, labels, tokens.
_LONGEST_NAME = 16
_OPEN, _CLOSE, _COMMA = b"(),"


def encode(model: ModelData, threads: int) -> Iterator[Any]:
    description = contents.describe(model.settings.stored(), model.dictionary, model.history, model.calibration)
    return trailer.appended(_as_starspace_writes(model, threads), description, threads)


def _as_starspace_writes(model: ModelData, threads: int) -> Iterator[Any]:
    settings, dictionary = model.settings, model.dictionary
    integers = (getattr(settings, name) for name in _INTEGERS)
    yield MAGIC + _FIXED_PART.pack(*integers, settings.share_emb, settings.use_weight, os.fsencode(settings.weight_sep))
    for name in (settings.file_format, settings.similarity):
        yield _LENGTH.pack(len(name)) + name.encode()
    yield _SIZES.pack(
        settings.batch_size, len(dictionary), dictionary.word_count, dictionary.label_count, dictionary.token_count
    )
    yield packed_entries(dictionary)
    for side in [Side.LEFT] if settings.share_emb else Side:
        table = model.tables.of_side(side).table
        yield b"[%d,%d](" % (len(table), settings.dim)
        yield from rows.format_bracketed_rows(table, settings.dim, threads)
        yield b")"


class _Reader(Cursor):
    def __init__(self, data: np.ndarray, threads: int) -> None:
        super().__init__(data, len(MAGIC))
        self.threads = threads

    def name(self) -> str:
        (length,) = self.unpack(_LENGTH)
        if length > _LONGEST_NAME:
            raise Damaged("its header is damaged")
        return self.take(length, "its header").tobytes().decode(errors="replace")

    def tables(self, sides: int, height: int, dim: int) -> np.ndarray:
        opening = b"[%d,%d](" % (height, dim)
        if not re.match(rb"\[\d+,\d+\]\(", self.peek(32)) and self.remaining >= len(opening):
            raise Damaged("its dictionary is damaged")
        if self.peek(len(opening)) != opening[: self.remaining]:
            raise Damaged(f"its table does not have the {height} rows of {dim} that its header calls for")
        closings = rows.find_all(self.data, self.position, _CLOSE, self.threads)
        if 2 * sides * height * dim > self.remaining or len(closings) < sides * (height + 1):
            raise Damaged("it is cut short in its table")
        storage = empty_storage(sides, height, dim)
        for table, ends in zip(storage, closings[: sides * (height + 1)].reshape(sides, -1), strict=True):
            stops, starts = ends[:-1], np.concatenate([[self.position + len(opening) + 1], ends[:-2] + 3])
            framed = self.peek(len(opening)) == opening and (starts < stops).all() and ends[-1] == ends[-2] + 1
            if not (framed and (self.data[starts - 1] == _OPEN).all() and (self.data[stops[:-1] + 1] == _COMMA).all()):
                raise Damaged("its table is damaged")
            fault = rows.parse_rows(self.data, starts, stops, table, self.threads, commas=True)
            if fault:
                raise Damaged(f"row {fault.row} of its table does not hold {dim} finite numbers")
            self.position = int(ends[-1]) + 1
        return storage


def read(data: np.ndarray, threads: int) -> Contents:
    reader = _Reader(data, threads)
    *integers, share_emb, use_weight, weight_sep = reader.unpack(_FIXED_PART)
    stored: dict[str, Any] = dict(zip(_INTEGERS, integers, strict=True))
    stored |= {"share_emb": share_emb, "use_weight": use_weight, "weight_sep": os.fsdecode(weight_sep)}
    stored |= {"file_format": reader.name(), "similarity": reader.name()}
    stored["batch_size"], size, word_count, label_count, token_count = reader.unpack(_SIZES)
    # StarSpace accepts these, and they mean what 0, 0 and 1 do.
    for name, least in (("min_count", 0), ("min_count_label", 0), ("ngrams", 1)):
        stored[name] = max(least, stored[name])
    stored |= {"minn": 0, "maxn": 0, "tokenizer": "space"}
    settings = contents.checked_settings(stored)
    symbols, counts, types = reader.entries(size, word_count, label_count)
    if types.max() > 1 or types.sum() != label_count:
        raise Damaged("its dictionary is damaged")
    storage = reader.tables(1 if share_emb else 2, size + settings.ngram_rows, settings.dim)
    symbols, counts = contents.words_first(symbols, counts, types == 1, storage)
    spelling = contents.starspace_spelling(symbols, empty_tokens=True)
    dictionary = Dictionary(symbols, counts, word_count, token_count, spelling)
    bare = Contents(stored, dictionary, Tables(storage, settings.dim, Regions.of(dictionary, settings)), [])
    if not (trailer.is_at(data, reader.position) or reader.peek(reader.remaining).strip()):
        return bare
    ours = trailer.read(data, reader.position, bare)
    if contents.checked_settings(ours.stored | stored).traits.tool is not Tool.STARSPACE:
        raise Damaged("its stored settings are damaged")
    return ours._replace(stored=ours.stored | stored)
