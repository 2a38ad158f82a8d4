"""Arrow's columns of strings as texts, without a Python string for each. It imports pyarrow, so import it late."""

from typing import Any

import numpy as np
import pyarrow as pa

from embedgpu.core.texts import TEXT_PADDING, Allocate, Texts
from embedgpu.errors import DataError
from embedgpu.tabular import arrays


def as_strings(column: Any, name: str) -> Any:
    """The array of a column of Arrow's, pandas' or Polars', which must hold strings or bytes."""
    strings = arrays.as_arrow(column)
    kind = strings.type.value_type if pa.types.is_dictionary(strings.type) else strings.type
    if not (arrays.is_text(arrays.without_views(kind)) or pa.types.is_null(kind)):
        raise DataError(f"{name} must hold strings, not {strings.type}.")
    return strings.cast(arrays.without_views(strings.type))


def texts_of(strings: Any, allocate: Allocate) -> Texts:
    """A copy of an array of strings or bytes, in which a null is an empty text."""
    if not len(strings):
        return Texts.of([], allocate)
    whole = arrays.decoded(strings).cast(pa.large_binary())
    if whole.null_count:
        whole = whole.fill_null(b"")
    return Texts.between(whole.buffers()[2] or b"", arrays.offsets(whole), allocate)


def texts_in_place(strings: Any, allocate: Allocate) -> Texts:
    """Like `texts_of` for large_binary without nulls, but not copied if the array's own memory has the padding."""
    content, offsets = strings.buffers()[2], arrays.offsets(strings)
    if content is None or not content.is_mutable or content.size < offsets[-1] + TEXT_PADDING:
        return texts_of(strings, allocate)
    return Texts(np.frombuffer(content, np.uint8), offsets[:-1].copy(), offsets[1:].copy())
