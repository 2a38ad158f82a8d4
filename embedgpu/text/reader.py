"""Reading text once, in parallel, into a dictionary and a corpus.

Threads scan blocks into token streams. One table then joins the blocks' vocabularies in file order, so the
result depends on neither the thread count nor the block size. The text is never read again: pipes work.
"""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled
from embedgpu.corpus import Corpus
from embedgpu.dictionary import Dictionary
from embedgpu.errors import DataError
from embedgpu.parallel import for_each, ordered_map, usable_threads
from embedgpu.settings import INT32_MAX, Settings
from embedgpu.text import diagnose
from embedgpu.text.assemble import OVERFLOW, VERDICTS, Layout, assemble
from embedgpu.text.scan import Rules, Scanned, Scratch, Spelling, Stream, scan
from embedgpu.text.source import Block, Source
from embedgpu.text.symbols import SymbolTable, pack_strings
from embedgpu.timing import phase

log = logging.getLogger("embedgpu")
_HEAD_SIZE = 1 << 20


class Part(NamedTuple):
    stream: Stream
    lines: int


@dataclass
class Tokenized:
    """A whole input after the first pass. Its streams hold ids of `seen`."""

    name: str
    seen: SymbolTable = field(default_factory=SymbolTable)
    parts: dict[int, Part] = field(default_factory=dict)
    lines: int = 0
    empty_token: int | None = None
    loose_weights: int = 0
    head: bytes = b""  # The first lines, to quote in messages.


class Loaded(NamedTuple):
    """The usable lines of an input, and the verdict on every line."""

    corpus: Corpus
    verdicts: np.ndarray


@compiled
def _rename(ids: np.ndarray, new_ids: np.ndarray) -> None:
    for i in range(len(ids)):
        if ids[i] >= 0:
            ids[i] = new_ids[ids[i]]


def tokenize(name: str, blocks: Iterable[Block], rules: Rules, threads: int, first_line: int = 1) -> Tokenized:
    text, scratch = Tokenized(name), Scratch()

    def scan_block(numbered: tuple[int, Block]) -> Scanned:
        number, block = numbered
        if number == 0:
            text.head = b"".join(block)[:_HEAD_SIZE]
        return scan(block, rules, scratch)

    for scanned in ordered_map(scan_block, enumerate(blocks), threads):
        if scanned.fault:
            raise DataError(diagnose.describe_fault(name, first_line + text.lines + scanned.lines, scanned))
        _rename(scanned.stream.ids, text.seen.add(scanned.strings, scanned.counts, scanned.string_hashes))
        text.parts[len(text.parts)] = Part(scanned.stream, scanned.lines)
        text.lines += scanned.lines
        text.loose_weights += scanned.loose_weights
    if rules.empty_tokens and (found := int(text.seen.find(pack_strings([b""]))[0])) >= 0:
        text.empty_token = found
    return text


class _Extent(NamedTuple):
    """What a block adds to the corpus."""

    tokens: int
    bags: int
    lines: int
    weighted_tokens: bool
    weighted_lines: bool


def build_corpus(text: Tokenized, rows: np.ndarray, layout: Layout, threads: int) -> Loaded:
    """Assemble `text`, using it up. `rows` maps the ids of `text.seen` to the dictionary's."""
    scratch = Scratch()
    threads = max(1, min(threads, len(text.parts)))
    if text.empty_token is not None:
        layout = layout._replace(empty_token=text.empty_token)

    # Each block is assembled twice: to measure it, then into its place. Memory never holds two whole copies.
    def measure(number: int) -> tuple[_Extent, np.ndarray]:
        piece, verdicts = assemble(*text.parts[number], rows, layout, scratch)
        weighted = bool((piece.weights != 1).any()), bool((piece.line_weights != 1).any())
        return _Extent(len(piece.tokens), len(piece.bag_starts) - 1, piece.lines, *weighted), verdicts

    measured = list(ordered_map(measure, range(len(text.parts)), threads))
    offsets = np.cumsum([_Extent(0, 0, 0, False, False), *(extent for extent, _ in measured)], axis=0)
    total = _Extent(*offsets[-1].tolist())
    if total.lines > INT32_MAX:
        raise DataError(f"'{text.name}' has more than {INT32_MAX:,} usable lines.")
    corpus = Corpus(
        tokens=np.empty(total.tokens, np.int32),
        weights=np.empty(total.tokens if total.weighted_tokens else 0, np.float32),
        bag_starts=np.zeros(total.bags + 1, np.int64),
        line_starts=np.zeros(total.lines + 1, np.int64),
        line_weights=np.empty(total.lines if total.weighted_lines else 0, np.float32),
    )

    def place(number: int) -> None:
        piece, _ = assemble(*text.parts.pop(number), rows, layout, scratch)
        start, stop = _Extent(*offsets[number]), _Extent(*offsets[number + 1])
        corpus.tokens[start.tokens : stop.tokens] = piece.tokens
        np.add(piece.bag_starts[1:], start.tokens, out=corpus.bag_starts[start.bags + 1 : stop.bags + 1])
        np.add(piece.line_starts[1:], start.bags, out=corpus.line_starts[start.lines + 1 : stop.lines + 1])
        if total.weighted_tokens:
            corpus.weights[start.tokens : stop.tokens] = piece.weights if len(piece.weights) else 1
        if total.weighted_lines:
            corpus.line_weights[start.lines : stop.lines] = piece.line_weights if len(piece.line_weights) else 1

    for_each(place, range(len(text.parts)), threads)
    return Loaded(corpus, np.concatenate([np.empty(0, np.uint8), *(verdicts for _, verdicts in measured)]))


