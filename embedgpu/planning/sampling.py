"""Drawing pairs and negatives as spans of the token array. Only this file knows how each train mode draws.

`cuda_kernels/sampler.cuh` is its twin and makes the same draws. Training is a numbered sequence of tiles.
A tile has `tile_size` pairs that share `negatives` negatives, and its number and the seed decide all of them.
A negative position p stands for row -1 - p itself: fastText and -popularity draw negatives from the table.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.intrinsics import prefetch
from embedgpu.compiled.jit import compiled, helper, inlined
from embedgpu.compiled.random import below, draw, feature_bits, shuffled, spread
from embedgpu.config.histories import HistorySettings
from embedgpu.config.objectives import SKIPGRAM, STARSPACE
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.lists import offsets_of
from embedgpu.planning.lexicon import CERTAIN, Lexicon
from embedgpu.system.threads import chunks

INDEX_STEP = 16  # Word examples between entries of `Sampler.word_index`.
RECENT_ITEMS, NEXT_ITEMS = 64, 8  # In order of time, the most that an input holds, and the most answers.
_NEWCOMER_ODDS = 8  # One example in so many knows only the user's features, if there are any.
_ORDER, _EXAMPLES, _NEGATIVE_DRAWS, _ROTATION = range(4)
_PREFETCHED_TOKENS = 128
_NO_SPANS = (0, 0, 0, 0)
Spans = tuple[int, int, int, int]


def _tile_counts(pairs: int, words: int, tile_size: int) -> tuple[int, int]:
    return -(-pairs // tile_size), -(-words // tile_size)


def _count_pairs(corpus: Corpus, settings: Settings) -> int:
    if settings.training_loss.has_operator:  # See `triples.py`.
        return len(corpus.tokens) // 3 * 2
    if settings.visits_every_item:
        return corpus.items
    return corpus.lines if settings.mode.has_pairs else 0


class Census(NamedTuple):
    """What one epoch holds."""

    pairs: int
    words: int
    batches: int  # As StarSpace would form them: word examples are batched within their line.

    @classmethod
    def of(cls, corpora: Iterable[Corpus], settings: Settings) -> "Census":
        pairs = words = word_batches = 0
        for corpus in corpora:
            pairs += _count_pairs(corpus, settings)
            if not settings.has_word_examples:
                continue
            for part in chunks(corpus.lines, 1 << 20):
                line_starts = corpus.line_starts[part.start : part.stop + 1] - corpus.line_starts[0]
                counts = words_per_line(line_starts, corpus.bag_starts, settings)
                words += int(counts.sum())
                word_batches -= int((-counts // settings.batch_size).sum())
        return cls(pairs, words, -(-pairs // settings.batch_size) + word_batches)

    @property
    def examples(self) -> int:
        return self.pairs + self.words

    def tiles(self, tile_size: int) -> int:
        return sum(_tile_counts(self.pairs, self.words, tile_size))


def count_negatives(settings: Settings, lexicon: Lexicon, examples: int) -> int:
    """Per tile."""
    if settings.training_loss.follows_paths or settings.training_loss.has_targets or settings.ranks_within_batch:
        return 0
    if settings.training_loss.has_catalogue:
        return -int(-lexicon.noise[-1] // CERTAIN)
    if settings.training_loss.scores_every_output:
        return lexicon.outputs
    if not settings.traits.outputs:
        return min(settings.neg_search_limit, examples)
    return max(settings.neg_search_limit, settings.traits.fewest_negatives)


class Sampler(NamedTuple):
    """A corpus and how to draw from it."""

    corpus: Corpus
    lexicon: Lexicon
    word_starts: np.ndarray  # int64: the word examples before each line, and their total.
    word_index: np.ndarray  # int32: the line of every INDEX_STEP-th word example.
    pairs: int  # Per epoch.
    words: int
    mode: int
    objective: int
    every_output: bool  # The negatives are all the outputs, in order.
    every_label: bool  # All of a line's labels are answers.
    every_item: bool  # A pair's number names an item, instead of a line.
    draws_outputs: bool  # The negatives are rows from the lexicon, instead of items of the corpus.
    label_doc: bool
    histories: bool  # See `_history_pair`.
    recency: np.float32
    window: int
    word_weight: np.float32
    negatives: int
    seed: np.uint64
    tile_size: int = 0  # `with_tile_size` sets these three.
    pair_tiles: int = 0
    word_tiles: int = 0

    @classmethod
    def of(cls, corpus: Corpus, settings: Settings, tile_size: int = 1, lexicon: Lexicon | None = None) -> "Sampler":
        lexicon = lexicon or Lexicon.none()
        word_starts = offsets_of(words_per_line(corpus.line_starts, corpus.bag_starts, settings))
        entries_before = -(-word_starts // INDEX_STEP)
        pairs, words = _count_pairs(corpus, settings), int(word_starts[-1])
        return cls(
            corpus=corpus,
            lexicon=lexicon,
            word_starts=word_starts,
            word_index=np.repeat(np.arange(len(word_starts) - 1, dtype=np.int32), np.diff(entries_before)),
            pairs=pairs,
            words=words,
            mode=settings.train_mode,
            objective=settings.traits.code,
            every_output=settings.training_loss.scores_every_output and not settings.ranks_within_batch,
            every_label=settings.training_loss.takes_every_label,
            every_item=settings.visits_every_item,
            draws_outputs=bool(settings.traits.outputs) or settings.corrects_for_draws,
            label_doc=settings.label_doc,
            histories=settings.training_loss.splits_histories,
            recency=np.float32(settings.recency if isinstance(settings, HistorySettings) else 0),
            window=settings.ws,
            word_weight=np.float32(settings.word_weight if pairs else 1),
            negatives=count_negatives(settings, lexicon, pairs or words),
            seed=np.uint64(settings.seed),
        ).with_tile_size(tile_size)

    def with_tile_size(self, size: int) -> "Sampler":
        pair_tiles, word_tiles = _tile_counts(self.pairs, self.words, size)
        return self._replace(tile_size=size, pair_tiles=pair_tiles, word_tiles=word_tiles)

    @property
    def tiles(self) -> int:
        """Per epoch."""
        return self.pair_tiles + self.word_tiles

    @property
    def bags(self) -> int:
        """Per tile: the left sides, the right sides, then the negatives."""
        return 2 * self.tile_size + self.negatives

    def epochs_of(self, first: int, stop: int) -> range:
        """The epochs that a range of tiles touches."""
        return range(first // self.tiles, max(first, stop - 1) // self.tiles + 1)


def words_per_line(line_starts: np.ndarray, bag_starts: np.ndarray, settings: Settings) -> np.ndarray:
    """The word examples of each line in one epoch: its words, or in labelDoc its mean document length."""
    if not settings.has_word_examples:
        return np.empty(0, np.int64)
    first_bags, ends = line_starts[:-1], line_starts[1:]
    if not settings.label_doc:
        return bag_starts[first_bags + 1] - bag_starts[first_bags]
    return -((bag_starts[first_bags + 1] - bag_starts[ends]) // (ends - first_bags - 1))


class Draws(NamedTuple):
    """What was drawn for one tile."""

    spans: np.ndarray  # int64 (bags, 4); all 0 where the last tile has no example.
    dropout_keys: np.ndarray  # uint32 (bags,)
    lines: np.ndarray  # int64 (bags,)
    keys: np.ndarray  # uint64 (bags,)
    weights: np.ndarray  # float32 (tile_size,)

    @classmethod
    def empty(cls, sampler: Sampler) -> "Draws":
        bags = sampler.bags
        return cls(
            spans=np.zeros((bags, 4), np.int64),
            dropout_keys=np.zeros(bags, np.uint32),
            lines=np.zeros(bags, np.int64),
            keys=np.zeros(bags, np.uint64),
            weights=np.zeros(sampler.tile_size, np.float32),
        )


@inlined
def _line_of_item(corpus: Corpus, item: int) -> int:
    """Each line has one bag that is no item, so `line_starts[line] - line` items come before it."""
    line, end = 0, len(corpus.line_starts) - 1
    while end - line > 1:
        middle = (line + end) >> 1
        line, end = (middle, end) if corpus.line_starts[middle] - middle <= item else (line, middle)
    return line


@inlined
def _pair(corpus: Corpus, mode: int, line: int, key: np.uint64, item: int) -> tuple[Spans, Spans]:
    """`item` is the number in the corpus of the one to pick, or -1 to draw one."""
    starts, words, end = corpus.bag_starts, corpus.line_starts[line], corpus.line_starts[line + 1]
    first = words + 1
    picked = item + line + 1 if item >= 0 else first + (1 if mode == 4 else below(draw(key, 0), end - first))
    answer = (starts[picked], starts[picked + 1], 0, 0)
    if mode == 0:
        return (starts[words], starts[first], 0, 0), answer
    if mode == 1:
        return (starts[words], starts[picked], starts[picked + 1], starts[end]), answer
    if mode == 4:
        return (starts[words], starts[picked], 0, 0), answer
    words_and_item = (starts[words], starts[first], starts[picked], starts[picked + 1])
    if mode == 2:
        return words_and_item, (starts[first], starts[picked], starts[picked + 1], starts[end])
    other = first + below(draw(key, 1), end - first - 1)
    other += int(other >= picked)
    return words_and_item, (starts[other], starts[other + 1], 0, 0)


@inlined
def _history_pair(corpus: Corpus, line: int, key: np.uint64, item: int) -> tuple[Spans, Spans]:
    """The user's features and some items, and the answers. `item` is the number in the corpus of the first answer.

    With -1 the history has no order. Both sides then hold all its items, and dropout gives each to one of them.
    """
    starts, bag = corpus.bag_starts, corpus.line_starts[line]
    words, first, end = starts[bag], starts[bag + 1], starts[corpus.line_starts[line + 1]]
    if item >= 0:
        cut = starts[item + line + 1]
        return (words, first, max(first, cut - RECENT_ITEMS), cut), (cut, min(end, cut + NEXT_ITEMS), 0, 0)
    is_newcomer = words < first and below(draw(key, 0), _NEWCOMER_ODDS) == 0
    return (words, first, first, first if is_newcomer else end), (first, end, 0, 0)


@inlined
def _negative(corpus: Corpus, mode: int, line: int, key: np.uint64) -> Spans:
    starts, first, end = corpus.bag_starts, corpus.line_starts[line] + 1, corpus.line_starts[line + 1]
    picked = first + below(draw(key, 0), end - first)
    if mode == 2:
        return starts[first], starts[picked], starts[picked + 1], starts[end]
    return starts[picked], starts[picked + 1], 0, 0


@inlined
def _word_pair(sampler: Sampler, line: int, slot: int, rotation: np.uint64) -> tuple[Spans, Spans]:
    """The context and the word of a line's word example number `slot`."""
    starts, bag = sampler.corpus.bag_starts, sampler.corpus.line_starts[line]
    position = starts[bag] + slot
    if sampler.label_doc:
        # A stretch from a random start visits each token as often as one random document would.
        bag, end = bag + 1, sampler.corpus.line_starts[line + 1]
        length = starts[end] - starts[bag]
        position = starts[bag] + (slot + below(draw(rotation, line), length)) % length
        while end - bag > 1:
            middle = (bag + end) >> 1
            bag, end = (middle, end) if starts[middle] <= position else (bag, middle)
    left, right = max(starts[bag], position - sampler.window), min(starts[bag + 1], position + sampler.window)
    return (left, position, position + 1, right), (position, position + 1, 0, 0)


