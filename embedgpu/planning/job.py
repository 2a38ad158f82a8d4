"""A training job: its rule, its tiles, and how crowded its hot rows are.

Examples in flight all read a row before any of them writes it, so their updates add up unchecked. `concurrency.py`
limits how many there are, and the step damps the rows on which they still crowd.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from embedgpu.config.graphs import GraphSettings
from embedgpu.config.objectives import NEGATIVE_SAMPLING
from embedgpu.config.settings import Settings
from embedgpu.core.corpus import Corpus
from embedgpu.core.model_data import ModelData
from embedgpu.core.rarity import Rarity
from embedgpu.core.shards import sample_of
from embedgpu.errors import DataError
from embedgpu.planning.concurrency import has_drawn_keys, safe_concurrency
from embedgpu.planning.lexicon import ItemFeatures, Lexicon, Network
from embedgpu.planning.profile import Profile, sample_profile
from embedgpu.planning.sampling import INDEX_STEP, Census, Sampler, count_negatives
from embedgpu.planning.triples import profile_of_triples
from embedgpu.system.threads import usable_threads

# The rates of the updates in flight on one row may add up to this. Adagrad bears more than plain SGD, because
# each update shortens the next, stale or not.
SGD_RATE_BUDGET = 0.8
ADAGRAD_RATE_BUDGET = 5.0
FEWEST_STALE_UPDATES = 2.0  # However high the rate: the user asked for whole steps of that length.
# fastText has no cap on lengths, so there a row measures how far its updates move scores. Those in flight may add up
# to this, beyond which a step on a parabola ends farther from the minimum than it began.
SCORE_BUDGET = 2.0
_BARELY_CROWDED = 1.01
FEWEST_REMEMBERED = 16  # The writes in a row's running mean, besides twice those in flight.
REMEMBERED_WAVES = 4.0  # In the running mean of an output, which the dense step writes once a wave.
# The same budget for such an output's load. Its positive and negative score gradients balance, and both count there,
# but only one of the two kinds grows with the score.
LOAD_BUDGET = 2 * SCORE_BUDGET
SMALLEST_TILE, LARGEST_TILE = 8, 32
_RATE_OF_ONE_UPDATE = 0.25  # At a higher rate, an update of a shared negative counts as several.
_FEWEST_TILES_IN_FLIGHT = 4  # If they can be smaller. Shared negatives add noise, which more tiles average out.
LOSS_GRID = 2.0**16  # Sums of multiples of its inverse are exact, so their order does not matter.
ADAGRAD_EPSILON = 1e-6
ELEMENT_EPSILON = 1e-12  # Where Adagrad has a sum for each element.
SMALLEST_SCORE_GRAD = 1e-8  # StarSpace leaves a negative alone when rate times score gradient is below this.
_CPU_SPEED = 6e9  # `floats_per_example` a second, on one core.
_CPU_FLOATS_PER_DRAW = 1600  # Finding an example's bags misses the cache, and takes as long as this many.
_SAMPLE_BYTES = 1 << 24  # Of a large corpus, only so much is profiled.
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
    repeats: np.float32  # See `Job.repeats`.
    margin: np.float32
    inverse_temperature: np.float32
    max_violators: int
    adagrad: bool
    max_norm: np.float32
    drop_lhs: int  # The chance of dropout times 2^32.
    drop_rhs: int
    start_rate: float
    rate_drop: float  # Per tile.
    serial: bool
    regularization: np.float32  # These two are a graph's.
    relation_weight: np.float32
    learns: bool = True  # Validation only measures.
    # The trainer sets these for each stage.
    concurrency_share: np.float32 = np.float32(1)  # Of the full concurrency, at which crowding is counted.
    tiles_at_once: int = 1

    @classmethod
    def of(cls, job: "Job", tiles_per_epoch: int) -> "Rule":
        settings = job.settings
        drop_lhs, drop_rhs = (int(share * 2**32) for share in settings.dropped_shares)
        return cls(
            dim=settings.dim,
            cosine=settings.cosine,
            length_power=np.float32(settings.p),
            objective=settings.traits.code,
            loss=settings.training_loss.code,
            negatives_per_answer=np.float32(settings.neg_search_limit),
            repeats=np.float32(job.repeats),
            margin=np.float32(settings.margin),
            inverse_temperature=np.float32(settings.inverse_temperature),
            max_violators=settings.max_neg_samples or settings.neg_search_limit,
            adagrad=settings.adagrad,
            max_norm=np.float32(settings.norm),
            drop_lhs=drop_lhs,
            drop_rhs=drop_rhs,
            start_rate=settings.lr,
            rate_drop=(settings.lr - settings.term_lr) / max(1, settings.epoch * tiles_per_epoch),
            serial=job.serial,
            regularization=np.float32(settings.regularization if isinstance(settings, GraphSettings) else 0),
            relation_weight=np.float32(settings.relation_weight if isinstance(settings, GraphSettings) else 0),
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
    rarity: Rarity | None = None
    negatives_from: Corpus | None = None  # The corpus, followed by lines that serve only as negatives.
    concurrency_limit: int | None = None  # In examples, after a run with more in flight has diverged.

    def sampler(self, corpus: Corpus, tile_size: int) -> Sampler:
        return Sampler.of(corpus, self.settings, tile_size, self.lexicon)

    def first_squares(self, rows: int) -> np.ndarray:
        """Adagrad's sums at the start, float32 (rows of both tables, 2)."""
        if self.squares is not None:
            return self.squares
        squares = np.zeros((rows, 2), np.float32)
        if self.rarity and self.settings.adagrad:
            squares[:] = np.resize(self.rarity.squares, rows)[:, None]
        return squares

    @property
    def negatives(self) -> int:
        return count_negatives(self.settings, self.lexicon, self.census.pairs or self.census.words)

    @property
    def nbytes(self) -> int:
        """The corpus and its index of word examples."""
        index = 8 * self.corpus.lines + 4 * self.census.words // INDEX_STEP if self.census.words else 0
        return self.corpus.nbytes + index

    @property
    def safe_concurrency(self) -> int:
        """The most examples that may be in flight."""
        safe = safe_concurrency(self.settings, self.census.examples, self.profile.spacing)
        return 1 if self.serial else min(safe, self.concurrency_limit or safe)

    def is_dense(self, fewest_outputs: float) -> bool:
        """Whether a wave's examples are scored against the same keys together, in matrix products.

        With fewer outputs than a device asks for, each tile scores them alone. Only fastText's losses can do that.
        """
        if self.settings.training_loss.has_targets or self.settings.training_loss.has_catalogue:
            return True
        if has_drawn_keys(self.settings, self.census.examples):
            return not self.serial
        has_choice = bool(self.settings.traits.outputs)
        pays = self.lexicon.outputs >= fewest_outputs and not self.serial
        return self.settings.training_loss.scores_every_output and (pays or not has_choice)

    def tile_size(self, preferred: int = LARGEST_TILE) -> int:
        """A tile is at least a batch. It is larger where that saves projecting negatives and costs no quality."""
        batch, concurrency = min(self.settings.batch_size, self.census.examples), self.safe_concurrency
        if self.settings.training_loss.code == NEGATIVE_SAMPLING:
            # An example with several answers may update each shared negative several times.
            updates = self.profile.rhs_size * self.settings.neg_search_limit / self.negatives
            updates *= max(1, self.settings.lr / _RATE_OF_ONE_UPDATE)
            preferred = min(preferred, int(LARGEST_TILE / max(1, updates)))
        affordable = max(SMALLEST_TILE, min(preferred, concurrency // _FEWEST_TILES_IN_FLIGHT))
        largest = min(affordable, 2 * concurrency, max(2 * SMALLEST_TILE, 4 * self.negatives))
        return batch if self.serial else max(batch, 1 << largest.bit_length() - 1)

    @property
    def repeats(self) -> float:
        """How many of the other negatives that fastText draws for an answer are the same output as a given one."""
        same = float(np.square(self.profile.noise).sum())
        others = max(0, self.settings.neg_search_limit - 1)
        return others * same / max(same, 1 - same)  # The answer itself is never drawn.

    def writes(self, tile_size: int) -> np.ndarray:
        """How often each of the profile's rows is written, for each example."""
        return self.profile.frequency + self.profile.noise * (self.negatives / tile_size)

    def crowding(self, stale: int, tile_size: int) -> np.ndarray:
        """For each of the profile's rows, with `stale` examples in flight in other tiles. Above 1, it divides steps.

        A tile's own examples count too, but for the one batch that the user asked for. For fastText the result is
        the writes in flight, which the step multiplies by the share of `SCORE_BUDGET` that one of them takes.
        """
        settings, profile = self.settings, self.profile
        batch = 1 if settings.ranks_within_batch else settings.batch_size  # There it only counts the negatives.
        stale = 0 if self.serial else stale + max(0, tile_size - batch)
        if settings.traits.measures_steps:
            # Where every example updates every output, even one tile's write is the sum of many.
            is_summed = (profile.noise > 0) & (settings.training_loss.scores_every_output and stale > 0)
            return np.maximum(self.writes(tile_size) * stale, np.where(is_summed, _BARELY_CROWDED, 0))
        allowed = (ADAGRAD_RATE_BUDGET if settings.adagrad else SGD_RATE_BUDGET) / max(settings.lr, settings.term_lr)
        heat = profile.frequency if settings.adagrad else profile.heat
        return stale * np.minimum(heat / allowed, np.minimum(1, profile.frequency) / FEWEST_STALE_UPDATES)

    @property
    def cure_for_scratch(self) -> str:
        """What to tell a user whose tiles do not fit in memory."""
        if self.settings.ranks_within_batch:
            return "Lower -batchSize or -dim."
        if self.settings.training_loss.scores_every_output:
            return f"Use -loss {'ns' if self.settings.traits.outputs else 'softmax'}, or lower -dim."
        if self.settings.training_loss.has_targets:
            return "Use shorter vectors."
        if self.settings.training_loss.follows_paths:
            return "Lower -ws or -dim."
        batch = ", -batchSize" if self.settings.batch_size > 1 else ""
        return f"Lower {self.settings.flag_of('neg_search_limit')}{batch} or -dim."

    def floats_per_example(self, tile_size: int) -> float:
        """Multiply-adds on rows in memory, the main cost of an example; those on a tile's vectors count less."""
        profile, negatives = self.profile, self.negatives
        per_negative = self.settings.training_loss.cost_per_negative
        rows = profile.lhs_size + profile.rhs_size + profile.negative_size * negatives / tile_size
        if self.settings.ranks_within_batch:
            negatives = min(self.settings.batch_size, self.census.examples)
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


def plan_job(
    model: ModelData, corpus: Corpus, validation: Corpus | None = None, serial: bool = False,
    targets: np.ndarray | None = None, item_features: ItemFeatures | None = None, network: Network | None = None,
) -> Job:  # fmt: skip
    """Count and profile the examples with which a model is to be trained. `targets` are padded like its rows."""
    settings, lexicon = model.settings, Lexicon.of(model)
    if targets is not None:
        lexicon = lexicon._replace(targets=targets.reshape(-1))
    if item_features is not None:
        lexicon = lexicon._replace(item_features=item_features)
    if network is not None:
        lexicon = lexicon._replace(network=network)
    for examples in filter(None, (corpus, validation)):
        if settings.has_word_examples and not Census.of([examples], settings).words:
            raise DataError("-trainWord needs words, and the usable lines hold only labels.")
    is_large = corpus.nbytes > 4 * _SAMPLE_BYTES  # A sample spares indexing its words, or fetching them from a GPU.
    sample = sample_of(corpus, _SAMPLE_BYTES / corpus.nbytes, settings.seed) if is_large else corpus.on_host()
    if settings.training_loss.has_operator:
        profile = profile_of_triples(sample, lexicon.first_output)
    else:
        profile = sample_profile(Sampler.of(sample, settings, lexicon=lexicon), settings, model.tables.rhs_offset)
    census = Census.of([corpus], settings)
    return Job(settings, corpus, validation, census, profile, model.tables.rows, serial, lexicon, rarity=model.rarity)
