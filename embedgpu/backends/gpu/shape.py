"""The compile-time constants of the training kernel, chosen from the job and the card."""

import math
from typing import Any, NamedTuple, Protocol

from embedgpu.config.objectives import NEGATIVE_SAMPLING, SKIPGRAM
from embedgpu.config.settings import Settings
from embedgpu.core.tables import row_stride
from embedgpu.planning.job import LARGEST_TILE, SMALLEST_TILE, Job

_STATIC_SHARED_BYTES = 1024 + 256  # What CUDA reserves for each block, and the kernel's own few words.
_BAG_BYTES = 24
_LARGEST_BATCH = 256
_SMALL_TILE = 16


class Card(Protocol):
    capability: int
    multiprocessors: int
    shared_per_block: int
    shared_per_multiprocessor: int
    l2_bytes: int
    nvrtc_version: tuple[int, int]


class Shape(NamedTuple):
    """Each field is a macro of `train.cu`, in capitals."""

    dim: int
    row_stride: int
    tile: int
    negatives: int
    tile_bytes: int
    spill: bool  # The tile does not fit in shared memory.
    threads: int
    lanes: int  # Of a team.
    loads_in_flight: int  # float4 loads that a lane starts before it needs the first.
    blocks_per_multiprocessor: int  # What the compiler leaves registers for.
    vector_atomics: bool
    cosine: bool
    objective: int
    loss: int
    answers: int  # The most that an example has, in negative sampling.
    subwords: bool
    adagrad: bool
    weighted: bool
    dropout: bool
    serial: bool
    deterministic: bool


def _power_of_two_from(value: float) -> int:
    return 1 << max(0, math.ceil(value) - 1).bit_length()


def _most_answers(settings: Settings) -> int:
    return (
        2 * settings.ws if settings.traits.code == SKIPGRAM and settings.training_loss.code == NEGATIVE_SAMPLING else 1
    )


def tile_bytes(settings: Settings, tile: int, negatives: int) -> int:
    """sizeof(Tile), rounded up. The kernel asserts that it is enough."""
    per_bag = 16 * (-(-settings.dim // 4) | 1) + _BAG_BYTES + 8
    per_example = 4 * ((negatives | 1) + 2 + (1 + _most_answers(settings)) * bool(settings.traits.outputs))
    return -(-((2 * tile + negatives) * per_bag + tile * per_example) // 16) * 16


def choose_shape(job: Job, card: Card, **tuning: Any) -> Shape:
    """`tuning` overrides a choice, for experiments."""
    settings, profile, negatives = job.settings, job.profile, job.negatives
    room = card.shared_per_block - _STATIC_SHARED_BYTES
    chunks = -(-settings.dim // 4)
    # With few examples in flight for each multiprocessor, the time of one tile sets the pace. Such a job gets small
    # tiles, and many threads for each.
    share = job.safe_width / card.multiprocessors
    preferred = SMALLEST_TILE if share < SMALLEST_TILE else int(min(LARGEST_TILE, max(_SMALL_TILE, share / 2)))
    # A table far larger than the L2 cache makes blocks wait for memory. With small tiles more of them fit on a
    # multiprocessor, and one can work while another waits.
    beyond_l2 = 4 * row_stride(settings.dim) * job.table_rows > 4 * card.l2_bytes
    if settings.traits.learns_words:  # About half of its words are sampled away, so a tile is half empty.
        preferred = LARGEST_TILE
    elif (beyond_l2 and negatives <= 2 * _SMALL_TILE) or tile_bytes(settings, preferred, negatives) > room:
        preferred = min(preferred, _SMALL_TILE)
    tile = tuning.get("tile") or min(job.tile_size(preferred), _LARGEST_BATCH)
    size = tile_bytes(settings, tile, negatives)
    blocks = min(share / tile, card.shared_per_multiprocessor // (size + _STATIC_SHARED_BYTES) or 4)
    resident_threads = 1024 if chunks <= 128 else 256  # A longer row needs more than 64 registers a thread.
    threads = tuning.get("threads") or min(
        resident_threads, max(128 if blocks >= 6 and not beyond_l2 else 256, 1024 // _power_of_two_from(blocks))
    )
    # A team is at least wide enough for its registers, and for long bags, and wider if threads would idle.
    spare = _power_of_two_from(threads / (2 * tile + negatives))
    for_bags = min(_power_of_two_from(chunks), _power_of_two_from(max(profile.lhs_size, profile.rhs_size)))
    lanes = min(32, max(4, _power_of_two_from(chunks / 4), for_bags, spare))
    shape = Shape(
        dim=settings.dim,
        row_stride=row_stride(settings.dim),
        tile=tile,
        negatives=negatives,
        tile_bytes=size,
        spill=size > room,
        threads=threads,
        lanes=lanes,
        loads_in_flight=4,
        blocks_per_multiprocessor=max(1, resident_threads // threads),
        vector_atomics=card.capability >= 90 and card.nvrtc_version >= (12, 1),
        cosine=settings.cosine,
        objective=settings.traits.code,
        loss=settings.training_loss.code,
        answers=_most_answers(settings),
        subwords=job.lexicon.expanded > 0,
        adagrad=settings.adagrad,
        weighted=any(len(corpus.weights) > 0 for corpus in (job.corpus, job.validation) if corpus),
        dropout=settings.dropout_lhs > 0 or settings.dropout_rhs > 0,
        serial=job.serial,
        deterministic=settings.deterministic,
    )
    return shape._replace(**tuning)
