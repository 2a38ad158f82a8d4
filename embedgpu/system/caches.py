"""Where compiled code and downloads are kept between runs."""

import atexit
import contextlib
import functools
import logging
import os
import shutil
import tempfile
from pathlib import Path

import platformdirs

log = logging.getLogger("embedgpu")


def is_writable(folder: Path) -> bool:
    """Create the folder if need be, and try a file in it: permission bits do not show a read-only mount."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return True
    except OSError:
        return False


@functools.cache
def cache_folder() -> Path:
    """`EMBEDGPU_CACHE_DIR` or the user's cache folder. If neither can be written, one that ends with this process."""
    chosen = os.environ.get("EMBEDGPU_CACHE_DIR")
    if chosen and is_writable(Path(chosen)):
        return Path(chosen)
    with contextlib.suppress(RuntimeError):  # For a user without a home, platformdirs raises it, or leaves the ~.
        usual = platformdirs.user_cache_path("embedgpu", appauthor=False)
        if usual.is_absolute() and is_writable(usual):
            return usual
    log.warning("no cache folder can be written, so every run compiles anew; set EMBEDGPU_CACHE_DIR to one that can")
    scratch = tempfile.mkdtemp(prefix="embedgpu-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return Path(scratch)
