"""Feeding an engine: the whole corpus at once if it fits, otherwise shard by shard."""

import logging
import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from embedgpu.backends.base import Engine
from embedgpu.core.corpus import Corpus
from embedgpu.core.shards import cut_into_shards
from embedgpu.planning.concurrency import Stage, stage_at
from embedgpu.planning.job import Job, Rule
from embedgpu.planning.sampling import Census, Sampler
from embedgpu.system.memory import format_size, require_memory
from embedgpu.system.threads import chunks, usable_threads

log = logging.getLogger("embedgpu")
LARGEST_SHARD_BYTES = 1 << 30
MOST_EPOCHS_PER_VISIT = 64
_PROBED_EXAMPLES = 2048
_GATHERING_THREADS = 7  # For each shard. More only queue for memory.
_SHARDS_HELD = 3  # One trains, one is sent to the device, and one is gathered.


def _end_of_wave(tile: int, tiles_per_epoch: int, wave: int) -> int:
    place = tile % tiles_per_epoch
    return tile - place + min(tiles_per_epoch, place + -place % wave)


class Trainer:
    """A job in progress, on a corpus that stays on the device."""

    def __init__(self, job: Job, engine: Engine, staged_corpus: Corpus | None = None) -> None:
        self.job, self.engine, self.census = job, engine, job.census
        self.first_slice, self.fewest_tiles = engine.first_slice, engine.most_tiles
        self._corpus = staged_corpus or job.corpus
        self._lexicon = engine.stage(job.lexicon)  # Once, however many shards are staged.
        self._validation = job.validation and self._to_device(job.sampler(job.validation, engine.tile_size))
        self.tiles = self._load()  # Per epoch.
        self._rule = Rule.of(job, self.tiles)

    def _to_device(self, sampler: Sampler) -> Sampler:
        return self.engine.stage(sampler._replace(lexicon=self._lexicon))

    def _load(self) -> int:
        self.sampler = self.job.sampler(self.job.corpus, self.engine.tile_size)
        self._staged = self._to_device(self.sampler._replace(corpus=self._corpus))
        self.engine.run(self._staged, Rule.of(self.job, 1), 0, 0)  # Compiling must not pass for a slow slice.
        return self.sampler.tiles

    def seek(self, tile: int) -> None:
        """Prepare to start at a tile other than the first."""

    def _stage(self, tile: int) -> Stage:
        return stage_at(self.job.settings, tile, self.engine.most_tiles)

    def next_stop(self, first: int, wanted: int) -> int:
        """The nearest place, from `wanted` on if possible, where pausing does not change the result."""
        stage = self._stage(first)
        if self.engine.in_waves:
            wanted = self._end_of_wave(first, wanted, stage.tiles_at_once)
        return min(wanted, stage.stop)

    def _end_of_wave(self, first: int, wanted: int, wave: int) -> int:
        return _end_of_wave(wanted, self.tiles, wave)

    def train(self, first: int, stop: int) -> np.ndarray:
        """Train on tiles, at most up to `next_stop`. Returns the summed loss within each epoch that they touch."""
        tiles = self._stage(first).tiles_at_once
        self._rule = self._rule._replace(
            tiles_at_once=tiles, concurrency_share=np.float32(tiles / self.engine.most_tiles)
        )
        return self._train(first, stop)

    def _train(self, first: int, stop: int) -> np.ndarray:
        return self.engine.run(self._staged, self._rule, first, stop)

    @property
    def tiles_at_once(self) -> int:
        """In the latest range."""
        return self._rule.tiles_at_once

    def _measure(self, staged: Sampler, tiles: int) -> float:
        rule = self._rule._replace(learns=False, rate_drop=0.0, tiles_at_once=self.engine.most_tiles)
        parts = chunks(tiles, self.engine.first_slice)
        return float(sum(self.engine.run(staged, rule, part.start, part.stop).sum() for part in parts))

    def validate(self) -> float:
        """The summed loss of the validation examples, with the same draws every time."""
        assert self._validation
        return self._measure(self._validation, self._validation.tiles)

    def probe(self) -> float:
        """The summed loss of a fixed number of training examples."""
        return self._measure(self._staged, -(-_PROBED_EXAMPLES // self.engine.tile_size))

    def close(self) -> None:
        del self._staged, self._validation, self._corpus, self._lexicon
        self.engine.close()


class _Visit(NamedTuple):
    shard: int
    first_epoch: int
    tiles: int


class StreamingTrainer(Trainer):
    """A job on a corpus that passes through the device. The next shards are copied while this one trains.

    Where copying a shard takes longer than an epoch on it, each visit trains several of its epochs.
    """

    def _load(self) -> int:
        job, engine, settings = self.job, self.engine, self.job.settings
        room = engine.corpus_room(job.corpus)
        size = min(LARGEST_SHARD_BYTES, room // (_SHARDS_HELD + 1))  # With room to spare, since shards differ in size.
        count = math.ceil(job.nbytes / max(1, size))
        self._shards = cut_into_shards(job.corpus, min(count, job.corpus.lines), settings.seed)
        largest = max(shard.nbytes for shard in self._shards)
        require_memory(2 * largest, room, "Streaming the longest lines", "the device", "Split them into shorter ones.")
        self._held = min(_SHARDS_HELD, room // largest)
        self._shard_tiles = [Census.of(shard.stripes, settings).tiles(engine.tile_size) for shard in self._shards]
        self._buffers = [engine.host_buffer(largest) for _ in range(self._held)]
        epochs = min(MOST_EPOCHS_PER_VISIT, math.ceil(engine.epochs_per_copy(job)))
        self._passes = -(-settings.epoch // epochs)
        log.info(f"streaming the {format_size(job.nbytes)} corpus in {len(self._shards)} shards, {self._passes} times")
        if settings.deterministic:
            log.warning("the shards depend on the free memory, so this run repeats only where it is cut into as many")
        self._loader = ThreadPoolExecutor(self._held - 1)
        self._number, self._visit_start, self._visit = -1, 0, _Visit(0, 0, 0)
        self._coming: deque[Future[Sampler]] = deque()
        self._advance()
        engine.run(self._staged, Rule.of(job, 1), 0, 0)
        return sum(self._shard_tiles)

    def _plan(self, number: int) -> _Visit:
        this_pass, place = divmod(number, len(self._shards))
        shard = int(np.random.default_rng([self.job.settings.seed, this_pass]).permutation(len(self._shards))[place])
        first, stop = (self.job.settings.epoch * each // self._passes for each in (this_pass, this_pass + 1))
        return _Visit(shard, first, (stop - first) * self._shard_tiles[shard])

    def _fetch(self, number: int) -> Sampler:
        settings, visit = self.job.settings, self._plan(number)
        corpus = self._shards[visit.shard].gather(
            self._buffers[number % self._held], usable_threads(min(_GATHERING_THREADS, settings.thread))
        )
        sampler = self.job.sampler(corpus, self.engine.tile_size)
        seed = np.uint64((settings.seed + visit.shard) % 2**64)
        return self._to_device(sampler._replace(seed=seed, negatives=self.job.negatives))

    def _fetch_ahead(self) -> None:
        stop = min(self._number + self._held, self._passes * len(self._shards))
        numbers = range(self._number + 1 + len(self._coming), stop)
        self._coming.extend(self._loader.submit(self._fetch, number) for number in numbers)

    def _advance(self) -> None:
        self._fetch_ahead()
        self._staged = self._coming.popleft().result()
        self._visit_start += self._visit.tiles
        self._number += 1
        self._visit = self._plan(self._number)
        self._fetch_ahead()

    def _locate(self, tile: int) -> tuple[int, int]:
        """The number and the first tile of the visit that holds a tile, from the present visit on."""
        number, start = self._number, self._visit_start
        while tile >= start + self._plan(number).tiles:
            number, start = number + 1, start + self._plan(number).tiles
        return number, start

    def seek(self, tile: int) -> None:
        number, start = self._locate(min(tile, self.job.settings.epoch * self.tiles - 1))
        if number > self._number:
            wait(self._coming)
            self._coming.clear()
            del self._staged
            self._number, self._visit_start, self._visit = number - 1, start, _Visit(0, 0, 0)
            self._advance()

    def _end_of_wave(self, first: int, wanted: int, wave: int) -> int:
        number, start = self._locate(first)
        visit = self._plan(number)
        return start + min(visit.tiles, _end_of_wave(wanted - start, self._shard_tiles[visit.shard], wave))

    def _train(self, first: int, stop: int) -> np.ndarray:
        """Ranges must follow one another."""
        first_epoch = first // self.tiles
        losses = np.zeros((stop - 1) // self.tiles - first_epoch + 1)
        while first < stop:
            if first == self._visit_start + self._visit.tiles:
                self._advance()
            end = min(stop, self._visit_start + self._visit.tiles, (first // self.tiles + 1) * self.tiles)
            # The shard counts tiles in its own epochs, and the rate falls by the run's.
            shift = self._visit.first_epoch * self._staged.tiles - self._visit_start
            rule = self._rule._replace(start_rate=self._rule.start_rate + shift * self._rule.rate_drop)
            losses[first // self.tiles - first_epoch] += self.engine.run(
                self._staged, rule, first + shift, end + shift
            ).sum()
            first = end
        return losses

    def close(self) -> None:
        self._loader.shutdown()
        del self._coming, self._buffers
        super().close()
