"""A table's numbered lines of text."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from embedgpu.errors import DataError, SettingsError
from embedgpu.text.decoding import Replayed, as_text, marked_encoding, open_input

log = logging.getLogger("embedgpu")
_HEAD_SIZE = 1 << 16
_UNDECODED = re.compile("[\ud800-\udfff]")


class Line(NamedTuple):
    number: int
    text: str


def fault(name: str, line: int, problem: str) -> DataError:
    return DataError(f"Line {line:,} of '{name}' {problem}")


def _encoding(head: bytes, given: str | None) -> str | None:
    evident = marked_encoding(head)
    # In any script, separators and line ends are ASCII, and have a zero byte in UTF-16.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if not evident and (even + odd) * 100 > len(head) and max(even, odd) > 2 * min(even, odd):
        evident = "utf-16-le" if odd > even else "utf-16-be"
    try:
        "a".encode(given or "utf-8")
    except (LookupError, UnicodeError):
        raise SettingsError(f"Unknown -encoding {given!r}. Examples are utf-8, cp1252 and shift_jis.") from None
    # Python's utf-16 refuses a stream without a byte order mark, so the evident byte order replaces it.
    return evident if not given or str(evident).startswith(codecs.lookup(given).name) else given


def read_lines(name: str, encoding: str | None = None) -> Iterator[Line]:
    """The lines of a file, or of standard input for `-`. Every line end becomes LF.

    Where no encoding is known, the first line beyond ASCII decides between UTF-8 and Windows-1252.
    """
    with open_input(name) as content:
        encoding = _encoding(head := content.read(_HEAD_SIZE), encoding)
        first_lines: dict[bool, int] = {}  # Of UTF-8, and of anything else.
        for number, text in enumerate(as_text(io.BufferedReader(Replayed(head, content)), encoding or "utf-8"), 1):
            if not (encoding or text.isascii()):
                is_utf8 = not _UNDECODED.search(text)
                if other := first_lines.get(not is_utf8):
                    contrast = (
                        f"is UTF-8, but line {other:,} is not" if is_utf8 else f"is not UTF-8, but line {other:,} is"
                    )
                    raise fault(name, number, f"{contrast}. Repair the file, or give -encoding.")
                if first_lines.setdefault(is_utf8, number) == number and not is_utf8:
                    log.warning(
                        f"line {number:,} of '{name}' is not UTF-8, so it is read as Windows-1252; see -encoding"
                    )
                text = text if is_utf8 else text.encode(errors="surrogateescape").decode("cp1252", "surrogateescape")
            if not text.isascii() and _UNDECODED.search(text):
                raise fault(name, number, f"is not {encoding or 'UTF-8 or Windows-1252'}. Give the table's -encoding.")
            if "\0" in text:
                raise fault(name, number, "holds a zero byte. If the file is text, give its -encoding.")
            # Joined files have a mark at the start of each part, and DOS ends a file with 0x1A.
            yield Line(number, text.lstrip("\ufeff").removesuffix("\x1a"))
