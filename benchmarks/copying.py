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
from pathlib import Path
from typing import IO, Any

from zlib_ng import gzip_ng

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
ZSTD_LEVEL = 3
_HIGHEST_ISAL_LEVEL = 3
_BYTES_AT_ONCE = 1 << 20


def _unpacked(path: Path) -> Any:
    return (zstd if path.suffix == ".zst" else importlib.import_module("isal.igzip")).open(path, "rb")


def _packed(file: IO[bytes], suffix: str, work: str) -> Any:
    if suffix == ".zst":
        return zstd.open(file, "wb", level=ZSTD_LEVEL)
    library = importlib.import_module("isal.igzip") if int(work) <= _HIGHEST_ISAL_LEVEL else gzip_ng
    return library.open(file, "wb", int(work))


def _copy_parquet(path: Path, file: IO[bytes]) -> None:
    """A text's dictionary and extremes would only take time, so they are left out, as embedgpu does."""
    from pyarrow import parquet

    source = parquet.ParquetFile(path)
    others = [name for name in source.schema_arrow.names if name != "text"]
    options = {"compression": "zstd", "use_dictionary": others, "write_statistics": others}
    with parquet.ParquetWriter(file, source.schema_arrow, **options) as writer:
        for group in range(source.num_row_groups):
            writer.write_table(source.read_row_group(group, use_threads=False))


def _process(folder: Path, output: Path, work: str, path: Path) -> float:
    start = time.process_time()
    if work == "read":
        with _unpacked(path) as source:
            while source.read(_BYTES_AT_ONCE):
                pass
        return time.process_time() - start
    (target := output / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        if path.suffix == ".parquet":
            _copy_parquet(path, file)
        else:
            with _unpacked(path) as source, _packed(file, path.suffix, work) as sink:
                while block := source.read(_BYTES_AT_ONCE):
                    sink.write(block)
        file.flush()
        os.fsync(file.fileno())
    return time.process_time() - start


def main() -> None:
    folder, output, count, work = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    if module := {".parquet": "pyarrow.parquet", ".gz": "isal.igzip"}.get(paths[0].suffix):
        importlib.import_module(module)  # Before the fork, so that it is not timed.
    context = multiprocessing.get_context("fork")
    ready = context.Barrier(count + 1)
    with context.Pool(count, ready.wait) as pool:
        ready.wait()
        start = time.perf_counter()
        each = pool.map(functools.partial(_process, folder, output, work), paths, max(1, len(paths) // (50 * count)))
        print(time.perf_counter() - start, sum(each), file=sys.stderr)


if __name__ == "__main__":
    main()
