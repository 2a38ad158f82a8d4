"""A model as safetensors: exact tables, the dictionary and all settings. Tables are used where they lie."""

import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from embedgpu.core.model_data import ModelData
from embedgpu.core.quantized import QuantizedTables
from embedgpu.core.tables import Regions, Tables
from embedgpu.formats import codes, contents, framing, matrices
from embedgpu.formats.binary import Cursor
from embedgpu.formats.contents import Contents, Damaged
from embedgpu.system.paths import FilePath

_KIND = "embedgpu"
GRAPH_KIND = "embedgpu_graph"
_KEPT = struct.Struct("<q")
_NAMES = "lhs", "rhs", "quantized", *codes.NAMES, *framing.DICTIONARY_TENSORS
_CHECKPOINT_NAMES = "squares", "best"
_MOST_HEADER_BYTES = 1200  # The entries and checksums of the tensors of one quantised table, or of all the rest.


def encode(
    model: ModelData, threads: int, more: Mapping[str, np.ndarray] = {}, descriptions: Mapping[str, Any] = {}
) -> Iterator[Any]:
    """`more` and `descriptions` are tensors and metadata to keep beside the model's."""
    if isinstance(model.tables, QuantizedTables):
        tables = codes.as_tensors(model.tables, model.dictionary)
    else:
        tables = dict(zip(("lhs", "rhs"), model.tables.values, strict=False))
    tensors = tables | framing.dictionary_tensors(model.dictionary) | dict(more)
    description = contents.describe(model.settings.stored(), model.dictionary, model.history, model.calibration)
    return framing.encode({_KIND: description, **descriptions}, tensors, threads)


def most_bytes_beside_rows(model: ModelData) -> int:
    """What its file will hold besides the rows and the words, once it is quantised."""
    dictionary, tokenizer = model.dictionary, model.dictionary.spelling.tokenizer
    description = contents.describe(model.settings.stored(), dictionary, model.history, model.calibration)
    starts = dictionary.symbols.starts
    labels = 2 * starts.itemsize * dictionary.label_count + int(starts[-1] - starts[dictionary.word_count])
    header = len(json.dumps(json.dumps(description))) + _MOST_HEADER_BYTES * (1 + model.tables.sides)
    return header + labels + (len(tokenizer.stored()) if tokenizer else 0)


def stored_settings(path: FilePath) -> dict[str, Any]:
    """Those in a file's header, or none if it is no model."""
    metadata = framing.read_metadata(path)
    return contents.parse_description(metadata[_KIND])[0] if _KIND in metadata else {}


def read(data: np.ndarray) -> Contents:
    framed = framing.Framed(data)
    if GRAPH_KIND in framed.metadata:
        raise Damaged("it is a graph. Open it with embedgpu.graph.Graph.load, or with the command `graph`")
    if _KIND not in framed.metadata:
        raise Damaged("it is a safetensors file, but not an embedgpu model")
    stored, spelling, history = contents.parse_description(framed.metadata[_KIND])
    settings = contents.checked_settings(stored)
    dictionary = framed.dictionary(spelling, settings)
    seal = framed.seal(_NAMES + _CHECKPOINT_NAMES)
    calibration = contents.parse_calibration(framed.metadata[_KIND], dictionary)
    if codes.are_in(framed):
        return Contents(stored, *codes.read(framed, dictionary, settings), history, seal, calibration)
    if "quantized" in framed.names and settings.traits.is_classifier:  # Version 1 keeps the end of a `.ftz`.
        cursor = Cursor(framed.tensor("quantized", np.uint8), 0)
        dictionary, tables = matrices.read(cursor, dictionary, settings, *cursor.unpack(_KEPT))
        return Contents(stored, dictionary, tables, history, seal, calibration)
    sides = [framed.tensor(name, np.float32, 2) for name in (["lhs"] if settings.share_emb else ["lhs", "rhs"])]
    regions = Regions.of(dictionary, settings)
    shape = sum(regions), settings.dim
    if any(side.shape != shape for side in sides):
        raise Damaged(f"its table does not have the {shape[0]} rows of {shape[1]} that its settings call for")
    if sides[-1].ctypes.data == sides[0].ctypes.data + (len(sides) - 1) * sides[0].nbytes:
        storage = np.lib.stride_tricks.as_strided(sides[0], (len(sides), *shape), (sides[0].nbytes, *sides[0].strides))
    else:  # Another program has written the file again, in its own order.
        storage = np.stack(sides)
    return Contents(stored, dictionary, Tables(storage, settings.dim, regions), history, seal, calibration)
