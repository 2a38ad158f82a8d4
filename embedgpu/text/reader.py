"""Reading an input into a dictionary and a corpus. The text is read once, so pipes work."""

import functools
import logging
import os
from collections.abc import Callable

import numpy as np

from embedgpu.corpus import Corpus, Extent
from embedgpu.dictionary import Dictionary
from embedgpu.errors import DataError
from embedgpu.parallel import usable_threads
from embedgpu.settings import INT32_MAX, Settings
from embedgpu.text import diagnose
from embedgpu.text.assemble import OVERFLOW, VERDICTS, Layout
from embedgpu.text.build import Allocator, Loaded, allocate_in_memory, build_corpus
from embedgpu.text.scan import Rules, Spelling
from embedgpu.text.source import Source
from embedgpu.text.symbols import SymbolTable
from embedgpu.text.tokens import Keeper, Tokenized, keep_in_memory, tokenize
from embedgpu.timing import phase

log = logging.getLogger("embedgpu")


def _tokenize_source(
    source: Source, settings: Settings, spelling: Spelling, free_text: bool = False, keep: Keeper = keep_in_memory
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
    keep: Keeper = keep_in_memory,
    allocate: Callable[[Dictionary, Extent], Corpus] = lambda _, extent: allocate_in_memory(extent),
) -> tuple[Dictionary, Corpus]:
    """Build a new dictionary and the examples from one input."""
    text = _tokenize_source(source, settings, Spelling(), keep=keep)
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
    return dictionary, _examples(text, rows, dictionary, settings, functools.partial(allocate, dictionary))


@phase("reading")
def read_examples(source: Source, settings: Settings, dictionary: Dictionary, report_unknown: bool = False) -> Corpus:
    """Read examples with a dictionary that exists. Unknown tokens vanish."""
    text = _tokenize_source(source, settings, dictionary.spelling)
    rows = dictionary.find(text.seen.ranges)
    if report_unknown and (unknown := np.count_nonzero(rows < 0)):
        share = text.seen.counts[rows < 0].sum() / text.seen.counts.sum()
        log.warning(
            f"'{source.name}': {unknown:,} words and labels ({share:.1%} of the tokens) "
            f"are not in the loaded model and are ignored"
        )
    return _examples(text, rows, dictionary, settings)


@phase("reading")
def read_documents(source: Source, settings: Settings, dictionary: Dictionary) -> Loaded:
    """Read free text: each line, blank or not, is one bag."""
    text = _tokenize_source(source, settings, dictionary.spelling, free_text=True)
    rows = dictionary.find(text.seen.ranges)
    return build_corpus(text, rows, Layout.of(settings, dictionary, free_text=True), usable_threads(settings.thread))
