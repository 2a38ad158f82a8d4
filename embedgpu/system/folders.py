"""The files that a user means by a file's name, a folder or a pattern."""

import fnmatch
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from embedgpu.errors import DataError
from embedgpu.system.paths import FilePath, refuse_url

RESULTS_MARK = ".embedgpu/inside-its-input"  # Below a folder of results, which the next run must not take for data.
_WILDCARD = re.compile(r"[*?[]")
# What lies beside a corpus and is no part of it. Spark and Arrow also pass over names that start with _.
_SIDE_FILE = re.compile(
    r"(?i)_.*|(readme|licen[cs]e|notice)(\.(md|txt|rst))?|(md5|sha\d+)sums?(\.txt)?|thumbs\.db|desktop\.ini"
    r"|(dataset_infos?|config|manifest|metadata|state|summary)\.json|.*\.(crc|md5|sha\d+|partial-[0-9a-f]{8})"
)
_NO_CORPUS = re.compile(r"(?i).*\.(py|ipynb|sh|ya?ml|toml|cff|lock|png|jpe?g|gif|svg|pdf)")  # Unless a pattern says so.


class InputFile(NamedTuple):
    path: str
    name: str  # Its path below the folder that was given, or below a pattern's last folder without a wildcard.
    size: int  # In bytes on the disk; 0 for a pipe.


class Listing(NamedTuple):
    files: list[InputFile]  # In the order of their names.
    passed_over: list[str]  # The side files, such as a README, and folders of results. Hidden files are not among them.
    root: str = ""  # The folder that the names start from. It is empty for a file that was named itself.

    @property
    def is_tree(self) -> bool:
        """Whether it was a folder or a pattern, however few files it has."""
        return bool(self.root)


def is_pattern(path: FilePath) -> bool:
    """A file that has a wildcard in its own name is no pattern."""
    return bool(_WILDCARD.search(os.fspath(path))) and not os.path.lexists(path)


def is_tree(path: FilePath) -> bool:
    return os.path.isdir(path) or is_pattern(path)  # noqa: PTH112


def require_readable(path: str) -> None:
    """Opening a named pipe to try it would end its writer, so this only looks."""
    refuse_url(path, DataError)
    if path == "-" or (os.access(path, os.R_OK) and not Path(path).is_dir()):
        return
    reason = "no such file"
    if os.path.exists(path):  # noqa: PTH110
        reason = "it is a folder" if Path(path).is_dir() else "permission denied"
    raise DataError(f"Input file '{path}' cannot be opened: {reason}.")


def _status(path: str) -> os.stat_result:
    try:
        return os.stat(path)  # noqa: PTH116
    except OSError as error:
        raise DataError(f"Input file '{path}' cannot be opened: {error.strerror}.") from error


def _children(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder or os.curdir))  # noqa: PTH208
    except OSError as error:
        raise DataError(f"The folder '{folder}' cannot be read: {error.strerror}.") from error


class _Walk:
    """Links are followed, since caches of data sets consist of them. A folder is entered under one name only."""

    def __init__(self, tree: str) -> None:
        """`tree` is a folder or a pattern."""
        self.passed_over: set[str] = set()
        self._root = tree
        self._pattern: Sequence[str] = ()  # Its parts from the first wildcard on.
        if is_pattern(tree):
            parts = Path(tree).parts
            fixed = list(itertools.takewhile(lambda part: not _WILDCARD.search(part), parts))
            self._root, self._pattern = str(Path(*fixed)) if fixed else "", parts[len(fixed) :]
        self._names: dict[str, str] = {}  # Of the folders, by their real paths.

    @property
    def root(self) -> str:
        return self._root or os.curdir

    def _path(self, name: str) -> str:
        return os.path.join(self._root, name)  # noqa: PTH118

    def _enters(self, name: str) -> bool:
        path = self._path(name)
        if name and Path(path, RESULTS_MARK).exists():
            self.passed_over.add(path)
            return False
        return self._names.setdefault(os.path.realpath(path), name) == name

    def _matching(self, folder: str, pattern: str) -> Iterator[str]:
        """The names of those of a folder's children that match, and that may be data."""
        for child in fnmatch.filter(_children(self._path(folder)), pattern):
            name = os.path.join(folder, child)  # noqa: PTH118
            if child.startswith(".") and not pattern.startswith("."):
                continue
            is_side_file = _SIDE_FILE.fullmatch(child) or (pattern.endswith("*") and _NO_CORPUS.fullmatch(child))
            if is_side_file and child != pattern:
                self.passed_over.add(self._path(name))
            else:
                yield name

    def _files_from(self, name: str, parts: Sequence[str]) -> Iterator[InputFile]:
        """What a pattern's `parts` lead to from here. `**` is any number of folders. A folder gives all its files."""
        path = self._path(name)
        if not os.path.isdir(path or os.curdir):  # noqa: PTH112
            if all(part == "**" for part in parts):
                yield InputFile(path, name, _status(path).st_size)
        elif self._enters(name):
            first, *rest = parts or ["*"]
            if first == "**" and rest:
                yield from self._files_from(name, rest)
            for child in self._matching(name, "*" if first == "**" else first):
                yield from self._files_from(child, parts if first == "**" else rest)

    def files(self) -> Iterator[InputFile]:
        if Path(self.root).is_dir():
            yield from self._files_from("", self._pattern)


def files_as_found(tree: str) -> Iterator[InputFile]:
    """For a caller that stops early. With `**` in a pattern, a file may come twice."""
    return _Walk(tree).files()


def list_files(path: FilePath) -> Listing:
    """One file or `-`, or all files below a folder, or those that match a pattern. There is at least one."""
    path = os.fspath(path)
    refuse_url(path, DataError)
    if not is_tree(path):
        require_readable(path)
        size = 0 if path == "-" else _status(path).st_size
        return Listing([InputFile(path, Path(path).name, size)], [])
    walk = _Walk(path)
    files = {file.name: file for file in walk.files()}.values()
    passed_over = sorted(walk.passed_over)
    if not files:
        problem = f"No file matches '{path}'" if is_pattern(path) else f"The folder '{path}' has no file"
        raise DataError(f"{problem}, apart from {describe(passed_over)}." if passed_over else f"{problem}.")
    return Listing(sorted(files, key=lambda file: file.name.split(os.sep)), passed_over, walk.root)  # noqa: PTH206


def describe(paths: list[str]) -> str:
    """The first few, for a message."""
    shown = ", ".join(f"'{path}'" for path in paths[:3])
    return shown if len(paths) <= 3 else f"{shown} and {len(paths) - 3:,} more"
