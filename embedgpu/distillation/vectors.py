"""Reading a teacher's vectors: an array, a `.npy` file, or a column of lists."""

import os
from typing import Any

import numpy as np

from embedgpu.errors import DataError
from embedgpu.system import folders, streams
from embedgpu.system.threads import chunks
from embedgpu.tabular.cells import cells_of
from embedgpu.tabular.layout import Layout
from embedgpu.tabular.opening import open_table

_ROWS_AT_ONCE = 1 << 12


def is_file(vectors: Any) -> bool:
    """Any other string names a column."""
    is_named_as_one = isinstance(vectors, str) and vectors.lower().endswith((".npy", ".npz", ".pt"))
    return is_named_as_one or isinstance(vectors, os.PathLike)


def as_matrix(vectors: Any) -> np.ndarray:
    """A file is mapped, and an array is used as it is."""
    try:
        if is_file(vectors):
            with streams.named_failure(os.fspath(vectors)):
                matrix = np.load(vectors, mmap_mode="r", allow_pickle=False)
        elif hasattr(vectors, "detach"):  # A tensor of PyTorch's.
            matrix = vectors.detach().float().cpu().numpy()
        elif getattr(vectors, "ndim", 1) == 2:
            matrix = np.asarray(vectors)
        else:
            matrix = np.array(list(cells_of(vectors, "vectors")), np.float32)
    except (TypeError, ValueError, EOFError) as error:
        raise DataError(f"The vectors must be rows of numbers, all of one length: {error}") from error
    if getattr(matrix, "ndim", 0) != 2 or not matrix.shape[1] or matrix.dtype.kind not in "fiu":
        raise DataError("The vectors must be a matrix of numbers, with a row for each text. As a file, that is .npy.")
    return matrix


def _of_column(column: Any) -> np.ndarray:
    """A CSV has each list as a text, such as "[0.1, 0.2]"."""
    values, bounds = column.items()
    if values is column:
        rows = [text.strip("[]() \n").replace(",", " ").split() for text in column.strings()]
        lengths, numbers = np.array(list(map(len, rows))), [number for row in rows for number in row]
    else:
        lengths, numbers = np.diff(bounds), values.values
    is_odd = (lengths != lengths.max()) | (lengths == 0)
    if is_odd.any():
        row = int(is_odd.argmax())
        count = f"{lengths[row]} numbers in {column.name!r}, where the longest vector has {lengths.max()}"
        raise column.origin.fault(column.places[row], f"has {count}.")
    try:
        return np.asarray(numbers).astype(np.float32).reshape(len(column), -1)
    except (TypeError, ValueError) as error:
        raise column.origin.table_fault(f"has something in {column.name!r} that is no number: {error}") from error


def read_table(source: Any, fields: list[str], name: str, layout: Layout) -> tuple[list[str], np.ndarray]:
    """The texts and the vectors of a data frame, a file, or the files of a folder."""
    is_folder = isinstance(source, str | os.PathLike) and folders.is_tree(source)
    texts, parts = [], []
    for each in [file.path for file in folders.list_files(source).files] if is_folder else [source]:
        with open_table(each, [*fields, name], layout) as table:
            for batch in filter(len, table.batches([*fields, name])):
                rows = zip(*(batch[field].strings() for field in fields), strict=True)
                texts += [" ".join(filter(None, row)) for row in rows]
                parts.append(_of_column(batch[name]))
    if len({part.shape[1] for part in parts}) > 1:
        raise DataError(f"The vectors in {name!r} are not all of one length.")
    return texts, np.concatenate(parts) if parts else np.empty((0, 1), np.float32)


def are_directions(vectors: np.ndarray) -> np.ndarray:
    """Which rows are not 0. One that is not finite is refused."""
    out = np.empty(len(vectors), bool)
    for part in chunks(len(vectors), _ROWS_AT_ONCE):
        are_finite = np.isfinite(vectors[part]).all(axis=1)
        if not are_finite.all():
            raise DataError(f"Vector {part.start + are_finite.argmin():,}, counted from 0, holds NaN or an infinity.")
        out[part] = vectors[part].any(axis=1)
    return out
