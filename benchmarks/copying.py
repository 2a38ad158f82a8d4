"""The codecs alone: FOLDER OUTPUT PROCESSES WORK, where WORK is `read`, `copy` or the level to copy gzip at.

A process takes a file at a time, unpacks it, packs it again, and waits for the disk. It prints the seconds from when
all the processes are ready, and their CPU seconds.
"""

import functools
import importlib
import multiprocessing
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow
from isal import igzip, isal_zlib
from pyarrow import parquet
from zlib_ng import zlib_ng

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
ZSTD_LEVEL = 3
_HIGHEST_ISAL_LEVEL = 3
_BYTES_AT_ONCE = 1 << 22
_GZIP_FRAMING = 31


def _blocks(path: Path) -> Iterator[bytes]:
    """Arrow's reader of zstd is faster than Python's."""
    opened = pyarrow.input_stream(path) if path.suffix == ".zst" else igzip.open(path, "rb")
    with opened as source:
        yield from iter(functools.partial(source.read, _BYTES_AT_ONCE), b"")


def _packed(block: bytes, suffix: str, work: str) -> bytes:
    """One call for a block is faster than a stream."""
    if suffix == ".zst":
        return zstd.compress(block, ZSTD_LEVEL)
    library = isal_zlib if int(work) <= _HIGHEST_ISAL_LEVEL else zlib_ng
    return library.compress(block, int(work), _GZIP_FRAMING)


def _copy_parquet(path: Path, file: IO[bytes]) -> None:
    """A text's dictionary and extremes would only take time, so they are left out, as embedgpu does."""
    source = parquet.ParquetFile(path)
    others = [name for name in source.schema_arrow.names if name != "text"]
    options = {"compression": "zstd", "use_dictionary": others, "write_statistics": others}
    with parquet.ParquetWriter(file, source.schema_arrow, **options) as writer:
        for group in range(source.num_row_groups):
            writer.write_table(source.read_row_group(group, use_threads=False))


def _process(folder: Path, output: Path, work: str, path: Path) -> float:
    start = time.process_time()
    if work == "read":
        deque(_blocks(path), maxlen=0)
        return time.process_time() - start
    (target := output / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        if path.suffix == ".parquet":
            _copy_parquet(path, file)
        else:
            file.writelines(_packed(block, path.suffix, work) for block in _blocks(path))
        file.flush()
        os.fsync(file.fileno())
    return time.process_time() - start


def main() -> None:
    folder, output, count, work = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    context = multiprocessing.get_context("fork")
    ready = context.Barrier(count + 1)
    with context.Pool(count, ready.wait) as pool:
        ready.wait()
        start = time.perf_counter()
        each = pool.map(functools.partial(_process, folder, output, work), paths, max(1, len(paths) // (50 * count)))
        print(time.perf_counter() - start, sum(each), file=sys.stderr)


if __name__ == "__main__":
    main()
