"""How wide a job may run, and how much its hot rows must be damped at that width.

Examples in flight all read a row before any of them writes it, so their updates add up unchecked. Two rules,
both from the data alone, keep that harmless. `docs/architecture.md` has the measurements behind the constants.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from embedgpu.compiled.jit import compiled
from embedgpu.parallel import usable_threads
from embedgpu.sampling import Draws, Sampler, count_features, draw_tile
from embedgpu.settings import Settings

MIN_ROUNDS = 128  # The run reads what it has written at least this many times,
MIN_ROUNDS_PER_EPOCH = 4  # and each epoch this many.
STALE_UPDATES = 64.0  # The updates in flight on one row add up to no more than this many whole ones.
ADAGRAD_EPSILON = 1e-6
SMALLEST_PUSH = 1e-8  # StarSpace leaves a negative alone when rate times coefficient is below this.
_SAMPLE_EXAMPLES = 4096
_SAMPLE_FEATURES = 1 << 18
_SAMPLE_TILE = 32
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
    def of(cls, settings: Settings, sampler: Sampler, learns: bool = True, serial: bool = False) -> "Rule":
        return cls(
            dim=settings.dim,
            cosine=settings.cosine,
            length_power=np.float32(settings.p),
            softmax=settings.loss == "softmax",
            margin=np.float32(settings.margin),
            max_violators=settings.max_neg_samples or sampler.negatives,
            adagrad=settings.adagrad,
            max_norm=np.float32(settings.norm),
            drop_lhs=int(settings.dropout_lhs * 2**32),
            drop_rhs=int(settings.dropout_rhs * 2**32),
            start_rate=settings.lr,
            rate_drop=(settings.lr - settings.term_lr) / max(1, settings.epoch * sampler.tiles),
            learns=learns,
            serial=serial,
        )


@dataclass(frozen=True)
class Profile:
    """What a sample of the examples looks like, after dropout."""

    rows: np.ndarray  # The rows seen, numbered through both tables, hottest first.
    heat: np.ndarray  # How often one example updates each.
    lhs_size: float
    rhs_size: float
    negative_size: float


@compiled
def _sample_spans(sampler: Sampler, stride: int, draws: Draws, spans: np.ndarray) -> int:
    """Draw tiles until `spans` is full or they hold enough features. Returns how many."""
    features = 0
    for tile in range(len(spans)):
        draw_tile(sampler, tile * stride, draws)
        for bag in range(len(draws.spans)):
            for edge in range(4):
                spans[tile, bag, edge] = draws.spans[bag, edge]
        features += count_features(draws)
        if features > _SAMPLE_FEATURES:
            return tile + 1
    return len(spans)


def sample_profile(sampler: Sampler, settings: Settings, table_rows: int) -> Profile:
    """Measure heat by drawing examples, so that it holds for every mode."""
    # An example's pushes on its negatives add up to one update at most, so it counts one negative.
    sampler = sampler.with_tile_size(_SAMPLE_TILE)._replace(negatives=_SAMPLE_TILE)
    spans = np.empty((_SAMPLE_EXAMPLES // _SAMPLE_TILE, sampler.bags, 4), np.int64)
    # Steps of the golden ratio meet pair tiles and word tiles in their true proportion.
    tiles = _sample_spans(sampler, int(0.618 * sampler.tiles) | 1, Draws.empty(sampler), spans)
    spans = spans[:tiles].reshape(tiles, 3, _SAMPLE_TILE, 2, 2)
    examples = max(1, np.count_nonzero(spans[:, 1, :, 0, 1]))
    rows, shares, sizes = [], [], []
    for role, dropout in enumerate((settings.dropout_lhs, settings.dropout_rhs, settings.dropout_rhs)):
        starts, stops = spans[:, role].reshape(-1, 2).T
        lengths = stops - starts
        # Very long bags are sampled too.
        every = -(-int(lengths.sum() + 1) // _SAMPLE_FEATURES)
        taken = -(-lengths // every)
        positions = np.repeat(starts - every * (taken.cumsum() - taken), taken) + every * np.arange(taken.sum())
        share = (1 - dropout) / (tiles * _SAMPLE_TILE if role == 2 else examples)
        offset = table_rows if role and not settings.share_emb else 0
        seen, counts = np.unique(sampler.corpus.tokens[positions], return_counts=True)
        rows.append(seen.astype(np.int64) + offset)
        shares.append(counts * share * lengths.sum() / max(1, taken.sum()))
        sizes.append(share * float(lengths.sum()))
    distinct, which = np.unique(np.concatenate(rows), return_inverse=True)
    heat = np.bincount(which, np.concatenate(shares))
    order = np.argsort(-heat)
    return Profile(distinct[order], heat[order], *sizes)


@dataclass(frozen=True)
class Job:
    """Everything that a backend needs to train."""

    settings: Settings
    sampler: Sampler
    validation: Sampler | None
    profile: Profile
    serial: bool = False  # One batch at a time, in StarSpace's order of updates: for comparing number by number.

    @property
    def safe_width(self) -> int:
        """The most examples that may be in flight."""
        examples = self.sampler.examples
        return max(1, min(examples * self.settings.epoch // MIN_ROUNDS, examples // MIN_ROUNDS_PER_EPOCH))

    def tile_size(self, preferred: int) -> int:
        """A tile is at least a batch. It is larger where that saves projecting negatives and costs no quality."""
        batch = min(self.settings.batch_size, self.sampler.examples)
        return batch if self.serial else max(batch, min(preferred, 2 * self.safe_width))

    def damping(self, in_flight: int, rows: int) -> np.ndarray:
        """The factor on each row's updates."""
        factors = np.ones(rows, np.float32)
        # No more examples can be stale than are in flight, however often a row recurs in each.
        if not self.serial and in_flight > STALE_UPDATES:
            heat = self.profile.heat
            factors[self.profile.rows] = np.minimum(1, STALE_UPDATES / (in_flight * heat))
        return factors

    def floats_per_example(self, tile_size: int) -> float:
        """Multiply-adds on rows in memory, the main cost of an example; those on a tile's vectors count less."""
        profile, negatives = self.profile, self.sampler.negatives
        rows = profile.lhs_size + profile.rhs_size + profile.negative_size * negatives / tile_size
        return (self.settings.dim + 32) * (2 * rows + negatives * (0.5 if self.settings.loss == "softmax" else 0.2) + 4)

    @property
    def cpu_seconds(self) -> float:
        """A rough time for the whole job on the CPU."""
        examples = self.settings.epoch * (self.sampler.examples + (self.validation.examples if self.validation else 0))
        threads = usable_threads(self.settings.thread) ** _THREAD_SCALING
        return min(self.settings.max_train_time, examples * self.floats_per_example(16) / (_CPU_SPEED * threads))
