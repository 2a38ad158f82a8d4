"""A first answer that does not wait for the compiler.

With an empty cache, as in a container that has just started, the CPU's fused steps take seconds to compile. The first
few small queries take the plain steps instead. If a second one comes, another process compiles meanwhile.
"""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from embedgpu.backends.base import DeviceTable, Ranking, TopK, Vectors
from embedgpu.backends.cpu.backend import CpuBackend
from embedgpu.backends.cpu.reading import embed_texts
from embedgpu.compiled.background import Compiler
from embedgpu.compiled.jit import has_run, is_cached
from embedgpu.core.corpus import Bags
from embedgpu.core.encoder import DAMAGED, Encoder
from embedgpu.core.exclusions import Exclusions
from embedgpu.core.lists import offsets_of
from embedgpu.core.pooling import Pooling, pool
from embedgpu.core.texts import Texts
from embedgpu.core.tree import Tree
from embedgpu.prediction import host_scores
from embedgpu.prediction.encoder import contents_of
from embedgpu.prediction.features import FeatureLister
from embedgpu.text.scan import scan_text

MOST_BYTES = 1 << 15  # Of one query. Plain steps take up to a second for them.
_MOST_QUERIES = 100  # Who asks more has work that is worth waiting for.


class _PlainReader:
    def __init__(self, table: DeviceTable, encoder: Encoder) -> None:
        self._table, self._model, self._lister = table, encoder.model, FeatureLister(encoder)

    def embed(self, texts: Texts, pooling: Pooling, padded: bool = True) -> tuple[Vectors, np.ndarray]:
        listed = [self._lister.features(text) for text in texts.as_list()]
        rows = np.array([feature.row for features in listed for feature in features], np.int32)
        bags = Bags.between(rows, np.empty(0, np.float32), offsets_of(np.array(list(map(len, listed)), np.int64)))
        vectors, contents = pool(self._table.rows, bags, self._table.dim, pooling, 1), contents_of(bags, self._model)
        contents[~np.isfinite(vectors).all(axis=1)] = DAMAGED
        return Vectors(vectors, self._table.dim), contents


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

    def reader(self, table: DeviceTable, encoder: Encoder, rules: Mapping[str, Any]) -> Any:
        return _PlainReader(table, encoder)

    def scorer(self, candidates: Vectors) -> Any:
        return _PlainScorer(candidates.array)

    def tree_scorer(self, nodes: Vectors, tree: Tree) -> Any:
        return _PlainScorer(nodes.array, tree)


class _ColdStart:
    """There is one for the process."""

    def __init__(self) -> None:
        self._queries, self._compiler = 0, Compiler("embedgpu.prediction.warm_up")
        self._lock = threading.Lock()

    @property
    def is_on(self) -> bool:
        """A process that has read data to train or test on is past its start."""
        if has_run(embed_texts) or has_run(scan_text) or self._queries >= _MOST_QUERIES:
            return False
        return self._compiler.is_running if self._queries > 1 else not is_cached(embed_texts)

    def takes(self, size: int) -> bool:
        """Whether a query of so many bytes takes the plain steps."""
        with self._lock:
            if size > MOST_BYTES or not self.is_on:
                return False
            self._queries += 1
            if self._queries == 2:
                self._compiler.start()
            return True

    def end(self) -> None:
        """Call it before the fused steps are used, so that they are not compiled twice."""
        self._compiler.wait()


cold_start = _ColdStart()
