"""Corpora as people have them: trees of shards. One shard is encoded, and the others are copies of it.

The articles repeat after 48 MB, which is far past what the codecs look back on.
"""

import functools
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from zlib_ng import gzip_ng

from benchmarks.copying import ZSTD_LEVEL, zstd
from benchmarks.harness import Bench, Row
from embedgpu.system.threads import for_each

LABELS = ("good", "random")
_GZIP_LEVEL = 6
_ROW_GROUP = 10_000


class Shards(NamedTuple):
    folder: Path
    suffix: str
    files: int
    records: int
    text_bytes: int


@functools.cache
def articles(data: Path) -> list[bytes]:
    return (data / "wiki_docs" / "train.txt").read_bytes().splitlines()


def _texts(bench: Bench, size: float) -> list[bytes]:
    """The fewest articles that have so many bytes, with a tab between sentences."""
    texts = []
    for text in itertools.cycle(articles(bench.data)):
        texts.append(text)
        if (size := size - len(text)) <= 0:
            break
    return texts


def _records(texts: list[bytes]) -> Iterator[Row]:
    for number, text in enumerate(texts):
        page = text.decode().replace("\t", "\n")
        yield {"id": f"page-{number}", "text": page, "url": f"https://example.org/pages/{number}"}


def _json_lines(texts: list[bytes], **more: str) -> Iterator[bytes]:
    """A text that repeats is escaped only once, since one file may have gigabytes."""
    escape = functools.cache(lambda text: json.dumps(text.decode().replace("\t", "\n"), ensure_ascii=False).encode())
    rest = "".join(f', "{name}": "{value}"' for name, value in more.items()).encode()
    form = b'{"id": "page-%d", "text": %s, "url": "https://example.org/pages/%d"%s}\n'
    return (form % (number, escape(text), number, rest) for number, text in enumerate(texts))


def _write_lines(path: Path, lines: Iterator[bytes], threads: int) -> None:
    """As one zstd frame or gzip member, if the name asks for it."""
    if path.suffix == ".zst":
        knobs = zstd.CompressionParameter
        file = zstd.open(path, "wb", options={knobs.compression_level: ZSTD_LEVEL, knobs.nb_workers: threads})
    else:
        file = gzip_ng.open(path, "wb", _GZIP_LEVEL) if path.suffix == ".gz" else path.open("wb")
    with file:
        while block := b"".join(itertools.islice(lines, 1000)):
            file.write(block)


def _write_parquet(path: Path, records: Iterator[Row]) -> None:
    import pyarrow
    from pyarrow import parquet

    schema = pyarrow.schema([(name, pyarrow.string()) for name in ("id", "text", "url")])
    with parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        while group := list(itertools.islice(records, _ROW_GROUP)):
            writer.write_table(pyarrow.Table.from_pylist(group, schema))


def _write_tree(bench: Bench, folder: Path, suffix: str, files: int, texts: list[bytes], **more: str) -> None:
    in_a_folder = max(16, files // 100)
    first, *copies = paths = [folder / f"{each // in_a_folder:03}" / f"{each:06}{suffix}" for each in range(files)]
    for parent in {path.parent for path in paths}:
        parent.mkdir(parents=True)
    if suffix == ".parquet":
        _write_parquet(first, _records(texts))
    else:
        lines = (text + b"\n" for text in texts) if suffix == ".txt" else _json_lines(texts, **more)
        _write_lines(first, lines, bench.threads)

    def copy(some: Iterable[Path]) -> None:
        for path in some:
            shutil.copyfile(first, path)

    for_each(copy, [copies[start :: bench.threads] for start in range(bench.threads)], bench.threads)


def _once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """It gets its name when it is whole. It is on the disk by then, so that no measurement waits for that."""
    if not folder.exists():
        shutil.rmtree(partial := folder.with_name(f"{folder.name}.partial"), ignore_errors=True)
        partial.mkdir(parents=True)
        fill(partial)
        os.sync()
        partial.rename(folder)
    return folder


def shards(bench: Bench, suffix: str, files: int, size: float) -> Shards:
    """So many files with at least `size` bytes of text in all. The suffix `.txt` gives the texts as plain lines."""
    texts = _texts(bench, size / files)
    folder = bench.corpus / f"{files}x{len(texts)}{suffix.replace('.', '_')}"
    _once(folder, lambda partial: _write_tree(bench, partial, suffix, files, texts))
    return Shards(folder, suffix, files, files * len(texts), files * sum(map(len, texts)))


def labelled(bench: Bench, files: int, size: float) -> tuple[Shards, Path]:
    """Shards in zstd, with a folder for each label, which the field `kind` also has. And the same as labelled lines."""
    texts, copies = _texts(bench, len(LABELS) * size / files), files // len(LABELS)

    def fill(folder: Path) -> None:
        lines: list[bytes] = []
        for number, label in enumerate(LABELS):
            own = texts[number :: len(LABELS)]
            _write_tree(bench, folder / "shards" / label, ".jsonl.zst", copies, own, kind=label)
            lines += [b"".join(b"__label__%s %s\n" % (label.encode(), text) for text in own)]
        with (folder / "lines.txt").open("wb") as file:
            file.writelines(lines * copies)

    folder = _once(bench.corpus / f"{copies}x{len(texts)}_labelled", fill)
    counts = copies * len(texts), copies * sum(map(len, texts))
    return Shards(folder / "shards", ".jsonl.zst", copies * len(LABELS), *counts), folder / "lines.txt"
