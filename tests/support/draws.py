"""Looking at what each backend draws."""

import numpy as np
from helpers import bag
from reference import survives_dropout

from embedgpu.backends.gpu.device import open_gpu
from embedgpu.planning.lexicon import CERTAIN
from embedgpu.planning.sampling import Draws, draw_tile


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


def _expanded(lexicon, features):
    def rows(word):
        if word >= lexicon.expanded:
            return [word]
        return lexicon.subwords[lexicon.subword_starts[word] : lexicon.subword_starts[word + 1]].tolist()

    return [(row, weight) for word, weight in features for row in rows(word)]


def tile_of(sampler, number, settings):
    """The pairs, the negatives and the example weights of a tile, after dropout."""
    draws, size = cpu_draws(sampler, number), sampler.tile_size
    bags = []
    for index, (spans, key) in enumerate(zip(draws.spans, draws.dropout_keys.tolist(), strict=True)):
        chance = settings.dropout_lhs if index < size else settings.dropout_rhs
        kept = [each for place, each in enumerate(bag(sampler.corpus, spans)) if survives_dropout(key, place, chance)]
        bags.append(_expanded(sampler.lexicon, kept))
    return list(zip(bags[:size], bags[size : 2 * size], strict=True)), bags[2 * size :], draws.weights.tolist()


def fasttext_tile_of(sampler, number, rhs_offset):
    """The pairs and the negatives of a tile, as lists of rows."""
    draws, size, lexicon = cpu_draws(sampler, number), sampler.tile_size, sampler.lexicon
    bags = []
    for (a, b, c, d), key in zip(draws.spans[: 2 * size].tolist(), draws.dropout_keys.tolist(), strict=False):
        words = [(at, int(sampler.corpus.tokens[at])) for at in (*range(a, b), *range(c, d))]
        chances = lexicon.discards / 2**32
        bags.append([word for at, word in words if not len(chances) or survives_dropout(key, at, chances[word])])
    inputs = [[row for row, _ in _expanded(lexicon, [(word, 1) for word in words])] for words in bags[:size]]
    answers = [[rhs_offset + word for word in words] for words in bags[size:]]
    return list(zip(inputs, answers, strict=True)), (rhs_offset - 1 - draws.spans[2 * size :, 0]).tolist()


def phase_of(seed, tile):
    mixed = (seed - 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> shift) * factor % 2**64
    return ((mixed ^ mixed >> 31) + tile * 0x9E3779B97F4A7C15) % 2**64 * CERTAIN >> 64


def multiplicities(noise, phase):
    """How many items each stands for in a wave. It is 0 for those that are not drawn."""
    drawn = np.searchsorted(noise, np.arange(phase, noise[-1], CERTAIN), "right") - 1
    counts = np.zeros(len(noise) - 1)
    np.add.at(counts, drawn, CERTAIN / np.diff(noise)[drawn])
    return counts
