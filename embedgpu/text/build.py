"""The second pass over a whole input: assembling its blocks, in parallel, into one corpus."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.config.specs import INT32_MAX
from embedgpu.core.corpus import Corpus, Extent
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.lists import Lists
from embedgpu.core.subwords import ngram_rows
from embedgpu.errors import DataError
from embedgpu.system.threads import for_each, ordered_map
from embedgpu.text.assemble import IGNORED_LABEL, Grouping, Subwords, assemble
from embedgpu.text.pieces import are_words
from embedgpu.text.scan import Scratch, Splitting
from embedgpu.text.tokens import ScannedBlock, Tokenized, Vocabulary

Allocator = Callable[[Extent], Corpus]


class Loaded(NamedTuple):
    """The usable lines of an input, and the verdict on every line."""

    corpus: Corpus
    verdicts: np.ndarray


class Plan(NamedTuple):
    """What becomes of each token of `Tokenized.seen`, and of each line."""

    rows: np.ndarray  # Ids in the dictionary, or negative numbers.
    subwords: Lists
    grouping: Grouping

    @classmethod
    def of(
        cls, seen: Vocabulary, rows: np.ndarray, dictionary: Dictionary, settings: Settings, free_text: bool = False,
        queries: bool = False,
    ) -> "Plan":  # fmt: skip
        """A window counts words, so training data with word examples leaves character n-grams to the step."""
        subwords, splitting = Lists.none(), Splitting.of(settings, dictionary.spelling, free_text)
        if settings.traits.ends_lines:
            rows = _without_idle_labels(seen, rows, dictionary.word_count, splitting)
        if settings.maxn and (queries or not settings.has_word_examples):
            is_word = rows != IGNORED_LABEL if settings.traits.ends_lines else are_words(seen.strings, splitting)
            # With a negative -maxn, fastText gives a line the character n-grams of its unknown words only.
            is_word &= rows < (dictionary.word_count if settings.maxn > 0 else 0)
            subwords = ngram_rows(seen.strings, is_word, settings, dictionary)
        return cls(rows, subwords, Grouping.of(settings, dictionary, free_text))

    @classmethod
    def for_queries(cls, seen: Vocabulary, dictionary: Dictionary, settings: Settings) -> "Plan":
        """Free text. Where labels came apart from the text, or are only outputs, no token is one."""
        rows = dictionary.find(seen.ranges)
        if dictionary.spelling.literal:
            rows[rows >= dictionary.word_count] = -1
        return cls.of(seen, rows, dictionary, settings, free_text=True, queries=True)


def _without_idle_labels(seen: Vocabulary, rows: np.ndarray, words: int, splitting: Splitting) -> np.ndarray:
    """To fastText, the dictionary says what is a label. The prefix, which a `.bin` lacks, decides only the rest."""
    unknown = (rows < 0) & seen.strings.start_with(splitting.label_prefix.tobytes()) & (not splitting.literal)
    return np.where(unknown | (rows >= words) & splitting.free_text, np.int32(IGNORED_LABEL), rows)


def build_corpus(text: Tokenized, plan: Plan, threads: int, allocate: Allocator = Corpus.empty) -> Loaded:
    """Assemble `text`, using it up.

    Each block is assembled twice: to measure it, then into its place. So memory never holds two whole copies.
    """
    scratch, numbers = Scratch(), range(len(text.parts))
    threads = max(1, min(threads, len(numbers)))
    empty = np.flatnonzero(np.diff(text.seen.strings.starts) == 0) if text.empty_tokens else np.empty(0, int)

    def translation(places: np.ndarray) -> tuple[np.ndarray, Subwords, Grouping]:
        found = np.flatnonzero(places == empty[0]) if len(empty) else empty
        grouping = plan.grouping._replace(empty_token=int(found[0])) if len(found) else plan.grouping
        (starts, items), listed = plan.subwords, places if len(plan.subwords.items) else places[:0]
        return plan.rows[places], Subwords(starts[listed], starts[listed + 1], items), grouping

    translations = dict(zip(text.numberings, ordered_map(translation, text.numberings.values(), threads), strict=True))

    def assembled(part: ScannedBlock) -> tuple[Corpus, np.ndarray]:
        return assemble(part.kept.stream(), part.lines, *translations[part.numbering], scratch)

    def measure(number: int) -> tuple[Extent, np.ndarray]:
        block, verdicts = assembled(text.parts[number])
        weighted = bool((block.weights != 1).any()), bool((block.line_weights != 1).any())
        return Extent(len(block.tokens), len(block.bag_starts) - 1, block.lines, *weighted), verdicts

    measured = list(ordered_map(measure, numbers, threads))
    offsets = np.cumsum([Extent(0, 0, 0, False, False), *(extent for extent, _ in measured)], axis=0).tolist()
    total = Extent(*offsets[-1])
    if total.lines > INT32_MAX:
        raise DataError(f"'{text.name}' has more than {INT32_MAX:,} usable lines.")
    corpus = allocate(total)
    for_each(
        lambda number: corpus.place(assembled(text.parts.pop(number))[0], Extent(*offsets[number])), numbers, threads
    )
    return Loaded(corpus, np.concatenate([np.empty(0, np.uint8), *(verdicts for _, verdicts in measured)]))
