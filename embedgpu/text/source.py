"""Files, pipes and shards as blocks of whole lines."""

import codecs
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Share
from embedgpu.errors import DataError
from embedgpu.system.paths import FilePath
from embedgpu.system.streams import (
    as_stream,
    check_line_length,
    is_plain_file,
    marked_encoding,
    named_failure,
    open_input,
    utf8_chunks,
)
from embedgpu.text.kinds import PROBE_SIZE, require_lines, require_text, tables_refused

BLOCK_SIZE = 1 << 20

_BLOCKS_PER_SHARE = 256
_LONGEST_WAIT_FOR_LF = 1 << 26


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
        else:
            target[: len(part)] = part
        target = target[len(part) :]


def _first_chunks(chunks: Iterator[bytes], interactive: bool) -> list[bytes]:
    """Enough to show what the text holds, and how its lines end."""
    first: list[bytes] = []
    size, has_lf = 0, False
    for chunk in chunks:
        first.append(chunk)
        size += len(chunk)
        has_lf = has_lf or b"\n" in chunk
        if (has_lf and (interactive or size >= PROBE_SIZE)) or size > _LONGEST_WAIT_FOR_LF:
            break
    return first


def whole_lines(name: str, chunks: Iterable[bytes]) -> Iterator[Block]:
    """Regroup chunks so that none ends inside a line."""
    pending: Block = []
    size = 0
    for chunk in chunks:
        cut = chunk.rfind(b"\n") + 1
        check_line_length(name, size + (chunk.index(b"\n") if cut else len(chunk)))
        if cut:
            yield [*pending, memoryview(chunk)[:cut]]
            pending, size = [], 0
        if cut < len(chunk):
            pending.append(chunk[cut:])
            size += len(chunk) - cut
    if pending:
        yield [*pending, b"\n"]


def _head_of(path: str) -> bytes:
    with named_failure(path), Path(path).open("rb") as file:
        return file.read(PROBE_SIZE)


def is_plain(path: str) -> bool:
    """Whether it is a regular file whose bytes are its text, with lines that end in LF."""
    with named_failure(path):
        if not is_plain_file(path):
            return False
        head = _head_of(path)
        if marked_encoding(head) not in (None, "utf-8") or b"\n" not in head:
            return False
        require_text(head)
    return True


def _file_ranges(path: str, size: int) -> Iterator[Block]:
    """Only the end of each block is read here."""
    with named_failure(path), Path(path).open("rb") as file:
        start = len(codecs.BOM_UTF8) if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8 else 0
        end = file.seek(0, os.SEEK_END)
        while start < end:
            middle = file.seek(min(start + size, end) - 1)
            is_closed = False
            while not is_closed and (piece := file.readline(BLOCK_SIZE)):
                is_closed = piece.endswith(b"\n")
                check_line_length(path, file.tell() - middle - 1)
            stop = file.tell()
            if stop <= middle:
                raise OSError("it became shorter meanwhile")
            yield [FileRange(path, start, stop)] if is_closed else [FileRange(path, start, stop), b"\n"]
            start = stop


@dataclass(frozen=True)
class Source:
    """One input: a file, standard input, or several shards."""

    name: str
    paths: tuple[str, ...]
    share: Share = field(default=Share(), kw_only=True)
    refused: tuple[str, ...] = field(default=tables_refused(), kw_only=True)  # Kinds of table that it may not hold.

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
        source = cls._shards(os.fspath(path), settings.num_gz_file) if settings.compress_file else cls.single(path)
        return replace(source, refused=tables_refused(settings.label_doc))

    @classmethod
    def _shards(cls, name: str, count: int) -> "Source":
        if count == 1 and not Path(f"{name}00.gz").exists() and Path(name).exists():
            return cls.single(name)
        return cls(name, tuple(cls.single(f"{name}{shard:02d}.gz").name for shard in range(count)))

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
        every = self.blocks_of(size if self.share.parts == 1 else self._shared_size, cr_ends_line, interactive)
        return itertools.islice(every, self.share.number, None, self.share.parts)

    def line_number(self, number: int) -> int:
        """The number in the whole input of one of this part's lines. It reads the input again."""
        others = 0
        for place, block in enumerate(self.blocks_of(self._shared_size) if self.share.parts > 1 else ()):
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

    def blocks_of(self, size: int, cr_ends_line: bool = True, interactive: bool = False) -> Iterator[Block]:
        """Like `blocks`, of about this size, and whatever the share."""
        for path in self.paths:
            if is_plain(path):
                require_lines(path, _head_of(path).removeprefix(codecs.BOM_UTF8), self.refused)
                yield from _file_ranges(path, size)
                continue
            with open_input(path) as content:
                chunks = utf8_chunks(path, content, size=size, interactive=interactive)
                yield from self._blocks_in(path, chunks, cr_ends_line, interactive)

    def _blocks_in(self, path: str, chunks: Iterator[bytes], cr_ends_line: bool, interactive: bool) -> Iterator[Block]:
        first = _first_chunks(chunks, interactive)
        head = as_stream(first).read(PROBE_SIZE)
        require_text(head)
        chunks = itertools.chain(first, chunks)
        # CR ends the lines of a text that has no LF. In any other it is white space.
        if cr_ends_line and not any(b"\n" in chunk for chunk in first):
            head = head.replace(b"\r", b"\n")
            chunks = (chunk.replace(b"\r", b"\n") for chunk in chunks)
        require_lines(path, head, self.refused)
        return whole_lines(path, chunks)


@dataclass(frozen=True, eq=False)
class Streamed(Source):
    """An input that has been opened already, and can be read once."""

    stream: Any  # Decompressed, and at its start.
    encoding: str = ""

    def blocks_of(self, size: int, cr_ends_line: bool = True, interactive: bool = False) -> Iterator[Block]:
        with named_failure(self.name):
            chunks = utf8_chunks(self.name, self.stream, self.encoding, size, interactive)
            yield from self._blocks_in(self.name, chunks, cr_ends_line, interactive)


@dataclass(frozen=True, eq=False)
class Excerpt(Source):
    """Some blocks of an input."""

    content: list[Block]
    locate: Callable[[int], int] = int  # From a line's number among these to its number in the input.

    def blocks(self, cr_ends_line: bool = True, interactive: bool = False, threads: int = 1) -> Iterator[Block]:
        return (block for block in self.content if any(map(len, block)))

    def line_number(self, number: int) -> int:
        return self.locate(number)


def in_groups(blocks: Iterable[Block], size: int) -> Iterator[tuple[list[Block], bool]]:
    """Groups of about so many bytes, each with whether it is the last. There is always one."""
    group: list[Block] = []
    filled = 0
    for block in blocks:
        if filled >= size:
            yield group, False
            group, filled = [], 0
        group.append(block)
        filled += sum(map(len, block))
    yield group, True