@inlined
def _word_negative(sampler: Sampler, line: int, key: np.uint64) -> Spans:
    starts, bag = sampler.corpus.bag_starts, sampler.corpus.line_starts[line]
    if sampler.label_doc:
        bag += 1 + below(draw(key, 0), sampler.corpus.line_starts[line + 1] - bag - 1)
    length = starts[bag + 1] - starts[bag]
    position = starts[bag] + below(draw(key, 1), length)
    return position, position + min(length, 1), 0, 0


@inlined
def is_sampled(lexicon: Lexicon, word: int, key: np.uint32, position: int) -> bool:
    """Whether an example sees a word. Windows skip most of the frequent ones."""
    return feature_bits(key, position) >= lexicon.discards[word]


@inlined
def _window(sampler: Sampler, line: int, slot: int, key: np.uint64) -> tuple[Spans, Spans]:
    """A word, and a context with up to the same random number of sampled words on each side."""
    tokens, lexicon, bag = sampler.corpus.tokens, sampler.lexicon, sampler.corpus.line_starts[line]
    first, end = sampler.corpus.bag_starts[bag], sampler.corpus.bag_starts[bag + 1]
    position, reach = first + slot, 1 + below(draw(key, 0), sampler.window)
    if not is_sampled(lexicon, tokens[position], np.uint32(key), position):
        return _NO_SPANS, _NO_SPANS
    left, right, before, after = position, position + 1, 0, 0
    while left > first and before < reach:
        left -= 1
        before += int(is_sampled(lexicon, tokens[left], np.uint32(key), left))
    while right < end and after < reach:
        after += int(is_sampled(lexicon, tokens[right], np.uint32(key), right))
        right += 1
    word, context = (position, position + 1, 0, 0), (left, position, position + 1, right)
    return (word, context) if sampler.objective == SKIPGRAM else (context, word)


