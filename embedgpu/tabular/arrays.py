"""What the readers need of Arrow's arrays: few types, their true sizes, and their values in NumPy and Python."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedgpu.core.lists import offsets_of
from embedgpu.tabular.cells import library_of

_OFFSET_SIZE = 8


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def is_list(kind: Any) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def holds_dictionary(kind: Any) -> bool:
    """Whether a value of this type may take far more bytes once it is decoded."""
    return pa.types.is_dictionary(kind) or any(holds_dictionary(kind.field(i).type) for i in range(kind.num_fields))


def as_arrow(values: Any) -> Any:
    """The array, perhaps in chunks, of a column of Arrow's, Polars' or pandas'."""
    library = library_of(values)
    if library == "pyarrow":
        return values
    return values.to_arrow() if library == "polars" else pa.array(values, from_pandas=True)


def with_leaves(kind: Any, change: Callable[[Any], Any]) -> Any:
    """A type in which `change` has replaced everything but lists, structs and maps."""

    def changed(field: Any) -> Any:
        return field.with_type(with_leaves(field.type, change))

    if pa.types.is_struct(kind):
        return pa.struct([changed(field) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(changed(kind.key_field), changed(kind.item_field), kind.keys_sorted)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(changed(kind.value_field), kind.list_size)
    if is_list(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(changed(kind.value_field))
    return change(kind)


def _without_view(kind: Any) -> Any:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_view(kind.value_type), kind.ordered)
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)


def without_views(kind: Any) -> Any:
    """The type with plain strings in place of Polars' views of strings, which few of Arrow's functions take."""
    return with_leaves(kind, _without_view)


def _decoded_type(kind: Any) -> Any:
    if pa.types.is_dictionary(kind):
        return _decoded_type(kind.value_type)
    return {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(kind, _without_view(kind))


def decoded(array: Any) -> Any:
    """One array with the same values, without chunks, dictionaries or views."""
    kind = with_leaves(array.type, _decoded_type)
    if kind != array.type:
        array = array.cast(without_views(array.type)).cast(kind)
    if not isinstance(array, pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def leaves(array: Any) -> Iterator[Any]:
    """The arrays of single values inside an array that may be nested."""
    if isinstance(array, pa.ExtensionArray):
        yield from leaves(array.storage)
    elif pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from leaves(field)
    elif pa.types.is_nested(array.type):
        yield from leaves(array.values)
    else:
        yield array


def offsets(texts: Any) -> np.ndarray:
    """Where each value of a large_binary or large_string array starts, and where the last one ends."""
    if not len(texts):
        return np.zeros(1, np.int64)
    return np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, _OFFSET_SIZE * texts.offset)


def as_numpy(array: Any) -> np.ndarray:
    """Numbers, truth values or times, with 0 for a null. Arrow's own conversion makes floats of integers with nulls."""
    if array.null_count:
        array = array.fill_null(pa.scalar(0).cast(array.type))
    # Arrow's conversion imports pandas, which takes longer than reading a small table.
    kind, data = array.type, array.buffers()[1]
    if len(array) and pa.types.is_signed_integer(kind):
        return np.frombuffer(data, f"i{kind.byte_width}", len(array), kind.byte_width * array.offset)
    if len(array) and pa.types.is_boolean(kind):
        bits = np.unpackbits(np.frombuffer(data, np.uint8), count=array.offset + len(array), bitorder="little")
        return bits[array.offset :].view(bool)
    return np.asarray(array.to_numpy(zero_copy_only=False))


def are_null(array: Any) -> np.ndarray:
    return as_numpy(array.is_null()) if array.null_count else np.zeros(len(array), bool)


def list_bounds(lists: Any) -> np.ndarray:
    """Where each list starts in `lists.flatten()`, and where the last one ends."""
    return offsets_of(as_numpy(pc.list_value_length(lists)))


def row_sizes(array: Any) -> np.ndarray:
    """About how many bytes each row takes once it is decoded."""
    kind = array.type
    if isinstance(array, pa.ChunkedArray):
        return np.concatenate([np.empty(0, np.int64), *map(row_sizes, array.chunks)])
    if pa.types.is_dictionary(kind):
        return np.append(row_sizes(array.dictionary), 0)[as_numpy(array.indices)]
    if is_text(_without_view(kind)):
        return as_numpy(pc.binary_length(array.cast(_without_view(kind)))).astype(np.int64) + _OFFSET_SIZE
    if is_list(kind):
        return np.diff(offsets_of(row_sizes(array.flatten()))[list_bounds(array)]) + _OFFSET_SIZE
    if pa.types.is_struct(kind):
        return sum(map(row_sizes, array.flatten()), np.zeros(len(array), np.int64))
    return np.full(len(array), 1 + array.nbytes // max(1, len(array)), np.int64)


def bounded_slices(sizes: np.ndarray, most: int) -> Iterator[slice]:
    """Cut rows of these sizes into stretches of at most `most` bytes. A larger row stands alone."""
    totals = offsets_of(sizes)
    start = 0
    while start < len(sizes):
        stop = max(start + 1, int(np.searchsorted(totals, totals[start] + most, "right")) - 1)
        yield slice(start, stop)
        start = stop


def spelled_times(times: Any) -> Any:
    """Timestamps or times of day as Python prints them, though Python's own types hold no nanoseconds."""
    if times.type.unit in ("s", "ms"):
        is_timestamp = pa.types.is_timestamp(times.type)
        times = times.cast(pa.timestamp("us", times.type.tz) if is_timestamp else pa.time64("us"))
    texts = times.cast(pa.large_string())
    for pattern, replacement in (
        (r"(\.\d{6})000", r"\1"),
        (r"\.0{6}(\D|$)", r"\1"),
        ("Z$", "+0000"),
        (r"([+-]\d\d)(\d\d)$", r"\1:\2"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def python_values(array: Any) -> list[Any]:
    """The values of a `decoded` array, with None for a null. A map becomes a dictionary."""
    kind = array.type
    if pa.types.is_map(kind):
        return [None if pairs is None else dict(pairs) for pairs in array.to_pylist()]
    if is_list(kind):
        items, bounds = python_values(array.flatten()), list_bounds(array).tolist()
        values = [items[start:stop] for start, stop in pairwise(bounds)]
    elif kind in (pa.float16(), pa.float32()):  # NumPy's keep their width, which says if they are exact.
        values = list(array.to_numpy(zero_copy_only=False))
    elif getattr(kind, "unit", None) == "ns":
        values = _nanosecond_values(array)
    else:
        return list(array.to_pylist())
    return [None if is_null else value for value, is_null in zip(values, are_null(array).tolist(), strict=True)]


def _nanosecond_values(times: Any) -> list[Any]:
    """Python's own values where they are exact, and otherwise text. pyarrow would need pandas."""
    kind = times.type
    if pa.types.is_duration(kind):
        coarse, texts = pa.duration("us"), times.cast(pa.large_string())
    else:
        coarse = pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else pa.time64("us")
        texts = spelled_times(times)
    values = times.cast(coarse, safe=False).to_pylist()
    for row in np.flatnonzero(as_numpy(times.view(pa.int64())) % 1000).tolist():
        values[row] = texts[row].as_py()
    return list(values)
