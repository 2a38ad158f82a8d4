"""A quantised model's tables as tensors, with the buckets that pruning kept."""

import itertools
from dataclasses import replace

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.dictionary import Dictionary, Pruning
from embedgpu.core.quantized import CODES, Codebook, Coded, CodedSide, Matrix, QuantizedTables
from embedgpu.core.tables import Regions
from embedgpu.formats.contents import Damaged
from embedgpu.formats.framing import Framed

_SIDES = "lhs", "rhs"
_PARTS = "rows", "codes", "centroids", "dsub", "length_codes", "lengths"
_PRUNING_NAMES = "kept_buckets", "kept_bits", "blank_row"
NAMES = *_PRUNING_NAMES, *map(".".join, itertools.product(_SIDES, CodedSide._fields, _PARTS))


def matrix_bytes(rows: int, dim: int, run: int) -> int:
    """With lengths, and with centroids of half precision. A `run` of 0 stands for plain rows."""
    if not run:
        return 4 * rows * dim
    return rows * (-(-dim // run) + 1) + 2 * CODES * dim + 4 * CODES


def most_pruning_bytes(buckets: int, kept: np.ndarray) -> np.ndarray:
    """For each number of `kept` buckets."""
    return np.minimum(4 * kept, -(-buckets // 8))


def _pruning_tensors(pruning: Pruning) -> dict[str, np.ndarray]:
    """A list of the buckets, or a bit for each if that is shorter and can tell their order."""
    tensors = {"blank_row": np.array([pruning.has_blank_row], np.uint8)}
    if 32 * len(pruning.kept) <= pruning.buckets or (np.diff(pruning.kept) <= 0).any():
        return tensors | {"kept_buckets": pruning.kept}
    is_kept = np.zeros(pruning.buckets, bool)
    is_kept[pruning.kept] = True
    return tensors | {"kept_bits": np.packbits(is_kept)}


def _matrix_tensors(matrix: Matrix) -> dict[str, np.ndarray]:
    if not isinstance(matrix, Coded):
        return {"rows": matrix}
    codes, centroids, run = matrix.values
    with np.errstate(over="ignore"):
        halves = centroids.astype(np.float16)
    tensors = {"codes": codes, "dsub": np.array([run], np.int64)}
    tensors["centroids"] = halves if np.array_equal(halves, centroids) else centroids
    if matrix.lengths:
        tensors |= {"length_codes": matrix.lengths.codes, "lengths": matrix.lengths.centroids}
    return tensors


def as_tensors(tables: QuantizedTables, dictionary: Dictionary) -> dict[str, np.ndarray]:
    tensors = _pruning_tensors(dictionary.pruning) if dictionary.pruning else {}
    for side_name, side in zip(_SIDES, tables.coded_sides, strict=False):
        for name, matrix in side._asdict().items():
            if matrix is not None:
                tensors |= {f"{side_name}.{name}.{part}": array for part, array in _matrix_tensors(matrix).items()}
    return tensors


def are_in(framed: Framed) -> bool:
    return any(name in NAMES for name in framed.names)


def _shaped(framed: Framed, name: str, dtype: type, *shape: int) -> np.ndarray:
    """A copy, since a mapped file may change after it was verified."""
    tensor = framed.tensor(name, dtype, len(shape))
    if tensor.shape != shape:
        raise Damaged(f"its tensor {name} does not have the shape {shape} that its settings call for")
    return tensor.copy()


def _read_pruning(framed: Framed, buckets: int) -> Pruning | None:
    if not any(name in framed.names for name in _PRUNING_NAMES):
        return None
    if "kept_bits" in framed.names:
        kept = np.flatnonzero(np.unpackbits(_shaped(framed, "kept_bits", np.uint8, -(-buckets // 8))))
    else:
        kept = framed.tensor("kept_buckets", np.int32)
    if not ((kept >= 0) & (kept < buckets)).all():
        raise Damaged("its list of kept buckets is damaged")
    return Pruning(kept.astype(np.int32), buckets, has_blank_row=bool(_shaped(framed, "blank_row", np.uint8, 1)[0]))


def _read_matrix(framed: Framed, name: str, rows: int, dim: int) -> Matrix:
    if f"{name}.rows" in framed.names:
        return _shaped(framed, f"{name}.rows", np.float32, rows, dim)
    run = int(_shaped(framed, f"{name}.dsub", np.int64, 1)[0])
    if not 0 < run <= dim:
        raise Damaged("the header of a quantised matrix is damaged")
    precision = np.float16 if framed.has_dtype(f"{name}.centroids", np.float16) else np.float32
    centroids = _shaped(framed, f"{name}.centroids", precision, dim, CODES).astype(np.float32)
    values = Codebook(_shaped(framed, f"{name}.codes", np.uint8, rows, -(-dim // run)), centroids, run)
    if f"{name}.lengths" not in framed.names and f"{name}.length_codes" not in framed.names:
        return Coded(values, None)
    length_codes = _shaped(framed, f"{name}.length_codes", np.uint8, rows, 1)
    return Coded(values, Codebook(length_codes, _shaped(framed, f"{name}.lengths", np.float32, 1, CODES), 1))


def read(framed: Framed, dictionary: Dictionary, settings: Settings) -> tuple[Dictionary, QuantizedTables]:
    if settings.traits.learns_words:
        raise Damaged("it is quantised, which a model of word vectors cannot be")
    dictionary = replace(dictionary, pruning=_read_pruning(framed, settings.ngram_rows))
    regions, dim, sides = Regions.of(dictionary, settings), settings.dim, []
    for side in _SIDES[: 1 if settings.share_emb else 2]:
        features = None
        if side == "lhs" or any(name.startswith("rhs.features.") for name in framed.names):
            features = _read_matrix(framed, f"{side}.features", regions.words + regions.buckets, dim)
        sides.append(CodedSide(features, _read_matrix(framed, f"{side}.labels", regions.labels, dim)))
    if settings.traits.is_classifier and settings.tokenizer == "space" and not isinstance(sides[0].features, Coded):
        raise Damaged("its words' rows are not quantised, as fastText's format needs them")
    return dictionary, QuantizedTables(sides, dim, regions)
