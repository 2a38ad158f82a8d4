"""The files that an input of examples names, and the labels that it gives them. It imports nothing slow."""

import contextlib
import itertools
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from embedgpu.errors import DataError
from embedgpu.system import atomic, streams
from embedgpu.system.folders import Listing, files_as_found, is_pattern, is_tree
from embedgpu.system.paths import FilePath, refuse_url

_USUAL_COMPRESSION, _PARQUET_COMPRESSION = 3, 2  # Of prose.
_MOST_MEASURED = 2000  # Files. Looking up more would delay the start.


class Labelled(NamedTuple):
    path: str  # A file, a folder or a pattern.
    label: str = ""  # Of all its texts. Without one, each has its own.


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def names_files(data: Any) -> bool:
    """Whether it is a path, or a dictionary from labels to paths."""
    return is_path(data) or (isinstance(data, Mapping) and bool(data) and all(map(is_path, data.values())))


def is_pipe(path: str) -> bool:
    return path == "-" or atomic.is_stream(path)


def _exists(path: str) -> bool:
    return os.path.lexists(path) or (is_pattern(path) and any(files_as_found(path)))


def _labelled(entry: str) -> Labelled | None:
    """One of `good=wiki/` and `good/`."""
    label, equals, path = entry.partition("=")
    if equals and path and os.sep not in label and not _exists(entry):
        return Labelled(os.path.expanduser(path), label)  # noqa: PTH111  A shell leaves a ~ inside a word alone.
    folder = os.path.expanduser(entry)  # noqa: PTH111
    return Labelled(folder, Path(os.path.abspath(folder)).name) if entry and Path(folder).is_dir() else None  # noqa: PTH100


def parse_input(data: FilePath | Mapping[Any, FilePath]) -> list[Labelled]:
    """A path that exists is itself, whatever commas and equals signs it has."""
    if isinstance(data, Mapping):
        parts = [Labelled(os.fspath(path), str(label)) for label, path in data.items()]
    else:
        text = os.fspath(data)
        refuse_url(text, DataError)
        entries = [] if _exists(text) else text.split(",")
        found = [_labelled(entry) for entry in entries]
        parts = [part for part in found if part]
        if not (parts or (len(entries) > 1 and any(map(_exists, entries)))):
            return [Labelled(text)]
        if None in found:
            raise DataError(
                f"'{entries[found.index(None)]}' in '{text}' is neither a folder nor LABEL=PATH. Commas separate "
                "inputs that each give their texts a label. For several files, give their folder or a pattern."
            )
        by_name = [part.label for entry, part in zip(entries, parts, strict=True) if Path(entry) == Path(part.path)]
        if len(set(by_name)) < len(by_name):
            raise DataError(f"Two folders of '{text}' have the same name. Give each its label, as in LABEL=PATH.")
    for part in parts:
        if not part.label.strip():
            raise DataError(f"The label of '{part.path}' is empty.")
    return parts


def spelled_input(data: FilePath | Mapping[Any, FilePath]) -> str:
    """As on a command line."""
    if isinstance(data, Mapping):
        return ",".join(f"{label}={os.fspath(path)}" for label, path in data.items())
    return os.fspath(data)


def labelling_advice(path: str, listing: Listing) -> str:
    """For a folder whose texts lack labels, if its own folders could give them."""
    names = list(dict.fromkeys(Path(file.name).parts[0] for file in listing.files if os.sep in file.name))
    if len(names) < 2 or is_pattern(path):
        return ""
    folders = shlex.quote(",".join(str(Path(path, name)) for name in names[:4])) + (",..." if len(names) > 4 else "")
    return f"To label each text by its folder, give the input as {folders}"


def compression_ratio(path: str) -> int:
    """About how many times larger a file is once it is unpacked, to judge by its name."""
    if streams.compression_named(path):
        return _USUAL_COMPRESSION
    return _PARQUET_COMPRESSION if path.lower().endswith(".parquet") else 1


def text_size(path: str) -> int:
    return Path(path).stat().st_size * compression_ratio(path)


def least_text_size(data: FilePath) -> int:
    """A quick `text_size` of a whole input, which may leave files out. A bad input is left for its reader to refuse."""
    total = 0
    with contextlib.suppress(OSError, ValueError, DataError):
        for part in parse_input(data):
            if is_tree(part.path):
                files = set(itertools.islice(files_as_found(part.path), _MOST_MEASURED))
                total += sum(file.size * compression_ratio(file.path) for file in files)
            else:
                total += text_size(part.path)
    return total
