"""Opening a file, and turning its bytes into text. Every reader uses this."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from embedgpu.errors import DataError
from embedgpu.text import arrow

READ_FAILURES = (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError)
_HEAD_SIZE = 48


def _open_zstd(stream: Any) -> io.BufferedReader:
    return io.BufferedReader(arrow.library("Reading zstd").CompressedInputStream(stream, "zstd"))


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": _open_zstd,
}
_NOT_TEXT = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a spreadsheet or a zip archive; save or unpack it as text first",
    rb"PAR1\x15": "Parquet, which only classify reads; save it as text first",
    rb'(?s).{7}\0.*\{"embedgpu_corpus"': "a prepared corpus, which serves only as an uncompressed training file",
    rb'(?s).{7}\0.*\{"embedgpu_index"': "a saved index, which serves only as uncompressed candidates",
}


class Replayed(io.RawIOBase):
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


def _peeked(stream: Any) -> tuple[bytes, io.BufferedReader]:
    head = b""
    # No signature holds a line end, and someone who has typed a short line is waiting for its answer.
    while len(head) < _HEAD_SIZE and b"\n" not in head and (more := stream.read1(_HEAD_SIZE - len(head))):
        head += more
    return head, io.BufferedReader(Replayed(head, stream))


def decompressed(stream: Any) -> Any:
    """A binary stream's content, recognising compression by its first bytes."""
    head, whole = _peeked(stream)
    return next((open_it(whole) for magic, open_it in _DECOMPRESSORS.items() if re.match(magic, head)), whole)


def describe_failure(error: Exception) -> str:
    if isinstance(error, EOFError):
        return "the compressed data is cut short"
    return getattr(error, "strerror", None) or str(error)


@contextlib.contextmanager
def named_failure(path: str) -> Iterator[None]:
    try:
        yield
    except READ_FAILURES as error:
        raise DataError(f"Input file '{path}' cannot be read: {describe_failure(error)}.") from error


@contextlib.contextmanager
def open_input(path: str) -> Iterator[Any]:
    """A file, or standard input for `-`, decompressed. A failure to read it becomes a `DataError`."""
    with named_failure(path), contextlib.nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as raw:
        yield decompressed(raw)


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte order mark names. Files that are known to hold no text are refused."""
    for magic, kind in _NOT_TEXT.items():
        if re.match(magic, head):
            raise OSError(f"it is {kind}")
    # UTF-32 comes first because its little-endian mark starts with UTF-16's.
    encodings = "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8"
    return next((encoding for encoding in encodings if head.startswith("\ufeff".encode(encoding))), None)


def as_text(content: Any, encoding: str, newline: str | None = None) -> io.TextIOWrapper:
    """A byte that does not fit the encoding becomes a lone surrogate, so that a reader can name its line."""
    return io.TextIOWrapper(content, encoding, "surrogateescape", newline)


def utf8_chunks(content: Any, size: int, interactive: bool = False) -> Iterator[bytes]:
    """Marked UTF-16 and UTF-32 become UTF-8. Other bytes pass as they are, since tokens are compared as bytes."""
    head, content = _peeked(content)
    if (encoding := marked_encoding(head)) in (None, "utf-8"):
        return iter(lambda: content.read1(size) if interactive else content.read(size), b"")
    text = as_text(content, str(encoding), newline="")
    return map(str.encode, text if interactive else iter(lambda: text.read(size), ""))
