"""The compile-time constants of the tiled step, chosen from the job and the card."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from embedgpu.config.objectives import SKIPGRAM
from embedgpu.config.settings import Settings
from embedgpu.core.tables import row_stride
from embedgpu.planning.job import LARGEST_TILE, SMALLEST_TILE, Job

STATIC_SHARED_BYTES = 1024 + 256  # What CUDA reserves for each block, and the kernel's own few words.
BAG_BYTES = 24
_LARGEST_BATCH = 256
_SMALL_TILE = 16
_SHORTEST_PORTION = 8  # Features, in a left side of average length.


class Card(Protocol):
    capability: int
    multiprocessors: int
    shared_per_block: int
    shared_per_multiprocessor: int
    l2_bytes: int
    nvrtc_version: tuple[int, int]


class Shape(NamedTuple):
    """Each field is a macro of the kernel, in capitals."""

    dim: int
    row_stride: int
    tile: int
    portions: int  # Into which a left side is cut.
    tile_bytes: int
    spill: bool  # The tile does not fit in shared memory.
    threads: int
    lanes: int  # Of a subwarp.
    capability: int
    vector_atomics: bool
    cosine: bool
    objective: int
    loss: int
    answers: int  # The most rows that an example scores on its own.
    corrected: bool  # For -popularity.
    subwords: bool
    adagrad: bool
    weighted: bool
    dropout: bool
    serial: bool
    deterministic: bool
    lists_rows: bool  # A wave lists the rows that it touches.
    negatives: int
    blocks_per_multiprocessor: int  # What the compiler leaves registers for.
    bf16: bool  # The tile keeps its vectors as bfloat16.
    loads_in_flight: int = 4  # float4 loads that a lane starts before it needs the first.

    @property
    def shared_bytes(self) -> int:
        return 0 if self.spill else self.tile_bytes


def shared_constants(settings: Settings, card: Card) -> dict[str, Any]:
    """Those that the tiled and the dense step have alike."""
    return {
        "dim": settings.dim,
        "row_stride": row_stride(settings.dim),
        "capability": card.capability,
        "vector_atomics": card.capability >= 90 and card.nvrtc_version >= (12, 1),
        "cosine": settings.cosine,
        "objective": settings.traits.code,
        "loss": settings.training_loss.code,
        "corrected": settings.corrects_for_draws,
        "adagrad": settings.adagrad,
        "deterministic": settings.deterministic,
    }


def power_of_two_from(value: float) -> int:
    return 1 << max(0, math.ceil(value) - 1).bit_length()


def _most_answers(job: Job) -> int:
    settings = job.settings
    has_several = settings.traits.code == SKIPGRAM and not settings.training_loss.scores_every_output
    return (2 * settings.ws if has_several else 1) * job.lexicon.longest_path


def count_chunks(dim: int) -> int:
    """The float4s of a vector."""
    return -(-dim // 4)


def tile_bytes(job: Job, tile: int, negatives: int, bf16: bool = False, portions: int = 1) -> int:
    """sizeof(Tile), rounded up. The kernel asserts that it is enough."""
    pitch = count_chunks(job.settings.dim) | 1
    per_bag = (8 if bf16 else 16) * pitch + BAG_BYTES + 8
    for_fasttext = 1 + _most_answers(job) if job.settings.traits.outputs else 0
    per_example = 4 * ((negatives | 1) + 2 + for_fasttext)
    of_portions = tile * portions * (16 * pitch + 4) + 32 if portions > 1 else 0
    return -(-((2 * tile + negatives) * per_bag + tile * per_example + of_portions) // 16) * 16


def _portions(job: Job, subwarps: int, tile: int) -> int:
    """Subwarps that would idle share the long left sides."""
    if job.settings.has_word_examples or job.serial:
        return 1
    return max(1, min(subwarps // tile, int(job.profile.lhs_size / _SHORTEST_PORTION)))


def _preferred_tile(job: Job, share: float, beyond_l2: bool) -> int:
    """With few examples in flight for each multiprocessor, the time of one tile sets the pace, so tiles are small."""
    settings = job.settings
    if settings.traits.learns_words:  # About half of its words are sampled away, so a tile is half empty.
        return job.tile_size(LARGEST_TILE)
    preferred = SMALLEST_TILE if share < SMALLEST_TILE else int(min(LARGEST_TILE, max(_SMALL_TILE, share / 2)))
    # A table far larger than the L2 cache makes blocks wait for memory. With small tiles more of them fit on a
    # multiprocessor, and one can work while another waits.
    tile = job.tile_size(min(preferred, _SMALL_TILE) if beyond_l2 and job.negatives <= 2 * _SMALL_TILE else preferred)
    if settings.training_loss.scores_every_output and job.profile.lhs_size >= 4 * _SHORTEST_PORTION:
        # No draw is shared, so long texts can have a block each, and none waits for a longer one.
        return min(tile, power_of_two_from(max(share / 4, job.negatives / job.profile.lhs_size)))
    return tile


def _fitted(job: Job, preferred: int, room: int) -> tuple[int, bool]:
    """The largest tile that fits in shared memory, and whether its vectors must be bfloat16 for that."""
    sizes = [min(preferred, job.tile_size(size)) for size in (LARGEST_TILE, _SMALL_TILE, SMALLEST_TILE)]
    for tile, bf16 in [(preferred, False), *((size, True) for size in sizes if not job.serial)]:
        if tile_bytes(job, tile, job.negatives, bf16) <= room:
            return tile, bf16
    return sizes[1], False


def _layout(job: Job, card: Card, room: int, tuning: Mapping[str, Any]) -> dict[str, Any]:
    settings, profile, negatives, chunks = job.settings, job.profile, job.negatives, count_chunks(job.settings.dim)
    share = job.safe_concurrency / card.multiprocessors
    beyond_l2 = 4 * row_stride(settings.dim) * job.table_rows > 4 * card.l2_bytes
    tile, bf16 = _fitted(job, _preferred_tile(job, share, beyond_l2), room)
    tile, bf16 = tuning.get("tile", min(tile, _LARGEST_BATCH)), tuning.get("bf16", bf16)
    size = tile_bytes(job, tile, negatives, bf16)
    blocks = min(share / tile, card.shared_per_multiprocessor // (size + STATIC_SHARED_BYTES) or 4)
    resident_threads = 1024 if chunks <= 128 else 256  # A longer row needs more than 64 registers a thread.
    threads = tuning.get("threads") or min(
        resident_threads, max(128 if blocks >= 6 and not beyond_l2 else 256, 1024 // power_of_two_from(blocks))
    )
    # A subwarp is at least wide enough for its registers, and for long bags, and wider if threads would idle.
    portions = _portions(job, threads // min(32, power_of_two_from(chunks)), tile)
    is_cut = settings.traits.is_classifier and tile_bytes(job, tile, negatives, bf16, portions) <= room
    portions = tuning.get("portions", portions if is_cut else 1)
    spare = power_of_two_from(threads / (2 * tile + negatives)) if portions == 1 else 1
    for_bags = min(power_of_two_from(chunks), power_of_two_from(max(profile.lhs_size, profile.rhs_size)))
    return {
        "tile": tile,
        "negatives": negatives,
        "portions": portions,
        "bf16": bf16,
        "spill": size > room,
        "tile_bytes": tile_bytes(job, tile, negatives, bf16, portions),
        "threads": threads,
        "lanes": min(32, max(4, power_of_two_from(chunks / 4), for_bags, spare)),
        "blocks_per_multiprocessor": max(1, resident_threads // threads),
    }


def choose_shape(job: Job, card: Card, **tuning: Any) -> Shape:
    """`tuning` overrides a choice, for experiments."""
    settings, room = job.settings, card.shared_per_block - STATIC_SHARED_BYTES
    shape = Shape(
        **_layout(job, card, room, tuning),
        **shared_constants(settings, card),
        answers=_most_answers(job),
        subwords=job.lexicon.expanded > 0,
        weighted=any(len(corpus.weights) > 0 for corpus in (job.corpus, job.validation) if corpus),
        dropout=settings.dropout_lhs > 0 or settings.dropout_rhs > 0,
        serial=job.serial,
        lists_rows=settings.deterministic,
    )
    return shape._replace(**tuning)
