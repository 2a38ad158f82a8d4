"""The compile-time constants of the training kernel, chosen from the job and the card."""

from typing import NamedTuple, Protocol

from embedgpu.tables import row_stride
from embedgpu.training.plan import Job

_STATIC_SHARED_BYTES = 1024 + 128  # What CUDA reserves for each block, and the kernel's own few words.
_BAG_BYTES = 24


class Card(Protocol):
    capability: int
    multiprocessors: int
    shared_per_block: int
    shared_per_multiprocessor: int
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
    softmax: bool
    adagrad: bool
    weighted: bool
    dropout: bool
    serial: bool


def _power_of_two_from(value: float) -> int:
    return 1 << max(0, int(-(-value // 1)) - 1).bit_length()


def tile_bytes(dim: int, tile: int, negatives: int) -> int:
    """sizeof(Tile), rounded up. The kernel asserts that it is enough."""
    per_bag = 16 * (-(-dim // 4) | 1) + _BAG_BYTES + 8
    return -(-((2 * tile + negatives) * per_bag + 4 * tile * ((negatives | 1) + 2)) // 16) * 16


def choose_shape(job: Job, card: Card, **tuning: int) -> Shape:
    """`tuning` overrides a choice, for experiments."""
    settings, profile, negatives = job.settings, job.profile, job.sampler.negatives
    room = card.shared_per_block - _STATIC_SHARED_BYTES
    tile = tuning.get("tile") or min(job.tile_size(16), 256)
    size = tile_bytes(settings.dim, tile, negatives)
    chunks = -(-settings.dim // 4)
    longest = max(profile.lhs_size, profile.rhs_size)
    lanes = min(32, max(4, _power_of_two_from(chunks / (4 if longest < 16 else 1))))
    threads = tuning.get("threads", 256)
    shape = Shape(
        dim=settings.dim,
        row_stride=row_stride(settings.dim),
        tile=tile,
        negatives=negatives,
        tile_bytes=size,
        spill=size > room,
        threads=threads,
        lanes=lanes,
        loads_in_flight=8,
        blocks_per_multiprocessor=max(1, 512 // threads) if chunks <= 128 else 1,
        vector_atomics=card.capability >= 90 and card.nvrtc_version >= (12, 1),
        cosine=settings.cosine,
        softmax=settings.loss == "softmax",
        adagrad=settings.adagrad,
        weighted=any(len(sampler.corpus.weights) > 0 for sampler in (job.sampler, job.validation) if sampler),
        dropout=settings.dropout_lhs > 0 or settings.dropout_rhs > 0,
        serial=job.serial,
    )
    return shape._replace(**tuning)
