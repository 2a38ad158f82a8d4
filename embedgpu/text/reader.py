"""Reading an input into a dictionary and a corpus. The text is read once, so pipes work."""

import functools
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from embedgpu.config.objectives import Needs
from embedgpu.config.settings import HUGGING_FACE, Settings
from embedgpu.core.corpus import Corpus, Extent
from embedgpu.core.dictionary import Dictionary, Spelling
from embedgpu.core.symbols import Strings, pack_strings
from embedgpu.core.tokenizer import Tokenizer
from embedgpu.errors import DataError, SettingsError
from embedgpu.system.threads import usable_threads
from embedgpu.system.timing import phase
from embedgpu.text import diagnose, sentencepiece
from embedgpu.text.assemble import BLANK, OVERFLOW, USABLE, VERDICTS
from embedgpu.text.build import Allocator, Loaded, Plan, build_corpus
from embedgpu.text.huggingface import HuggingFace
from embedgpu.text.pieces import are_words, cut_into_pieces
from embedgpu.text.scan import Splitting
from embedgpu.text.source import Excerpt, Place, Source, in_groups
from embedgpu.text.tokens import Keeper, KeptInMemory, Tokenized, Vocabulary, tokenize
from embedgpu.text.words import Words

log = logging.getLogger("embedgpu.data")
PART_BYTES = 1 << 25  # Of a test set that is read in parts.
Learner = Callable[[Strings, np.ndarray, Settings], Tokenizer]  # It takes words and their counts.


def new_spelling(settings: Settings, spelling: Spelling = Spelling()) -> Spelling:  # noqa: B008
    if settings.spm_model:
        return replace(spelling, tokenizer=sentencepiece.SentencePiece.read(settings.spm_model))
    if settings.tokenizer_kind == HUGGING_FACE:
        if not settings.tokenizer_path:
            raise SettingsError(f"-tokenizer {HUGGING_FACE} only describes a model. Give the path of a tokenizer.json.")
        return replace(spelling, tokenizer=HuggingFace.read(settings.tokenizer_path))
    return replace(spelling, tokenizer=Words()) if settings.tokenizer == "words" else spelling


def tokenize_source(
    source: Source, settings: Settings, spelling: Spelling, free_text: bool = False, keep: Keeper = KeptInMemory,
    learn: Learner = sentencepiece.learn, queries: bool = False,
) -> tuple[Tokenized, Spelling]:  # fmt: skip
    """The spelling gains a tokenizer if the settings call for one and it has none."""
    learns = settings.tokenizer == "sentencepiece" and not spelling.tokenizer
    if learns:
        sentencepiece.check_vocab_size(settings)
    threads, splitting = usable_threads(settings.thread), Splitting.of(settings, spelling, free_text, queries)
    blocks = source.blocks(cr_ends_line=not spelling.carriage_returns, threads=threads)
    text = tokenize(source.name, blocks, splitting, threads, source.line_number, keep)
    if text.loose_weights:
        where = f"'{source.name}': " if source.paths else ""
        log.warning(where + diagnose.describe_loose_weights(text.loose_weights, settings))
    if text.unusable_weight:
        log.warning(diagnose.describe_unusable_weight(text.unusable_weight))
    if learns:
        words = np.flatnonzero(are_words(text.seen.strings, splitting))
        spelling = replace(spelling, tokenizer=learn(text.seen.strings.take(words), text.seen.counts[words], settings))
    if spelling.tokenizer:
        text = cut_into_pieces(text, spelling.tokenizer, splitting, settings)
    return text, spelling


def _count_verdicts(name: str, locate: Callable[[int], Place], verdicts: np.ndarray) -> np.ndarray:
    counts = np.array([np.count_nonzero(verdicts == verdict) for verdict in range(VERDICTS)])
    if counts[OVERFLOW]:
        line = locate(int(np.argmax(verdicts == OVERFLOW)) + 1)
        raise DataError(f"'{name}', line {line}: a field's weight times a token's weight is not finite.")
    return counts


def _require_sound_start(name: str, head: bytes, settings: Settings) -> None:
    if mishap := diagnose.how_it_was_saved(head, settings):
        raise DataError(f"'{name}' cannot be used. {mishap}")


def _report(message: str, counts: np.ndarray) -> None:
    if not counts[USABLE]:
        raise DataError(message)
    if message:
        log.warning(message)


def report_examples(
    name: str, head: bytes, locate: Callable[[int], Place], verdicts: np.ndarray, settings: Settings
) -> None:
    """Warn of skipped lines, or refuse an input that has no others."""
    _require_sound_start(name, head, settings)
    counts = _count_verdicts(name, locate, verdicts)
    _report(diagnose.describe_examples(name, head, locate, verdicts, counts, settings), counts)


def _examples(text: Tokenized, plan: Plan, settings: Settings, allocate: Allocator = Corpus.empty) -> Corpus:
    corpus, verdicts = build_corpus(text, plan, usable_threads(settings.thread), allocate)
    report_examples(text.name, text.head, text.locate, verdicts, settings)
    return corpus


def require_symbols(dictionary: Dictionary, counts: np.ndarray, name: str) -> None:
    if len(counts) and not len(dictionary):
        raise DataError(
            f"Empty vocabulary: no token of '{name}' occurs more than {counts.max()} times. "
            "Try a smaller -minCount and -minCountLabel."
        )


def plan_training_data(seen: Vocabulary, name: str, settings: Settings, spelling: Spelling) -> tuple[Dictionary, Plan]:
    """A new dictionary, and what becomes of each symbol that was seen."""
    is_label = seen.strings.start_with(os.fsencode(settings.label))
    dictionary, kept = Dictionary.from_counts(seen.strings, seen.counts, is_label, settings, spelling)
    require_symbols(dictionary, seen.counts, name)
    rows = np.full(seen.size, -1, np.int32)
    rows[kept] = np.arange(len(kept))
    return dictionary, Plan.of(seen, rows, dictionary, settings)


