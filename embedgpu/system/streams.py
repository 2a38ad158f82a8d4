"""Opening bytes: decompressing, decoding, and the limit on a line. Every reader starts here."""

import bz2
import codecs
import contextlib
import functools
import importlib
import io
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
HEAD_SIZE = 1 << 16  # Enough of a text to show what it holds.
_LONG_LINE = 1 << 25  # A longer line is also held against the memory that is left.
UNPACKED_SIZE = 1 << 22  # Of a chunk. Each costs a turn at the GIL.
_SIGNATURE_SIZE = 18  # The longest header of a frame of zstd.
_ZSTD_FRAME = b"\x28\xb5\x2f\xfd"
# The programs' defaults, but for gzip. ISA-L's level 2 is six times as fast as level 6, and its text a tenth larger.
_LEVELS = {"gz": 2, "bz2": 9, "xz": 6, "zst": 3}
_HIGHEST_LEVELS = {"zst": 22}
_HIGHEST_ISAL_LEVEL = 3
_GZIP_FRAMING = 31  # As zlib's wbits.
_SKIPPABLE_ZSTD_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
# A start that no text has. Any other spares the import of xopen, which also takes any "BZh" for bzip2.
_UNLIKE_TEXT = re.compile(rb"(?s).{0,3}[\x18\x1f\xfd]|BZh[1-9](1AY&SY|\x17rE8P\x90)")
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = {
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-8": codecs.BOM_UTF8,
}


class _Joined(io.BufferedIOBase):
    """Some chunks, and then what is left of a stream. Both pass through without a copy."""

    def __init__(self, chunks: Iterable[bytes], rest: Any) -> None:
        self._chunks, self._rest = filter(None, chunks), rest
        self._chunk, self._place = b"", 0

    def readable(self) -> bool:
        return True

    def _has_a_chunk(self) -> bool:
        if self._place >= len(self._chunk):
            self._chunk, self._place = next(self._chunks, b""), 0
        return bool(self._chunk)

    def peek(self, size: int) -> bytes:
        return self._chunk[self._place : self._place + size] if self._has_a_chunk() else b""

    def read1(self, size: int = CHUNK_SIZE) -> bytes:
        if not self._has_a_chunk():
            return self._rest.read1(size)
        piece = self.peek(size)
        self._place += len(piece)
        return piece

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(chunks_of(self))
        pieces = []
        while size and self._has_a_chunk():
            pieces.append(self.read1(size))
            size -= len(pieces[-1])
        if size:
            pieces.append(self._rest.read(size))
        return b"".join(pieces)

    def readinto(self, target: Any) -> int:
        return super().readinto(target) if self._has_a_chunk() else self._rest.readinto(target)

    def large_chunks(self, size: int) -> Iterator[bytes]:
        """All that is left. Its chunks stay as they are, and a pipe is waited for until it has `size` bytes."""
        while self._has_a_chunk():
            yield self.read1(len(self._chunk))
        yield from _large_chunks_of(self._rest, size)


def _large_chunks_of(stream: Any, size: int) -> Iterator[bytes]:
    return stream.large_chunks(size) if isinstance(stream, _Joined) else iter(functools.partial(stream.read, size), b"")


def as_stream(chunks: Iterable[bytes]) -> Any:
    """A binary file that reads these chunks."""
    return _Joined(chunks, io.BytesIO())


def chunks_of(stream: Any, size: int = CHUNK_SIZE) -> Iterator[bytes]:
    """A binary file's bytes as they arrive, at most `size` at a time."""
    return iter(functools.partial(stream.read1, size), b"")


def _is_regular_file(stream: Any) -> bool:
    """Whether it reads a file's own bytes, and can go back in them."""
    raw = getattr(stream, "raw", None)
    return isinstance(raw, io.FileIO) and stat.S_ISREG(os.fstat(raw.fileno()).st_mode)


def peeked(stream: Any, size: int, interactive: bool = False) -> tuple[bytes, Any]:
    """A stream's first bytes, and the whole stream again. A pipe cannot seek, and `peek` may return too few.

    With `interactive` it stops at a line end, since someone who has typed a short line is waiting for its answer.
    """
    if _is_regular_file(stream):
        head = stream.read(size)
        stream.seek(-len(head), os.SEEK_CUR)
        return head, stream
    head = b""
    taken: list[bytes] = []
    while len(head) < size and not (interactive and b"\n" in head):
        more = stream.read1(CHUNK_SIZE)
        if not more:
            return head, as_stream(taken)  # A terminal would wait for a second Ctrl-D.
        taken.append(more)
        head += more[: size - len(head)]
    return head, _Joined(taken, stream)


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


