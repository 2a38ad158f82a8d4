"""Input as people have it: files, pipes, shards, compressed or UTF-16, turned into blocks of whole lines."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Share
from embedgpu.errors import DataError
from embedgpu.system.paths import FilePath

BLOCK_SIZE = 1 << 20

_BLOCKS_PER_SHARE = 256
_HEAD_SIZE = 10
_PROBE_SIZE = 1 << 16
_LONGEST_WAIT_FOR_LF = 1 << 26
_LF = ord("\n")
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_UNSUPPORTED = {b"PK\x03\x04": "a zip archive", b"\x28\xb5\x2f\xfd": "compressed with zstd", b"PAR1\x15": "Parquet"}
# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_WIDE_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class FileRange:
    """Bytes of a plain file, which the thread that scans them reads for itself."""

    path: str
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __bytes__(self) -> bytes:
        self.read_into(memoryview(content := bytearray(len(self))))
        return bytes(content)

    def read_into(self, target: memoryview) -> None:
        with _named_failure(self.path), Path(self.path).open("rb") as file:
            file.seek(self.start)
            if file.readinto(target) < len(self):
                raise OSError("it became shorter meanwhile")


Block = list[bytes | memoryview | FileRange]  # Pieces that make whole lines when joined.


def joined(block: Block) -> bytes:
    return b"".join(map(bytes, block))


class _Replayed(io.RawIOBase):
    """A stream with its first bytes put back. A pipe cannot seek, and `peek` may return too few."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = head, rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._head:
            return self._rest.readinto1(buffer)
        size = min(len(buffer), len(self._head))
        buffer[:size], self._head = self._head[:size], self._head[size:]
        return size


def decompressed(stream: Any) -> Any:
    """A binary stream's content, recognising compression by its first bytes."""
    head = b""
    # No signature holds a line end, and someone who has typed a short line is waiting for its answer.
    while len(head) < _HEAD_SIZE and b"\n" not in head and (more := stream.read1(_HEAD_SIZE - len(head))):
        head += more
    whole = io.BufferedReader(_Replayed(head, stream))
    for magic, open_compressed in _DECOMPRESSORS.items():
        if re.match(magic, head):
            return open_compressed(whole)
    return whole


def describe_failure(error: Exception) -> str:
    if isinstance(error, EOFError):
        return "the compressed data is cut short"
    return getattr(error, "strerror", None) or str(error)


READ_FAILURES = (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError)


def utf8_chunks(read: Callable[[int], bytes], size: int) -> Iterator[bytes]:
    """A stream in parts. UTF-16 and UTF-32 with a byte order mark become UTF-8; other bytes pass as they are."""
    chunk = read(max(size, _HEAD_SIZE))
    for magic, kind in _UNSUPPORTED.items():
        if chunk.startswith(magic):
            raise OSError(f"it is {kind}; unpack it to text first, or pipe the text in")
    if b'{"embedgpu_corpus"' in chunk[:48] and b"\0" in chunk[:8]:
        raise OSError("it is a prepared corpus, which serves only as an uncompressed training file")
    encoding = next((name for mark, name in _WIDE_ENCODINGS.items() if chunk.startswith(mark)), None)
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    while chunk:
        yield decoder.decode(chunk).encode() if decoder else chunk
        chunk = read(size)
    if decoder:
        decoder.decode(b"", final=True)


