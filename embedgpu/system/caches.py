"""Where compiled code is kept between runs, also when the home folder cannot be written."""

import atexit
import functools
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path


def is_writable(folder: Path) -> bool:
    """Create the folder if need be, and try a file in it: permission bits do not show a read-only mount."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return True
    except OSError:
        return False


def _private_temporary_folder() -> Path | None:
    """A lasting folder in the shared temporary one. Caches hold code, so nobody else may own or write it."""
    if not hasattr(os, "getuid"):
        return Path(tempfile.gettempdir(), "embedgpu")
    folder = Path(tempfile.gettempdir(), f"embedgpu-{os.getuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022
    return folder if private else None


def _candidates() -> Iterator[Path]:
    if chosen := os.environ.get("EMBEDGPU_CACHE_DIR"):
        yield Path(chosen)
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (Path's raises)
    if base.is_absolute():
        yield base / "embedgpu"
    if folder := _private_temporary_folder():
        yield folder


@functools.cache
def cache_folder() -> Path:
    """The first usable cache folder, or one that lasts as long as this process."""
    for folder in _candidates():
        if is_writable(folder):
            return folder
    scratch = tempfile.mkdtemp(prefix="embedgpu-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return Path(scratch)
