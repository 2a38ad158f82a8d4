"""Which results in a folder are whole, and are those of this job.

A result's receipt is a small file in a hidden folder beside it, which readers of the folder pass over. It has a hash of
the task, the input and the results, so it vouches for nothing once any of them has changed. It also has the counts.
"""

import hashlib
import json
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from embedgpu.curation.summary import Counts, Key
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
    """For one input and its results. Make it before the input is read, so that a change meanwhile voids it."""

    def __init__(self, task: object, path: str, outputs: Sequence[str]) -> None:
        """`task` stands for the models and the flags, by its `repr`. With None, no result is ever taken for done."""
        content = fingerprint(path)
        self._work = None if task is None or content is None else _hash_of(task, os.path.realpath(path), content)
        self._outputs = outputs
        first = Path(outputs[0])
        self._path = first.parent / FOLDER / _hash_of(first.name)

    def _seal(self) -> str:
        return _hash_of(self._work, *map(fingerprint, self._outputs))

    def counts(self) -> Counts | None:
        """Those of the run that made the results, or None if they must be made."""
        try:
            seal, counts = json.loads(self._path.read_bytes())
            is_valid = self._work is not None and seal == self._seal()
            return Counts({Key(*key): count for *key, count in counts}) if is_valid else None
        except (OSError, ValueError, TypeError):
            return None

    def issue(self, counts: Counts) -> None:
        """Call it once the results are on the disk, under their own names. One that is cut short is void."""
        if self._work is None:
            return
        with atomic.named_failure(self._path):
            self._path.parent.mkdir(exist_ok=True)
            self._path.write_text(json.dumps([self._seal(), [[*key, count] for key, count in counts.items()]]))
