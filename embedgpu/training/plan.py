"""How wide a job may run, and how much its hot rows must be damped at that width.

Examples in flight all read a row before any of them writes it, so their updates add up unchecked. Two rules,
both from the data alone, keep that harmless. `docs/architecture.md` has the measurements behind the constants.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedgpu.corpus import Corpus
from embedgpu.parallel import usable_threads
from embedgpu.sampling import INDEX_STEP, Census
from embedgpu.settings import Settings
from embedgpu.training.profile import Profile

MIN_ROUNDS = 128  # The run reads what it has written at least this many times,
MIN_ROUNDS_PER_EPOCH = 4  # and each epoch this many.
# The rates of the updates in flight on one row may add up to this. Adagrad bears more than plain SGD, because
# each update shortens the next, stale or not.
SGD_RATE_BUDGET = 0.8
ADAGRAD_RATE_BUDGET = 5.0
FEWEST_STALE_UPDATES = 2.0  # However high the rate: the user asked for whole steps of that length.
SMALLEST_TILE, LARGEST_TILE = 16, 32
ADAGRAD_EPSILON = 1e-6
SMALLEST_PUSH = 1e-8  # StarSpace leaves a negative alone when rate times coefficient is below this.
_CPU_SPEED = 6e9  # `floats_per_example` a second, on one core.
_THREAD_SCALING = 0.7  # n threads are n to this power times as fast as one.


class Rule(NamedTuple):
    """The mathematics of a step, as both backends read it."""

    dim: int
    cosine: bool
    length_power: np.float32
    softmax: bool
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
            softmax=settings.loss == "softmax",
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

    @property
    def negatives(self) -> int:
        return min(self.settings.neg_search_limit, self.census.pairs or self.census.words)

    @property
    def nbytes(self) -> int:
        """The corpus and its index of word examples."""
        return self.corpus.nbytes + (
            8 * self.corpus.lines + 4 * self.census.words // INDEX_STEP if self.census.words else 0
        )

    @property
    def safe_width(self) -> int:
        """The most examples that may be in flight."""
        examples = self.census.examples
        return max(1, min(examples * self.settings.epoch // MIN_ROUNDS, examples // MIN_ROUNDS_PER_EPOCH))

    def tile_size(self, preferred: int = LARGEST_TILE) -> int:
        """A tile is at least a batch. It is larger where that saves projecting negatives and costs no quality."""
        batch = min(self.settings.batch_size, self.census.examples)
        largest = min(preferred, 2 * self.safe_width, max(SMALLEST_TILE, 4 * self.negatives))
        return batch if self.serial else max(batch, 1 << max(1, largest).bit_length() - 1)

    def damping(self, stale: int) -> np.ndarray:
        """The factor on the updates of each of the profile's rows, when `stale` other examples are in flight."""
        settings, profile = self.settings, self.profile
        if stale == 0:
            return np.ones(len(profile.rows), np.float32)
        allowed = (ADAGRAD_RATE_BUDGET if settings.adagrad else SGD_RATE_BUDGET) / max(settings.lr, settings.term_lr)
        heat = profile.frequency if settings.adagrad else np.maximum(profile.heat, 1e-30)
        least = FEWEST_STALE_UPDATES / np.minimum(1, profile.frequency)
        return np.minimum(1, np.maximum(allowed / heat, least) / stale).astype(np.float32)

    def floats_per_example(self, tile_size: int) -> float:
        """Multiply-adds on rows in memory, the main cost of an example; those on a tile's vectors count less."""
        profile, negatives = self.profile, self.negatives
        rows = profile.lhs_size + profile.rhs_size + profile.negative_size * negatives / tile_size
        return (self.settings.dim + 32) * (2 * rows + negatives * (0.5 if self.settings.loss == "softmax" else 0.2) + 4)

    @property
    def cpu_seconds(self) -> float:
        """A rough time for the whole job on the CPU."""
        examples = (
            self.settings.epoch
            * self.census.examples
            * (1 + (self.validation.lines / self.corpus.lines if self.validation else 0))
        )
        threads = usable_threads(self.settings.thread) ** _THREAD_SCALING
        return min(
            self.settings.max_train_time, examples * self.floats_per_example(self.tile_size()) / (_CPU_SPEED * threads)
        )
