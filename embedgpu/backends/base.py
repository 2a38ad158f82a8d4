"""What a backend does: train a range of tiles, project bags, and rank."""

from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.exclusions import Exclusions
from embedgpu.core.tables import Tables
from embedgpu.distributed.group import Group
from embedgpu.planning.job import Job, Rule
from embedgpu.planning.lexicon import Lexicon
from embedgpu.planning.sampling import Sampler

CHANGE_EXTRAS = 4  # What follows a row's change in a merge: those of its two Adagrad sums, its squared length, and 1.
Staged = TypeVar("Staged", Sampler, Corpus, Lexicon)


class Replica(Protocol):
    """One process's tables among several, and what they were at the last merge."""

    route: str  # What its changes travel through, for the log.
    bytes_at_once: int  # Of a merge.

    def changed_rows(self) -> np.ndarray:
        """A byte for each row, on the host: 1 if it has changed."""

    def merge(self, rows: np.ndarray, least: np.ndarray) -> None:
        """Give these rows the sum of every process's changes d, times sum(|d|^2) / |sum(d)|^2 held within [least, 1].

        So independent changes add up, and equal ones count once. Each is first shortened to what Adagrad would have
        made it, had it known of the others. Without Adagrad, what the rows keep in the place of its sums is averaged.
        """


class Engine(Protocol):
    """A job's tables on a device. The host's are current only after `write_back`."""

    tile_size: int
    most_tiles: int  # In flight, when the rule allows as many. In a deterministic run they are a wave.
    first_slice: int  # Tiles that surely take less than a tenth of a second.

    def corpus_room(self, corpus: Corpus) -> int:
        """The bytes that the device can give to this corpus."""

    def epoch_seconds(self, job: Job) -> float:
        """An estimate that depends on no clock."""

    def epochs_per_copy(self, job: Job) -> float:
        """Roughly how many epochs on a shard take as long as bringing it to the device."""

    def host_buffer(self, size: int) -> np.ndarray:
        """Bytes that `stage` reads quickly."""

    def stage(self, arrays: Staged) -> Staged:
        """Move the arrays that are still on the host to the device. Another thread may be in `run`."""

    def run(self, staged: Sampler, rule: Rule, first: int, stop: int) -> np.ndarray:
        """Work through a range of tiles. Returns the summed loss within each epoch that the range touches."""

    def write_back(self) -> None:
        """Apply the norm cap to every row, and update the host's tables."""

    def squares(self) -> np.ndarray:
        """Adagrad's sums, or fastText's running means, on the host, for `Job.squares`."""

    def replica(self, group: Group) -> Replica:
        """All the group's processes must ask together."""

    def close(self) -> None: ...


class DeviceTable(NamedTuple):
    """A table in the backend's own memory, for as long as this is kept."""

    array: Any  # float32 (rows, columns >= dim)


class Vectors(NamedTuple):
    """Projected bags in the backend's own memory."""

    array: Any  # float32 (count, columns >= dim); the extra columns are 0.
    dim: int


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
    name: str  # For messages.
    device: str  # As -device names it.
    hardware: str  # The kind of device. Another kind rounds in other ways.

    def engine(self, job: Job, tables: Tables) -> Engine: ...

    def release_memory(self) -> None:
        """Hand the memory of dropped arrays back to the system."""

    def place(self, table: np.ndarray) -> DeviceTable: ...

    def project(self, table: DeviceTable, bags: Bags, settings: Settings, padded: bool = True) -> Vectors:
        """Sum and normalise each bag's rows. `rank` needs `padded`."""

    def to_host(self, vectors: Vectors) -> np.ndarray: ...

    def rank(self, queries: Vectors, answers: Vectors, candidates: Vectors, excluded: Exclusions, k: int) -> Ranking:
        """Score every query against every candidate, in bounded memory."""
