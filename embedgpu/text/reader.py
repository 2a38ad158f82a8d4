"""Reading an input into a dictionary and a corpus. The text is read once, so pipes work."""

import functools
import logging
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from embedgpu.corpus import Corpus, Extent
from embedgpu.dictionary import Dictionary
from embedgpu.errors import DataError
from embedgpu.parallel import usable_threads
from embedgpu.settings import Settings
from embedgpu.text import diagnose
from embedgpu.text.assemble import OVERFLOW, VERDICTS, Layout
from embedgpu.text.build import Allocator, Loaded, allocate_in_memory, build_corpus
from embedgpu.text.scan import Rules, Spelling
from embedgpu.text.source import Source
from embedgpu.text.symbols import Strings, pack_strings
from embedgpu.text.tokens import Keeper, KeptInMemory, Tokenized, Vocabulary, tokenize
from embedgpu.timing import phase

log = logging.getLogger("embedgpu")


def tokenize_source(
    source: Source, settings: Settings, spelling: Spelling, free_text: bool = False, keep: Keeper = KeptInMemory
) -> Tokenized:
    threads = usable_threads(settings.thread)
    blocks = source.blocks(cr_ends_line=not spelling.carriage_returns, threads=threads)
    text = tokenize(source.name, blocks, Rules.of(settings, spelling, free_text), threads, keep=keep)
    if text.loose_weights:
        log.warning(diagnose.describe_loose_weights(source.name, text.loose_weights, settings))
    return text


def _examples(
    text: Tokenized,
    rows: np.ndarray,
    dictionary: Dictionary,
    settings: Settings,
    allocate: Allocator = allocate_in_memory,
) -> Corpus:
    layout = Layout.of(settings, dictionary)
    corpus, verdicts = build_corpus(text, rows, layout, usable_threads(settings.thread), allocate)
    counts = np.array([np.count_nonzero(verdicts == verdict) for verdict in range(VERDICTS)])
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
def read_training_data(
    source: Source,
    settings: Settings,
    keep: Keeper = KeptInMemory,
    allocate: Callable[[Dictionary, Extent], Corpus] = lambda _, extent: allocate_in_memory(extent),
) -> tuple[Dictionary, Corpus]:
    """Build a new dictionary and the examples from one input."""
    text = tokenize_source(source, settings, Spelling(), keep=keep)
    symbols = text.seen.strings
    dictionary, kept = Dictionary.from_counts(
        symbols, text.seen.counts, symbols.start_with(os.fsencode(settings.label)), settings
    )
    del symbols
    if text.seen.size and not len(dictionary):
        raise DataError(
            f"Empty vocabulary: no token of '{source.name}' occurs more than {text.seen.counts.max()} times. "
            "Try a smaller -minCount and -minCountLabel."
        )
    rows = np.full(text.seen.size, -1, np.int32)
    rows[kept] = np.arange(len(kept))
    text.seen = Vocabulary(pack_strings([]), np.empty(0, np.uint64), np.empty(0, np.int64))  # Free its memory.
    return dictionary, _examples(text, rows, dictionary, settings, functools.partial(allocate, dictionary))


class Scan(NamedTuple):
    """Examples that have been read, and wait for their dictionary."""

    symbols: Strings
    counts: np.ndarray
    is_label: np.ndarray
    rows_in: Callable[[Dictionary], np.ndarray]  # Each symbol's id, or -1.
    build: Callable[[Dictionary], Corpus]  # Unknown tokens vanish. It can be called once.


@phase("reading")
def scan_examples(source: Source, settings: Settings, spelling: Spelling) -> Scan:
    text = tokenize_source(source, settings, spelling)

    def rows_in(dictionary: Dictionary) -> np.ndarray:
        return dictionary.find(text.seen.ranges)

    @phase("assembling the examples")
    def build(dictionary: Dictionary) -> Corpus:
        return _examples(text, rows_in(dictionary), dictionary, settings)

    symbols = text.seen.strings
    return Scan(symbols, text.seen.counts, symbols.start_with(os.fsencode(settings.label)), rows_in, build)


def read_examples(source: Source, settings: Settings, dictionary: Dictionary) -> Corpus:
    return scan_examples(source, settings, dictionary.spelling).build(dictionary)


@phase("reading")
def read_documents(source: Source, settings: Settings, dictionary: Dictionary) -> Loaded:
    """Read free text: each line, blank or not, is one bag."""
    text = tokenize_source(source, settings, dictionary.spelling, free_text=True)
    rows = dictionary.find_in_free_text(text.seen.ranges)
    return build_corpus(text, rows, Layout.of(settings, dictionary, free_text=True), usable_threads(settings.thread))
