"""Ranking by vectors and BM25 at once.

For each query, both kinds of score are standardised over the documents, to a mean of 0 and a variance of 1, and then
mixed. No query's similarities are ever all stored: their mean and variance follow from those of the documents' vectors,
and the device's list of the nearest documents bounds all others, so few of those have to be scored on the host.
"""

import numbers
from typing import NamedTuple

import numpy as np

from embedgpu.backends.cpu import heaps
from embedgpu.compiled.jit import compiled, inlined
from embedgpu.core.model_data import ModelData
from embedgpu.errors import SettingsError

_MOST_SAMPLED = 1 << 15  # Documents. They give a standard deviation to within a percent.
LEAST_DEVIATION = 1e-7  # Less is rounding, and the scores are all the same.


def resolve_lexical_weight(weight: float | str, model: ModelData) -> float:
    """The share of BM25 that a user's `lexical_weight` stands for with this model."""
    if isinstance(weight, str) and weight == "auto":
        return model.settings.bm25_weight
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real) or not 0 <= float(weight) <= 1:
        raise SettingsError(f"The lexical weight must be auto or a number from 0 to 1, not {weight!r}.")
    return float(weight)


class Scaling(NamedTuple):
    """A document's score is by_similarity * similarity + by_bm25 * bm25 + offset."""

    by_similarity: float
    by_bm25: float
    offset: float


class Spread(NamedTuple):
    """Of the documents' vectors."""

    mean: np.ndarray
    covariance: np.ndarray

    @classmethod
    def of(cls, vectors: np.ndarray) -> "Spread":
        sample = vectors[:: 1 + len(vectors) // _MOST_SAMPLED].astype(np.float64)
        mean = sample.mean(axis=0)
        sample -= mean
        return cls(mean, sample.T @ sample / len(sample))

    def of_similarities(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each query, the mean and the standard deviation of its similarities to the documents."""
        variances = np.einsum("qd,qd->q", queries @ self.covariance, queries)
        return queries @ self.mean, np.sqrt(variances.clip(0))


def scaling_of(mean: float, deviation: float, bm25: np.ndarray, lexical_weight: float) -> Scaling:
    """The first two are of a query's similarities. A kind of score that is the same for all adds nothing."""
    mean_bm25, deviation_bm25 = _mean_and_deviation(bm25)
    by_similarity, by_bm25 = _factor(1 - lexical_weight, deviation), _factor(lexical_weight, deviation_bm25)
    return Scaling(by_similarity, by_bm25, -float(by_similarity * mean + by_bm25 * mean_bm25))


def _factor(share: float, deviation: float) -> float:
    return float(share / deviation) if deviation > LEAST_DEVIATION else 0.0


@compiled
def _mean_and_deviation(scores: np.ndarray) -> tuple[float, float]:
    first, total, squares = np.float64(scores[0]), 0.0, 0.0
    for score in scores:
        total += score - first  # So equal scores give exactly 0.
        squares += (score - first) ** 2
    mean = total / len(scores)
    return first + mean, np.sqrt(max(0.0, squares / len(scores) - mean**2))


@inlined
def _offer(score: np.float32, document: int, top_scores: np.ndarray, top_ids: np.ndarray) -> None:
    if heaps.is_worse(top_scores[0], top_ids[0], score, document):
        heaps.replace_worst(top_scores, top_ids, len(top_ids), score, document)


@inlined
def _similarity(query: np.ndarray, vector: np.ndarray) -> float:
    total = np.float32(0)
    for column in range(len(query)):
        total += query[column] * vector[column]
    return float(total)


@inlined
def _mixed(similarity: float, bm25: float, scaling: Scaling) -> np.float32:
    return np.float32(scaling.by_similarity * similarity + scaling.by_bm25 * bm25 + scaling.offset)


@compiled
def list_best(
    query: np.ndarray, vectors: np.ndarray, nearest: np.ndarray, bm25: np.ndarray, scaling: Scaling,
    top_scores: np.ndarray, top_ids: np.ndarray,
) -> None:  # fmt: skip
    """Fill one query's listing, which has at least one place. A document whose `bm25` is negative does not compete.

    `nearest` are the documents most similar to the query, or none if it has no vector. It overwrites their `bm25`.
    """
    heaps.clear(top_scores, top_ids)
    ceiling = np.inf if len(nearest) else 0.0  # No other document is more similar.
    for document in nearest:
        similarity = _similarity(query, vectors[document])
        if bm25[document] >= 0:
            _offer(_mixed(similarity, bm25[document], scaling), int(np.int64(document)), top_scores, top_ids)
        ceiling = min(ceiling, similarity)
        bm25[document] = -1
    for document in range(len(bm25)):
        if _mixed(ceiling, bm25[document], scaling) >= top_scores[0] and bm25[document] >= 0:
            similarity = _similarity(query, vectors[document]) if len(nearest) else 0.0
            _offer(_mixed(similarity, bm25[document], scaling), document, top_scores, top_ids)
    heaps.sort(top_scores, top_ids)
