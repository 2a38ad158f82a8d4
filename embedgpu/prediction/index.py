"""Candidates that are embedded once, and the results of searching them."""

import copy
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from embedgpu.core.corpus import Bags
from embedgpu.core.encoder import EMPTY, KNOWN, UNKNOWN
from embedgpu.core.model_data import Label, ModelData
from embedgpu.core.tables import Side
from embedgpu.errors import SettingsError
from embedgpu.prediction.candidates import Candidates
from embedgpu.prediction.encoder import DeviceEncoder, GivenVectors
from embedgpu.prediction.fusion import Spread
from embedgpu.prediction.ids import key_of
from embedgpu.prediction.probabilities import ranker_of
from embedgpu.prediction.ranking import Found, Ranker
from embedgpu.prediction.shortcut import Shortcuts
from embedgpu.text.cells import spelled

if TYPE_CHECKING:
    import pandas

    from embedgpu.prediction.bm25 import Bm25

_NAMED_AT_ONCE = 1 << 12


def data_frame(columns: dict[str, Any]) -> "pandas.DataFrame":
    try:
        import pandas
    except ModuleNotFoundError as error:
        raise SettingsError("A data frame needs pandas. Install it with `pip install pandas`.") from error
    return pandas.DataFrame(columns)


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

    @property
    def ids(self) -> np.ndarray:
        """(n, k): the documents' ids as they were given, with None in an empty place. Without any, the `indices`."""
        return vars(self).get("_ids", self.indices)

    def to_frame(self) -> "pandas.DataFrame":
        """A pandas frame with a row for each input.

        Its columns are `label` and `score` for the best candidate, `label_2` and `score_2` for the next and so on, and
        `known`. Documents with ids of their own also give `id`, `id_2` and so on.
        """
        columns = {}
        named = {"id": self.ids, "label": self.labels} if "_ids" in vars(self) else {"label": self.labels}
        for place in range(self.labels.shape[1]):
            suffix = f"_{place + 1}" if place else ""
            are_listed = (self.indices[:, place] >= 0).all()
            for name, values in named.items():
                # From a list, pandas finds the values' type. But it would make floats of integers that have gaps.
                columns[f"{name}{suffix}"] = values[:, place].tolist() if are_listed else values[:, place]
            columns[f"score{suffix}"] = self.scores[:, place]
        return data_frame(columns | {"known": self.known})


def keep_ids(predictions: Predictions, ids: np.ndarray) -> None:
    """They are no field, so that the fields stay those that programs unpack and that old pickles hold."""
    vars(predictions)["_ids"] = ids


