"""JSON Lines. Only the text is parsed out of a record, and the rest of its bytes pass through as they are."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from embedgpu.core.texts import Allocate, Texts
from embedgpu.formats import results
from embedgpu.inference import feeds
from embedgpu.inference.feeds import Feed, Page
from embedgpu.records.base import Fields, Piece, Records, Verdicts
from embedgpu.text import arrow
from embedgpu.text.cells import encoded
from embedgpu.text.source import Block, Source

_LINES_ONE_BY_ONE = 16
_OPEN, _CLOSE, _CR = b"{}\r"


class _Parsed(NamedTuple):
    lines: Texts
    are_good: np.ndarray
    problems: dict[int, str]  # A blank line is neither good nor a problem.


class JsonLines(Records):
    def __init__(self, path: str, fields: Fields) -> None:
        super().__init__(path)
        self._fields, self._arrow = fields, arrow.library("Reading JSON Lines")
        self._json = arrow.library("Reading JSON Lines", "pyarrow.json")
        # A value in a field that is to be added fails the parse, and so gets a closer look.
        types = self._arrow.large_binary(), self._arrow.null(), self._arrow.null()
        schema = self._arrow.schema(zip(fields, types, strict=True))
        self._options = self._json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
        self._keys = b", %s: " % json.dumps(fields.label).encode(), b", %s: " % json.dumps(fields.score).encode()

    def feed(self) -> Feed:
        return feeds.of_blocks(replace(Source.single(self.path), refused=()), self._load, cr_ends_line=True)

    def _load(self, block: Block, allocate: Allocate) -> Page:
        lines, problems = Texts.of_lines(feeds.padded_block(block, allocate), drops_mark=True), dict[int, str]()
        texts = self._arrow.chunked_array(list(self._parse(lines, 0, problems)), self._arrow.large_binary())
        are_good = arrow.are_present(texts)
        for place in np.flatnonzero(~are_good).tolist():
            problems.setdefault(place, f"it has no text in the field '{self._fields.text}'")
        problems = {place: problem for place, problem in problems.items() if problem}
        return Page(arrow.texts_of(texts, allocate), _Parsed(lines, are_good, problems))

    def _parse(self, lines: Texts, first: int, problems: dict[int, str]) -> Iterator[Any]:
        """Arrow is fast, but refuses a whole stretch for one record. So such a stretch is halved until it is short."""
        if (texts := self._parse_together(lines)) is not None:
            yield from texts.chunks
        elif lines.size > _LINES_ONE_BY_ONE:
            yield from self._parse(lines.take(slice(half := lines.size // 2)), first, problems)
            yield from self._parse(lines.take(slice(half, None)), first + half, problems)
        else:
            parsed = list(map(self._parse_one, lines.as_list()))
            problems.update((first + place, each) for place, each in enumerate(parsed) if isinstance(each, str))
            yield self._arrow.array(
                [None if isinstance(each, str) else each for each in parsed], self._arrow.large_binary()
            )

    def _parse_together(self, lines: Texts) -> Any:
        """Arrow pays no heed to lines. But if each is in braces, and the numbers agree, then each is one record."""
        data, last = lines.data, lines.stops - 1
        if not ((data[lines.starts] == _OPEN) & (data[last - (data[last] == _CR)] == _CLOSE)).all():
            return None
        content = self._arrow.py_buffer(data[lines.span])
        try:
            whole = self._json.ReadOptions(use_threads=False, block_size=min(content.size + 1, 2**31 - 1))
            table = self._json.read_json(self._arrow.BufferReader(content), whole, self._options)
        except self._arrow.ArrowException:
            return None
        return table[self._fields.text] if len(table) == lines.size else None

    def _parse_one(self, line: bytes) -> bytes | str:
        """The text, or what is wrong with the record."""
        if not line.strip():
            return ""
        try:
            record = json.loads(line.decode(errors="surrogateescape"), parse_int=float)
        except (ValueError, RecursionError) as error:
            return f"it is not JSON ({getattr(error, 'msg', 'too deeply nested')})"
        if not isinstance(record, dict):
            return "it is not an object"
        for name in self._fields[1:]:
            if record.get(name) is not None:
                raise self._fields.refuse_clash(name, self.path)
        text = record.get(self._fields.text)
        return encoded(text) if isinstance(text, str) else f"it has no text in the field '{self._fields.text}'"

    def finish(self, page: Page, verdicts: Verdicts) -> Piece:
        parsed, rows = page.origin, page.rows
        lines, are_good, (names, ids, scores, filters) = parsed.lines.take(rows), parsed.are_good[rows], verdicts
        problems = {
            place - rows.start: each for place, each in parsed.problems.items() if rows.start <= place < rows.stop
        }
        kept = np.flatnonzero(are_good & (ids >= 0)) if filters else np.arange(lines.size)
        content = results.extended_objects(lines.take(kept), are_good[kept], self._keys, names, ids[kept], scores[kept])
        return Piece(content, lines.size, len(kept), lines.span.stop - lines.span.start + 1, problems)
