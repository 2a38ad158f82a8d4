"""Opening bytes: decompressing, decoding, and the limit on a line. Every reader starts here."""

import bz2
import codecs
import contextlib
import functools
import io
import itertools
import lzma
import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from embedgpu.errors import DataError, ResourceError, SettingsError
from embedgpu.system.memory import format_size, host_memory_limit
from embedgpu.system.paths import FilePath

LONGEST_LINE = 10**9  # In bytes, also of a record that spans lines. fastText's corpus fil9 is one line of 713 MB.
CHUNK_SIZE = 1 << 20
_LONG_LINE = 1 << 25  # A longer line is also held against the memory that is left.
_HEAD_SIZE = 48
_BUFFER_SIZE = 1 << 16
_LEVELS = {"gz": 6, "bz2": 9, "xz": 6, "zst": 3}  # By xopen's name for the format. They are the programs' defaults.
_SKIPPABLE_ZSTD_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
_TEXT_LIKE_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P\x90))")
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = {name: "\ufeff".encode(name) for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")}


class _Joined(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._unread))
        buffer[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size


def as_stream(chunks: Iterable[bytes]) -> io.BufferedReader:
    """A binary file that reads these chunks."""
    return io.BufferedReader(_Joined(chunks), _BUFFER_SIZE)


def chunks_of(stream: Any, size: int = CHUNK_SIZE) -> Iterator[bytes]:
    """A binary file's bytes as they arrive, at most `size` at a time."""
    return iter(functools.partial(stream.read1, size), b"")


def _is_regular_file(stream: Any) -> bool:
    """Whether it reads a file's own bytes, and can go back in them."""
    raw = getattr(stream, "raw", None)
    return isinstance(raw, io.FileIO) and stat.S_ISREG(os.fstat(raw.fileno()).st_mode)


def peeked(stream: Any, size: int = _HEAD_SIZE, interactive: bool = False) -> tuple[bytes, io.BufferedReader]:
    """A stream's first bytes, and the whole stream again. A pipe cannot seek, and `peek` may return too few.

    With `interactive` it stops at a line end, since someone who has typed a short line is waiting for its answer.
    """
    if _is_regular_file(stream):
        head = stream.read(size)
        stream.seek(-len(head), os.SEEK_CUR)
        return head, stream
    head = b""
    while len(head) < size and not (interactive and b"\n" in head):
        more = stream.read1(CHUNK_SIZE)
        if not more:
            return head, as_stream([head])  # A terminal would wait for a second Ctrl-D.
        head += more
    return head[:size], as_stream(itertools.chain([head], chunks_of(stream)))


def _every_stream(compressed: Any, new_decompressor: Any) -> Iterator[bytes]:
    """The content of bzip2 or xz streams that follow one another, perhaps with zero bytes between them.

    Python's own readers, which xopen uses, take padding or a damaged later stream for the end of the file.
    """
    decompressor = None
    for data in chunks_of(compressed, CHUNK_SIZE // 8):
        while data:
            if decompressor is None:
                data = data.lstrip(b"\0")
                if not data:
                    break
                decompressor = new_decompressor()
            yield decompressor.decompress(data, CHUNK_SIZE)
            while not (decompressor.eof or decompressor.needs_input):
                yield decompressor.decompress(b"", CHUNK_SIZE)
            data = decompressor.unused_data
            if decompressor.eof:
                decompressor = None
    if decompressor is not None:
        raise EOFError


def _with_plain_failures(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Turn the exceptions of the codecs, which share no base class, into `OSError`."""
    try:
        yield from chunks
    except EOFError as error:
        raise OSError("the compressed data is cut short") from error
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        raise OSError(f"the compressed data cannot be unpacked ({error})") from error


def _after(head: bytes, whole: Any) -> Iterator[bytes]:
    """What follows a stream's head. Nothing is read until it is wanted."""
    whole.read(len(head))
    yield from chunks_of(whole)


def _unpack(stream: Any) -> tuple[io.BufferedReader, bool]:
    """A stream's content, and whether it was compressed."""
    from xopen import xopen

    head, whole = peeked(stream, interactive=True)
    if not head or _TEXT_LIKE_BZIP2.match(head):
        return whole, False
    # Given no name, xopen goes by the content. It does not know the frame with which pzstd starts a file.
    nameless = as_stream(itertools.chain([head], _after(head, whole)))
    content: Any = xopen(nameless, "rb", threads=0, format="zst" if _SKIPPABLE_ZSTD_FRAME.match(head) else None)
    if content is nameless:
        return whole, False
    if isinstance(content, bz2.BZ2File):
        chunks = _every_stream(whole, bz2.BZ2Decompressor)
    elif isinstance(content, lzma.LZMAFile):
        chunks = _every_stream(whole, lzma.LZMADecompressor)
    else:
        chunks = chunks_of(content)
    return as_stream(_with_plain_failures(chunks)), True


def decompressed(stream: Any) -> io.BufferedReader:
    """A binary stream's content, whether it is plain or in gzip, bzip2, xz or zstd. Damage raises `OSError`."""
    return _unpack(stream)[0]


def is_plain_file(path: FilePath) -> bool:
    """Whether it is a regular file that is not compressed, so that it can be mapped, or read at any place."""
    if path == "-" or str(path).startswith("/dev/") or not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return not _unpack(file)[1]


def describe_failure(error: OSError) -> str:
    return error.strerror or str(error)


@contextlib.contextmanager
def named_failure(path: FilePath) -> Iterator[None]:
    """Turn a failure to read into one of our errors, which names the file."""
    try:
        yield
    except OSError as error:
        raise DataError(f"Input file '{path}' cannot be read: {describe_failure(error)}.") from error
    except ResourceError:
        raise
    except MemoryError as error:
        raise ResourceError(f"Out of memory while reading '{path}'. Does it have a very long line?") from error


@contextlib.contextmanager
def open_input(path: FilePath) -> Iterator[io.BufferedReader]:
    """A file, or standard input for `-`, decompressed. An `OSError` inside the block becomes a `DataError`."""
    with named_failure(path), contextlib.nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as raw:
        yield decompressed(raw)


@functools.lru_cache(maxsize=1)
def _memory_left(step: int, second: int) -> int | None:
    """Asking takes far longer than reading one line of a long record, so it is asked once for each step and second."""
    return host_memory_limit()


def check_line_length(name: FilePath, size: int, noun: str = "line") -> None:
    """Refuse a line or record of which so many bytes have been seen, if it is past the limit or cannot fit."""
    if size > LONGEST_LINE:
        raise DataError(f"'{name}' has a {noun} of more than {format_size(LONGEST_LINE)}, which is the limit.")
    if size > _LONG_LINE:
        available = _memory_left(size // CHUNK_SIZE, int(time.monotonic()))
        if available is not None and 2 * size > available:  # Every reader makes something of the line's size.
            raise ResourceError(
                f"'{name}' has a {noun} of {format_size(size)} or more, "
                f"which is too long for the {format_size(available)} of memory that are left."
            )


def limited(name: FilePath, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The same chunks, until a line that ends in neither LF nor CR is too long."""
    unended = 0
    for chunk in chunks:
        end = chunk.rfind(b"\n")
        if end < 0:
            end = chunk.rfind(b"\r")
        unended = unended + len(chunk) if end < 0 else len(chunk) - end - 1
        check_line_length(name, unended)
        yield chunk


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte order mark names."""
    return next((name for name, mark in _MARKS.items() if head.startswith(mark)), None)


def check_encoding(encoding: str) -> str:
    """Python's own name for an encoding that a user has named."""
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise SettingsError(f"Unknown -encoding {encoding!r}. Examples are utf-8, cp1252 and shift_jis.") from None
    return codecs.lookup(encoding).name


def _transcoded(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in chunks:
            text = decoder.decode(chunk).encode()
            line += text.count(b"\n")
            if text:
                yield text
        decoder.decode(b"", final=True)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise OSError(f"line {line:,} is not {encoding} ({getattr(error, 'reason', error)})") from error


def utf8_chunks(
    name: FilePath, content: Any, encoding: str | None = None, size: int = CHUNK_SIZE, interactive: bool = False
) -> Iterator[bytes]:
    """A stream's text as UTF-8, without its byte order mark and within the limit on a line.

    The mark decides the encoding, or else `encoding` does. UTF-8 passes unchecked, since tokens are compared as bytes.
    A byte that does not fit another encoding raises `OSError`. With `interactive`, no chunk waits for more input.
    """
    encoding = check_encoding(encoding or "utf-8")
    head, content = peeked(content, 4, interactive=True)
    if marked := marked_encoding(head):
        encoding = marked
        content.read(len(_MARKS[marked]))
    chunks = iter(functools.partial(content.read1 if interactive else content.read, size), b"")
    return limited(name, chunks if encoding in ("utf-8", "utf-8-sig") else _transcoded(chunks, encoding))


def compression_named(path: FilePath) -> str | None:
    """The compression that a name's ending asks for: gz, bz2, xz or zst."""
    ending = Path(path).suffix.lower().removeprefix(".").replace("zstd", "zst")
    return ending if ending in _LEVELS else None


def content_ending(path: FilePath) -> str:
    """A name's ending in lower case, before that of its compression: `.csv` for `A.CSV.gz`."""
    name = Path(path)
    return (Path(name.stem) if compression_named(name) else name).suffix.lower()


def compress(data: Any, compression: str) -> bytes:
    """One whole stream. Streams that follow one another read as one, so a file's parts can be made on many threads."""
    from xopen import xopen

    packed: Any = io.BytesIO()
    with xopen(packed, "wb", compresslevel=_LEVELS[compression], threads=0, format=compression) as file:
        file.write(data)
    return packed.getvalue()
