"""Cutting a text into blocks of whole lines. One thread cuts, and leaves the reading and copying to all."""

import codecs
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedgpu.system.streams import (
    CHUNK_SIZE,
    HEAD_SIZE,
    check_line_length,
    is_plain_file,
    marked_encoding,
    named_failure,
)

_LONGEST_WAIT_FOR_LF = 1 << 26
_TEXT = re.compile(rb"\S")
_CR_BEFORE_TEXT = re.compile(rb"\r\S")


@dataclass(frozen=True)
class FileRange:
    """Bytes of a plain file, which the thread that scans them reads for itself."""

    path: str
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __bytes__(self) -> bytes:
        content = bytearray(len(self))
        self.read_into(memoryview(content))
        return bytes(content)

    def read_into(self, target: memoryview) -> None:
        with named_failure(self.path), Path(self.path).open("rb") as file:
            file.seek(self.start)
            if file.readinto(target) < len(self):
                raise OSError("it became shorter meanwhile")


Block = list[bytes | memoryview | FileRange]  # Pieces that make whole lines when joined.


def joined(block: Block) -> bytes:
    return b"".join(map(bytes, block))


def copy_block(block: Block, target: memoryview) -> None:
    for part in block:
        if isinstance(part, FileRange):
            part.read_into(target[: len(part)])
        else:  # NumPy copies without the GIL.
            np.frombuffer(target, np.uint8, len(part))[:] = np.frombuffer(part, np.uint8)
        target = target[len(part) :]


def _settles_line_ends(start: bytes, ending_cr: re.Pattern[bytes] = _CR_BEFORE_TEXT) -> bool:
    """Whether a text that starts so has lines that end in LF. One last LF after lines that end in CR does not count."""
    end = start.find(b"\n")
    return end >= 0 and bool(_TEXT.search(start, end) or not ending_cr.search(start, 0, end))


def _with_lf_for_cr(chunks: Iterable[bytes]) -> Iterator[bytes]:
    follows_cr = False
    for chunk in chunks:
        rest = chunk.removeprefix(b"\n") if follows_cr else chunk
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        follows_cr = chunk.endswith(b"\r")


def with_lf_ends(chunks: Iterator[bytes], ending_cr: re.Pattern[bytes] = _CR_BEFORE_TEXT) -> Iterator[bytes]:
    """CR ends the lines of a text that has no LF before its end. In any other text it stays.

    `ending_cr` finds a CR that ends a line. Without one, the first LF settles it, and nothing more is waited for.
    """
    start = bytearray()
    for chunk in chunks:
        had_lf = b"\n" in start[-HEAD_SIZE:]
        start += chunk
        if (had_lf or b"\n" in chunk) and _settles_line_ends(bytes(start), ending_cr):
            return itertools.chain([bytes(start)], chunks)
        if len(start) > _LONGEST_WAIT_FOR_LF:
            break
    return _with_lf_for_cr(itertools.chain([bytes(start)], chunks))


def head_of(path: str) -> bytes:
    with named_failure(path), Path(path).open("rb") as file:
        return file.read(HEAD_SIZE)


def has_plain_lines(path: str) -> bool:
    """Whether it is a regular file whose bytes are its text, with lines that end in LF."""
    with named_failure(path):
        if not is_plain_file(path):
            return False
    head = head_of(path)
    return marked_encoding(head) in (None, "utf-8") and _settles_line_ends(head)


def file_blocks(path: str, size: int) -> Iterator[Block]:
    """Of a file that `has_plain_lines`. Each ends with the line that fills its `size`, and only that line is read."""
    with named_failure(path), Path(path).open("rb") as file:
        start = len(codecs.BOM_UTF8) if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8 else 0
        end = file.seek(0, os.SEEK_END)
        while start < end:
            stop = middle = file.seek(min(start + size, end) - 1)
            is_closed = False
            while not is_closed and (piece := file.readline(CHUNK_SIZE)):
                is_closed = piece.endswith(b"\n")
                stop += len(piece)
                check_line_length(path, stop - middle - 1)
            if stop <= middle:
                raise OSError("it became shorter meanwhile")
            yield [FileRange(path, start, stop)] if is_closed else [FileRange(path, start, stop), b"\n"]
            start = stop


def stream_blocks(name: str, chunks: Iterable[bytes], size: int, interactive: bool = False) -> Iterator[Block]:
    """Like `file_blocks`, and nothing is copied. With `interactive`, no line waits for a later chunk."""
    block: Block = []
    block_size, line_size = 0, 0  # The latter is that of the line which has not ended yet.
    for chunk in chunks:
        lines_end = chunk.rfind(b"\n") + 1
        check_line_length(name, line_size + (chunk.index(b"\n") if lines_end else len(chunk)))
        line_size = len(chunk) - lines_end if lines_end else line_size + len(chunk)
        start = 0
        while start < lines_end and (interactive or block_size + lines_end - start >= size):
            last = min(start + max(0, size - block_size - 1), lines_end - 1)
            stop = chunk.index(b"\n", last) + 1
            yield [*block, memoryview(chunk)[start:stop]]
            block, block_size, start = [], 0, stop
        if start < len(chunk):
            block.append(memoryview(chunk)[start:])
            block_size += len(chunk) - start
    if block:
        yield [*block, b"\n"] if line_size else block
