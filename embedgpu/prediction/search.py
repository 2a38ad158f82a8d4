"""The best candidates for new inputs."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from embedgpu.core.corpus import Bags
from embedgpu.core.exclusions import Mask, Owned
from embedgpu.core.model_data import ModelData
from embedgpu.core.pooling import SMALLEST_NORM
from embedgpu.core.tables import Side
from embedgpu.core.texts import KNOWN, UNKNOWN, Texts
from embedgpu.evaluation.metrics import Label
from embedgpu.formats import index as index_file
from embedgpu.formats.names import require_fitting_name
from embedgpu.formats.results import Names
from embedgpu.prediction import batches
from embedgpu.prediction.batches import Batch
from embedgpu.prediction.candidates import Candidates
from embedgpu.prediction.encoder import DeviceEncoder, GivenVectors
from embedgpu.prediction.feeds import Feed, Inputs, Page
from embedgpu.prediction.pipeline import Cost, Pipeline
from embedgpu.prediction.predictor import Predictor
from embedgpu.prediction.probabilities import ranker_of
from embedgpu.prediction.ranking import NUMBERS_PER_PLACE, Found, Ranker
from embedgpu.prediction.shortcut import RankingShortcut
from embedgpu.system import atomic
from embedgpu.system.paths import FilePath

_NAMED_AT_ONCE = 1 << 12
_FOLDING_GAIN = 6  # A classifier is folded if its dim is so many times its labels,
_TABLE_BYTES_PER_BYTE = 256  # and if a pass over its table is little beside the text.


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
    """Candidates that are embedded once, for many calls of `Model.predict`. `Model.index` makes one, or loads it."""

    def __init__(
        self, model: ModelData, candidates: Candidates, name_of: Callable[[int], Label], side: Side = Side.RIGHT,
        needed: int = KNOWN,
    ) -> None:  # fmt: skip
        """`name_of` takes a candidate's index. A query gets candidates only if it holds what is `needed`."""
        self._needed = needed
        self._model, self._candidates, self._name_of, self._side = model, candidates, name_of, side
        self._are_outputs = candidates.are_labels and side is Side.RIGHT
        self._classifies = self._are_outputs and model.settings.traits.is_classifier
        self._not_offered = np.flatnonzero(candidates.indices < 0)
        # These three have one more element, for the id -1.
        self._indices = np.append(candidates.indices, -1)
        self._names, self._lacks_name = np.full(len(self._indices), None, object), self._indices >= 0
        self._rankers: dict[DeviceEncoder, Ranker] = {}
        self._shortcuts: list[RankingShortcut] = []  # The idle ones.
        self._lock, self._lacks_names = threading.Lock(), True
        if candidates.size <= _NAMED_AT_ONCE:
            self._all_names()

    def __len__(self) -> int:
        return self._candidates.size - len(self._not_offered)

    def __repr__(self) -> str:
        return f"<embedgpu.Index: {len(self):,} candidates>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Index cannot be pickled. Use its method save, and give the file to Model.index.")

    def save(self, path: FilePath) -> None:
        """Write the documents and their vectors to one file, atomically. `Model.index` loads it."""
        require_fitting_name(path, "An index")
        atomic.check_output(path)
        self._model.origin.verify()
        candidates, names = self._candidates, self._all_names()
        stored = index_file.Stored(
            candidates.bags, candidates.are_labels, candidates.indices, names, candidates.embedded(self._model)
        )
        atomic.write_files({path: index_file.encode(stored, self._model)})

    def _as_in_fasttext(self) -> "Index":
        """The same labels. From the end of the line alone fastText predicts what is usual, where we predict nothing."""
        return Index(self._model, self._candidates, self._name_of, self._side, UNKNOWN)

    def _ranker(self, encoder: DeviceEncoder) -> Ranker:
        with self._lock:
            if encoder not in self._rankers:
                bags, vectors = self._candidates.bags, self._candidates.vectors
                candidates = bags if vectors is None or self._classifies else GivenVectors(vectors)
                ranker = ranker_of(encoder, candidates, self._are_outputs, self._side)
                self._rankers[encoder] = ranker.needing(self._needed)
            return self._rankers[encoder]

    def _names_of(self, ids: np.ndarray) -> np.ndarray:
        """Among many candidates, each name is made when it is first listed."""
        if self._lacks_names and (new := ids[self._lacks_name.take(ids)]).size:
            for candidate in np.unique(new).tolist():
                self._names[candidate] = self._name_of(int(self._indices[candidate]))
            self._lacks_name[new] = False
        return self._names.take(ids)

    def _all_names(self) -> list[Any]:
        names = self._names_of(np.arange(self._candidates.size)).tolist()
        self._lacks_names = False
        return names

    def _search_one(self, predictor: Predictor, text: bytes, k: int, threshold: float) -> Predictions:
        try:
            shortcut = self._shortcuts.pop()
        except IndexError:
            shortcut = RankingShortcut(predictor.run("cpu", 0, self._ranker))
        ranking, known = answer = shortcut.rank(text, k, threshold)
        if self._needed == KNOWN and predictor.alphabet:
            answer.forget(predictor.alphabet.foreign(shortcut.texts))
        ids = ranking.top_ids.astype(np.intp)
        found = Predictions(self._names_of(ids), ranking.top_scores.copy(), self._indices.take(ids), known.copy())
        self._shortcuts.append(shortcut)
        return found


