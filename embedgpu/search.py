"""The best candidates for new inputs."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from embedgpu.backends.base import Backend
from embedgpu.backends.choice import Backends
from embedgpu.candidates import Candidates, Owned
from embedgpu.corpus import Bags
from embedgpu.metrics import Label
from embedgpu.model_data import ModelData
from embedgpu.probabilities import ranker_of
from embedgpu.ranking import Ranker, cpu_seconds


@dataclass(frozen=True, eq=False)
class Predictions:
    """One row for each input, best first. A place without a candidate holds None, NaN and -1."""

    labels: np.ndarray  # object (n, k): the labels, symbols or documents, as they were given.
    scores: np.ndarray  # float32 (n, k): for a supervised model's labels, probabilities.
    indices: np.ndarray  # int64 (n, k): each one's place among the candidates.
    known: np.ndarray  # bool (n,): False for an input without a known word.

    def __len__(self) -> int:
        return len(self.known)


class Index:
    """Candidates that are embedded once, for many calls of `Model.predict`. `Model.index` makes one."""

    def __init__(
        self, model: ModelData, candidates: Candidates, name_of: Callable[[int], Label], side: int = -1
    ) -> None:
        """`name_of` takes a candidate's index."""
        self._model, self._candidates, self._name_of, self._side = model, candidates, name_of, side
        self._are_outputs = candidates.are_labels and side == -1
        self._rankers: dict[str, Ranker] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._candidates.size

    def __repr__(self) -> str:
        return f"<embedgpu.Index: {len(self):,} candidates>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Index cannot be pickled. Keep the model and the documents, and call Model.index again.")

    def _ranker(self, backend: Backend) -> Ranker:
        with self._lock:
            if backend.name not in self._rankers:
                self._rankers[backend.name] = ranker_of(
                    backend, self._model, self._candidates.bags, self._are_outputs, self._side
                )
            return self._rankers[backend.name]

    def _own_parts(self, inputs: Bags, symbols: Owned) -> Owned:
        """Each input's symbols, or among documents the whole input."""
        return symbols if self._candidates.are_labels else Owned(np.arange(inputs.size), self._candidates.keys(inputs))

    def _search(self, backends: Backends, device: str | None, inputs: Bags, k: int, exclude_input: bool) -> Predictions:
        owners, rows = symbols = Owned(*inputs.flattened())
        excluded = self._candidates.matching(inputs.size, self._own_parts(inputs, symbols)) if exclude_input else None
        seconds = cpu_seconds(self._model, inputs.size, len(self), len(inputs.tokens))
        ranking = backends.run(device, seconds, lambda backend: self._ranker(backend).rank(inputs, None, k, excluded))
        settings, dictionary = self._model.settings, self._model.dictionary
        telling = (rows < len(dictionary)) | bool(settings.maxn)
        known = (
            np.bincount(
                owners[telling & (rows != (dictionary.end_row if settings.is_fasttext else -1))], minlength=inputs.size
            )
            > 0
        )
        # From the end of the line alone, fastText predicts what is usual.
        found = (known | (settings.is_fasttext and self._are_outputs))[:, None] & (ranking.top_ids >= 0)
        indices, labels = np.full(found.shape, -1, np.int64), np.full(found.shape, None, object)
        indices[found] = self._candidates.indices[ranking.top_ids[found]]
        distinct, which = np.unique(indices[found], return_inverse=True)
        labels[found] = np.array([self._name_of(index) for index in distinct.tolist()], object)[which]
        return Predictions(labels, np.where(found, ranking.top_scores, np.float32("nan")), indices, known)
