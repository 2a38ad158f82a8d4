"""Second pass: turn a block's token stream into bags and lines, now that the dictionary is known."""

import math
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.config.objectives import Needs
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.encoder import NGRAM_MULTIPLIER
from embedgpu.core.subwords import place_of
from embedgpu.text.scan import FIELD_END, LINE_END, NOT_IN_NGRAMS, WEIGHT_TOKEN, Scratch, Stream, translate

FAST_TEXT, LABEL_DOC, FREE_TEXT = range(3)
# What became of a line.
USABLE, BLANK, NO_WORD, NO_ITEM, ONE_ITEM, OVERFLOW = range(6)
VERDICTS = 6
IGNORED_LABEL = -4  # In place of a row: a token that is no feature, and that fastText leaves out of word n-grams.
_NO_TOKEN = -(2**31)


class Grouping(NamedTuple):
    """How tokens form bags, and which lines are usable."""

    kind: int
    needs: Needs
    has_words_bag: bool  # In labelDoc, the first document fills the bag of words. Otherwise that stays empty.
    word_count: int
    symbol_count: int
    ngrams: int
    bucket: int
    bucket_places: np.ndarray
    empty_token: int = _NO_TOKEN  # The stream's id for what a doubled space yields.
    end_row: int = _NO_TOKEN  # The row of the word that ends every line, in fastText's objectives.
    unhashes_labels: bool = False  # The first pass hashed every token, since only the dictionary knows the labels.
    log_counts: bool = False
    intercept: int = 0

    @classmethod
    def of(cls, settings: Settings, dictionary: Dictionary, free_text: bool = False) -> "Grouping":
        kind = FREE_TEXT if free_text else LABEL_DOC if settings.label_doc else FAST_TEXT
        needs = Needs(words=False, items=0) if free_text else settings.needs
        sizes = dictionary.word_count, len(dictionary), settings.ngrams, settings.bucket, dictionary.bucket_places
        has_end = settings.traits.ends_lines and dictionary.end_row >= 0
        end_row = dictionary.end_row if has_end else _NO_TOKEN
        unhashes = settings.traits.ends_lines and settings.ngrams > 1
        return cls(
            kind, needs, settings.mode.words_are_input, *sizes, _NO_TOKEN, end_row, unhashes, settings.log_counts,
            settings.intercept_weight,
        )  # fmt: skip

    @property
    def has_fields(self) -> bool:
        """The GPU's reader asks for this by name, as a field of its kernels' arguments."""
        return self.kind == LABEL_DOC


class Subwords(NamedTuple):
    """The character n-grams of the token with id i in a stream are rows[starts[i]:stops[i]]. All may be empty."""

    starts: np.ndarray
    stops: np.ndarray
    rows: np.ndarray


@inlined
def _append(out: Corpus, size: int, row: int, weight: float | np.float32) -> int:
    out.tokens[np.uint64(size)] = row
    if len(out.weights):
        out.weights[size] = weight
    return size + 1


@inlined
def _weight_of(stream: Stream, entry: int) -> np.float32:
    return stream.weights[entry] if len(stream.weights) else np.float32(1)


@helper
def _append_ngrams(hashes: np.ndarray, start: int, stop: int, grouping: Grouping, out: Corpus, size: int) -> int:
    for first in range(start, stop):
        if hashes[first] == NOT_IN_NGRAMS:
            continue
        state, length = np.uint64(hashes[first]), 1
        for entry in range(first + 1, stop):
            if length == grouping.ngrams:
                break
            if hashes[entry] != NOT_IN_NGRAMS:
                state = state * np.uint64(NGRAM_MULTIPLIER) + np.uint64(hashes[entry])
                length += 1
                place = place_of(int(np.int64(state % np.uint64(grouping.bucket))), grouping.bucket_places)
                if place >= 0:
                    size = _append(out, size, grouping.symbol_count + place, 1.0)
    return size


@helper
def _append_intercept(grouping: Grouping, out: Corpus, start: int, size: int) -> int:
    """To the bag that begins at `start`, unless it is empty or holds a label."""
    place = place_of(0, grouping.bucket_places)
    is_text = size > start and place >= 0
    for position in range(start, size):
        is_text &= not grouping.word_count <= out.tokens[position] < grouping.symbol_count
    for _ in range(grouping.intercept if is_text else 0):
        size = _append(out, size, grouping.symbol_count + place, 1.0)
    return size


@inlined
def _verdict(needs: Needs, words: int, items: int) -> int:
    if items < needs.items:
        return ONE_ITEM if items else NO_ITEM
    return NO_WORD if needs.words and not words else USABLE


