"""What a backend does: train a range of tiles, turn bags and texts into vectors, and rank."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Bags, Corpus
from embedgpu.core.encoder import Encoder
from embedgpu.core.exclusions import Exclusions
from embedgpu.core.pooling import Pooling
from embedgpu.core.tables import Rows, Tables
from embedgpu.core.texts import Texts
from embedgpu.core.tree import Tree
from embedgpu.distributed.group import Group
from embedgpu.planning.job import Job, Rule
from embedgpu.planning.lexicon import Lexicon
from embedgpu.planning.sampling import Sampler
from embedgpu.system.buffers import Buffers

CHANGE_EXTRAS = 4  # What follows a row's change in a merge: those of its two Adagrad sums, its squared length, and 1.
# How a listed score is reported: as it is, or as one of fastText's probabilities.
RAW, BY_SOFTMAX, BY_SIGMOID = range(3)
CHANCE_OFFSET = 1e-5  # fastText adds this to every probability.
SIGMOID_REACH, SIGMOID_STEPS = 8, 32  # Its sigmoid is a table with so many steps a unit.
PRUNING_MARGIN = 1.001  # That offset lets a chance grow a little on its way down a tree.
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
    most_tiles: int  # In flight, when the rule allows as many.
    in_waves: bool  # The tiles in flight all read the table before any writes it.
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
        """Apply the norm cap to every row, and make the host's tables show them, or fetch them when they are read."""

    def squares(self) -> np.ndarray:
        """Adagrad's sums, or fastText's running means, on the host, for `Job.squares`."""

    def replica(self, group: Group) -> Replica:
        """All the group's processes must ask together."""

    def close(self) -> None: ...


class DeviceTable(NamedTuple):
    """A table in the backend's own memory, for as long as this is kept."""

    rows: Any
    dim: int


class Vectors(NamedTuple):
    """Projected bags in the backend's own memory."""

    array: Any  # float32 (count, columns >= dim); the extra columns are 0.
    dim: int


class TopK(NamedTuple):
    """Which of a query's best candidates to list, and how to report their scores."""

    k: int
    link: int = RAW
    least: float = -np.inf  # A lower score, or a lower probability before its offset, is left out.


class Ranking(NamedTuple):
    """Per query: how its answer stands among the candidates, and the best of them."""

    answer_scores: np.ndarray  # float32. These three are empty if there are no answers.
    better: np.ndarray  # int32: candidates that score above the answer.
    tied: np.ndarray  # int32: candidates that score the same.
    top_scores: np.ndarray  # float32 (queries, k), descending; -inf where there are too few candidates.
    top_ids: np.ndarray  # int32 (queries, k); later candidates first among equals; -1 where there are too few.

    @classmethod
    def empty(cls, queries: int, k: int, has_answers: bool, allocate: Any = np.empty) -> "Ranking":
        per_answer = (allocate(queries * has_answers, dtype) for dtype in (np.float32, np.int32, np.int32))
        return cls._make([*per_answer, allocate((queries, k), np.float32), allocate((queries, k), np.int32)])


class Reader(Protocol):
    """A table and a dictionary on a device."""

    def embed(
        self, texts: Texts, pooling: Pooling, padded: bool = True, is_cut: bool = False
    ) -> tuple[Vectors, np.ndarray]:
        """Like `Backend.project`. Also gives, on the host, a byte for what each text holds: `KNOWN` and so on."""


class Scorer(Protocol):
    """Candidates on a device."""

    def rank(
        self, queries: Vectors, listing: TopK, answers: Vectors | None = None, excluded: Exclusions | None = None
    ) -> Ranking:
        """In bounded memory. A probability counts the excluded candidates among its rivals."""


class Backend(Protocol):
    name: str  # For messages.
    device: str  # As -device names it.
    hardware: str  # The kind of device. Another kind rounds in other ways.
    buffers: Buffers  # Host memory that the device reads quickly.
    lane_speed: float  # In cores of the CPU, roughly. A faster lane gets larger batches.

    def engine(self, job: Job, tables: Tables) -> Engine: ...

    def prepare(self, settings: Settings, job: Job | None = None) -> None:
        """Compile and load what training with these settings will probably need. Threads may do so side by side.

        Before there is a `job` with those settings, it can only be the dense step.
        """

    def work_apart(self) -> None:
        """From now on, let this thread's work run beside that of others, and not in line with it."""

    def release_memory(self) -> None:
        """Hand the memory of dropped arrays back to the system."""

    def lane(self) -> AbstractContextManager[object]:
        """For one of several threads that each bring a batch. It gets one core of the CPU, or a stream of a GPU."""

    def place(self, rows: Rows, dim: int) -> DeviceTable: ...

    def project(self, table: DeviceTable, bags: Bags, pooling: Pooling, padded: bool = True) -> Vectors:
        """Sum and normalise each bag's rows. A scorer needs `padded`."""

    def reader(self, table: DeviceTable, encoder: Encoder, rules: Mapping[str, Any]) -> Reader:
        """`rules` are changes to the encoder's `Reading`."""

    def from_host(self, vectors: np.ndarray) -> Vectors: ...

    def to_host(self, vectors: Vectors) -> np.ndarray: ...

    def nearest_codes(self, vectors: Vectors, centroids: np.ndarray, run: int) -> np.ndarray:
        """The codes of a `Codebook`, on the host. Among equally near centroids, the first is taken."""

    def scorer(self, candidates: Vectors) -> Scorer:
        """It scores every query against every candidate."""

    def tree_scorer(self, nodes: Vectors, tree: Tree) -> Scorer:
        """It follows only the branches that can still be listed, and takes neither answers nor exclusions."""