def _tokenize_source(source: Source, settings: Settings, spelling: Spelling, free_text: bool = False) -> Tokenized:
    blocks = source.blocks(cr_ends_line=not spelling.carriage_returns)
    text = tokenize(source.name, blocks, Rules.of(settings, spelling, free_text), usable_threads(settings.thread))
    if text.loose_weights:
        log.warning(diagnose.describe_loose_weights(source.name, text.loose_weights, settings))
    return text


def _examples(text: Tokenized, rows: np.ndarray, dictionary: Dictionary, settings: Settings) -> Corpus:
    corpus, verdicts = build_corpus(text, rows, Layout.of(settings, dictionary), usable_threads(settings.thread))
    counts = np.bincount(verdicts, minlength=VERDICTS)
    if counts[OVERFLOW]:
        line = np.argmax(verdicts == OVERFLOW) + 1
        raise DataError(f"'{text.name}', line {line}: a field's weight times a token's weight is not finite.")
    message = diagnose.describe_skipped(text.name, text.head, verdicts, counts, settings)
    if corpus.lines == 0:
        raise DataError(message)
    if message:
        log.warning(message)
    return corpus


@phase("reading")
def read_training_data(source: Source, settings: Settings) -> tuple[Dictionary, Corpus]:
    """Build a new dictionary and the examples from one input."""
    text = _tokenize_source(source, settings, Spelling())
    prefix = os.fsencode(settings.label)
    dictionary, kept = Dictionary.from_counts(text.seen, prefix, settings.min_count, settings.min_count_label)
    if len(text.seen) and not len(dictionary):
        raise DataError(
            f"Empty vocabulary: no token of '{source.name}' occurs more than {text.seen.counts.max()} times. "
            "Try a smaller -minCount and -minCountLabel."
        )
    if len(dictionary) + settings.ngram_rows > INT32_MAX:
        raise DataError(f"The dictionary and -bucket come to more than {INT32_MAX:,} rows. Lower -bucket.")
    rows = np.full(len(text.seen), -1, np.int32)
    rows[kept] = np.arange(len(kept))
    text.seen = SymbolTable()
    return dictionary, _examples(text, rows, dictionary, settings)


@phase("reading")
def read_examples(source: Source, settings: Settings, dictionary: Dictionary, report_unknown: bool = False) -> Corpus:
    """Read examples with a dictionary that exists. Unknown tokens vanish."""
    text = _tokenize_source(source, settings, dictionary.spelling)
    rows = dictionary.find(text.seen.strings, text.seen.hashes)
    if report_unknown and (unknown := np.count_nonzero(rows < 0)):
        share = text.seen.counts[rows < 0].sum() / text.seen.counts.sum()
        log.warning(
            f"'{source.name}': {unknown:,} words and labels ({share:.1%} of the tokens) are not in the loaded model and are ignored"
        )
    return _examples(text, rows, dictionary, settings)


@phase("reading")
def read_documents(source: Source, settings: Settings, dictionary: Dictionary) -> Loaded:
    """Read free text: each line, blank or not, is one bag."""
    text = _tokenize_source(source, settings, dictionary.spelling, free_text=True)
    rows = dictionary.find(text.seen.strings, text.seen.hashes)
    return build_corpus(text, rows, Layout.of(settings, dictionary, free_text=True), usable_threads(settings.thread))