def _is_unmarked_utf16(head: bytes) -> bool:
    """Whether ASCII characters, a line end among them, stand as pairs of bytes that all have one byte order."""
    little = np.frombuffer(head, "<u2", len(head) // 2)
    orders = [units[(units > 0) & (units < 128)] for units in (little, little.byteswap())]
    fewer, more = sorted(orders, key=len)
    return len(more) >= max(4, len(little) // 10, 10 * len(fewer)) and _LF in more


def _with_lf_ends(chunks: Iterator[bytes], cr_ends_line: bool) -> Iterator[bytes]:
    """Text without its byte order mark. CR ends the lines of a text that has no LF; in any other it is white space."""
    first: list[bytes] = []
    size, has_lf = 0, False
    for chunk in chunks:
        first.append(chunk if size else chunk.removeprefix(codecs.BOM_UTF8))
        size, has_lf = size + len(chunk), b"\n" in chunk
        if has_lf or size > _LONGEST_WAIT_FOR_LF:
            break
    if _is_unmarked_utf16(b"".join(part[:_PROBE_SIZE] for part in first[:2])):
        raise OSError("it looks like UTF-16 without a byte order mark; save it as UTF-8")
    for part in itertools.chain(first, chunks):
        yield part if has_lf or not cr_ends_line else part.replace(b"\r", b"\n")


def whole_lines(chunks: Iterable[bytes]) -> Iterator[Block]:
    """Regroup chunks so that none ends inside a line."""
    pending: Block = []
    for chunk in chunks:
        cut = chunk.rfind(b"\n") + 1
        if cut:
            yield [*pending, memoryview(chunk)[:cut]]
            pending = []
        if cut < len(chunk):
            pending.append(chunk[cut:])
    if pending:
        yield [*pending, b"\n"]


@contextlib.contextmanager
def _named_failure(path: str) -> Iterator[None]:
    try:
        yield
    except READ_FAILURES as error:
        raise DataError(f"Input file '{path}' cannot be read: {describe_failure(error)}.") from error


@contextlib.contextmanager
def open_input(path: str) -> Iterator[Any]:
    """A file, or standard input for `-`, decompressed. A failure to read it becomes a `DataError`."""
    with (
        _named_failure(path),
        contextlib.nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as raw,
    ):
        yield decompressed(raw)


def _is_plain(path: str) -> bool:
    """A regular file whose bytes are its text, with lines that end in LF."""
    if path == "-" or path.startswith("/dev/") or not Path(path).is_file() or not Path(path).stat().st_size:
        return False
    with open_input(path) as content, Path(path).open("rb") as file:
        head = file.read(_PROBE_SIZE)
        return (
            b"\n" in head and not _is_unmarked_utf16(head) and head == next(utf8_chunks(content.read, _PROBE_SIZE), b"")
        )


def _file_ranges(path: str, size: int) -> Iterator[Block]:
    """Only the end of each block is read here."""
    with _named_failure(path), Path(path).open("rb") as file:
        start = len(codecs.BOM_UTF8) if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8 else 0
        end = file.seek(0, os.SEEK_END)
        while start < end:
            file.seek(min(start + size, end) - 1)
            closed = file.readline().endswith(b"\n")
            stop = file.tell()
            if stop <= start:
                raise OSError("it became shorter meanwhile")
            yield [FileRange(path, start, stop)] if closed else [FileRange(path, start, stop), b"\n"]
            start = stop


@dataclass(frozen=True)
class Source:
    """One input: a file, standard input, or several shards."""

    name: str
    paths: tuple[str, ...]
    share: Share = field(default=Share(), kw_only=True)

    @classmethod
    def single(cls, path: FilePath) -> "Source":
        if not isinstance(path, str | os.PathLike):
            raise DataError(f"Expected the path of a text file, not {type(path).__name__}.")
        name = os.fspath(path)
        # Opening a named pipe to try it would end its writer, so only look.
        if name != "-" and not (os.access(name, os.R_OK) and not Path(name).is_dir()):
            reason = "it is a folder" if Path(name).is_dir() else "no such file"
            reason = "permission denied" if Path(name).is_file() else reason
            raise DataError(f"Input file '{name}' cannot be opened: {reason}.")
        return cls(name, (name,))

    @classmethod
    def examples(cls, path: FilePath, settings: Settings) -> "Source":
        """A training, validation or test input, which `-compressFile gzip` turns into numbered shards."""
        if not settings.compress_file:
            return cls.single(path)
        name = os.fspath(path)
        if settings.num_gz_file == 1 and not Path(f"{name}00.gz").exists() and Path(name).exists():
            return cls.single(name)
        return cls(name, tuple(cls.single(f"{name}{shard:02d}.gz").name for shard in range(settings.num_gz_file)))

    @property
    def size(self) -> int:
        """Bytes on disk; 0 for a pipe."""
        return sum(Path(path).stat().st_size for path in self.paths if path != "-")

    def part(self, share: Share) -> "Source":
        if share.parts == 1:
            return self
        for path in self.paths:
            if path == "-" or not Path(path).is_file():
                raise DataError(f"Several processes cannot share '{path}', which is a pipe. Give them a file.")
        return replace(self, name=f"{self.name}, part {share.number + 1} of {share.parts}", share=share)

    def blocks(self, cr_ends_line: bool = True, interactive: bool = False, threads: int = 1) -> Iterator[Block]:
        """Whole lines, each ending in LF. With `interactive`, a block is yielded as soon as a line is there."""
        # Between blocks, many threads queue for the GIL. A large input can afford fewer blocks.
        size = BLOCK_SIZE * (4 if threads > 4 and self.size > 256 * BLOCK_SIZE else 1)
        every = self._every_block(size if self.share.parts == 1 else self._shared_size, cr_ends_line, interactive)
        return itertools.islice(every, self.share.number, None, self.share.parts)

    def line_number(self, number: int) -> int:
        """The number in the whole input of one of this part's lines. It reads the input again."""
        others = 0
        for place, block in enumerate(self._every_block(self._shared_size) if self.share.parts > 1 else ()):
            lines = joined(block).count(b"\n")
            if place % self.share.parts == self.share.number:
                if number <= lines:
                    break
                number -= lines
            others += lines
        return others + number

    @property
    def _shared_size(self) -> int:
        return min(BLOCK_SIZE, self.size // (_BLOCKS_PER_SHARE * self.share.parts) + 1)

    def _every_block(self, size: int, cr_ends_line: bool = True, interactive: bool = False) -> Iterator[Block]:
        for path in self.paths:
            if _is_plain(path):
                yield from _file_ranges(path, size)
                continue
            with open_input(path) as content:
                chunks = utf8_chunks(content.read1 if interactive else content.read, size)
                yield from whole_lines(_with_lf_ends(chunks, cr_ends_line))
