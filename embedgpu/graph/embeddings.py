"""A graph's trained rows, and the answers that they give, by the numbers of its entities and relations."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from embedgpu.backends.base import Ranking, TopK
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags
from embedgpu.core.dictionary import Dictionary
from embedgpu.core.exclusions import Mask
from embedgpu.core.model_data import ModelData
from embedgpu.core.symbols import Strings, padded
from embedgpu.core.tables import Regions, Tables
from embedgpu.graph.facts import HEAD, RELATION, TAIL
from embedgpu.prediction.encoder import DeviceEncoder, GivenVectors
from embedgpu.prediction.predictor import Predictor
from embedgpu.prediction.ranking import Ranker, cpu_seconds
from embedgpu.system.threads import chunks

_NUMBERS_AT_ONCE = 1 << 23


def nameless_dictionary(counts: np.ndarray, relations: int) -> Dictionary:
    """Each relation has a row, which that of its reciprocal follows. The entities come after those."""
    nameless = Strings(padded(b""), np.zeros(len(counts) + 1, np.int64))
    return Dictionary(nameless, counts, word_count=2 * relations, token_count=int(counts.sum()))


class Embeddings:
    """It keeps the candidates on each device that has ranked them. A table that a GPU trained may still be there."""

    def __init__(self, model: ModelData) -> None:
        self.model = model = model.with_settings(replace(model.settings, share_emb=True))  # Queries need no sums.
        self._first_entity = model.dictionary.word_count
        self.relation_count, self.entity_count = self._first_entity // 2, model.dictionary.label_count
        self._predictor = Predictor(model)
        self._rankers: dict[tuple[DeviceEncoder, bool], Ranker] = {}

    @classmethod
    def of_rows(cls, rows: np.ndarray, relations: int, settings: Settings) -> "Embeddings":
        tables = Tables(rows[None], rows.shape[1], Regions(2 * relations, len(rows) - 2 * relations))
        dictionary = nameless_dictionary(np.ones(len(rows), np.int64), relations)
        return cls(ModelData(replace(settings, dim=rows.shape[1], similarity="dot"), dictionary, tables))

    @property
    def rows(self) -> np.ndarray:
        return self.model.tables.lhs

    @property
    def entity_vectors(self) -> np.ndarray:
        return self.model.tables.region("labels")

    @functools.cached_property
    def _by_angle(self) -> Predictor:
        return Predictor(self.model.with_settings(replace(self.model.settings, similarity="cosine")))

    def _rows(self, triples: np.ndarray, column: int, *, reciprocal: bool = False) -> np.ndarray:
        return 2 * triples[:, column] + reciprocal if column == RELATION else self._first_entity + triples[:, column]

    def _numbers(self, triples: np.ndarray, column: int, *, reciprocal: bool = False) -> np.ndarray:
        """A column's vectors, as complex numbers."""
        vectors = self.model.sums(Bags.of_rows(self._rows(triples, column, reciprocal=reciprocal)))
        return np.ascontiguousarray(vectors).view(np.complex64)

    def query_vectors(self, triples: np.ndarray, asked: int) -> np.ndarray:
        """Their products with the vectors of the entities, or of the relations, are the scores."""
        if asked == RELATION:
            product = self._numbers(triples, HEAD).conj() * self._numbers(triples, TAIL)
        else:
            entities = self._numbers(triples, HEAD if asked == TAIL else TAIL)
            product = entities * self._numbers(triples, RELATION, reciprocal=asked == HEAD)
        return product.view(np.float32)

    def batches(self, count: int) -> Iterator[slice]:
        return chunks(count, _NUMBERS_AT_ONCE // self.model.settings.dim)

    def scores(self, triples: np.ndarray) -> np.ndarray:
        scores = np.empty(len(triples), np.float32)
        for part in self.batches(len(triples)):
            tails = self._numbers(triples[part], TAIL).view(np.float32)
            scores[part] = np.vecdot(self.query_vectors(triples[part], TAIL), tails)
        return scores

    def count_candidates(self, asked: int) -> int:
        return self.relation_count if asked == RELATION else self.entity_count

    def _ranker(self, encoder: DeviceEncoder, asked: int) -> Ranker:
        key = encoder, asked == RELATION
        if key not in self._rankers:
            numbers = np.arange(self.count_candidates(asked))
            rows = 2 * numbers if asked == RELATION else self._first_entity + numbers
            self._rankers[key] = Ranker(encoder, Bags.of_rows(rows))
        return self._rankers[key]

    def rank(self, triples: np.ndarray, asked: int, k: int, mask: Mask | None, *, has_answers: bool = False) -> Ranking:
        """The best k for each triple's `asked` column, and with `has_answers` how that column's own value stands."""

        def rank(encoder: DeviceEncoder) -> Ranking:
            ranker, rankings = self._ranker(encoder, asked), [Ranking.empty(0, k, has_answers)]
            for part in self.batches(len(triples)):
                queries = GivenVectors(self.query_vectors(triples[part], asked))
                answers = Bags.of_rows(self._rows(triples[part], asked)) if has_answers else None
                excluded = mask and mask._replace(groups=mask.groups[part])
                rankings.append(ranker.rank(queries, TopK(k), answers, excluded).ranking)
            return Ranking(*map(np.concatenate, zip(*rankings, strict=True)))

        return self._predictor.run(None, cpu_seconds(self.model, len(triples), self.count_candidates(asked), 0), rank)

    def nearest(self, entities: np.ndarray, k: int, mask: Mask) -> Ranking:
        """By cosine."""

        def rank(encoder: DeviceEncoder) -> Ranking:
            queries = Bags.of_rows(self._first_entity + entities)
            return self._ranker(encoder, TAIL).rank(queries, TopK(k), excluded=mask).ranking

        return self._by_angle.run(None, cpu_seconds(self.model, len(entities), self.entity_count, 0), rank)
