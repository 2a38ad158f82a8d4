"""The best candidates for new inputs."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from embedgpu.core.corpus import Bags
from embedgpu.core.exclusions import Owned, Withheld
from embedgpu.core.model_data import ModelData
from embedgpu.core.tables import Side
from embedgpu.inference.batches import Batch, Inputs
from embedgpu.inference.candidates import Candidates, are_known
from embedgpu.inference.embedder import Embedder, Embedders
from embedgpu.inference.metrics import Label
from embedgpu.inference.probabilities import ranker_of
from embedgpu.inference.ranking import FLOATS_PER_PLACE, Ranker, cpu_seconds


@dataclass(frozen=True, eq=False)
class Predictions:
    """One row for each input, best first. A place without a candidate holds None, NaN and -1."""

    __module__ = "embedgpu"  # Pickles name the public path.
    labels: np.ndarray  # object (n, k): the labels, symbols or documents, as they were given.
    scores: np.ndarray  # float32 (n, k): for a supervised model's labels, probabilities.
    indices: np.ndarray  # int64 (n, k): each one's place among the candidates.
    known: np.ndarray  # bool (n,): False for an input without a known word.

    def __len__(self) -> int:
        return len(self.known)


class Index:
    """Candidates that are embedded once, for many calls of `Model.predict`. `Model.index` makes one."""

    def __init__(
        self, model: ModelData, candidates: Candidates, name_of: Callable[[int], Label], side: Side = Side.RIGHT
    ) -> None:
        """`name_of` takes a candidate's index."""
        self._model, self._candidates, self._name_of, self._side = model, candidates, name_of, side
        self._are_outputs = candidates.are_labels and side is Side.RIGHT
        self._not_offered = np.flatnonzero(candidates.indices < 0)
        self._rankers: dict[str, Ranker] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._candidates.size - len(self._not_offered)

    def __repr__(self) -> str:
        return f"<embedgpu.Index: {len(self):,} candidates>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Index cannot be pickled. Keep the model and the documents, and call Model.index again.")

    def _ranker(self, embedder: Embedder) -> Ranker:
        with self._lock:
            if embedder.backend.name not in self._rankers:
                self._rankers[embedder.backend.name] = ranker_of(
                    embedder, self._candidates.bags, self._are_outputs, self._side
                )
            return self._rankers[embedder.backend.name]

    def _own_parts(self, batch: Batch) -> Owned:
        """Each input's symbols, or among documents the whole input and each of its labels or documents."""
        candidates, dictionary = self._candidates, self._model.dictionary
        owners, rows = batch.bags.flattened()
        if candidates.are_labels:
            return Owned(owners, rows)
        whole = Owned(np.arange(batch.bags.size), candidates.keys(batch.bags))
        if batch.documents:
            return whole.joined(candidates.items(batch.documents))
        labels = (dictionary.word_count <= rows) & (rows < len(dictionary))
        return whole.joined(Owned(owners[labels], candidates.keys(Bags.of_rows(rows[labels]))))

    def _withheld(self, batch: Batch, exclude_input: bool) -> Withheld | None:
        if not (exclude_input or len(self._not_offered)):
            return None
        candidates = self._candidates
        for_all = Owned(np.zeros_like(self._not_offered), candidates.keys(candidates.bags.take(self._not_offered)))
        own = self._own_parts(batch) if exclude_input else None
        return candidates.kinds.withheld(np.zeros(batch.bags.size, np.int64), for_all, own)

    def _search(
        self, embedders: Embedders, device: str | None, inputs: Inputs, k: int, exclude_input: bool
    ) -> Predictions:
        shape, device = (len(inputs), min(k, len(self))), embedders.resolve(device)
        scores, known = np.full(shape, np.nan, np.float32), np.zeros(len(inputs), bool)
        out = Predictions(np.full(shape, None, object), scores, np.full(shape, -1, np.int64), known)
        for batch in inputs.batches(FLOATS_PER_PLACE * shape[1]):
            seconds = cpu_seconds(self._model, batch.bags.size, self._candidates.size, len(batch.bags.tokens))
            fill = functools.partial(self._fill, batch, self._withheld(batch, exclude_input), out)
            embedders.run(device, seconds / batch.share, fill)
        return out

    def _fill(self, batch: Batch, withheld: Withheld | None, out: Predictions, embedder: Embedder) -> None:
        ranking = self._ranker(embedder).rank(batch.bags, None, out.indices.shape[1], withheld)
        out.known[batch.rows] = known = are_known(batch.bags, self._model)
        # From the end of the line alone, fastText predicts what is usual.
        found = (known | (self._model.settings.traits.is_classifier and self._are_outputs))[:, None] & (
            ranking.top_ids >= 0
        )
        indices = self._candidates.indices[ranking.top_ids[found]]
        distinct, which = np.unique(indices, return_inverse=True)
        out.labels[batch.rows][found] = np.array([self._name_of(index) for index in distinct.tolist()], object)[which]
        out.scores[batch.rows][found], out.indices[batch.rows][found] = ranking.top_scores[found], indices