class Search:
    """The question for the inputs' best candidates."""

    def __init__(
        self, predictor: Predictor, index: Index, k: int, threshold: float = -np.inf, exclude_input: bool = False,
        by_vector: bool = False, has_labels: bool = False,
    ) -> None:  # fmt: skip
        model, candidates = predictor.model, index._candidates
        self._predictor, self._index, self._model, self._candidates = predictor, index, model, candidates
        self.k = len(index) if k < 0 else min(k, len(index))
        self._numbers_per_place = NUMBERS_PER_PLACE
        self._threshold, self._exclude_input = threshold, exclude_input
        self._as_words = index._side is Side.LEFT and model.settings.traits.is_classifier
        self._reading = None if exclude_input or has_labels or self._as_words else predictor.reading
        self._can_fold = index._classifies and not by_vector and _FOLDING_GAIN * candidates.size <= model.settings.dim

    def _folds(self, size: int) -> bool:
        return self._can_fold and size * _TABLE_BYTES_PER_BYTE >= 4 * self._model.tables.rows * self._model.settings.dim

    def cost(self, size: int) -> Cost:
        scores, settings = self._candidates.size, self._model.settings
        dim = scores if self._folds(size) else settings.dim
        if self._index._classifies and settings.training_loss.follows_paths:
            scores = min(scores, (self.k + 1) * 4 * scores.bit_length())
        return Cost.of(self._model, dim, bool(self._reading), scores, self.k * self._numbers_per_place)

    def read(self, inputs: Inputs) -> Batch:
        if isinstance(inputs, GivenVectors) and not self._index._classifies and self._model.by_angle().settings.cosine:
            lengths = np.sqrt(np.square(inputs.values, dtype=np.float64).sum(axis=1, keepdims=True))
            inputs = GivenVectors((inputs.values / lengths.clip(SMALLEST_NORM)).astype(np.float32))
        batch = batches.read(inputs, self._model, self._reading, self._as_words)
        if isinstance(inputs, Texts) and self._index._needed == KNOWN and self._predictor.alphabet:
            return batch._replace(foreign=self._predictor.alphabet.foreign(inputs))
        return batch

    def on(self, encoder: DeviceEncoder, size: int) -> Callable[[Batch], Found]:
        ranker = self._index._ranker(encoder.folded() if self._folds(size) else encoder)
        listing = ranker.listing(self.k, self._threshold)

        def answer(batch: Batch) -> Found:
            found = ranker.rank(batch.queries, listing, None, self._withheld(batch))
            if batch.foreign is not None:
                found.forget(batch.foreign)
            return found

        return answer

    def _own_parts(self, bags: Bags, batch: Batch) -> Owned:
        """Each input's symbols, or among documents the whole input and each of its labels or documents."""
        candidates, dictionary = self._candidates, self._model.dictionary
        owners, rows = bags.flattened()
        if candidates.are_labels:
            return Owned(owners, rows)
        whole = Owned(np.arange(bags.size), candidates.keys(bags))
        if batch.documents:
            return whole.joined(candidates.items(batch.documents))
        labels = (dictionary.word_count <= rows) & (rows < len(dictionary))
        return whole.joined(Owned(owners[labels], candidates.keys(Bags.of_rows(rows[labels]))))

    def _withheld(self, batch: Batch) -> Mask | None:
        candidates, not_offered, queries = self._candidates, self._index._not_offered, batch.queries
        own = self._own_parts(queries, batch) if self._exclude_input and isinstance(queries, Bags) else None
        if not (own or len(not_offered)):
            return None
        for_all = Owned(np.zeros_like(not_offered), candidates.keys(candidates.bags.take(not_offered)))
        return candidates.kinds.withheld(np.zeros(queries.size, np.int64), for_all, own)

    def names_for_writing(self) -> Names:
        """Parts become smaller, to leave room for their text."""
        names = Names.of(self._index._all_names(), self._candidates.indices)
        self._numbers_per_place = 4 * NUMBERS_PER_PLACE + len(names.strings.data) // names.strings.size
        return names

    def predictions(self, device: str | None, feed: Feed) -> Predictions:
        shape, index = (feed.count, self.k), self._index
        out = Predictions(
            np.empty(shape, object), np.empty(shape, np.float32), np.empty(shape, np.int64), np.empty(feed.count, bool)
        )

        def fill(page: Page, found: Found) -> None:
            ids, rows = found.ranking.top_ids, page.rows
            out.labels[rows], out.indices[rows] = index._names_of(ids), index._indices.take(ids)
            out.scores[rows], out.known[rows] = found.ranking.top_scores, found.known

        deque(Pipeline(self._predictor, device, self, feed).results(fill), maxlen=0)
        return out
