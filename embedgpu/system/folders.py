"""The files that a user means by a file's name, a folder or a pattern."""

import glob
import itertools
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from embedgpu.errors import DataError
from embedgpu.system.paths import FilePath, refuse_url

_WILDCARD = re.compile(r"[*?[]")
# What lies beside a corpus and is no part of it. Spark and Arrow also pass over names that start with _.
_SIDE_FILE = re.compile(
    r"(?i)_.*|(readme|licen[cs]e|notice)(\.(md|txt|rst))?|dataset_infos?\.json|(md5|sha\d+)sums?(\.txt)?"
    r"|thumbs\.db|desktop\.ini|.*\.(crc|md5|sha\d+|partial-[0-9a-f]{8})"
)


class InputFile(NamedTuple):
    path: str
    name: str  # Its path below the folder that was given, or below a pattern's last folder without a wildcard.
    size: int  # In bytes on the disk; 0 for a pipe.


class Listing(NamedTuple):
    files: list[InputFile]  # In the order of their names.
    passed_over: list[str]  # The side files, such as a README. Hidden files are not among them.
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


def _root_of(pattern: str) -> Path:
    return Path(*itertools.takewhile(lambda part: not _WILDCARD.search(part), Path(pattern).parts))


class _Walk:
    """Links are followed, since caches of data sets consist of them. A folder is entered only once."""

    def __init__(self, left_out: Iterable[FilePath]) -> None:
        self.passed_over: list[str] = []
        self._left_out = [os.path.realpath(path) for path in left_out]
        self._entered: set[str] = set()

    def files(self, path: str, name: str) -> Iterator[InputFile]:
        status = _status(path)
        if not stat.S_ISDIR(status.st_mode):
            yield InputFile(path, name, status.st_size)
            return
        real = os.path.realpath(path)
        if real in self._entered or (name and real in self._left_out):
            return
        self._entered.add(real)
        try:
            children = sorted(os.listdir(path))  # noqa: PTH208
        except OSError as error:
            raise DataError(f"The folder '{path}' cannot be read: {error.strerror}.") from error
        for child in children:
            child_path = os.path.join(path, child)  # noqa: PTH118
            if _SIDE_FILE.fullmatch(child):
                self.passed_over.append(child_path)
            elif not child.startswith("."):
                yield from self.files(child_path, os.path.join(name, child))  # noqa: PTH118

    def matches(self, pattern: str) -> Iterator[InputFile]:
        """`**` stands for any number of folders. A folder that matches gives all its files."""
        root = _root_of(pattern)
        real_root, seen = os.path.realpath(root), set()
        left_out = tuple(folder + os.sep for folder in self._left_out if folder.startswith(real_root + os.sep))
        for path in sorted(glob.iglob(pattern, recursive=True)):  # noqa: PTH207
            name = Path(path).relative_to(root)
            if any(map(_SIDE_FILE.fullmatch, name.parts)):
                self.passed_over.append(path)
            elif not f"{Path(real_root, name)}{os.sep}".startswith(left_out):
                for file in self.files(path, os.sep.join(name.parts)):  # noqa: PTH118
                    if file.name not in seen:
                        seen.add(file.name)
                        yield file


def list_files(path: FilePath, left_out: Collection[FilePath] = ()) -> Listing:
    """One file or `-`, or all files below a folder, or those that match a pattern. There is at least one.

    `left_out` are folders within it that are not entered, such as that of the results.
    """
    path = os.fspath(path)
    refuse_url(path, DataError)
    if not is_tree(path):
        require_readable(path)
        size = 0 if path == "-" else _status(path).st_size
        return Listing([InputFile(path, Path(path).name, size)], [])
    walk = _Walk(left_out)
    files = list(walk.matches(path) if is_pattern(path) else walk.files(path, ""))
    if not files:
        problem = f"No file matches '{path}'" if is_pattern(path) else f"The folder '{path}' has no file"
        raise DataError(f"{problem}, apart from {describe(walk.passed_over)}." if walk.passed_over else f"{problem}.")
    return Listing(files, sorted(set(walk.passed_over)), str(_root_of(path)) if is_pattern(path) else path)


def describe(paths: list[str]) -> str:
    """The first few, for a message."""
    shown = ", ".join(f"'{path}'" for path in paths[:3])
    return shown if len(paths) <= 3 else f"{shown} and {len(paths) - 3:,} more"
