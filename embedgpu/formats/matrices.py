"""The end of a fastText file: the buckets that pruning kept, and its two matrices, plain or quantised."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.dictionary import Dictionary, Pruning
from embedgpu.core.model_data import ModelData
from embedgpu.core.quantized import CODES, Codebook, Coded, CodedSide, QuantizedTables
from embedgpu.core.tables import RegionName, Regions, Tables, TablesInPlace
from embedgpu.formats.binary import Cursor
from embedgpu.formats.contents import Damaged

_PLAIN = struct.Struct("<?qq")  # Whether it is quantised, rows, columns.
_CODED = struct.Struct("<??qqi")  # The same with, second, whether it has lengths, and last the number of codes.
_CENTROIDS = struct.Struct("<iiii")  # Columns, runs, the columns in a run, and those in the last.
KEPT_BUCKET_BYTES = 8


def matrix_bytes(rows: int, columns: int, run: int = 0, has_lengths: bool = False) -> int:
    """Without a `run`, it is not quantised."""
    if not run:
        return _PLAIN.size + 4 * rows * columns
    lengths = rows + _CENTROIDS.size + 4 * CODES if has_lengths else 0
    return _CODED.size + rows * -(-columns // run) + _CENTROIDS.size + 4 * CODES * columns + lengths


def count_kept(dictionary: Dictionary) -> int:
    """The length of the list of buckets, or -1 if there is none."""
    pruning = dictionary.pruning
    if not pruning:
        return -1
    return pruning.buckets if pruning.has_blank_row else len(pruning.kept)


def without_list_if_smaller(model: ModelData) -> ModelData:
    """Every bucket of a model with a blank row is listed. Short codes take less room if that row is repeated."""
    pruning, tables = model.dictionary.pruning, model.tables
    if not (pruning and pruning.has_blank_row and isinstance(tables, QuantizedTables)):
        return model
    features, labels = tables.coded_sides[0]
    assert isinstance(features, Coded)
    row_bytes = sum(book.codes.shape[1] for book in features if book)
    if row_bytes * (pruning.buckets - pruning.rows) > KEPT_BUCKET_BYTES * pruning.buckets:
        return model
    words = tables.regions.words
    side = CodedSide(features.take(np.append(np.arange(words), words + pruning.places - 1)), labels)
    whole = QuantizedTables([side], tables.dim, tables.regions._replace(buckets=pruning.buckets))
    return replace(model, dictionary=replace(model.dictionary, pruning=None), tables=whole)


def _plain(tables: Tables, threads: int, *names: RegionName) -> Iterator[Any]:
    yield _PLAIN.pack(False, sum(getattr(tables.regions, name) for name in names), tables.dim)
    for name in names:
        yield from (rows.data.cast("B") for rows in tables.stretches(name, threads))


def _coded(matrix: Coded | np.ndarray) -> Iterator[Any]:
    if not isinstance(matrix, Coded):
        yield _PLAIN.pack(False, *matrix.shape) + matrix.tobytes()
        return
    yield _CODED.pack(True, bool(matrix.lengths), *matrix.shape, matrix.values.codes.size)
    for codes, centroids, run in filter(None, matrix):
        runs = np.split(centroids, range(run, len(centroids), run))
        yield codes.ravel().data
        yield _CENTROIDS.pack(len(centroids), len(runs), run, len(runs[-1])) + b"".join(it.T.tobytes() for it in runs)


def encode(model: ModelData, threads: int) -> Iterator[Any]:
    pruning, tables = model.dictionary.pruning, model.tables
    if pruning:
        listed = np.arange(pruning.buckets) if pruning.has_blank_row else pruning.kept
        yield np.stack([listed, pruning.places[listed] - 1], axis=1).astype("<i4").tobytes()
    if isinstance(tables, QuantizedTables):
        features, labels = tables.coded_sides[0]
        assert isinstance(features, Coded)
        yield from (*_coded(features), *_coded(labels))
    else:
        yield from _plain(tables, threads, "words", "buckets")
        yield from _plain(tables, threads, "outputs" if model.settings.traits.learns_words else "labels")


def _take(cursor: Cursor, dtype: str, rows: int, columns: int) -> np.ndarray:
    return cursor.take(np.dtype(dtype).itemsize * rows * columns, "a matrix").view(dtype).reshape(rows, columns)


def _require_shape(rows: int, columns: int, needed: int, dim: int) -> None:
    """Like fastText, it asks only for the rows that queries can reach."""
    if rows < needed or (rows and columns != dim):
        raise Damaged(f"a matrix does not have the {needed} rows of {dim} that its header calls for")


def _read_plain(cursor: Cursor, needed: int, dim: int) -> np.ndarray:
    _, rows, columns = cursor.unpack(_PLAIN)
    _require_shape(rows, columns, needed, dim)
    return _take(cursor, "<f4", rows, dim)


def _read_codebook(cursor: Cursor, rows: int, dim: int, size: int) -> Codebook:
    codes = _take(cursor, "u1", 1, max(0, size))
    columns, runs, run, last = cursor.unpack(_CENTROIDS)
    if not (columns == dim == (runs - 1) * run + last and 0 < last <= run and size == rows * runs):
        raise Damaged("the header of a quantised matrix is damaged")
    centroids = [_take(cursor, "<f4", CODES, width).T for width in [run] * (runs - 1) + [last]]
    return Codebook(codes.reshape(rows, runs).copy(), np.ascontiguousarray(np.concatenate(centroids)), run)


def _read_coded(cursor: Cursor, needed: int, dim: int) -> Coded:
    _, has_lengths, rows, columns, size = cursor.unpack(_CODED)
    _require_shape(rows, columns, needed, dim)
    if cursor.remaining < 4 * CODES * dim:
        raise Damaged("it is cut short in a matrix")
    values = _read_codebook(cursor, rows, dim, size)
    return Coded(values, _read_codebook(cursor, rows, 1, rows) if has_lengths else None).take(slice(needed))


def _read_pruning(cursor: Cursor, count: int, settings: Settings) -> Pruning:
    buckets, places = _take(cursor, "<i4", count, 2).T
    if np.array_equal(buckets, np.arange(settings.ngram_rows)) and count:  # The last row may stand for many.
        kept = np.flatnonzero(places < places.max()).astype(np.int32)
        with_blank_row = Pruning(kept, settings.ngram_rows, has_blank_row=True)
        if len(kept) < count - 1 and np.array_equal(with_blank_row.places - 1, places):
            return with_blank_row
    order = np.argsort(places)
    if not (np.array_equal(places[order], np.arange(count)) and ((buckets >= 0) & (buckets < settings.bucket)).all()):
        raise Damaged("its list of kept buckets is damaged")
    return Pruning(buckets[order][: settings.ngram_rows], settings.ngram_rows)


def read(cursor: Cursor, dictionary: Dictionary, settings: Settings, kept: int) -> tuple[Dictionary, Tables]:
    """`kept` is what `count_kept` gave."""
    if kept >= 0:
        dictionary = replace(dictionary, pruning=_read_pruning(cursor, kept, settings))
    regions, dim, learns_words = Regions.of(dictionary, settings), settings.dim, settings.traits.learns_words
    needed, labels = regions.words + regions.buckets, regions.labels
    if cursor.peek(1) == b"\1" and not learns_words:
        coded, is_coded = _read_coded(cursor, needed, dim), cursor.peek(1) == b"\1"
        scorers = _read_coded(cursor, labels, dim) if is_coded else _read_plain(cursor, labels, dim)[:labels].copy()
        return dictionary, QuantizedTables([CodedSide(coded, scorers)], dim, regions)
    if kept >= 0 or cursor.peek(1) == b"\1":
        raise Damaged("it is pruned or quantised in a way that fastText does not load either")
    inputs, outputs = _read_plain(cursor, needed, dim), _read_plain(cursor, 0 if learns_words else labels, dim)

    def filled_up(rows: np.ndarray, count: int) -> np.ndarray:
        """gensim leaves the outputs out, and a word model has no rows for its labels."""
        return rows[:count] if len(rows) >= count else np.pad(rows, ((0, count - len(rows)), (0, 0)))

    label_rows = filled_up(outputs[:0] if learns_words else outputs, labels)
    return dictionary, TablesInPlace(inputs[:needed], label_rows, filled_up(outputs, regions.outputs), regions)
