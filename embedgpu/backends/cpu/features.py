"""From a tile's spans to the rows of its features."""

import numpy as np

from embedgpu.backends.cpu.workspace import ROWS_AHEAD, Update, Weights, Workspace
from embedgpu.compiled.intrinsics import float_bits, prefetch, trailing_zeros
from embedgpu.compiled.jit import helper, inlined
from embedgpu.compiled.random import feature_bits, survivors
from embedgpu.config.objectives import STARSPACE
from embedgpu.core.corpus import Corpus
from embedgpu.planning.job import Rule
from embedgpu.planning.sampling import Sampler, is_sampled

_ONE = np.uint64(1)


@inlined
def _list_span(
    corpus: Corpus, start: int, stop: int, key: np.uint32, place: int, drop_below: int, out: Update, count: np.uint64
) -> np.uint64:
    for first in range(start, stop, 64):
        kept = ~np.uint64(0) >> np.uint64(64 - min(64, stop - first))
        if drop_below:
            kept &= survivors(key, place + first - start, drop_below)
        while kept:
            position = np.uint64(first + trailing_zeros(kept))
            kept &= kept - _ONE
            out.rows[count] = corpus.tokens[position]
            out.feature_weights[count] = corpus.weights[position] if len(corpus.weights) else np.float32(1)
            count += _ONE
    return count


@inlined
def _list_words(
    sampler: Sampler, start: int, stop: int, key: np.uint32, place: int, drop_below: int, expanded: int, out: Update,
    count: np.uint64,
) -> np.uint64:  # fmt: skip
    """Like `_list_span`, through the lexicon. Features that find no room are only counted."""
    corpus, lexicon, last = sampler.corpus, sampler.lexicon, np.uint64(len(out.rows) - 1)
    for position in range(start, stop):
        word = int(np.int64(corpus.tokens[position])) if position >= 0 else -1 - position
        if len(lexicon.discards) and position >= 0 and not is_sampled(lexicon, word, key, position):
            continue
        if drop_below and feature_bits(key, place + position - start) < drop_below:
            continue
        weight = corpus.weights[position] if len(corpus.weights) and position >= 0 else np.float32(1)
        first, end = (lexicon.subword_starts[word], lexicon.subword_starts[word + 1]) if word < expanded else (0, 1)
        for subword in range(first, end):
            out.rows[min(count, last)] = lexicon.subwords[subword] if word < expanded else word
            out.feature_weights[min(count, last)] = weight
            count += _ONE
    return count


@inlined
def _list_paths(sampler: Sampler, start: int, stop: int, key: np.uint32, out: Update, count: np.uint64) -> np.uint64:
    """Like `_list_words`, for answers that stand for nodes of a tree. A turn to the left has the weight -1."""
    lexicon, last = sampler.lexicon, np.uint64(len(out.rows) - 1)
    for position in range(start, stop):
        word = int(np.int64(sampler.corpus.tokens[position]))
        if len(lexicon.discards) and not is_sampled(lexicon, word, key, position):
            continue
        output = word - lexicon.first_output
        for place in range(lexicon.path_starts[output], lexicon.path_starts[output + 1]):
            node = lexicon.paths[place]
            out.rows[min(count, last)] = max(node, -1 - node)
            out.feature_weights[min(count, last)] = np.float32(1 if node >= 0 else -1)
            count += _ONE
    return count


@helper
def list_features(sampler: Sampler, weights: Weights, rule: Rule, work: Workspace, out: Update) -> int:
    """List the rows of each bag in `out`. Returns 0, or if they do not fit, how many there may be."""
    spans, size, lexicon = work.draws.spans, len(work.answer_grads), sampler.lexicon
    count, most = np.uint64(0), 0
    for bag in range(len(spans)):
        most += spans[bag, 1] - spans[bag, 0] + spans[bag, 3] - spans[bag, 2]
        if lexicon.expanded and bag < size and spans[bag, 0] < spans[bag, 1]:
            word = min(sampler.corpus.tokens[spans[bag, 0]], lexicon.expanded)
            prefetch(lexicon.subwords, lexicon.subword_starts[word])
    if most + ROWS_AHEAD > len(out.rows):
        return most
    for bag in range(len(spans)):
        drop_below, key, place = rule.drop_lhs if bag < size else rule.drop_rhs, work.draws.dropout_keys[bag], 0
        expanded = lexicon.expanded if bag < size or rule.objective == STARSPACE else 0
        for span in (0, 2):
            start, stop = spans[bag, span], spans[bag, span + 1]
            if len(lexicon.targets) and bag >= size:
                break
            if len(lexicon.path_starts) and bag >= size:
                count = _list_paths(sampler, start, stop, key, out, count)
            elif lexicon.expanded or len(lexicon.discards) or start < 0:
                count = _list_words(sampler, start, stop, key, place, drop_below, expanded, out, count)
            else:
                count = _list_span(sampler.corpus, start, stop, key, place, drop_below, out, count)
            place += stop - start
        work.bag_starts[bag + 1] = count
    if work.bag_starts[-1] + ROWS_AHEAD > len(out.rows):
        return work.bag_starts[-1]
    for bag in range(len(spans)):
        first_row = 0 if bag < size else weights.rhs_offset
        first, fingerprint = work.bag_starts[bag], np.uint32(0)
        for feature in range(np.uint64(first), np.uint64(work.bag_starts[bag + 1])):
            row = out.rows[feature] = out.rows[feature] + first_row
            slot = weights.slots[np.uint64(row)] if len(weights.copied_rows) else -1
            is_copied = 0 <= slot < len(weights.copied_rows)
            out.offsets[feature] = work.copies.offset + slot * weights.stride if is_copied else row * weights.stride
            if bag >= size and len(spans) > 2 * size:
                place = np.int64(feature) - first
                mixed = (row + 0x9E3779B9 * (float_bits(out.feature_weights[feature]) + place)) * 0x2C1B3C6D
                fingerprint = np.uint32(fingerprint + (mixed ^ mixed >> 29))
        work.fingerprints[bag] = fingerprint
    return 0