@phase("reading")
def read_training_data(
    source: Source,
    settings: Settings,
    keep: Keeper = KeptInMemory,
    allocate: Callable[[Dictionary, Extent], Corpus] = lambda _, extent: Corpus.empty(extent),
) -> tuple[Dictionary, Corpus]:
    """Build a new dictionary and the examples from one input."""
    text, spelling = tokenize_source(source, settings, new_spelling(settings), keep=keep)
    dictionary, plan = plan_training_data(text.seen, source.name, settings, spelling)
    text.seen = Vocabulary(pack_strings([]), np.empty(0, np.uint64), np.empty(0, np.int64))  # Free its memory.
    return dictionary, _examples(text, plan, settings, functools.partial(allocate, dictionary))


class Scan(NamedTuple):
    """Examples that have been read, and wait for their dictionary."""

    symbols: Strings
    counts: np.ndarray
    is_label: np.ndarray
    spelling: Spelling
    build: Callable[[Dictionary], Corpus]  # Unknown tokens vanish. It can be called once.
    # Only for `scan_every_line`, whose caller decides which lines to skip: after `build`, which lines are blank, and
    # `diagnose.describe_examples` for this text.
    are_blank: Callable[[], np.ndarray] | None = None
    describe: Callable[[np.ndarray, np.ndarray, Settings], str] | None = None

    def are_unknown_to(self, dictionary: Dictionary) -> np.ndarray:
        ids = dictionary.find(self.symbols.keyed())
        unknown = (ids < 0) | (ids >= dictionary.word_count) & dictionary.spelling.literal
        labels = np.flatnonzero(self.is_label)  # Among texts from memory, a word may be spelled like one.
        unknown[labels] = [dictionary.find_label(name, b"") < 0 for name in self.symbols.take(labels).as_list()]
        return unknown


@phase("reading")
def scan_examples(source: Source, settings: Settings, spelling: Spelling, learn: Learner = sentencepiece.learn) -> Scan:
    text, spelling = tokenize_source(source, settings, spelling, learn=learn)

    @phase("assembling the examples")
    def build(dictionary: Dictionary) -> Corpus:
        return _examples(text, Plan.of(text.seen, dictionary.find(text.seen.ranges), dictionary, settings), settings)

    symbols = text.seen.strings
    return Scan(symbols, text.seen.counts, symbols.start_with(os.fsencode(settings.label)), spelling, build)


@phase("reading")
def scan_every_line(source: Source, settings: Settings, spelling: Spelling, free_text: bool = False) -> Scan:
    """No line is skipped. In `free_text`, each is one bag."""
    text, spelling = tokenize_source(source, settings, spelling, free_text, queries=free_text)
    if not free_text:
        _require_sound_start(source.name, text.head, settings)
    verdicts = np.empty(0, np.uint8)

    def build(dictionary: Dictionary) -> Corpus:
        nonlocal verdicts
        plan = Plan.of(text.seen, dictionary.find(text.seen.ranges), dictionary, settings, free_text, queries=True)
        plan = plan._replace(grouping=plan.grouping._replace(needs=Needs(words=False, items=0)))
        corpus, verdicts = build_corpus(text, plan, usable_threads(settings.thread))
        return corpus

    symbols, is_label = text.seen.strings, text.seen.strings.start_with(os.fsencode(settings.label))
    describe = functools.partial(diagnose.describe_examples, text.name, text.head, text.locate)
    return Scan(symbols, text.seen.counts, is_label, spelling, build, lambda: verdicts == BLANK, describe)


def examples_in_parts(
    source: Source, settings: Settings, dictionary: Dictionary, when_read: Callable[[int], object]
) -> Iterator[Corpus]:
    """In bounded memory. Before the last part, skipped lines are reported, and `when_read` gets the others' number."""
    threads, spelling, lines, totals = (
        usable_threads(settings.thread),
        dictionary.spelling,
        0,
        np.zeros(VERDICTS, np.int64),
    )
    describe = None
    for blocks, is_last in in_groups(source.blocks(not spelling.carriage_returns, threads=threads), PART_BYTES):
        with phase("reading"):
            locate = functools.partial(lambda before, number: source.line_number(before + number), lines)
            text, _ = tokenize_source(Excerpt(source.name, source.paths, blocks, locate), settings, spelling)
        if not lines:
            _require_sound_start(source.name, text.head, settings)
        lines += sum(part.lines for part in text.parts.values())
        with phase("assembling the examples"):
            plan = Plan.of(text.seen, dictionary.find(text.seen.ranges), dictionary, settings)
            corpus, verdicts = build_corpus(text, plan, threads)
        if not describe or totals.sum() == totals[USABLE] + totals[BLANK]:  # Samples come from the first bad part.
            describe = functools.partial(diagnose.describe_examples, source.name, text.head, locate, verdicts)
        totals += _count_verdicts(text.name, text.locate, verdicts)
        if is_last:
            _report(describe(totals, settings), totals)
            when_read(int(totals[USABLE]))
        if corpus.lines:
            yield corpus


@phase("reading")
def read_documents(source: Source, settings: Settings, dictionary: Dictionary) -> Loaded:
    """Read free text: each line, blank or not, is one bag."""
    text, _ = tokenize_source(source, settings, dictionary.spelling, free_text=True, queries=True)
    return build_corpus(text, Plan.for_queries(text.seen, dictionary, settings), usable_threads(settings.thread))
