"""Questions about single words: their vectors, their subwords and the rows of their n-grams."""

import logging
import os
from typing import Any

import numpy as np

from embedgpu.core.encoder import NGRAM_MULTIPLIER, Encoder
from embedgpu.core.model_data import ModelData
from embedgpu.core.subwords import named_ngrams
from embedgpu.core.symbols import pack_strings
from embedgpu.errors import DataError
from embedgpu.prediction import ranking
from embedgpu.prediction.encoder import finite
from embedgpu.prediction.feeds import stretches, text_sizes
from embedgpu.prediction.queries import NumberedLines, bags_of_words, tokenize_lines
from embedgpu.text.cells import spelled
from embedgpu.text.diagnose import quote
from embedgpu.text.in_memory import one_line
from embedgpu.text.scan import LINE_END, NOT_IN_NGRAMS

log = logging.getLogger("embedgpu")
_NUMBERS_PER_WORD = 32  # Its offsets and spans.
Scored = list[tuple[int, float]]  # Candidates and their scores, from the best down.


def _own_rows(names: list[bytes], model: ModelData) -> np.ndarray:
    """The row of the word, or else of the label, that is spelled exactly so, or -1."""
    dictionary, strings = model.dictionary, pack_strings(names)
    rows = dictionary.find(strings.keyed())
    if dictionary.spelling.tokenizer:  # "ring" is to be cut, even if it is also a piece that ends "during".
        rows[(rows < dictionary.word_count) & ~strings.start_with(dictionary.spelling.tokenizer.word_start)] = -1
    if dictionary.spelling.literal and dictionary.label_count:
        unknown, prefix = np.flatnonzero(rows < 0), os.fsencode(model.settings.label)
        rows[unknown] = [dictionary.find_label(names[place], prefix) for place in unknown.tolist()]
    return rows


def word_vectors(words: list[Any], model: ModelData) -> np.ndarray:
    """A symbol of the model gives its own vector, whatever it holds. Anything else is read as text."""
    out = np.empty((len(words), model.settings.dim), np.float32)
    numbers = text_sizes(words) * (1 + Encoder(model).subwords_per_byte) + _NUMBERS_PER_WORD + model.settings.dim
    for part in stretches(numbers, ranking.NUMBERS_PER_BATCH):
        names = list(map(spelled, words[part]))
        rows = _own_rows(names, model)
        out[part][rows >= 0] = model.symbol_vectors(rows[rows >= 0])
        others = bags_of_words([one_line(names[place]) for place in np.flatnonzero(rows < 0).tolist()], model)
        out[part][rows < 0] = model.word_sums(others)
        finite(out[part])
    return out


def subwords(word: bytes, model: ModelData) -> list[tuple[bytes, int]]:
    pieces, found = [word], []
    if model.dictionary.spelling.tokenizer:
        text, _ = tokenize_lines(
            NumberedLines([one_line(word)], "the word", 1), model, end_token=False, obeys_end_token=False
        )
        ids = text.parts[0].kept.stream().ids
        pieces = text.seen.strings.take(text.numberings[text.parts[0].numbering][ids[ids >= 0]]).as_list()
    for piece, row in zip(pieces, model.dictionary.find(pack_strings(pieces).keyed()).tolist(), strict=True):
        if row >= 0:
            found.append((piece, row))
        found += named_ngrams(piece, model.settings, model.dictionary)
    return found


def ngram_row(line: NumberedLines, model: ModelData) -> int:
    """The row that training uses for the word or n-gram on one line."""
    text, (rows, _, _) = tokenize_lines(line, model, tab_separates=False, end_token=False)
    stream, where = text.parts[0].kept.stream(), f"line {line.first_number}"
    tokens = stream.ids != LINE_END
    ids = stream.ids[tokens].tolist()
    if len(ids) > model.settings.ngrams:
        raise DataError(
            f"Input {where} has {len(ids)} tokens, and the model's n-grams have at most {model.settings.ngrams}."
        )
    if len(ids) == 1 and ids[0] >= 0 and rows[ids[0]] >= 0:
        return int(rows[ids[0]])
    if len(ids) < 2:
        log.warning(f"{where}: {quote(line.texts[0])} is not in the dictionary, so its row was never trained for it")
    state = 0
    for hashed in stream.hashes[tokens].tolist():
        if hashed != NOT_IN_NGRAMS:
            state = (state * NGRAM_MULTIPLIER + hashed) % 2**64
    bucket, places = state % model.settings.bucket, model.dictionary.bucket_places
    if len(places) and not places[bucket]:
        raise DataError(f"Input {where} has no row: its bucket was pruned when the model was quantised.")
    return len(model.dictionary) + (int(places[bucket]) - 1 if len(places) else bucket)
