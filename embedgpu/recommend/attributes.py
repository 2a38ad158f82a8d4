"""Features of items or of users in their many forms, made into texts or into one sparse matrix."""

import hashlib
import math
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from embedgpu.errors import DataError
from embedgpu.recommend.forms import has_default_index
from embedgpu.recommend.interactions import as_matrix
from embedgpu.recommend.roles import TableReading
from embedgpu.tabular.cells import is_gap
from embedgpu.tabular.ids import Ids, read_ids
from embedgpu.tabular.names import plain, positions_of
from embedgpu.tabular.numbers import is_number
from embedgpu.tabular.opening import is_frame, open_table
from embedgpu.tabular.rows import is_collection, is_pandas, with_index_as_columns
from embedgpu.text.cells import encoded, spelled

_BIN_WIDTHS = 0.5, 1.5, 4  # In octaves. The nearer two numbers are, the more bins they share.
_TRUTHS = {b"true": 1.0, b"false": 0.0}


def _token(*parts: Any) -> bytes:
    """One word for these parts together, which no tokenizer splits."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest().encode()


def _words_of_attribute(name: Any, value: Any) -> Iterator[bytes]:
    """A value counts together with its name. A text also counts by its words, and a number by its sign and size."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _words_of_attribute(f"{name}.{key}", inner)
    elif is_collection(value):
        for each in value:
            yield from _words_of_attribute(name, each)
    elif not is_gap(value):
        text = spelled(value).strip()
        number = _TRUTHS.get(text.lower())
        if number is None and b"," not in text and is_number(text.decode(errors="replace")):
            number = float(text)
        if number is None or not math.isfinite(number):
            yield from (text, _token(plain(name), text.lower()))
        elif number:
            # As in {"jazz": 1}, the name of a positive number is a tag.
            yield spelled(name) if number > 0 else _token(plain(name), "negative")
            for octaves in _BIN_WIDTHS:
                yield _token(plain(name), number > 0, octaves, round(math.log2(abs(number)) / octaves))
            if number.is_integer():
                yield _token(plain(name), text.lower() if abs(number) >= 2**53 else number)


def _text(features: Any) -> bytes:
    """Of a text, a list of tags, or a dictionary of attributes."""
    if isinstance(features, Mapping) or (is_pandas(features, 1) and features.index.dtype.kind != "i"):
        return b" ".join(word for name, value in features.items() for word in _words_of_attribute(name, value))
    if isinstance(features, str | bytes):
        return encoded(features)
    return b" ".join(map(_text, features)) if is_collection(features) else spelled(features)


def _are_vectors(values: list[Any]) -> bool:
    """Whether all are equally long lists of numbers, which as tags would be fractions or repeat themselves."""
    if not all(isinstance(value, list | tuple | np.ndarray) for value in values) or len(set(map(len, values))) != 1:
        return False
    if not all(isinstance(number, numbers.Real | np.bool) for value in values for number in value):
        return False
    matrix = np.array(values, float)
    return bool((matrix != np.floor(matrix)).any() or (np.diff(np.sort(matrix)) == 0).any(axis=1).mean() > 0.5)


class Features(NamedTuple):
    """Some items or users, and the features of each."""

    owners: np.ndarray
    values: Any  # A list of texts, or a sparse matrix with a row for each.

    @classmethod
    def of(cls, given: Any, role: str, known: Ids, reading: TableReading) -> "Features":
        """`role` is "item" or "user", and `known` are the model's. `reading` has their column's name in `fit`."""
        name = f"{role}_features"
        if sparse.issparse(given) or (isinstance(given, np.ndarray) and given.ndim == 2 and given.dtype.kind in "biuf"):
            known.require_within(given.shape[0], role, f"rows of {name}")
            return cls.of_matrix(np.arange(given.shape[0]), given)
        if is_pandas(given, 1):
            if has_default_index(given):
                known.require_within(len(given), role, f"rows of {name}")
            return cls._of_values(read_ids(given.index, name), given.tolist())
        if isinstance(given, Mapping) and not _is_of_columns(given, role, known, reading):
            return cls._of_values(read_ids(list(given), name), list(given.values()))
        if isinstance(given, str | os.PathLike) or is_frame(given):
            return cls._of_table(given, role, reading)
        raise DataError(
            f"Features must map each {role} to a text, to tags or to attributes, or be a table with a column of "
            f"{role}s, or a matrix with a row for each {role}, and not a {type(given).__name__}."
        )

    @classmethod
    def of_matrix(cls, owners: np.ndarray, matrix: Any) -> "Features":
        return cls(
            owners, as_matrix(matrix if sparse.issparse(matrix) else sparse.coo_array(matrix.astype(np.float32)))
        )

    @classmethod
    def _of_values(cls, owners: np.ndarray, values: list[Any]) -> "Features":
        if _are_vectors(values):
            return cls.of_matrix(owners, np.array(values, float))
        return cls._joined(owners, list(map(_text, values)))

    @classmethod
    def _of_table(cls, given: Any, role: str, reading: TableReading) -> "Features":
        if is_pandas(given, 2):
            has_labels = given.index.names == [None] and given.index.dtype.kind not in "iu"
            if has_labels and _column_of_ids(list(given.columns), role, reading) is None:
                given = given.rename_axis(role)
            given = with_index_as_columns(given)
        with open_table(given, [*reading.expected, "id"]) as table:
            own = _column_of_ids(list(table.names), role, reading)
            if own is None:
                raise DataError(
                    f"The table of features needs a column of {role}s, named {role} or as in the interactions."
                )
            names = [name for name in table.names if plain(name) not in (plain(own), "", "unnamed:0")]
            columns = table.read([own, *names])
        has_id = ~columns[own].gaps()
        texts = [list[bytes]() for _ in range(has_id.sum())]
        for name in names:
            for words, values in zip(texts, columns[name].take(has_id).lists(), strict=True):
                words.extend(_words_of_attribute(name, values))
        return cls._joined(columns[own].take(has_id).ids(), list(map(b" ".join, texts)))

    @classmethod
    def _joined(cls, owners: np.ndarray, texts: list[bytes]) -> "Features":
        """One with several rows has the features of all."""
        parts: dict[Any, list[bytes]] = {}
        for owner, text in zip(owners.tolist(), texts, strict=True):
            if owner is not None:
                parts.setdefault(owner, []).append(text)
        return cls(np.fromiter(parts, object, len(parts)), list(map(b" ".join, parts.values())))


def _column_of_ids(names: list[Any], role: str, reading: TableReading) -> Any:
    """In a catalogue, `artist` or `album` is rather a feature, so `id` comes before such names."""
    found, ids = reading.find(role, names), positions_of("id", names)
    is_sure = found is not None and (found == reading.remembered.get(role) or plain(found).startswith(role))
    return found if is_sure or not ids else names[ids[0]]


def _is_of_columns(given: Mapping[Any, Any], role: str, known: Ids, reading: TableReading) -> bool:
    if not all(is_collection(value) and not isinstance(value, Mapping) for value in given.values()):
        return False
    names = [name for name in given if isinstance(name, str)]
    if len(names) < len(given) or any(name in known for name in names):
        return False
    return len(names) > 1 and _column_of_ids(names, role, reading) is not None
