"""The waves of the dense step. All examples of a wave are scored against the same keys, in matrix products."""

import enum
import math
from typing import NamedTuple

from embedgpu.config.settings import Settings
from embedgpu.planning.job import Job

_LARGEST_BATCH = 2048  # That -batchSize defaults to where a batch's own right sides are its keys.
_SMALLEST_BATCH = 32
_BATCHES_PER_EPOCH = 16


class Keys(enum.IntEnum):
    """What a wave's examples are scored against. `dense.cuh` has the same codes."""

    OUTPUTS = 0  # Every label, or every word of fastText's: rows of the table.
    BATCH = 1  # The wave's own right sides, which are bags. Equal ones are one key.
    DRAWN = 2  # Those, which are labels here, and drawn labels that stand for all the others.
    TARGETS = 3  # Each example has only its own, a given vector. There are no products.
    CATALOGUE = 4  # Every item, or drawn ones that stand for all, but for those of the example's own history.
    ENTITIES = 5  # Every entity of a graph, or drawn ones that stand for all. Its relations are keys too.

    @property
    def are_bags(self) -> bool:
        return self in (Keys.BATCH, Keys.DRAWN)

    @classmethod
    def of(cls, settings: Settings) -> "Keys":
        if settings.training_loss.has_targets:
            return cls.TARGETS
        if settings.training_loss.splits_histories:
            return cls.CATALOGUE
        if settings.training_loss.has_operator:
            return cls.ENTITIES
        if settings.ranks_within_batch:
            return cls.BATCH
        return cls.DRAWN if settings.corrects_for_draws else cls.OUTPUTS


class Waves(NamedTuple):
    keys: Keys
    tile_size: int
    most_tiles: int

    @property
    def examples(self) -> int:
        return self.tile_size * self.most_tiles

    @classmethod
    def of(cls, job: Job, widest: int, tile_size: int) -> "Waves":
        """A device asks for waves of at most `widest` examples, in tiles of `tile_size`.

        Where the user's batch decides instead, it is one tile, so that nothing ever cuts it in two.
        """
        keys, width = Keys.of(job.settings), min(widest, job.safe_concurrency)
        batch = min(job.settings.batch_size, max(job.census.pairs, job.census.words))
        if keys is Keys.DRAWN:
            width = min(width, job.negatives)
        if keys in (Keys.BATCH, Keys.CATALOGUE) or (keys is Keys.DRAWN and batch > width):
            return cls(keys, batch, most_tiles=1)
        # An epoch ends a wave, and a short last wave would take nearly as long as a full one.
        tile_size = min(tile_size, width)
        tiles = job.census.tiles(tile_size)
        waves = math.ceil(tiles / (width // tile_size))
        return cls(keys, tile_size, most_tiles=math.ceil(tiles / waves))


def suitable_batch(examples: int) -> int:
    """For an epoch of so many examples. A larger batch has harder negatives, but leaves fewer steps."""
    power_of_two = 1 << max(0, (examples // _BATCHES_PER_EPOCH).bit_length() - 1)
    return min(_LARGEST_BATCH, max(_SMALLEST_BATCH, power_of_two))
