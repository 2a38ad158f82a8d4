"""Which results in a folder are whole, and are those of this job.

A result's receipt is an empty file in a hidden folder beside it, which readers of the folder pass over. Its name is a
hash of the task, the input and the result, so it vouches for nothing once any of them has changed.
"""

import hashlib
import os
import stat
from pathlib import Path

from embedgpu.system import atomic
from embedgpu.system.paths import FilePath

FOLDER = ".embedgpu"
_SAMPLE_SIZE = 1 << 14


def _hash_of(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def fingerprint(path: FilePath) -> str | None:
    """What changes with a file's content, without reading it all. A pipe or a missing file has none.

    Any write moves the time of the last change of status, which no program can set back. The first and last bytes
    tell apart files that were written in the same tick, and show a file that a power failure has left unwritten.
    """
    try:
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode):
            return None
        with Path(path).open("rb") as file:
            first = file.read(_SAMPLE_SIZE)
            file.seek(max(0, status.st_size - _SAMPLE_SIZE))
            return _hash_of(status.st_size, status.st_mtime_ns, status.st_ctime_ns, first, file.read(_SAMPLE_SIZE))
    except OSError:
        return None


class Receipt:
    """For one input and its result. Make it before the input is read, so that a change meanwhile voids it."""

    def __init__(self, task: object, path: str, output: str) -> None:
        """`task` stands for the model and the flags, by its `repr`. With None, no result is ever taken for done."""
        content = fingerprint(path)
        self._work = None if task is None or content is None else _hash_of(task, os.path.realpath(path), content)
        self._output = Path(output)

    def _path(self) -> Path | None:
        result = fingerprint(self._output)
        if self._work is None or result is None:
            return None
        return self._output.parent / FOLDER / _hash_of(self._work, self._output.name, result)

    def exists(self) -> bool:
        path = self._path()
        return path is not None and path.exists()

    def issue(self) -> None:
        """Call it once the result is on the disk, under its own name."""
        path = self._path()
        if path:
            atomic.make_folder(path.parent)
            atomic.touch(path)