@inlined
def _row(row: int) -> Spans:
    return -1 - row, -row, 0, 0


@inlined
def _output(sampler: Sampler, negative: int, key: np.uint64) -> Spans:
    noise, output = sampler.lexicon.noise, negative
    if not sampler.every_output:
        output, end, number = 0, len(noise) - 1, below(key, noise[-1])
        while end - output > 1:
            middle = (output + end) >> 1
            output, end = (middle, end) if noise[middle] <= number else (output, middle)
    return _row(sampler.lexicon.first_output + output)


@inlined
def _put(spans: np.ndarray, bag: int, value: Spans) -> None:
    spans[bag, 0], spans[bag, 1], spans[bag, 2], spans[bag, 3] = value


@compiled
def draw_tile(sampler: Sampler, number: int, draws: Draws) -> None:
    """Fill `draws` with the examples and negatives of the tile with this number."""
    draw_stretch(sampler, number, 0, sampler.tile_size, 0, draws)


@helper
def draw_stretch(sampler: Sampler, number: int, first: int, stop: int, first_negative: int, draws: Draws) -> None:
    """Fill `draws` with the examples from `first` on, which are empty from `stop` on, and with some of the negatives.

    All three count from the start of the tile with this number. Examples past its end are those of the next tiles.
    """
    corpus, size = sampler.corpus, len(draws.weights)
    tiles = sampler.pair_tiles + sampler.word_tiles
    epoch, place = number // tiles, number % tiles
    # Pair tiles are spread evenly among word tiles.
    pairs_before = place * sampler.pair_tiles // tiles
    of_words = (place + 1) * sampler.pair_tiles // tiles == pairs_before
    place = place - pairs_before if of_words else pairs_before
    key = draw(draw(sampler.seed, epoch), int(of_words))
    order, examples, negatives = draw(key, _ORDER), draw(key, _EXAMPLES), draw(key, _NEGATIVE_DRAWS)

    # Lines, then their bags, then spans: each stage's cache misses overlap.
    count = sampler.words if of_words else sampler.pairs
    for i in range(size):
        index = place * sampler.tile_size + first + i
        draws.keys[i] = draw(examples, index)
        draws.lines[i] = shuffled(index, count, order) if index < count and first + i < stop else -1
        prefetch(sampler.word_index, draws.lines[i] // INDEX_STEP if of_words else 0)
    for i in range(size):
        if of_words and draws.lines[i] >= 0:
            word = draws.lines[i]
            line = np.int64(sampler.word_index[word // INDEX_STEP])
            while sampler.word_starts[line + 1] <= word:
                line += 1
            draws.lines[i], draws.lines[size + i] = line, word - sampler.word_starts[line]
        elif sampler.every_item and draws.lines[i] >= 0:
            draws.lines[i], draws.lines[size + i] = _line_of_item(corpus, draws.lines[i]), draws.lines[i]
        prefetch(corpus.line_starts, draws.lines[i])
    for bag in range(2 * size, len(draws.lines)):
        index = place * sampler.negatives + first_negative + bag - 2 * size
        if sampler.objective != STARSPACE:
            # A whole tile updates each negative, so an output that chance drew too often would score far too low.
            draws.keys[bag] = spread(negatives, index)
        else:
            # Spread evenly, a label would always meet the same rivals in a softmax.
            draws.keys[bag] = draw(negatives, index)
        if sampler.draws_outputs:
            draws.lines[bag] = -1
        else:
            draws.lines[bag] = below(draws.keys[bag], len(corpus.line_starts) - 1)
            prefetch(corpus.line_starts, draws.lines[bag])
    for bag in range(len(draws.lines)):
        if not size <= bag < 2 * size and draws.lines[bag] >= 0:
            prefetch(corpus.bag_starts, corpus.line_starts[draws.lines[bag]] + 1)
    if sampler.objective >= SKIPGRAM:
        for i in range(size):
            if draws.lines[i] >= 0:
                prefetch(corpus.tokens, corpus.bag_starts[corpus.line_starts[draws.lines[i]]] + draws.lines[size + i])

    for i in range(size):
        line = draws.lines[i]
        left = right = _NO_SPANS
        draws.weights[i] = sampler.word_weight if of_words else 1
        if line >= 0:
            if sampler.objective >= SKIPGRAM:
                left, right = _window(sampler, line, draws.lines[size + i], draws.keys[i])
            elif of_words:
                left, right = _word_pair(sampler, line, draws.lines[size + i], draw(key, _ROTATION))
            else:
                item = draws.lines[size + i] if sampler.every_item else -1
                if sampler.histories:
                    left, right = _history_pair(corpus, line, draws.keys[i], item)
                else:
                    left, right = _pair(corpus, sampler.mode, line, draws.keys[i], item)
                if sampler.every_label:
                    right = (left[1], corpus.bag_starts[corpus.line_starts[line + 1]], 0, 0)
                if len(sampler.lexicon.corrections):  # The answer is a row like its rivals, and weighs the example.
                    if len(corpus.weights):
                        draws.weights[i] *= max(np.float32(0), corpus.weights[right[0]])
                    right = _row(int(np.int64(corpus.tokens[right[0]])))
            if len(corpus.line_weights):
                draws.weights[i] *= corpus.line_weights[line]
        _put(draws.spans, i, left)
        _put(draws.spans, size + i, right)
        draws.dropout_keys[i] = np.uint32(draws.keys[i])
        draws.dropout_keys[size + i] = draws.keys[i] >> np.uint64(0 if sampler.objective >= SKIPGRAM else 32)
    for bag in range(2 * size, len(draws.lines)):
        line, key = draws.lines[bag], draws.keys[bag]
        if sampler.draws_outputs:
            spans = _output(sampler, bag - 2 * size, key)
        else:
            spans = _word_negative(sampler, line, key) if of_words else _negative(corpus, sampler.mode, line, key)
        _put(draws.spans, bag, spans)
        draws.dropout_keys[bag] = np.uint32(key)
    bags_of_tokens = 2 * size if sampler.draws_outputs else len(draws.spans)
    for bag in range(bags_of_tokens):
        for span in (0, 2):
            start, stop = draws.spans[bag, span], draws.spans[bag, span + 1]
            for position in range(start, min(stop, start + _PREFETCHED_TOKENS), 16):
                prefetch(corpus.tokens, position)
            prefetch(corpus.tokens, stop - 1)


@compiled
def _split_lines(corpus: Corpus, mode: int, seed: np.uint64, first: int, left: np.ndarray, right: np.ndarray) -> None:
    for line in range(len(left)):
        left_spans, right_spans = _pair(corpus, mode, line, draw(seed, first + line), -1)
        _put(left, line, left_spans)
        _put(right, line, right_spans)


def one_pair_per_line(corpus: Corpus, mode: int, seed: int, first: int = 0) -> tuple[Bags, Bags]:
    """The inputs and answers of a test set, in file order. `first` counts the examples before these."""
    left, right = (Bags(corpus.tokens, corpus.weights, np.empty((corpus.lines, 4), np.int64)) for _ in range(2))
    _split_lines(corpus, mode, np.uint64(seed), first, left.spans, right.spans)
    return left, right
