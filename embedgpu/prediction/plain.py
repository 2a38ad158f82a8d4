"""The CPU's steps for queries in NumPy, one after the other. They compile next to nothing, and are slow."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from embedgpu.backends.base import DeviceTable, Ranking, TopK, Vectors
from embedgpu.backends.cpu.backend import CpuBackend
from embedgpu.core.corpus import Bags
from embedgpu.core.encoder import DAMAGED, Encoder
from embedgpu.core.exclusions import Exclusions
from embedgpu.core.lists import offsets_of
from embedgpu.core.pooling import SMALLEST_NORM, Pooling
from embedgpu.core.texts import Texts
from embedgpu.core.tree import Tree
from embedgpu.prediction import host_scores
from embedgpu.prediction.encoder import contents_of
from embedgpu.prediction.features import FeatureLister

_MOST_FEATURES = 1 << 15


def _pooled(table: DeviceTable, bags: Bags, pooling: Pooling) -> Vectors:
    rows, (owners, numbers) = table.rows, bags.flattened()
    places = numbers - rows.first_apart
    is_apart = (places >= 0) & (places < len(rows.apart))
    features = np.empty((len(numbers), table.dim), np.float32)
    features[is_apart] = rows.apart[places[is_apart], : table.dim]
    features[~is_apart] = rows.table[np.where(places < 0, numbers, numbers - len(rows.apart))[~is_apart], : table.dim]
    sums, sizes = np.zeros((bags.size, table.dim), np.float32), np.bincount(owners, minlength=bags.size)
    with np.errstate(all="ignore"):  # The caller reports a damaged row.
        sums[sizes > 0] = np.add.reduceat(features, offsets_of(sizes)[:-1][sizes > 0])
        if pooling.cosine:
            divisors = np.linalg.norm(sums.astype(np.float64), axis=1).clip(SMALLEST_NORM)
        else:
            divisors = sizes.clip(1) ** pooling.length_power
        return Vectors(sums / divisors[:, None].astype(np.float32), table.dim)


class _PlainReader:
    def __init__(self, table: DeviceTable, encoder: Encoder) -> None:
        self._table, self._model, self._lister = table, encoder.model, FeatureLister(encoder)

    def embed(self, texts: Texts, pooling: Pooling, padded: bool = True) -> tuple[Vectors, np.ndarray]:
        listed = [self._lister.features(text) for text in texts.as_list()]
        rows = np.array([feature.row for features in listed for feature in features], np.int32)
        bags = Bags.between(rows, np.empty(0, np.float32), offsets_of(np.array(list(map(len, listed)), np.int64)))
        vectors, contents = _pooled(self._table, bags, pooling), contents_of(bags, self._model)
        contents[~np.isfinite(vectors.array).all(axis=1)] = DAMAGED
        return vectors, contents


class _PlainScorer:
    def __init__(self, candidates: np.ndarray, tree: Tree | None = None) -> None:
        self._candidates, self._tree = candidates, tree

    def rank(
        self, queries: Vectors, listing: TopK, answers: Vectors | None = None, excluded: Exclusions | None = None
    ) -> Ranking:
        assert answers is None
        with np.errstate(all="ignore"):  # The caller reports a damaged row.
            scores = np.einsum("qd,cd->qc", queries.array, self._candidates)  # Equal candidates tie, unlike in BLAS.
            if self._tree:
                scores = values = host_scores.tree_chances(scores, self._tree)
            else:
                values = host_scores.linked(scores, listing.link)
            return host_scores.ranked(scores, values, listing, None, excluded)


class PlainBackend(CpuBackend):
    """The CPU, without its fused readers and scorers."""

    name = "the CPU's plain steps"

    def project(self, table: DeviceTable, bags: Bags, pooling: Pooling, padded: bool = True) -> Vectors:
        if len(bags.weights) or len(bags.tokens) > _MOST_FEATURES:  # Such candidates are worth compiling for.
            return super().project(table, bags, pooling, padded)
        return _pooled(table, bags, pooling)

    def reader(self, table: DeviceTable, encoder: Encoder, rules: Mapping[str, Any]) -> Any:
        return _PlainReader(table, encoder)

    def scorer(self, candidates: Vectors) -> Any:
        return _PlainScorer(candidates.array)

    def tree_scorer(self, nodes: Vectors, tree: Tree) -> Any:
        return _PlainScorer(nodes.array, tree)
