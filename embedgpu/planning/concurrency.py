"""A run's concurrency: how many examples it may have in flight, and how that grows at its start.

Examples in flight read the table before any of them writes it. `docs/hogwild.md` gives the reasons for the constants.
"""

import sys
from typing import NamedTuple

from embedgpu.config.objectives import SAMPLED_SOFTMAX
from embedgpu.config.settings import Settings

# A run reads what it has written at least this many times.
ROUNDS = 2048  # Under dot, a row's length feeds back into the steps of others, and so does any error in it.
COSINE_ROUNDS = 512
SAMPLED_SOFTMAX_ROUNDS = 4096  # Each example updates every negative, so examples meet however sparse the data is.
SPARSE_ROUNDS = 256  # Examples that seldom meet on a row lose little by not seeing one another.
SPARSE_SPACING = 1000  # They seldom meet if so many pass between two updates of the typical row.
ROUNDS_PER_EPOCH = 4
_FEWEST_DENSE_NEGATIVES = 1024
LEAD = 8  # While that grows, it has finished at least this many times as many tiles as it has in flight.
_GROWTH = 4  # From one stage to the next.


def has_drawn_keys(settings: Settings, examples: int) -> bool:
    """Whether -popularity draws enough negatives for the dense step, which updates each key once a wave."""
    return settings.corrects_for_draws and min(settings.neg_search_limit, examples) >= _FEWEST_DENSE_NEGATIVES


def safe_concurrency(settings: Settings, examples: int, spacing: float) -> int:
    """In examples. fastText's runs are never sparse: with no cap on lengths, a few hot rows can spoil one."""
    if settings.training_loss.code == SAMPLED_SOFTMAX and not has_drawn_keys(settings, examples):
        rounds = SAMPLED_SOFTMAX_ROUNDS
    elif spacing >= SPARSE_SPACING and settings.traits.caps_rows:
        rounds = SPARSE_ROUNDS
    elif settings.cosine:
        rounds = COSINE_ROUNDS
    else:
        rounds = ROUNDS
    return max(1, min(examples * settings.epoch // rounds, examples // ROUNDS_PER_EPOCH))


class Stage(NamedTuple):
    tiles_at_once: int
    stop: int  # The first tile of the next stage.


def stage_at(settings: Settings, tile: int, most_tiles: int) -> Stage:
    """Under dot, a run whose first steps can be far longer than its rows starts one tile at a time.

    Those steps then see one another. Adagrad's first step on a row is a whole one, however small the gradient.
    fastText starts out wrong about every negative alike, and caps no length. Other runs start at full concurrency.
    """
    tiles = 1 if (settings.adagrad or not settings.traits.caps_rows) and not settings.cosine else most_tiles
    while tiles < most_tiles:
        stop = LEAD * _GROWTH * tiles
        if tile < stop:
            return Stage(tiles, stop)
        tiles *= _GROWTH
    return Stage(most_tiles, sys.maxsize)
