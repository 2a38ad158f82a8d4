"""Looking at what each backend draws."""

import numpy as np
from helpers import bag
from reference import survives_dropout

from embedgpu.backends.gpu.device import open_gpu
from embedgpu.sampling import Draws, draw_tile


def cpu_draws(sampler, number):
    draws = Draws.empty(sampler)
    draw_tile(sampler, number, draws)
    return draws


def gpu_draws(sampler, number):
    gpu = open_gpu(0)
    with gpu.active():
        out = gpu.zeros((sampler.bags, 5), np.int64)
        gpu.kernel("inspect.cu", "list_draws").launch(1, 64, gpu.upload_fields(sampler), number, out)
        found = out.get()
    return Draws.empty(sampler)._replace(spans=found[:, :4], dropout_keys=found[:, 4])


def tile_of(sampler, number, settings):
    """The pairs, the negatives and the example weights of a tile, after dropout."""
    draws, size = cpu_draws(sampler, number), sampler.tile_size
    bags = []
    for index, (spans, key) in enumerate(zip(draws.spans, draws.dropout_keys.tolist(), strict=True)):
        chance = settings.dropout_lhs if index < size else settings.dropout_rhs
        bags.append(
            [each for place, each in enumerate(bag(sampler.corpus, spans)) if survives_dropout(key, place, chance)]
        )
    return list(zip(bags[:size], bags[size : 2 * size], strict=True)), bags[2 * size :], draws.weights.tolist()
