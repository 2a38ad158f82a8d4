"""Arrow's columns of strings, read where they lie. pyarrow is optional, and imported only when it is needed."""

import importlib
import sys
from typing import Any

import numpy as np

from embedgpu.core.texts import Allocate, Texts
from embedgpu.errors import DataError, SettingsError

_TEXT_TYPES = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view", "null")


def library(purpose: str, module: str = "pyarrow") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SettingsError(f"{purpose} needs pyarrow. Install embedgpu with the extra `arrow`.") from error


def is_column(values: Any) -> bool:
    """Whether it is an array of Arrow's, or a column of pandas' that holds one."""
    if not (pyarrow := sys.modules.get("pyarrow")):
        return False
    storage = getattr(getattr(values, "dtype", None), "storage", None)
    return storage == "pyarrow" or isinstance(values, pyarrow.Array | pyarrow.ChunkedArray)


def as_bytes(values: Any, name: str) -> Any:
    """A chunked array of large_binary, with the same data."""
    pyarrow = sys.modules["pyarrow"]
    values = values if isinstance(values, pyarrow.Array | pyarrow.ChunkedArray) else pyarrow.array(values)
    values = values if isinstance(values, pyarrow.ChunkedArray) else pyarrow.chunked_array([values])
    if str(values.type.value_type if pyarrow.types.is_dictionary(values.type) else values.type) not in _TEXT_TYPES:
        raise DataError(f"{name} must hold strings, not {values.type}.")
    return values.cast(pyarrow.large_binary())


def lengths(strings: Any) -> np.ndarray:
    return np.concatenate(
        [np.empty(0, np.int64), *(np.diff(_offsets(chunk)) for chunk in strings.chunks if len(chunk))]
    )


def _offsets(chunk: Any) -> np.ndarray:
    return np.frombuffer(chunk.buffers()[1], np.int64, len(chunk) + 1, 8 * chunk.offset)


def texts_of(strings: Any, allocate: Allocate) -> Texts:
    """From the result of `as_bytes`. A null is an empty text."""
    if not len(strings):
        return Texts.of([], allocate)
    strings = strings.fill_null(b"") if strings.null_count else strings
    whole = strings.chunk(0) if strings.num_chunks == 1 else strings.combine_chunks()
    return Texts.between(whole.buffers()[2] or b"", _offsets(whole), allocate)


def are_present(values: Any) -> np.ndarray:
    return np.asarray(values.is_valid()) if values.null_count else np.ones(len(values), bool)
