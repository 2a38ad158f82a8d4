"""A table's bytes as lines of text, whatever the compression, the encoding and the line ends."""

import codecs
import io
import logging
import re
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from embedgpu.errors import DataError, SettingsError
from embedgpu.text.source import open_input

log = logging.getLogger("embedgpu")
_CHUNK_SIZE = 1 << 16
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"PAR1\x15": "Parquet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}
# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKED_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_SURROGATE = re.compile("[\ud800-\udfff]")
# Marking bad bytes, instead of failing on their chunk, lets the message give their line.
_MARK_BAD_BYTES = "embedgpu.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", error.end))


class Line(NamedTuple):
    number: int
    text: str


def fault(name: str, line: int, problem: str) -> DataError:
    return DataError(f"Line {line:,} of '{name}' {problem}")


def _check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, UnicodeError):
        raise SettingsError(f"Unknown -encoding {encoding!r}. Examples are utf-8, cp1252 and shift_jis.") from None


def _evident_encoding(head: bytes) -> str | None:
    for encoding in _MARKED_ENCODINGS:
        if head.startswith("\ufeff".encode(encoding)):
            return encoding
    # In any script, separators and line ends are ASCII, and have a zero byte in UTF-16.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if (even + odd) * 100 > len(head) and max(even, odd) > 2 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _split_lines(head: bytes, rest: IO[bytes], encoding: str, errors: str) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), translate=True)
    chunk = head
    unfinished: list[str] = []
    while True:
        *finished, tail = decoder.decode(chunk, final=not chunk).split("\n")
        for text in finished:
            yield "".join([*unfinished, text, "\n"])
            unfinished = []
        unfinished.append(tail)
        if not chunk:
            break
        chunk = rest.read(_CHUNK_SIZE)
    if last := "".join(unfinished).removesuffix("\x1a"):  # DOS ends a file with this.
        yield last


def _utf8_or_windows(name: str, lines: Iterable[Line]) -> Iterator[Line]:
    """The first line beyond ASCII decides, however late it comes: the two encodings agree on all before it."""
    deciding_line, is_utf8 = 0, True
    for number, text in lines:
        if not text.isascii():
            fits_utf8 = not _SURROGATE.search(text)
            if not deciding_line:
                deciding_line, is_utf8 = number, fits_utf8
                if not is_utf8:
                    log.warning(
                        f"line {number:,} of '{name}' is not UTF-8, so the table is read as Windows-1252; "
                        "if that is wrong, give -encoding"
                    )
            if fits_utf8 != is_utf8:
                contrast = "is not UTF-8, but line {:,} is" if is_utf8 else "is UTF-8, but line {:,} is not"
                raise fault(name, number, f"{contrast.format(deciding_line)}. Repair the file, or give -encoding.")
            if not is_utf8:
                text = text.encode(errors="surrogateescape").decode("cp1252", _MARK_BAD_BYTES)
        yield Line(number, text)


def _decoded(name: str, content: IO[bytes], encoding: str | None) -> Iterator[Line]:
    head = content.read(_CHUNK_SIZE)
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise DataError(f"'{name}' is {kind}. Save or unpack it as CSV, TSV or JSON Lines first.")
    evident = _evident_encoding(head)
    if evident and encoding and evident.startswith(codecs.lookup(encoding).name):
        encoding = evident  # Python's utf-16 refuses a stream without a byte order mark.
    encoding = encoding or evident
    texts = _split_lines(head, content, encoding or "utf-8", _MARK_BAD_BYTES if encoding else "surrogateescape")
    lines: Iterable[Line] = (Line(number, text) for number, text in enumerate(texts, 1))
    for number, text in lines if encoding else _utf8_or_windows(name, lines):
        if not text.isascii() and _SURROGATE.search(text):
            raise fault(name, number, f"is not {encoding or 'UTF-8 or Windows-1252'}. Give the table's -encoding.")
        if "\0" in text:
            raise fault(name, number, "holds a zero byte. If the file is text, give its -encoding.")
        yield Line(number, text.lstrip("\ufeff"))  # Joined files have a mark at the start of each part.


def read_lines(name: str, encoding: str | None = None) -> Iterator[Line]:
    """The lines of a file, or of standard input for `-`. Every line end becomes LF."""
    if encoding is not None:
        _check_encoding(encoding)
    with open_input(name) as content:
        yield from _decoded(name, content, encoding)