@compiled
def _assemble(
    stream: Stream, rows: np.ndarray, subwords: Subwords, grouping: Grouping, out: Corpus, verdicts: np.ndarray
) -> int:
    """`rows` has each entry's id in the dictionary, or a negative number. Returns the number of usable lines."""
    ids = stream.ids
    word_limit = grouping.word_count if grouping.kind == FAST_TEXT else grouping.symbol_count
    entry = size = bags = lines = 0
    out.bag_starts[0] = out.line_starts[0] = 0
    for line in range(len(verdicts)):
        first_bag, line_weight, blank, finite = bags, np.float32(1), True, True
        if grouping.kind == LABEL_DOC and not grouping.has_words_bag:
            bags += 1
            out.bag_starts[bags] = size
        separator = FIELD_END
        while separator != LINE_END:
            start, scale, first_label, last_label = entry, np.float32(1), len(ids), 0
            while ids[np.uint64(entry)] != LINE_END and ids[np.uint64(entry)] != FIELD_END:
                token, row = ids[np.uint64(entry)], rows[np.uint64(entry)]
                if row >= word_limit:
                    first_label, last_label = min(first_label, entry), entry
                elif row >= 0:
                    weight = scale * _weight_of(stream, entry)
                    finite &= scale == 1 or math.isfinite(weight)
                    size = _append(out, size, row, weight)
                elif token == WEIGHT_TOKEN and grouping.kind == FAST_TEXT:
                    line_weight = stream.weights[entry]
                elif token == WEIGHT_TOKEN and grouping.kind == LABEL_DOC and entry == start:
                    scale = stream.weights[entry]
                if grouping.unhashes_labels and (row >= word_limit or row == IGNORED_LABEL):
                    stream.hashes[entry] = NOT_IN_NGRAMS
                if len(subwords.rows) and token >= 0:
                    weight = scale * _weight_of(stream, entry)
                    finite &= math.isfinite(weight)
                    for subword in range(subwords.starts[token], subwords.stops[token]):
                        size = _append(out, size, subwords.rows[subword], weight)
                blank &= token == grouping.empty_token or row == grouping.end_row
                entry += 1
            if grouping.ngrams > 1:
                size = _append_ngrams(stream.hashes, start, entry, grouping, out, size)
            if grouping.intercept:
                size = _append_intercept(grouping, out, out.bag_starts[bags], size)
            if bags == first_bag or size > out.bag_starts[bags]:
                bags += 1
                out.bag_starts[bags] = size
            for label in range(first_label, last_label + 1):
                if rows[label] >= word_limit:
                    size = _append(out, size, rows[label], _weight_of(stream, label))
                    bags += 1
                    out.bag_starts[bags] = size
            separator = ids[entry]
            entry += 1
        words = out.bag_starts[first_bag + 1] - out.bag_starts[first_bag]
        verdict = _verdict(grouping.needs, words, bags - first_bag - 1) if finite else OVERFLOW
        verdicts[line] = BLANK if blank else verdict
        if verdict == USABLE:
            if len(out.line_weights):
                out.line_weights[lines] = line_weight
            lines += 1
            out.line_starts[lines] = bags
        else:
            bags = first_bag
            size = out.bag_starts[bags]
    return lines


@compiled
def _merge_repeats(corpus: Corpus, bags: int, places: np.ndarray, counts: np.ndarray) -> None:
    """For -logCounts. `places` has a number for each row, which may start as anything."""
    size = position = 0
    for bag in range(bags):
        first = size
        while position < corpus.bag_starts[bag + 1]:
            row, weight = corpus.tokens[position], corpus.weights[position]
            if not (first <= places[row] < size and corpus.tokens[places[row]] == row):
                places[row], corpus.tokens[size], corpus.weights[size], counts[size] = size, row, 0, 0
                size += 1
            corpus.weights[places[row]] += weight
            counts[places[row]] += 1
            position += 1
        for place in range(first, size):
            if counts[place] > 1:
                corpus.weights[place] *= (1 + np.log(counts[place])) / counts[place]
        corpus.bag_starts[bag + 1] = size


def assemble(
    stream: Stream, lines: int, rows: np.ndarray, subwords: Subwords, grouping: Grouping, scratch: Scratch
) -> tuple[Corpus, np.ndarray]:
    """A block's usable lines, as views of the thread's scratch space, and a verdict on each line."""
    entries = len(stream.ids)
    most_tokens = entries
    if grouping.ngrams > 1:
        line_lengths = np.diff(np.flatnonzero(stream.ids == LINE_END), prepend=-1)
        most_tokens = int(line_lengths @ np.minimum(line_lengths, grouping.ngrams))
    if len(subwords.rows):
        tokens = stream.ids[stream.ids >= 0]
        most_tokens += int((subwords.stops[tokens] - subwords.starts[tokens]).sum())
    if grouping.intercept:
        most_tokens += grouping.intercept * (lines + int(np.count_nonzero(stream.ids == FIELD_END)))
    weighted = len(stream.weights) > 0
    out = Corpus(
        tokens=scratch.array("tokens", most_tokens, np.int32),
        weights=scratch.array("token_weights", most_tokens if weighted or grouping.log_counts else 0, np.float32),
        bag_starts=scratch.array("bag_starts", entries + lines + 1, np.int64),
        line_starts=scratch.array("line_starts", lines + 1, np.int64),
        line_weights=scratch.array("line_weights", lines if weighted else 0, np.float32),
    )
    verdicts = np.empty(lines, np.uint8)
    entry_rows = scratch.array("rows", entries, np.int32)
    translate(stream.ids, rows, entry_rows)
    usable = _assemble(stream, entry_rows, subwords, grouping, out, verdicts)
    bags = out.line_starts[usable]
    if grouping.log_counts:
        rows_in_all = int(out.tokens[: out.bag_starts[bags]].max(initial=0)) + 1
        places, counts = scratch.array("places", rows_in_all, np.int64), scratch.array("counts", most_tokens, np.int32)
        _merge_repeats(out, bags, places, counts)
    size = out.bag_starts[bags]
    used = (size, size, bags + 1, usable + 1, usable)
    return Corpus(*(array[:length] for array, length in zip(out, used, strict=True))), verdicts