def _zstd() -> Any:
    return importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def _has_usual_window(head: bytes) -> bool:
    """Whether it starts a frame of zstd that needs at most 128 MB, as all do but those of `zstd --long`."""
    if not head.startswith(_ZSTD_FRAME):
        return False
    try:
        _zstd().ZstdDecompressor().decompress(head)
    except _zstd().ZstdError:
        return False
    return True


def _zstd_chunks(compressed: Any) -> Iterator[bytes]:
    """Python's own reader takes the GIL for every 8 kB, so that sixteen threads are no faster than one."""
    import pyarrow

    buffered = pyarrow.BufferedInputStream(pyarrow.PythonFile(compressed, "r"), UNPACKED_SIZE)
    content = pyarrow.CompressedInputStream(buffered, "zstd")
    try:
        yield from iter(functools.partial(content.read, UNPACKED_SIZE), b"")
    except OSError as error:
        raise EOFError if "Truncated" in str(error) else error from None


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


def _unpack(stream: Any) -> tuple[Any, bool]:
    """A stream's content, and whether it was compressed."""
    head, whole = peeked(stream, _SIGNATURE_SIZE, interactive=True)
    if not _UNLIKE_TEXT.match(head):
        return whole, False
    nameless: Any = _Joined([whole.read(len(head))], whole)
    if _has_usual_window(head):
        return as_stream(_with_plain_failures(_zstd_chunks(nameless))), True
    from xopen import xopen

    # Given no name, xopen goes by the content. It does not know the frame with which pzstd starts a file.
    content: Any = xopen(nameless, "rb", threads=0, format="zst" if _SKIPPABLE_ZSTD_FRAME.match(head) else None)
    if content is nameless:
        return nameless, False
    if isinstance(content, bz2.BZ2File):
        chunks = _every_stream(nameless, bz2.BZ2Decompressor)
    elif isinstance(content, lzma.LZMAFile):
        chunks = _every_stream(nameless, lzma.LZMADecompressor)
    else:
        chunks = chunks_of(content, UNPACKED_SIZE)
    return as_stream(_with_plain_failures(chunks)), True


def decompressed(stream: Any) -> Any:
    """A binary stream's content, whether it is plain or in gzip, bzip2, xz or zstd. Damage raises `OSError`."""
    return _unpack(stream)[0]


def is_plain_file(path: FilePath) -> bool:
    """Whether it is a regular file that is not compressed, so that it can be mapped, or read at any place."""
    if path == "-" or str(path).startswith("/dev/") or not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return not _unpack(file)[1]


@contextlib.contextmanager
def named_failure(path: FilePath) -> Iterator[None]:
    """Turn a failure to read into one of our errors, which names the file."""
    try:
        yield
    except OSError as error:
        raise DataError(f"Input file '{path}' cannot be read: {error.strerror or error}.") from error
    except ResourceError:
        raise
    except MemoryError as error:
        raise ResourceError(f"Out of memory while reading '{path}'. Does it have a very long line?") from error


@contextlib.contextmanager
def open_input(path: FilePath) -> Iterator[Any]:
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
    chunks = chunks_of(content, size) if interactive else _large_chunks_of(content, size)
    return limited(name, chunks if encoding in ("utf-8", "utf-8-sig") else _transcoded(chunks, encoding))


def compression_named(path: FilePath) -> str | None:
    """The compression that a name's ending asks for: gz, bz2, xz or zst."""
    ending = Path(path).suffix.lower().removeprefix(".").replace("zstd", "zst")
    return ending if ending in _LEVELS else None


def content_ending(path: FilePath) -> str:
    """A name's ending in lower case, before that of its compression: `.csv` for `A.CSV.gz`."""
    name = Path(path)
    return (Path(name.stem) if compression_named(name) else name).suffix.lower()


def check_level(compression: str, level: int) -> None:
    highest = _HIGHEST_LEVELS.get(compression, 9)
    if level > highest:
        raise SettingsError(f"-compressLevel must be at most {highest} for .{compression}, not {level}.")


def compress(data: Any, compression: str, level: int = 0) -> bytes:
    """One whole stream. Streams that follow one another read as one, so a file's parts can be made on many threads.

    Each codec is called once for all the data. A file object would copy the result twice while it holds the GIL.
    """
    level = level or _LEVELS[compression]
    if compression == "zst":
        return _zstd().compress(data, level)
    if compression == "gz":
        deflate = importlib.import_module("isal.isal_zlib" if level <= _HIGHEST_ISAL_LEVEL else "zlib_ng.zlib_ng")
        return deflate.compress(data, level, _GZIP_FRAMING)
    return bz2.compress(data, level) if compression == "bz2" else lzma.compress(data, preset=level)
