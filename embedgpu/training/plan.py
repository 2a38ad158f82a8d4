"""How wide a job may run, and how much its hot rows must be damped at that width.

Examples in flight all read a row before any of them writes it, so their updates add up unchecked. Two rules,
both from the data alone, keep that harmless. `docs/architecture.md` has the measurements behind the constants.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from embedgpu.corpus import Corpus
from embedgpu.lexicon import Lexicon
from embedgpu.parallel import usable_threads
from embedgpu.sampling import INDEX_STEP, OBJECTIVES, Census, Sampler, count_negatives
from embedgpu.settings import Settings
from embedgpu.training.profile import Profile

MIN_ROUNDS = 128  # The run reads what it has written at least this many times,
MIN_ROUNDS_PER_EPOCH = 4  # and each epoch this many.
# The rates of the updates in flight on one row may add up to this. Adagrad bears more than plain SGD, because
# each update shortens the next, stale or not.
SGD_RATE_BUDGET = 0.8
ADAGRAD_RATE_BUDGET = 5.0
FEWEST_STALE_UPDATES = 2.0  # However high the rate: the user asked for whole steps of that length.
# fastText has no cap on lengths and rates up to 1, so its runs are narrower, and damped by what each tile measures.
FASTTEXT_MIN_ROUNDS = 2048
# Rate x curvature may add up to this. The curvature is summed over all directions, and words use more than labels.
LABEL_CURVATURE_BUDGET, WORD_CURVATURE_BUDGET = 2.0, 6.0
SMALLEST_TILE, LARGEST_TILE = 16, 32
LOSSES = ("hinge", "softmax", "ns", "ova")
HINGE, SOFTMAX, NEGATIVE_SAMPLING, ONE_VS_ALL = range(4)
LOSS_GRID = 2.0**16  # Sums of multiples of its inverse are exact, so their order does not matter.
UNDAMPED = 1e30
ADAGRAD_EPSILON = 1e-6
SMALLEST_PUSH = 1e-8  # StarSpace leaves a negative alone when rate times coefficient is below this.
_CPU_SPEED = 6e9  # `floats_per_example` a second, on one core.
_CPU_FLOATS_PER_DRAW = 1600  # Finding an example's bags misses the cache, and takes as long as this many.
_USUAL_THREADS = 4
_THREAD_SCALING = 0.7  # n threads are n to this power times as fast as one.


class Rule(NamedTuple):
    """The mathematics of a step, as both backends read it."""

    dim: int
    cosine: bool
    length_power: np.float32
    objective: int
    loss: int
    negatives_per_answer: np.float32  # In negative sampling.
    margin: np.float32
    max_violators: int
    adagrad: bool
    max_norm: np.float32
    drop_lhs: int  # The chance of dropout times 2^32.
    drop_rhs: int
    start_rate: float
    rate_drop: float  # Per tile.
    learns: bool  # Validation only measures.
    serial: bool

    @classmethod
    def of(cls, job: "Job", tiles_per_epoch: int) -> "Rule":
        settings = job.settings
        return cls(
            dim=settings.dim,
            cosine=settings.cosine,
            length_power=np.float32(settings.p),
            objective=OBJECTIVES.index(settings.objective),
            loss=LOSSES.index(settings.loss),
            negatives_per_answer=np.float32(settings.neg_search_limit),
            margin=np.float32(settings.margin),
            max_violators=settings.max_neg_samples or settings.neg_search_limit,
            adagrad=settings.adagrad,
            max_norm=np.float32(settings.norm),
            drop_lhs=int(settings.dropout_lhs * 2**32),
            drop_rhs=int(settings.dropout_rhs * 2**32),
            start_rate=settings.lr,
            rate_drop=(settings.lr - settings.term_lr) / max(1, settings.epoch * tiles_per_epoch),
            learns=True,
            serial=job.serial,
        )


@dataclass(frozen=True)
class Job:
    """Everything that a backend needs to train."""

    settings: Settings
    corpus: Corpus
    validation: Corpus | None
    census: Census
    profile: Profile
    table_rows: int
    serial: bool = False  # One batch at a time, in StarSpace's order of updates: for comparing number by number.
    lexicon: Lexicon = field(default_factory=Lexicon.none)
    squares: np.ndarray | None = None  # When resuming: Adagrad's sums, float32 (rows, 2).
    negatives_from: Corpus | None = None  # The corpus, followed by lines that serve only as negatives.

    def sampler(self, corpus: Corpus, tile_size: int) -> Sampler:
        return Sampler.of(corpus, self.settings, tile_size, self.lexicon)

    @property
    def negatives(self) -> int:
        return count_negatives(self.settings, self.lexicon, self.census.pairs or self.census.words)

    @property
    def nbytes(self) -> int:
        """The corpus and its index of word examples."""
        return self.corpus.nbytes + (
            8 * self.corpus.lines + 4 * self.census.words // INDEX_STEP if self.census.words else 0
        )

    @property
    def safe_width(self) -> int:
        """The most examples that may be in flight."""
        examples, rounds = self.census.examples, FASTTEXT_MIN_ROUNDS if self.settings.is_fasttext else MIN_ROUNDS
        return max(1, min(examples * self.settings.epoch // rounds, examples // MIN_ROUNDS_PER_EPOCH))

    def tile_size(self, preferred: int = LARGEST_TILE) -> int:
        """A tile is at least a batch. It is larger where that saves projecting negatives and costs no quality."""
        batch = min(self.settings.batch_size, self.census.examples)
        largest = min(preferred, 2 * self.safe_width, max(SMALLEST_TILE, 4 * self.negatives))
        return batch if self.serial else max(batch, 1 << max(1, largest).bit_length() - 1)

    def is_output(self, rhs_offset: int) -> np.ndarray:
        """Which of the profile's rows are fastText's outputs."""
        places = self.profile.rows - rhs_offset - self.lexicon.first_output
        return (places >= 0) & (places < self.lexicon.outputs)

    @property
    def undamped(self) -> float:
        return UNDAMPED if self.settings.is_fasttext else 1.0

    def damping(self, stale: int, tile_size: int) -> np.ndarray:
        """The factor on the updates of each of the profile's rows, when `stale` other examples are in flight.

        For fastText it is an allowance, which a tile divides by its rate and curvature, up to a factor of 1.
        """
        settings, profile = self.settings, self.profile
        if settings.is_fasttext and not self.serial:
            budget = WORD_CURVATURE_BUDGET if settings.is_unsupervised else LABEL_CURVATURE_BUDGET
            return np.minimum(UNDAMPED, budget / ((stale + tile_size) * profile.heat)).astype(np.float32)
        if stale == 0 or self.serial:
            return np.full(len(profile.rows), self.undamped, np.float32)
        allowed = (ADAGRAD_RATE_BUDGET if settings.adagrad else SGD_RATE_BUDGET) / max(settings.lr, settings.term_lr)
        heat = profile.frequency if settings.adagrad else profile.heat
        least = FEWEST_STALE_UPDATES / np.minimum(1, profile.frequency)
        return np.minimum(1, np.maximum(allowed / heat, least) / stale).astype(np.float32)

    def floats_per_example(self, tile_size: int) -> float:
        """Multiply-adds on rows in memory, the main cost of an example; those on a tile's vectors count less."""
        profile, negatives = self.profile, self.negatives
        per_negative = 1 if self.settings.scores_every_output else 0.2 if self.settings.loss == "hinge" else 0.5
        rows = profile.lhs_size + profile.rhs_size + profile.negative_size * negatives / tile_size
        return (self.settings.dim + 32) * (2 * rows + negatives * per_negative + 4)

    @property
    def cpu_epoch_seconds(self) -> float:
        """A rough time. It steers the run, so in a deterministic one the thread count has no say in it."""
        threads = _USUAL_THREADS if self.settings.deterministic else usable_threads(self.settings.thread)
        floats = self.floats_per_example(self.tile_size()) + _CPU_FLOATS_PER_DRAW
        return self.census.examples * floats / (_CPU_SPEED * threads**_THREAD_SCALING)

    @property
    def cpu_seconds(self) -> float:
        epochs = self.settings.epoch * (1 + (self.validation.lines / self.corpus.lines if self.validation else 0))
        return min(self.settings.max_train_time, epochs * self.cpu_epoch_seconds)
