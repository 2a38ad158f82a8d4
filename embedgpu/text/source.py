"""Files, pipes and shards as blocks of whole lines."""

import codecs
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Share
from embedgpu.errors import DataError
from embedgpu.system import streams
from embedgpu.system.blocks import Block, file_blocks, has_plain_lines, head_of, joined, stream_blocks, with_lf_ends
from embedgpu.system.folders import require_readable
from embedgpu.system.paths import FilePath
from embedgpu.system.streams import CHUNK_SIZE, HEAD_SIZE, named_failure
from embedgpu.system.threads import ordered_map
from embedgpu.text.input_files import text_size
from embedgpu.text.kinds import require_lines, require_text, tables_refused

R = TypeVar("R")
Place = int | str  # A line's number. Among several files it also names one: "7 of 'a.jsonl'".
BLOCK_SIZE = 1 << 20

_BLOCKS_PER_SHARE = 256


def is_plain(path: str) -> bool:
    """Whether it is a regular file whose bytes are its text, with lines that end in LF. One of no text is refused."""
    if not has_plain_lines(path):
        return False
    with named_failure(path):
        require_text(head_of(path))
    return True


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
        require_readable(name)
        return cls(name, (name,))

    @classmethod
    def examples(cls, path: FilePath, settings: Settings) -> "Source":
        """Examples in plain lines, whose path `-compressFile gzip` turns into numbered shards."""
        source = cls._shards(os.fspath(path), settings.num_gz_file) if settings.compress_file else cls.single(path)
        return replace(source, refused=tables_refused(settings.label_doc)).read_with(settings)

    def read_with(self, settings: Settings) -> "Source":
        """With `-lines`, no kind of table is refused."""
        return replace(self, refused=()) if settings.lines else self

    @classmethod
    def _shards(cls, name: str, count: int) -> "Source":
        if count == 1 and not Path(f"{name}00.gz").exists() and Path(name).exists():
            return cls.single(name)
        return cls(name, tuple(cls.single(f"{name}{shard:02d}.gz").name for shard in range(count)))

    @property
    def size(self) -> int:
        """Bytes on disk; 0 for a pipe."""
        return sum(Path(path).stat().st_size for path in self.paths if path != "-")

    @property
    def text_size(self) -> int:
        """An estimate of the bytes once they are unpacked."""
        return sum(text_size(path) for path in self.paths if path != "-")

    @property
    def is_plain(self) -> bool:
        """Whether its blocks are ranges of files, which cost nothing until they are read."""
        return all(map(is_plain, self.paths))

    def table_settings_used(self) -> set[str]:
        return set()

    def part(self, share: Share) -> "Source":
        if share.parts == 1:
            return self
        for path in self.paths:
            if path == "-" or not Path(path).is_file():
                raise DataError(f"Several processes cannot share '{path}', which is a pipe. Give them a file.")
        return replace(self, name=f"{self.name}, part {share.number + 1} of {share.parts}", share=share)

    def blocks(self, cr_ends_line: bool = True, interactive: bool = False, threads: int = 1) -> Iterator[Block]:
        """Whole lines, each ending in LF. With `interactive`, a block is yielded as soon as a line is there."""
        size = self.block_size(threads) if self.share.parts == 1 else self._shared_size
        every = self.blocks_of(size, cr_ends_line, interactive)
        return itertools.islice(every, self.share.number, None, self.share.parts)

    def block_size(self, threads: int) -> int:
        """Between blocks, many threads queue for the GIL. A large input can afford fewer blocks."""
        return BLOCK_SIZE * (4 if threads > 4 and self.text_size > 256 * BLOCK_SIZE else 1)

    def map_blocks(self, function: Callable[[Block], R], size: int, threads: int) -> Iterator[R]:
        """What a function gives for each block, in order. It runs on any thread, and its results must be small."""
        return ordered_map(function, self.blocks_of(size), threads)

    def line_number(self, number: int) -> Place:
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
                require_lines(path, head_of(path).removeprefix(codecs.BOM_UTF8), self.refused)
                yield from file_blocks(path, size)
                continue
            with streams.open_input(path) as content:
                yield from self._blocks_in(path, content, "", size, cr_ends_line, interactive)

    def _blocks_in(
        self, path: str, content: Any, encoding: str, size: int, cr_ends_line: bool, interactive: bool
    ) -> Iterator[Block]:
        chunks = streams.utf8_chunks(path, content, encoding, min(size, CHUNK_SIZE), interactive)
        head, text = streams.peeked(streams.as_stream(chunks), HEAD_SIZE, interactive)
        require_text(head)
        if cr_ends_line:
            chunks = with_lf_ends(streams.chunks_of(text, streams.UNPACKED_SIZE))
            head, text = streams.peeked(streams.as_stream(chunks), HEAD_SIZE, interactive)
        require_lines(path, head, self.refused)
        return stream_blocks(path, streams.chunks_of(text, streams.UNPACKED_SIZE), size, interactive)


@dataclass(frozen=True, eq=False)
class Streamed(Source):
    """An input that has been opened already, and can be read once."""

    stream: Any  # Decompressed, and at its start.
    encoding: str = ""

    def blocks_of(self, size: int, cr_ends_line: bool = True, interactive: bool = False) -> Iterator[Block]:
        with named_failure(self.name):
            yield from self._blocks_in(self.name, self.stream, self.encoding, size, cr_ends_line, interactive)


@dataclass(frozen=True, eq=False)
class Excerpt(Source):
    """Some blocks of an input."""

    content: list[Block]
    locate: Callable[[int], Place] = int  # From a line's number among these to its number in the input.

    def blocks(self, cr_ends_line: bool = True, interactive: bool = False, threads: int = 1) -> Iterator[Block]:
        return (block for block in self.content if any(map(len, block)))

    def line_number(self, number: int) -> Place:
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
