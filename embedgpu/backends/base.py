"""What a backend does: train a range of tiles, project bags, and rank."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from embedgpu.corpus import Bags
from embedgpu.sampling import Sampler
from embedgpu.settings import Settings
from embedgpu.tables import Tables
from embedgpu.training.plan import Job

SMALLEST_NORM = 2.0**-23


class Trainer(Protocol):
    """A job in progress. The tables that it was given are current only after `write_back`."""

    sampler: Sampler  # The job's, with this trainer's tile size.
    in_flight: int
    first_slice: int  # Tiles that surely take less than a tenth of a second.

    def train(self, first: int, stop: int) -> np.ndarray:
        """Train on a range of tiles. Returns the summed loss within each epoch that the range touches."""

    def validate(self) -> float:
        """The summed loss of the validation examples, with the same draws every time."""

    def write_back(self) -> None:
        """Apply the norm cap to every row, and update the host's tables."""

    def close(self) -> None: ...


class Vectors(NamedTuple):
    """Projected bags in the backend's own memory."""

    array: Any  # float32 (count, columns >= dim); the extra columns are 0.
    dim: int


class Exclusions(NamedTuple):
    """For each query, the candidates that do not compete: ids[starts[i]:starts[i + 1]]."""

    ids: np.ndarray  # int32
    starts: np.ndarray  # int64

    @classmethod
    def none(cls, queries: int) -> "Exclusions":
        return cls(np.empty(0, np.int32), np.zeros(queries + 1, np.int64))

    def take(self, queries: slice) -> "Exclusions":
        starts = self.starts[queries.start : queries.stop + 1]
        return Exclusions(self.ids[starts[0] : starts[-1]], starts - starts[0])


class Ranking(NamedTuple):
    """Per query: how its answer stands among the candidates, and the best of them."""

    answer_scores: np.ndarray  # float32
    better: np.ndarray  # int32: candidates that score above the answer.
    tied: np.ndarray  # int32: candidates that score the same.
    top_scores: np.ndarray  # float32 (queries, k), descending; -inf where there are too few candidates.
    top_ids: np.ndarray  # int32 (queries, k); later candidates first among equals; -1 where there are too few.

    @classmethod
    def blank(cls, queries: int, k: int) -> "Ranking":
        return cls(
            answer_scores=np.zeros(queries, np.float32),
            better=np.zeros(queries, np.int32),
            tied=np.zeros(queries, np.int32),
            top_scores=np.full((queries, k), -np.inf, np.float32),
            top_ids=np.full((queries, k), -1, np.int32),
        )

    def sorted(self) -> "Ranking":
        order = np.lexsort((self.top_ids, self.top_scores))[:, ::-1]
        scores, ids = (np.take_along_axis(array, order, 1) for array in (self.top_scores, self.top_ids))
        return self._replace(top_scores=scores, top_ids=ids)


class Backend(Protocol):
    name: str

    def trainer(self, job: Job, tables: Tables) -> Trainer: ...

    def project(self, table: np.ndarray, bags: Bags, settings: Settings) -> Vectors:
        """Sum and normalise each bag's rows. `table` is one side of `Tables.storage`."""

    def to_host(self, vectors: Vectors) -> np.ndarray: ...

    def rank(self, queries: Vectors, answers: Vectors, candidates: Vectors, excluded: Exclusions, k: int) -> Ranking:
        """Score every query against every candidate, in bounded memory."""
