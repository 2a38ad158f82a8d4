"""Testing a search against graded judgements. The measures are those of trec_eval."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from embedgpu.errors import DataError, SettingsError
from embedgpu.evaluation.qrels import Qrels, read_qrels
from embedgpu.prediction import indexing
from embedgpu.prediction.documents import Columns, Documents, read_documents
from embedgpu.prediction.ids import key_of
from embedgpu.prediction.index import CandidateIndex
from embedgpu.prediction.predictor import Predictor
from embedgpu.prediction.ranking import NUMBERS_PER_BATCH, NUMBERS_PER_PLACE
from embedgpu.system.threads import chunks

log = logging.getLogger("embedgpu.data")
_MEASURES = "ndcg_at_k", "recall_at_k", "precision_at_k", "mrr"


@dataclass(frozen=True)
class RetrievalMetrics:
    """Means over the judged queries, of each one's k best documents. A document is relevant from a grade of 1."""

    __module__ = "embedgpu"  # Pickles name the public path.
    ndcg_at_k: float  # A document's gain is its grade.
    recall_at_k: float
    precision_at_k: float
    mrr: float  # A query without a relevant document among its k adds 0.
    k: int
    queries: int
    per_query: dict[Any, dict[str, float]] = field(repr=False)  # By id, the four measures by their names here.


def _discounted(gains: Sequence[int]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, 1) if gain)


def measures_of(listed: Sequence[tuple[float, str]], grades: dict[str, int], k: int) -> dict[str, float]:
    """One query's. `listed` has the score and the key of at most k documents."""
    ideal = sorted((grade for grade in grades.values() if grade > 0), reverse=True)
    gains = [max(0, grades.get(key, 0)) for _, key in sorted(listed, reverse=True)]  # Among equals, the larger key.
    ranks = [rank for rank, gain in enumerate(gains, 1) if gain]
    if not ranks:
        return dict.fromkeys(_MEASURES, 0.0)
    return {
        "ndcg_at_k": _discounted(gains) / _discounted(ideal[:k] if k > 0 else ideal),
        "recall_at_k": len(ranks) / len(ideal),
        "precision_at_k": len(ranks) / (k if k > 0 else len(listed)),
        "mrr": 1 / ranks[0],
    }


class RetrievalTest:
    """The judged queries, and the documents that they search."""

    def __init__(self, predictor: Predictor, index: CandidateIndex, queries: Documents, qrels: Qrels) -> None:
        """Queries and documents without ids of their own go by their places, from 0."""
        self._predictor, self._index, self._qrels = predictor, index, qrels
        ids = range(len(queries.texts)) if queries.ids is None else queries.ids
        judged = {each: text for each, text in zip(ids, queries.texts, strict=True) if key_of(each) in qrels}
        self._ids, self._texts = list(judged), list(judged.values())
        _check_overlap("queries", list(qrels), list(map(key_of, ids)), "are not among the queries, and are left out")
        documents = dict.fromkeys(document for each in judged for document in qrels[key_of(each)])
        _check_overlap("documents", list(documents), index.all_keys(), "are not in the index, so they cannot be found")

    @classmethod
    def read(
        cls, predictor: Predictor, index: CandidateIndex, queries: Any, qrels: Any, table: Mapping[str, Any]
    ) -> "RetrievalTest":
        """From the forms that users have. `table` describes the queries."""
        read = read_documents(queries, None, Columns.of(table), predictor.model, noun="query")
        return cls(predictor, index, read, read_qrels(qrels))

    def metrics(
        self, k: int, *, lexical_weight: float | None = None, threshold: float = -np.inf, exclude_input: bool = False,
        device: str | None = None,
    ) -> RetrievalMetrics:  # fmt: skip
        """With a `lexical_weight` in place of the index's own, its vectors and its BM25 are used again."""
        if k == 0:
            raise SettingsError("nDCG, recall and MRR need a k of 1 or more, or -1 for all.")
        index = self._index if lexical_weight is None else indexing.reweighted(self._index, lexical_weight)
        places = len(index) if k < 0 else min(k, len(index))
        per_query = {}
        for part in chunks(len(self._ids), max(1, NUMBERS_PER_BATCH // (NUMBERS_PER_PLACE * places))):
            found = self._predictor.predict(index, self._texts[part], k, threshold, device, exclude_input=exclude_input)
            for query, scores, ids, is_listed in zip(
                self._ids[part], found.scores, found.ids, found.indices >= 0, strict=True
            ):
                listed = list(zip(scores[is_listed].tolist(), map(key_of, ids[is_listed].tolist()), strict=True))
                per_query[query] = measures_of(listed, self._qrels[key_of(query)], k)
        means = {name: math.fsum(each[name] for each in per_query.values()) / len(per_query) for name in _MEASURES}
        return RetrievalMetrics(**means, k=k, queries=len(per_query), per_query=per_query)


def refuse_unused(**are_given: bool | None) -> None:
    """For the keywords of other tests."""
    unused = [name for name, is_given in are_given.items() if is_given]
    if unused:
        raise SettingsError(f"A test with qrels takes no {' and no '.join(unused)}.")


def _check_overlap(noun: str, judged: list[str], keys: list[str], consequence: str) -> None:
    present = set(keys)
    absent = [key for key in judged if key not in present]
    if len(absent) == len(judged):
        raise DataError(
            f"The ids of the {noun} are not those of the qrels: they start with {keys[:3]}, and in the qrels "
            f"with {judged[:3]}."
        )
    if absent:
        log.warning(f"{len(absent):,} of {len(judged):,} judged {noun}, first {absent[0]!r}, {consequence}")
