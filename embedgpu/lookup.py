"""Questions to a model about single lines: their vectors, neighbours, best candidates and n-gram rows."""

import logging

import numpy as np

from embedgpu.backends.base import Backend
from embedgpu.corpus import Bags
from embedgpu.errors import DataError
from embedgpu.model_data import ModelData
from embedgpu.ranking import Ranker, finite
from embedgpu.text.assemble import NGRAM_MULTIPLIER
from embedgpu.text.diagnose import quote
from embedgpu.text.queries import Lines, tokenize_lines
from embedgpu.text.scan import LINE_END, NOT_IN_NGRAMS

log = logging.getLogger("embedgpu")
Scored = list[tuple[int, float]]


def vectors_of(backend: Backend, model: ModelData, bags: Bags, side: int = 0) -> np.ndarray:
    return finite(backend.to_host(backend.project(model.tables.storage[side], bags, model.settings)))


def best_candidates(ranker: Ranker, queries: Bags, k: int) -> list[Scored]:
    """For each query, (candidate, score) from the best down; later candidates first among equals."""
    ranking = ranker.rank(queries, None, k)
    rows = zip(ranking.top_ids.tolist(), ranking.top_scores.tolist(), strict=True)
    return [[pair for pair in zip(ids, scores, strict=True) if pair[0] >= 0] for ids, scores in rows]


class Neighbours:
    """Searches all symbols by their left-hand rows; earlier symbols first among equals."""

    def __init__(self, backend: Backend, model: ModelData) -> None:
        self._last = len(model.dictionary) - 1
        self._ranker = Ranker(backend, model.by_angle(), model.symbol_bags(np.arange(self._last, -1, -1)), side=0)

    def of(self, queries: Bags, k: int) -> list[Scored]:
        found = best_candidates(self._ranker, queries, k)
        return [[(self._last - place, score) for place, score in scored] for scored in found]


def ngram_row(line: Lines, model: ModelData) -> int:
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
    return len(model.dictionary) + state % model.settings.bucket