class CandidateIndex:
    """Candidates with their names, and their vectors on each device that has searched them."""

    def __init__(
        self, model: ModelData, candidates: Candidates, name_of: Callable[[int], Label] = int, *,
        side: Side = Side.RIGHT, needed: int = KNOWN,
        make_ranker: Callable[[DeviceEncoder, Bags], Ranker] | None = None, ids: list[Any] | None = None,
    ) -> None:  # fmt: skip
        """`name_of` takes a candidate's index. A query gets candidates only if it holds what is `needed`.

        Without `make_ranker`, the scores are those that the model's own tool gives. `ids` are the candidates' own.
        """
        self._make_ranker = make_ranker
        self.model, self.candidates, self.side, self.needed = model, candidates, side, needed
        self._are_outputs = candidates.are_labels and side is Side.RIGHT
        self.classifies = self._are_outputs and model.settings.traits.is_classifier
        self.not_offered = np.flatnonzero(candidates.indices < 0)
        self.indices = np.append(candidates.indices, -1)  # The last element is for the id -1, here and in the names.
        self._are_in_place = np.array_equal(candidates.indices, np.arange(candidates.size))
        self._name_of, self._names = name_of, np.full(len(self.indices), None, object)
        self.ids = None if ids is None else np.fromiter([*ids, None], object, len(ids) + 1)
        self.bm25: Bm25 | None = None
        self.spread: Spread | None = None
        self.lexical_weight = 0.0
        self._lacks_name: np.ndarray | None = self.indices >= 0
        self._rankers: dict[DeviceEncoder, Ranker] = {}
        self._lock = threading.Lock()
        self.takes_shortcuts = side is Side.RIGHT and not len(self.not_offered)
        self.shortcuts: Shortcuts | None = None  # The predictor makes them when they are first needed.
        if candidates.size <= _NAMED_AT_ONCE:
            self.all_names()

    def __len__(self) -> int:
        return self.candidates.size - len(self.not_offered)

    def as_peers_answer(self) -> "CandidateIndex":
        """They answer a text without a known word too: fastText from the end of its line, and StarSpace always."""
        needed = UNKNOWN if self.classifies else EMPTY
        return CandidateIndex(self.model, self.candidates, self._name_of, side=self.side, needed=needed)

    def ranked_by(self, make_ranker: Callable[[DeviceEncoder, Bags], Ranker]) -> "CandidateIndex":
        """The same candidates with other scores."""
        return CandidateIndex(self.model, self.candidates, self._name_of, side=self.side, make_ranker=make_ranker)

    def with_bm25(self, bm25: "Bm25 | None", lexical_weight: float) -> "CandidateIndex":
        """The same candidates, with the same vectors on each device. For BM25 they must be on the host too."""
        other = copy.copy(self)
        other.bm25, other.lexical_weight = bm25, lexical_weight
        if bm25 and not self.spread:
            other.spread = Spread.of(self.candidates.embedded(self.model))
        return other

    @functools.cached_property
    def places_by_text(self) -> dict[bytes, list[int]]:
        places: dict[bytes, list[int]] = {}
        for place, name in enumerate(self.all_names()):
            places.setdefault(spelled(name), []).append(place)
        return places

    def ranker(self, encoder: DeviceEncoder) -> Ranker:
        with self._lock:
            if encoder not in self._rankers:
                bags, vectors = self.candidates.bags, self.candidates.vectors
                if self._make_ranker:
                    self._rankers[encoder] = self._make_ranker(encoder, bags)
                else:
                    candidates = bags if vectors is None or self.classifies else GivenVectors(vectors)
                    self._rankers[encoder] = ranker_of(encoder, candidates, self._are_outputs, self.side)
                self._rankers[encoder].needed = self.needed
            return self._rankers[encoder]

    def names_of(self, ids: np.ndarray) -> np.ndarray:
        """Among many candidates, each name is made when it is first listed."""
        lacks_name = self._lacks_name
        if lacks_name is not None:
            for candidate in set(ids[lacks_name.take(ids)].tolist()):
                self._names[candidate] = self._name_of(int(self.indices[candidate]))
                lacks_name[candidate] = False
        return self._names.take(ids)

    def all_names(self) -> list[Any]:
        names = self.names_of(np.arange(self.candidates.size)).tolist()
        self._lacks_name = None
        return names

    def all_ids(self) -> list[Any] | None:
        return None if self.ids is None else self.ids[:-1].tolist()

    def all_keys(self) -> list[str]:
        """Those of its ids. A candidate without an id of its own goes by its index."""
        return list(map(key_of, self.all_ids() or self.candidates.indices.tolist()))

    def predictions(self, found: Found) -> Predictions:
        """They share no memory with `found`."""
        ids = found.ranking.top_ids.astype(np.int64)
        predictions = object.__new__(Predictions)  # A frozen class's own way takes a tenth of a short call.
        fields = predictions.__dict__
        fields["labels"] = self._names.take(ids) if self._lacks_name is None else self.names_of(ids)
        fields["scores"] = found.ranking.top_scores.copy()
        fields["indices"] = ids if self._are_in_place else self.indices.take(ids)
        fields["known"] = found.known.copy()
        if self.ids is not None:
            keep_ids(predictions, self.ids.take(ids))
        return predictions
