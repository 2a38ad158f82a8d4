"""Joining bags of free text, and the labels that came beside them, into the lines of a corpus."""

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.lists import offsets_of
from embedgpu.errors import DataError


def with_labels(texts: Corpus, sizes: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Corpus:
    """Lines of free text, each followed by those of its `sizes` labels that are known."""
    known = labels >= 0
    owners = np.repeat(np.arange(len(sizes)), sizes)[known]
    line_starts, ends = offsets_of(1 + np.bincount(owners, minlength=len(sizes))), texts.bag_starts[1:][owners]
    bag_sizes = np.ones(line_starts[-1], np.int64)
    bag_sizes[line_starts[:-1]] = np.diff(texts.bag_starts)
    token_weights = texts.weights
    if len(weights) or len(token_weights):
        token_weights = np.insert(_weights_of(texts), ends, weights[known] if len(weights) else 1)
    tokens = np.insert(texts.tokens, ends, labels[known])
    return Corpus(tokens, token_weights, offsets_of(bag_sizes), line_starts, texts.line_weights)


def with_empty_items(corpus: Corpus, chosen: np.ndarray) -> Corpus:
    """End each of the chosen lines with an item that has no token."""
    ends = corpus.line_starts[1:][chosen]
    bag_starts = np.insert(corpus.bag_starts, ends, corpus.bag_starts[ends])
    return corpus._replace(bag_starts=bag_starts, line_starts=corpus.line_starts + offsets_of(chosen))


def with_documents(bags: Corpus, sizes: np.ndarray, weights: np.ndarray, text_is_input: bool) -> Corpus:
    """Join each text and the `sizes` documents after it into a line. Unless it is the input, a text is a document."""
    lengths, texts, token_weights = np.diff(bags.bag_starts), offsets_of(1 + sizes)[:-1], bags.weights
    if len(weights):
        with np.errstate(over="ignore"):
            token_weights = _weights_of(bags) * np.repeat(np.insert(weights, offsets_of(sizes)[:-1], 1), lengths)
        if not np.isfinite(token_weights).all():
            raise DataError("A document's weight times a token's weight is not finite.")
    if not text_is_input:
        lengths, texts = np.insert(lengths, texts, 0), texts + np.arange(len(texts))
    kept = lengths > 0
    kept[texts] = True
    line_starts = offsets_of(kept)[np.append(texts, len(kept))]
    return Corpus(bags.tokens, token_weights, offsets_of(lengths[kept]), line_starts, bags.line_weights)


def _weights_of(corpus: Corpus) -> np.ndarray:
    return corpus.weights if len(corpus.weights) else np.ones(len(corpus.tokens), np.float32)


def are_usable(corpus: Corpus, settings: Settings) -> np.ndarray:
    has_words, items = np.diff(corpus.bag_starts)[corpus.line_starts[:-1]] > 0, np.diff(corpus.line_starts) - 1
    return (has_words >= settings.needs.words) & (items >= settings.needs.items)


def only_lines(corpus: Corpus, chosen: np.ndarray) -> Corpus:
    line_sizes, bag_sizes = np.diff(corpus.line_starts), np.diff(corpus.bag_starts)
    bags = np.repeat(chosen, line_sizes)
    tokens = np.repeat(bags, bag_sizes)
    return Corpus(
        corpus.tokens[tokens],
        corpus.weights[tokens] if len(corpus.weights) else corpus.weights,
        offsets_of(bag_sizes[bags]),
        offsets_of(line_sizes[chosen]),
        corpus.line_weights[chosen] if len(corpus.line_weights) else corpus.line_weights,
    )
